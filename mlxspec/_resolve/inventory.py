"""The models on this disk: in the Hub's cache, in LM Studio's folder, and those that mlxspec converted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._checkpoint import files, layout, pickled
from .._checkpoint.language_model import read_config
from .._errors import MlxspecError
from .._machine import cache_folder
from .._model.config import Config, text_config
from .._quantization import UNQUANTIZED
from . import catalogue, hub, lm_studio

HUB_CACHE = "Hub cache"
LM_STUDIO = "LM Studio"
CONVERTED = "mlxspec"
HEAD_WEIGHTS = [*pickled.PATTERNS, "medusa_lm_head.safetensors"]  # A published head may have these for shards.


@dataclass(frozen=True)
class Copy:
    name: str  # This is a Hub id or a path, as --model takes it.
    folder: Path
    store: str
    config: Config


def bits_of(config: Config) -> int | None:
    """Returns None for weights in another library's quantization, such as AWQ or FP8."""
    stored = config.get("quantization")
    if isinstance(stored, dict) and isinstance(stored.get("bits"), int):
        return stored["bits"]
    is_foreign = stored or config.get("quantization_config") or text_config(config).get("quantization_config")
    return None if is_foreign else UNQUANTIZED


def converted_folder(original: str, bits: int) -> Path:
    """Returns where mlxspec keeps its own conversion of a repository."""
    return cache_folder() / "models" / f"{original.rpartition('/')[2]}-{bits}bit"


def is_whole_model(folder: Path) -> bool:
    return files.is_complete(folder) and bool(layout.matching(layout.names_in(folder), ["tokenizer*", "vocab*"]))


def is_whole_drafter(folder: Path) -> bool:
    has_other_weights = bool(layout.matching(layout.names_in(folder), HEAD_WEIGHTS))
    return files.is_complete(folder) or (has_other_weights and (folder / "config.json").exists())


def _names() -> Iterator[tuple[str, str]]:
    """Yields each name with its store."""
    yield from ((str(folder), CONVERTED) for folder in sorted((cache_folder() / "models").glob("[!.]*/")))
    yield from ((name, HUB_CACHE) for name in hub.cached_names())
    yield from ((str(folder), LM_STUDIO) for folder in lm_studio.folders())


def copies(entry: catalogue.Entry | None = None) -> list[Copy]:
    """Returns every checkpoint that has a readable config, whole or not, or only those of one known model."""
    found = []
    for name, store in _names():
        if entry and catalogue.by_name(name) is not entry:
            continue
        with suppress(MlxspecError, OSError):
            if folder := hub.cached(name) if store == HUB_CACHE else Path(name):
                found.append(Copy(name, folder, store, read_config(folder, name)))
    return found


def usable_copies(entry: catalogue.Entry) -> list[Copy]:
    """Returns the whole MLX conversions and originals of a known model: at 4 bits, then wider, then narrower."""
    whole = [copy for copy in copies(entry) if bits_of(copy.config) and is_whole_model(copy.folder)]
    widths = (4, 5, 6, 8, 3, 2, UNQUANTIZED)
    return [copy for bits in widths for copy in whole if bits_of(copy.config) == bits]
