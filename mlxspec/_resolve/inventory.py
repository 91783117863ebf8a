"""The models on this disk: in the Hub's cache, in LM Studio's folder, and those that mlxspec converted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .._checkpoint import files, layout, model_types, pickled
from .._drafters import kinds
from .._errors import MlxspecError
from .._machine import cache_folder
from .._model.config import Config, text_config
from .._quantization import BITS, UNQUANTIZED
from . import catalogue, conversions, hub_cache, lm_studio

HUB_CACHE = "Hub cache"
LM_STUDIO = "LM Studio"
CONVERTED = "mlxspec"
OWN_FOLDER = "your folder"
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


def added_head_path(name: str) -> Path:
    """Returns where `add-head` puts the head. The Hub's cache and LM Studio's folders are not ours to write in."""
    name = hub_cache.known_as(name)
    if Path(name).is_absolute() or hub_cache.is_local(name):  # A conversion may be still to come.
        folder = Path(name).expanduser()
        if not lm_studio.owns(folder):
            return folder / layout.SIDE_FILE
        name = "/".join(["lm-studio", *folder.absolute().parts[-2:]])
    return cache_folder() / "heads" / name.replace("/", "--") / layout.SIDE_FILE


def added_tower_path(origin: str) -> Path:
    """All the conversions of one original share the tower that was fetched for any of them."""
    return cache_folder() / "towers" / origin.replace("/", "--") / layout.TOWER_FILE


def is_whole_model(folder: Path) -> bool:
    return files.is_complete(folder) and bool(layout.matching(layout.names_in(folder), ["tokenizer*", "vocab*"]))


def is_whole_drafter(folder: Path) -> bool:
    has_other_weights = bool(layout.matching(layout.names_in(folder), HEAD_WEIGHTS))
    return files.is_complete(folder) or (has_other_weights and (folder / "config.json").exists())


def is_head(copy: Copy) -> bool:
    """Some heads have a config that looks like a model's, and only the catalogue tells."""
    listed = (drafter["id"] for entry in catalogue.entries() for drafter in entry["drafters"])
    return bool(kinds.kind_of(copy.config)) or (copy.name in listed and not catalogue.by_name(copy.name))


def is_embedder(folder: Path) -> bool:
    """Qwen3's embedding models have a chat model's config, so only this file tells."""
    return (folder / layout.MODULES).exists()


def is_model(copy: Copy) -> bool:
    """Whether it is whole, and a language model that runs here."""
    is_other_kind = is_head(copy) or is_embedder(copy.folder)
    return not is_other_kind and model_types.is_runnable(copy.config) and is_whole_model(copy.folder)


def brief_name(name: str) -> str:
    """Our own conversions go by their short names, which are easier to read than their paths."""
    entry = catalogue.by_name(name)
    for bits in BITS:
        if entry and Path(name) == converted_folder(entry["id"], bits):
            return f"{catalogue.short_name(entry)}-{bits}bit"
    return name


def names() -> Iterator[tuple[str, str]]:
    """Yields each name with its store."""
    yield from ((str(folder), CONVERTED) for folder in sorted((cache_folder() / "models").glob("[!.]*/")))
    yield from ((name, HUB_CACHE) for name in hub_cache.cached_names())
    yield from ((str(folder), LM_STUDIO) for folder in lm_studio.folders())
    yield from ((str(folder), OWN_FOLDER) for folder in conversions.folders() if not _is_in_a_store(folder))


def _is_in_a_store(folder: Path) -> bool:
    return lm_studio.owns(folder) or folder.parent == cache_folder() / "models"


def copies(entry: catalogue.Entry | None = None) -> list[Copy]:
    """Returns every checkpoint that has a readable config, whole or not, or only those of one known model."""
    found = []
    for name, store in names():
        if entry and catalogue.by_name(name) is not entry:
            continue
        with suppress(MlxspecError, OSError):
            if folder := hub_cache.cached(name) if store == HUB_CACHE else Path(name):
                found.append(Copy(name, folder, store, files.read_config(folder, name)))
    return found


def is_known(copy: Copy, entry: catalogue.Entry) -> bool:
    """Whether it is the original, one of the catalogue's conversions, or our own. Anyone may publish under a name."""
    repo = copy.name if copy.store == HUB_CACHE else "/".join(copy.folder.parts[-2:])
    known = [entry["id"], *entry.get("conversions", {}).values()]
    return copy.store == CONVERTED or repo.lower() in map(str.lower, known)


def _whole_copies(entry: catalogue.Entry) -> list[Copy]:
    whole = [copy for copy in copies(entry) if bits_of(copy.config) and is_whole_model(copy.folder)]
    widths = (4, 5, 6, 8, 3, 2, UNQUANTIZED)
    return [copy for bits in widths for copy in whole if bits_of(copy.config) == bits]


def usable_copies(entry: catalogue.Entry) -> list[Copy]:
    """Returns the whole copies of a known model that may be used unasked: at 4 bits, then wider, then narrower."""
    return [copy for copy in _whole_copies(entry) if is_known(copy, entry)]


def namesakes(entry: catalogue.Entry) -> list[Copy]:
    """Returns the others. They may be fine-tunes, so they are only ever suggested."""
    return [copy for copy in _whole_copies(entry) if not is_known(copy, entry)]
