"""Turns a path or a Hub id into a folder. A download is sized first, so that the user can be asked before it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .._checkpoint import files, layout
from .._drafters.block import kinds as block_kinds
from .._drafters.mtp import files as mtp_files
from .._drafters.mtp import layout as mtp_layout
from .._drafters.registry import format_of
from .._errors import MlxspecError
from .._model.config import Config
from . import drafters, hub, hub_cache, inventory

CONFIGS = ["config.json", "peagle_config.json"]


@dataclass(frozen=True)
class Step:
    what: str
    download_bytes: int
    take: Callable[[], None]


@dataclass(frozen=True)
class Supply:
    """A checkpoint, which is whole in `folder` once its steps have been taken."""

    name: str
    folder: Path
    config: Config
    stored_bytes: int = 0
    has_head: bool = False
    steps: tuple[Step, ...] = ()

    def get(self) -> Path:
        for step in self.steps:
            step.take()
        return self.folder


def find(name: str, with_code: bool = False, method: str | None = None) -> Supply:
    """`method` is given for a drafter. The Hub is not asked about what is whole in the cache."""
    if hub_cache.is_local(name):
        return on_disk(hub_cache.known_as(name), hub_cache.local_folder(name))
    folder = hub_cache.cached(name)
    is_whole = inventory.is_whole_drafter if method else inventory.is_whole_model
    if folder and is_whole(folder) and not _lacks_extras(name, folder, with_code):
        return on_disk(name, folder)
    try:
        listing = hub.listing(name)
    except MlxspecError:
        # Like mlx-lm, this makes do with the cache. For the method mtp, only the head's shards were ever fetched.
        if folder and (inventory.is_whole_drafter(folder) or method == "mtp"):
            return on_disk(name, folder)
        raise
    return _on_the_hub(listing, with_code, method)


def on_disk(name: str, folder: Path) -> Supply:
    config = files.read_config(folder, name)
    size = sum(path.stat().st_size for path in files.weight_files(folder) if path.exists())
    return Supply(name, folder, config, size, files.is_complete(folder) and drafters.has_own_head(folder, config))


def _lacks_extras(name: str, folder: Path, with_code: bool) -> bool:
    """Other tools leave out side files, and we leave out code until it is trusted."""
    published = hub.file_names(name, folder)
    extras = layout.side_files(published) + layout.matching(
        published, [*layout.TOWER_FILES, *(layout.CODE if with_code else [])]
    )
    return not all((folder / file).exists() for file in extras)


def _on_the_hub(listing: hub.Listing, with_code: bool, method: str | None) -> Supply:
    small = listing.small_files(with_code)
    unfetched = {file for file in small if not (listing.folder / file).exists()}
    folder = listing.preview(CONFIGS if method else [*CONFIGS, "README.md", layout.MODULES])
    is_only_a_side_file = method is not None and "config.json" not in listing.sizes
    config = {} if is_only_a_side_file else files.read_config(folder, listing.name)
    if weights := _head_files(listing, config, method):
        small = layout.matching(small, CONFIGS)
    elif not (weights := listing.weight_files()):
        raise MlxspecError(f"{listing.name} has no safetensors weights. Use a safetensors copy of the model.")

    def take() -> None:
        listing.download(small)
        listing.download_weights(weights)
        listing.use_offline()

    size = sum(listing.sizes[file] for file in unfetched.intersection(small)) + listing.missing_bytes(weights)
    has_head = mtp_layout.declares_head(config) and _publishes_head(listing, config)
    stored_bytes = sum(listing.sizes[file] for file in weights)
    return Supply(listing.name, folder, config, stored_bytes, has_head, (Step(f"Download {listing.name}", size, take),))


def _publishes_head(listing: hub.Listing, config: Config) -> bool:
    """Without an index to go by, an original is taken to have its head, and a conversion to have dropped it."""
    if layout.side_files(listing.sizes) or inventory.added_head_path(listing.repo).exists():
        return True
    if weight_map := listing.weight_map():
        return any(map(mtp_layout.is_head_tensor(config), weight_map))
    return "quantization" not in config


def _head_files(listing: hub.Listing, config: Config, method: str | None) -> list[str]:
    """Returns the files with a head's weights, if only a head is wanted. Its repository may hold much more."""
    if block_kinds.kind_of(config, []):
        block_kinds.require_supported(config, [], listing.name)
    is_pickled_eagle = config.get("num_hidden_layers") == 1 and not listing.weight_files()
    if format_of(config) or is_pickled_eagle:
        return listing.weight_files() or layout.matching(listing.sizes, inventory.HEAD_WEIGHTS)
    if method != "mtp" or not mtp_layout.declares_head(config):
        return []
    is_head = mtp_layout.is_head_tensor(config)
    weight_map = listing.weight_map()
    if not any(map(is_head, weight_map)):
        return []
    # The head is inside a whole model, whose final norm tells whether it is the target's own.
    shards = {shard for key, shard in weight_map.items() if is_head(key) or mtp_files.FINAL_NORM.fullmatch(key)}
    # The shape of any one convolution tells whether a Qwen checkpoint is an original.
    convolutions = sorted(shard for key, shard in weight_map.items() if key.endswith("conv1d.weight"))
    if shards.isdisjoint(convolutions):
        shards.update(convolutions[:1])
    return sorted(shards)
