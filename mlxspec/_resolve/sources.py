"""Where a known model comes from at each width, and how a conversion gets its head back."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub.utils import tqdm
from rich.filesize import decimal

from .._checkpoint import files
from .._errors import MlxspecError, log, silenced
from .._model.config import Config
from .._progress import Progress
from .._quantization import UNQUANTIZED, Quantization
from . import catalogue, hub, hub_cache, inventory, remote
from .convert import embedding
from .convert.add_head import add_head, fetched_tensors
from .convert.convert import convert
from .fit.fit import GROUP_SIZE
from .supply import Step, Supply, find, on_disk


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Looks like the bar of a download, and likewise shows only on a terminal."""
    with tqdm(desc=label, unit="B", unit_scale=True, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show


def converted_config(
    config: Config, quantization: Quantization, entry: catalogue.Entry | None, original: Path | None = None
) -> Config:
    """Returns what `convert` makes of a config. The original's weights decide, or the catalogue if they are absent."""
    if entry:
        copies = inventory.usable_copies(entry)
        original = next((copy.folder for copy in copies if inventory.bits_of(copy.config) == UNQUANTIZED), None)
    if original and files.is_complete(original):
        is_blurred = embedding.blurs_markers(original, quantization)
    else:
        is_blurred = entry is not None and quantization.bits <= entry.get("blurred_bits", 0)
    config = {"quantization": vars(quantization)} | config
    return embedding.widened(config, quantization) if is_blurred else config


def _is_spoiled(copy: inventory.Copy, entry: catalogue.Entry) -> bool:
    """Whether it is a conversion of ours whose embedding has fewer bits than `convert` now gives it."""
    bits = inventory.bits_of(copy.config)
    if copy.store != inventory.CONVERTED or bits is None or bits == UNQUANTIZED:
        return False
    return converted_config(copy.config, Quantization(GROUP_SIZE, bits), entry) != copy.config


def _quantized(original: Supply, entry: catalogue.Entry, bits: int) -> Supply:
    quantization = Quantization(GROUP_SIZE, bits)
    folder = inventory.converted_folder(entry["id"], bits)
    replaces = any(copy.folder == folder and _is_spoiled(copy, entry) for copy in inventory.copies(entry))
    if replaces:
        log.info(
            f"{folder} has too few bits in its embedding, which can garble replies, so it is to be made again. "
            "To run it as it is, name that folder."
        )

    def take() -> None:
        log.info(f"Quantizing {entry['id']}.")
        destination = folder.with_name(f".{folder.name}.new") if replaces else folder
        if replaces:
            shutil.rmtree(destination, ignore_errors=True)  # A run that was killed may have left it.
        # The original stays in the cache, so the notices of what a conversion leaves out do not apply.
        with progress_bar(folder.name) as progress, silenced():
            convert(str(original.folder), destination, quantization, None, None, False, progress)
        if replaces:
            shutil.rmtree(folder)
            destination.rename(folder)
        if original.folder.is_relative_to(hub_cache.root()):
            size = decimal(original.stored_bytes)
            log.info(f"The original is no longer needed. To free its {size}: mlxspec rm {original.name}")

    step = Step(f"Quantize {entry['id']} to {bits} bits, into {folder}", 0, take)
    config = converted_config(original.config, quantization, entry)
    return replace(original, folder=folder, config=config, steps=(*original.steps, step))


@dataclass(frozen=True)
class Version:
    """A known model at one width, and what that is taken or made from."""

    bits: int
    name: str
    folder: Path | None = None  # This is None if it is not on disk.


def versions(short: catalogue.ShortName, widths: list[int]) -> list[Version]:
    """Returns a known model's conversions on disk, and then one at each of `widths`; or only the width in its name.

    An original on disk needs no download, and a published conversion needs a much smaller one. No network is used.
    """
    entry = short.entry
    here: dict[int, Version] = {}
    for copy in inventory.usable_copies(entry):
        bits = inventory.bits_of(copy.config) or UNQUANTIZED
        name = entry["id"] if copy.store == inventory.CONVERTED else copy.name
        if not _is_spoiled(copy, entry):
            here.setdefault(bits, Version(bits, name, copy.folder))

    def at(bits: int) -> Version:
        if source := here.get(bits) or here.get(UNQUANTIZED):
            return replace(source, bits=bits)
        return Version(bits, catalogue.conversion(entry, bits) or entry["id"])

    wanted = [short.bits] if short.bits else [*(bits for bits in here if bits != UNQUANTIZED), *widths]
    return [at(bits) for bits in dict.fromkeys(wanted)]


def of_version(entry: catalogue.Entry, version: Version) -> Supply:
    try:
        supply = on_disk(version.name, version.folder) if version.folder else find(version.name)
    except MlxspecError as error:
        if version.name == entry["id"] or not hub.is_not_found(error):
            raise
        log.warning(f"The Hub does not have {version.name}, so the original is needed.")
        supply = find(entry["id"])
    is_original = inventory.bits_of(supply.config) in (None, UNQUANTIZED)
    return _quantized(supply, entry, version.bits) if is_original and version.bits != UNQUANTIZED else supply


def drafter(name: str, method: str, with_code: bool = False) -> Supply:
    """Returns whatever `--draft-model` names on the Hub or by a short name."""
    if short := catalogue.by_short_name(name):
        return of_version(short.entry, versions(short, [4])[0])
    return find(name, with_code, method)


def head_origin(target: Supply) -> str | None:
    """Returns the repository that a conversion's lost MTP head can be fetched from."""
    origin = catalogue.origin(target.name, target.folder)
    return None if origin == hub_cache.split(target.name)[0] else origin


def lost_head(target: Supply, origin: str) -> Step:
    """Returns the step that gives a conversion back its MTP head."""
    cached = hub_cache.cached(origin)
    is_here = cached is not None and inventory.is_whole_model(cached)

    def take() -> None:
        with progress_bar(f"MTP head of {origin}") as progress, silenced():
            add_head(str(target.folder), str(cached) if is_here else origin, None, progress)

    if is_here:
        return Step(f"Copy the MTP head from {origin}, in the cache", 0, take)
    size = remote.download_bytes(origin, fetched_tensors(target.config))
    return Step(f"Download only the MTP head of {origin}", size, take)
