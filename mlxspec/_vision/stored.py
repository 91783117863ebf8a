"""A tower in files: among a model's own tensors, or in the side file that we write for a conversion."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import xxhash

from .._checkpoint import files, layout
from .._errors import MlxspecError
from .._model.config import Config
from . import families
from .families import VisionFamily
from .layout import SETTINGS_KEY, possible_files

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class StoredTower:
    family: VisionFamily
    places: dict[str, tuple[Path, int, int]]  # Each tensor has a file, and the offset and size of its bytes there.

    @property
    def nbytes(self) -> int:
        return sum(size for _, _, size in self.places.values())

    def tensors(self) -> dict[str, mx.array]:
        """They are lazy, and have the names that the files give them."""
        paths = {path for path, _, _ in self.places.values()}
        return {name: x for path in paths for name, x in files.read_tensors(path).items() if name in self.places}

    def save(self, path: Path) -> None:
        """Write a side file, with the tensors as they are. Quantizing them would save little, and blur small print."""
        mx.save_safetensors(str(path), self.tensors(), metadata(self.family))

    @cached_property
    def digest(self) -> bytes:
        """It covers every weight and setting. Making it does no MLX work, so any thread may."""
        total = xxhash.xxh3_128(json.dumps(metadata(self.family)).encode())
        for _, (path, offset, size) in sorted(self.places.items()):
            with path.open("rb") as file:
                file.seek(offset)
                total.update(file.read(size))
        return total.digest()


def metadata(family: VisionFamily) -> dict[str, str]:
    """What a side file says besides its tensors."""
    settings = {"config": family.vision_config, "processor": family.processor_settings}
    return {files.FORMAT_KEY: str(files.FORMAT_VERSION), SETTINGS_KEY: json.dumps(settings, sort_keys=True)}


def family_in(folder: Path, config: Config) -> VisionFamily | None:
    """The family of a model whose config describes a tower, with the settings of the processor beside it."""
    family = families.of(config)
    if family is None or not isinstance(config.get("vision_config"), dict):
        return None
    newer, older = (files.read_json(folder / name) if (folder / name).exists() else {} for name in PROCESSOR_FILES)
    return family(config, newer.get("image_processor") or older)


def in_side_file(path: Path, config: Config) -> StoredTower | None:
    family = families.of(config)
    if family is None or not path.exists():
        return None
    described = files.header(path).metadata.get(SETTINGS_KEY)
    if described is None:  # Another program wrote it.
        return None
    try:
        settings = json.loads(described)
        return _among([path], family(config | {"vision_config": settings["config"]}, settings["processor"]))
    except (ValueError, LookupError, TypeError) as error:
        raise MlxspecError(f"{path} is damaged. Delete it, or convert the model again.") from error


def find(folder: Path, config: Config) -> StoredTower | None:
    """The tower that a model's folder has. Only the files' headers are read."""
    if stored := in_side_file(folder / layout.TOWER_FILE, config):
        return stored
    family = family_in(folder, config)
    if family is None:
        return None
    return _among(possible_files(folder), family)


def _among(paths: list[Path], family: VisionFamily) -> StoredTower | None:
    places = {}
    for path in paths:
        tensors = files.header(path).tensors
        with path.open("rb") as file:
            data_start = files.LENGTH_BYTES + int.from_bytes(file.read(files.LENGTH_BYTES), "little")
        for name in filter(family.has_tensor, tensors):
            first, end = tensors[name].data_offsets
            places[name] = path, data_start + first, end - first
    return StoredTower(family, places) if places else None
