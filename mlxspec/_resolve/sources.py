"""Ways to get a checkpoint onto this disk. Each is sized first, so that the user can be asked before it starts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub.utils import tqdm

from .._checkpoint import layout
from .._checkpoint.language_model import read_config
from .._drafters.mtp import files as mtp_files
from .._errors import MlxspecError, log, silenced
from .._model.config import Config
from .._progress import Progress
from .._quantization import UNQUANTIZED, Quantization
from . import catalogue, fetch, hub, inventory, remote
from .convert.add_head import add_head, fetched_tensors
from .convert.convert import convert
from .fit import drafters
from .fit.candidate import GROUP_SIZE


@dataclass(frozen=True)
class Step:
    what: str
    download_bytes: int
    take: Callable[[], None]


@dataclass(frozen=True)
class Source:
    """A checkpoint, which is whole in `folder` once its steps have been taken."""

    name: str
    folder: Path
    config: Config
    has_head: bool = False
    steps: tuple[Step, ...] = ()


@contextmanager
def _bar(label: str) -> Iterator[Progress]:
    """Looks like the bar of a download, and likewise shows only on a terminal."""
    with tqdm(desc=label, unit="B", unit_scale=True, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


def on_disk(name: str, folder: Path) -> Source:
    config = read_config(folder, name)
    return Source(name, folder, config, drafters.has_own_head(str(folder), folder, config))


def _download(listing: hub.Listing, small: list[str], weights: list[str], size: int) -> Step:
    def take() -> None:
        listing.download(small)
        listing.download_weights(weights)
        listing.use_offline()

    return Step(f"Download {listing.name}", size, take)


def _model_on_the_hub(name: str, with_code: bool) -> Source:
    listing = hub.listing(name)
    small = listing.small_files(with_code)
    size = listing.missing_bytes(small)
    config = read_config(listing.preview(["config.json", "README.md"]), name)
    weights = listing.weight_files()
    if not weights:
        raise MlxspecError(f"{name} has no safetensors weights. Use a safetensors copy of the model.")
    has_head = mtp_files.declares_head(config) and _publishes_head(listing, config)
    step = _download(listing, small, weights, size + listing.missing_bytes(weights))
    return Source(name, listing.folder, config, has_head, (step,))


def _publishes_head(listing: hub.Listing, config: Config) -> bool:
    """Without an index to go by, an original is taken to have its head, and a conversion to have dropped it."""
    if layout.side_files(listing.sizes) or mtp_files.added_head_path(listing.repo).exists():
        return True
    if weight_map := listing.weight_map():
        return any(map(mtp_files.is_head_tensor(config), weight_map))
    return "quantization" not in config


def model(name: str, with_code: bool = False) -> Source:
    """Returns the model that a folder or a Hub id holds. The Hub is not asked about one that is whole in the cache."""
    if hub.is_local(name):
        return on_disk(name, hub.fetch(name))
    folder = hub.cached(name)
    if folder and inventory.is_whole_model(folder):
        source = on_disk(name, folder)
        code = source.config.get("model_file")
        if not (with_code and code) or (folder / code).exists():
            return source
    return _model_on_the_hub(name, with_code)


def _quantized(original: Source, entry: catalogue.Entry, bits: int) -> Source:
    quantization = Quantization(GROUP_SIZE, bits)
    folder = inventory.converted_folder(entry["id"], bits)

    def take() -> None:
        log.info(f"Quantizing {entry['id']}.")
        # The original stays in the cache, so the notices of what a conversion leaves out do not apply.
        with _bar(folder.name) as progress, silenced():
            convert(str(original.folder), folder, quantization, None, None, False, progress)

    step = Step(f"Quantize {entry['id']} to {bits} bits, into {folder}", 0, take)
    config = original.config | {"quantization": vars(quantization)}
    return replace(original, folder=folder, config=config, steps=(*original.steps, step))


def _at_width(entry: catalogue.Entry, bits: int, original: inventory.Copy | None) -> Source:
    """An original on disk needs no download, and a published conversion needs a much smaller one."""
    if original:
        return _quantized(on_disk(original.name, original.folder), entry, bits)
    if published := catalogue.conversion(entry, bits):
        try:
            return model(published)
        except MlxspecError as error:
            if not hub.is_not_found(error):
                raise
            log.warning(f"The Hub does not have {published}, so the original is needed.")
    source = model(entry["id"])
    return source if bits == UNQUANTIZED else _quantized(source, entry, bits)


def versions(short: catalogue.ShortName, widths: list[int]) -> Iterator[Source]:
    """Yields a known model's conversions on disk, and then one at each of `widths`; or only the width in its name."""
    copies = inventory.usable_copies(short.entry)
    original = next((copy for copy in copies if inventory.bits_of(copy.config) == UNQUANTIZED), None)
    seen = set()
    for copy in copies:
        bits = inventory.bits_of(copy.config)
        if bits == short.bits or (short.bits is None and bits != UNQUANTIZED):
            seen.add(bits)
            yield on_disk(short.entry["id"] if copy.store == inventory.CONVERTED else copy.name, copy.folder)
    for bits in [short.bits] if short.bits else widths:
        if bits not in seen:
            yield _at_width(short.entry, bits, original)


def drafter(name: str, method: str, with_code: bool = False) -> Source:
    """Returns whatever `--draft-model` names on the Hub or by a short name."""
    if short := catalogue.by_short_name(name):
        return next(versions(short, [4]))
    folder = hub.cached(name)
    if folder and inventory.is_whole_drafter(folder):
        return Source(name, folder, read_config(folder, name))
    listing = hub.listing(name)
    configs = layout.matching(listing.sizes, fetch.CONFIGS)
    size = listing.missing_bytes(configs)
    config = read_config(listing.preview(configs), name)
    small, weights = fetch.wanted_files(listing, method, with_code)
    step = _download(listing, small, weights, size + listing.missing_bytes(small + weights))
    return Source(name, listing.folder, config, steps=(step,))


def lost_head(target: Source) -> Step:
    """Returns the step that gives a conversion back its MTP head."""
    origin = catalogue.origin(target.name, target.folder)
    if origin is None or origin == hub.split(target.name)[0]:
        raise MlxspecError(f"{target.name} has lost its MTP head. `mlxspec add-head --hf-path ORIGINAL` fetches it.")
    cached = hub.cached(origin)
    is_here = cached is not None and inventory.is_whole_model(cached)

    def take() -> None:
        with _bar(f"MTP head of {origin}") as progress, silenced():
            add_head(str(target.folder), str(cached) if is_here else origin, None, progress)

    if is_here:
        return Step(f"Copy the MTP head from {origin}, in the cache", 0, take)
    size = remote.download_bytes(origin, fetched_tensors(target.config))
    return Step(f"Download only the MTP head of {origin}", size, take)
