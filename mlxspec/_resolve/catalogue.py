"""Known models, with their short names, conversions and drafters, from models/catalogue.toml."""

import difflib
import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from .._errors import MlxspecError
from .._machine import data_folder
from .._model.config import Config, text_config
from .._quantization import BITS, UNQUANTIZED

FOLDER = data_folder("models")
# A conversion's name is its original's, followed by suffixes such as -4bit or -mlx-bf16.
_CONVERSION = r"(-(mlx|q?\d+-?bits?|q\d\w*|bf16|fp?16|fp8|[mn][xv]fp\d|dwq|awq|qat|optiq|oq\d\w*|text|mixed\w*))*"

Entry = dict[str, Any]


@cache
def _document() -> dict[str, Any]:
    return tomllib.loads((FOLDER / "catalogue.toml").read_text(encoding="utf-8"))


def entries() -> list[Entry]:
    return _document()["target"]


def suggested() -> list[str]:
    """Returns the short names of the models to offer a user who has none in mind, the larger and newer first."""
    return _document()["suggested"]


@dataclass(frozen=True)
class ShortName:
    """What a name such as qwen3.6-27b or qwen3.6-27b-8bit means."""

    entry: Entry
    bits: int | None = None  # Without a suffix, the width is ours to choose.


def short_name(entry: Entry) -> str:
    return entry.get("name") or re.sub(r"-(instruct|it)\b", "", _stem(entry["id"]))


def _spellings(entry: Entry) -> set[str]:
    return set(map(_squeezed, [short_name(entry), _stem(entry["id"]), *entry.get("aliases", [])]))


def _squeezed(name: str) -> str:
    return re.sub(r"[-_:]", "", name)


def by_short_name(name: object) -> ShortName | None:
    """Case and dashes do not count, so Ollama's gemma4:31b works too. A folder of the same name takes precedence."""
    if not isinstance(name, str) or os.path.exists(name):
        return None
    name = name.lower().removesuffix(":latest")
    suffix = re.search(r"-(\d\d?)bit$", name)
    stem = _squeezed(name[: suffix.start() if suffix else None])
    for entry in entries():
        if stem not in _spellings(entry):
            continue
        allowed = [entry["bits"]] if "bits" in entry else [*BITS, UNQUANTIZED]
        if suffix and int(suffix[1]) not in allowed:
            widths = ", ".join(f"-{bits}bit" for bits in allowed)
            raise MlxspecError(f"{short_name(entry)} cannot have {suffix[1]} bits. After it, use one of {widths}.")
        return ShortName(entry, int(suffix[1]) if suffix else entry.get("bits"))
    return None


def similar_short_names(name: str) -> list[str]:
    """Returns those that contain the name, or else the nearest."""
    typed = _squeezed(name.lower().removesuffix(":latest"))
    longer = [short_name(entry) for entry in entries() if typed in _squeezed(short_name(entry))]
    known = {spelling: short_name(entry) for entry in entries() for spelling in _spellings(entry)}
    nearest = (known[spelling] for spelling in difflib.get_close_matches(typed, known, n=5))
    return longer or list(dict.fromkeys(nearest))


def embedding_model(name: str) -> str:
    """Returns the repository of an embedding model's short name, and any other name as it is."""
    known = {_squeezed(_stem(repo)): repo for repo in _document()["embedding_models"]}
    return name if os.path.exists(name) else known.get(_squeezed(name.lower()), name)


def conversion(entry: Entry, bits: int) -> str | None:
    """Returns the repository of a published MLX conversion."""
    return entry.get("conversions", {}).get(str(bits))


def published(name: str) -> str:
    """Returns the repository of a short name's published conversion, and any other name as it is."""
    short = by_short_name(name)
    if short is None:
        return name
    repo = short.entry["id"] if short.bits == UNQUANTIZED else conversion(short.entry, short.bits or 4)
    if repo is None:
        raise MlxspecError(f"No published conversion of {name} is known. Give a Hub id or a folder.")
    return repo


def original(name: str) -> str:
    """Returns the original repository of a short name, and any other name as it is."""
    short = by_short_name(name)
    return short.entry["id"] if short else name


@cache
def _stem(name: str) -> str:
    unpinned = name if Path(name).is_absolute() else name.partition("@")[0]
    return Path(unpinned).name.lower().replace("_", "-").removeprefix("meta-")


def by_id(name: str) -> Entry | None:
    """Returns the entry whose original repository this is."""
    return next((entry for entry in entries() if entry["id"].lower() == name.lower()), None)


def by_name(name: str) -> Entry | None:
    """Returns the entry of which `name` is the original or a conversion, such as mlx-community/Qwen3.6-27B-4bit."""
    stem = _stem(name)
    for entry in entries():
        original = _stem(entry["id"])
        if stem.startswith(original) and re.fullmatch(_CONVERSION, stem.removeprefix(original)):
            return entry
    return None


def config(name: str) -> Config | None:
    """Returns a well-known model's sizes, from models/shapes.toml. A conversion's bit width is read from its name."""
    entry = by_name(name)
    if entry is None:
        return None
    suffix = re.fullmatch(r"(?:-mlx)?(?:-(\d)-?bit)?", _stem(name).removeprefix(_stem(entry["id"])))
    found = tomllib.loads((FOLDER / "shapes.toml").read_text(encoding="utf-8")).get(entry["id"])
    if not suffix or not found:
        return None
    text = found.get("text_config", found)
    if pattern := text.get("layer_types"):  # The file lists one period of the repeating layer types.
        text["layer_types"] = pattern * (text["num_hidden_layers"] // len(pattern))
    if suffix[1] is None:
        return found
    bits = int(suffix[1])
    return found | {"quantization": {"bits": bits, "group_size": 64}} if bits in BITS else None


def by_shape(config: Config) -> list[Entry]:
    """Returns the entries that a model could be. Releases of one size often share a shape."""
    facts = text_config(config) | {"model_type": config.get("model_type")}
    return [
        entry
        for entry in entries()
        if "shape" in entry and all(facts.get(key) == value for key, value in entry["shape"].items())
    ]


def shipped(name: str) -> str:
    """Returns the folder of the bundled head that `name` means, or `name` itself. A local folder takes precedence."""
    if not Path(name).exists() and (FOLDER / name / "config.json").is_file():
        return str(FOLDER / name)
    return name


def origin(name: str, folder: Path | None) -> str | None:
    """Returns the repository that a conversion was made from, by its name or by its model card."""
    if entry := by_name(name):
        return entry["id"]
    return _base_model(folder / "README.md") if folder else None


def of_model(name: str, folder: Path | None) -> Entry | None:
    """Returns the entry whose drafters suit a model: that of its name, or of what it was made from."""
    return by_name(origin(name, folder) or name)


def _base_model(card: Path) -> str | None:
    """Returns the Hub id that a model card gives as its first `base_model`. The card is only a hint, and may be bad."""
    content = ""
    with suppress(OSError):
        content = card.read_text(encoding="utf-8-sig", errors="replace")
    metadata = re.match(r"\s*---\s*\n(.*?)\n---", content, re.DOTALL)
    if not metadata or "base_model" not in metadata[1]:
        return None
    import yaml

    try:
        base = yaml.safe_load(metadata[1]).get("base_model")
    except (yaml.YAMLError, ValueError, TypeError, AttributeError, RecursionError):
        return None
    if isinstance(base, list) and base:
        base = base[0]
    # The id goes into a command that the user is told to run, so it must be nothing but an id.
    return base if isinstance(base, str) and re.fullmatch(r"[\w.-]+/[\w.-]+", base) else None
