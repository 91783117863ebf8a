"""A conversion's lost vision tower, which is fetched from its original by byte range, at the first image."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._checkpoint import files
from .._errors import MlxspecError, log
from .._files import staged
from .._model.config import Config
from .._vision import families, stored
from .._vision.stored import StoredTower
from . import catalogue, hub, hub_cache, inventory, remote, sources
from .fit.footprint import vision_bytes


@dataclass(frozen=True)
class LostTower:
    name: str  # This and the config are the conversion's.
    config: Config
    origin: str
    may_download: bool

    @property
    def _path(self) -> Path:
        return inventory.added_tower_path(self.origin)

    def on_disk(self) -> StoredTower | None:
        original = hub_cache.cached(self.origin)
        if original and files.is_complete(original):
            return stored.find(original, files.read_config(original, self.origin))
        return stored.in_side_file(self._path, self.config)

    def fetch(self) -> StoredTower | None:
        if found := self.on_disk():
            return found
        if not self.may_download:
            command = shlex.join(["mlxspec", "run", self.name, "--image", "PICTURE"])
            raise MlxspecError(
                f"{self.name} was converted without its vision tower. `{command}` fetches that from {self.origin}."
            )
        folder = hub.download(self.origin, ["config.json", *stored.PROCESSOR_FILES])
        family = stored.family_in(folder, files.read_config(folder, self.origin))
        if family is None:
            return None
        log.info(f"Downloading only the vision tower of {self.origin}, which this conversion lacks. This happens once.")
        # The download lies outside the stage, so that after an interruption the next image finishes it.
        download = self._path.with_name(f".{self._path.name}.download")
        with staged(self._path) as stage, sources.progress_bar(f"Vision tower of {self.origin}") as progress:
            remote.fetch_tensors(self.origin, family.has_tensor, download, progress, stored.metadata(family))
            download.rename(stage)
        return self.on_disk()


def lost(name: str, folder: Path, config: Config, may_download: bool) -> LostTower | None:
    """Returns where a model's tower can be had if its own files lack it."""
    origin = catalogue.origin(name, folder) if families.of(config) else None
    return LostTower(name, config, origin, may_download) if origin else None


def can_see(name: str, folder: Path, config: Config, may_download: bool = True) -> bool:
    """Whether a model has a tower, or can get one. No network is used."""
    with suppress(MlxspecError):
        elsewhere = lost(name, folder, config, may_download)
        return bool(stored.find(folder, config) or (elsewhere and (may_download or elsewhere.on_disk())))
    return False


def nbytes(name: str, folder: Path | None, config: Config) -> int:
    """What a model's tower takes: exactly if that is on disk, and else roughly. It is 0 if none is known."""
    if families.of(config) is None:
        return 0
    if folder and files.is_complete(folder) and (found := stored.find(folder, config)):
        return found.nbytes
    return vision_bytes(config) or vision_bytes(catalogue.config(catalogue.origin(name, folder) or name) or {})
