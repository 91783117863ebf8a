"""The drafters that exist for a model: its own head, the catalogue's, and those already on disk."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..._checkpoint import files
from ..._drafters.heads.layers import flat_config
from ..._drafters.mtp import files as mtp_files
from ..._drafters.registry import format_of
from ..._errors import MlxspecError
from ..._model.config import Config, text_config
from .. import catalogue, hub, inventory

MAX_NEIGHBOURS = 200  # This many folders beside the model are looked at.
ON_THE_HUB = "on the Hub"


@dataclass(frozen=True)
class Option:
    method: str
    id: str | None  # The value for --draft-model, or None if the drafter needs none.
    where: str
    size: int | None = None  # The bytes of its stored weights, if they are known.
    config: Config | None = None  # Its flattened config, if it is on disk.
    needs_add_head: bool = False
    outranked: bool = False  # The catalogue expects less of it than of the head that the target's makers trained.

    @property
    def is_at_hand(self) -> bool:
        return self.where != ON_THE_HUB and not self.needs_add_head


LOOKUP = Option("ngram", None, "needs no weights, and joins any other")


def _size(folder: Path) -> int | None:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) or None


def _on_disk(method: str, name: str, where: str, folder: Path) -> Option:
    config = flat_config(text_config(files.read_json(folder / "config.json")))
    return Option(method, name, where, _size(folder), config)


def has_own_head(name: str, folder: Path, config: Config) -> bool:
    """One that cannot be read counts as lost, since `add-head` replaces it."""
    with suppress(MlxspecError):
        return mtp_files.find(folder, name, config) is not None
    return False


def _listed(drafter: dict[str, Any]) -> Option:
    name = drafter["id"]
    method = drafter["method"]
    if (shipped := catalogue.shipped(name)) != name:
        return _on_disk(method, name, "comes with mlxspec", Path(shipped))
    with suppress(MlxspecError):
        if (entry := catalogue.by_name(name)) and (copies := inventory.usable_copies(entry)):
            return _on_disk(method, copies[0].name, "on disk", copies[0].folder)
        if (folder := hub.cached(name)) and inventory.is_whole_drafter(folder):
            return _on_disk(method, name, "on disk", folder)
    return Option(method, name, ON_THE_HUB, int(drafter["gb"] * 1e9) if "gb" in drafter else None)


def _neighbour(folder: Path, target: Config, target_bytes: int) -> Option | None:
    config = files.read_json(folder / "config.json")
    size = _size(folder)
    if not size:
        return None
    if head_format := format_of(config):
        own = flat_config(config)
        width = own.get("backbone_hidden_size") or own.get("target_hidden_size") or own.get("hidden_size")
        if width == target.get("hidden_size"):
            return _on_disk(head_format.name, str(folder), "on disk; its shape fits", folder)
    elif text_config(config).get("vocab_size") == target.get("vocab_size") and size < target_bytes / 3:
        return _on_disk("draft-model", str(folder), "on disk; its vocabulary's size fits", folder)
    return None


def _neighbours(folder: Path, target: Config, target_bytes: int) -> list[Option]:
    found = []
    for other in sorted(folder.absolute().parent.iterdir())[:MAX_NEIGHBOURS]:
        with suppress(MlxspecError, OSError, LookupError, TypeError, AttributeError):
            if (other / "config.json").is_file() and (option := _neighbour(other, target, target_bytes)):
                found.append(option)
    return found


def known(
    name: str, folder: Path | None, config: Config, has_head: bool, nearby: Sequence[Option] = ()
) -> list[Option]:
    """The model's own head and the catalogue's drafters, with any that lie `nearby`, the fastest first."""
    entry = catalogue.by_name(catalogue.origin(name, folder) or name)
    found = []
    if has_head:
        found.append(Option("mtp", None, "in the checkpoint"))
    elif mtp_files.declares_head(config):
        found.append(Option("mtp", None, "needs `mlxspec add-head`", needs_add_head=True))
    ranking: list[str] = []
    if entry:
        for drafter in entry["drafters"]:
            if drafter["id"] != entry["id"]:
                outranked = "mtp" in ranking or "assistant" in ranking
                found.append(replace(_listed(drafter), outranked=outranked))
            ranking.append(drafter["method"])

    def preference(option: Option) -> tuple[bool, int, bool]:
        """Heads cost least, and the catalogue ranks their kinds. Within a kind, what is here needs no download."""
        rank = ranking.index(option.method) if option.method in ranking else len(ranking)
        return option.method == "draft-model", rank, option.where == ON_THE_HUB

    return sorted([*found, *nearby], key=preference)


def at_hand_first(options: list[Option]) -> list[Option]:
    """A head that is here saves a download. A draft model is too much slower to be taken for that reason."""
    return sorted(options, key=lambda option: not option.is_at_hand or option.method == "draft-model")


def find(name: str, folder: Path | None, config: Config, target_bytes: int) -> list[Option]:
    """Every drafter, in order of preference. `target_bytes` is the target's size at the fewest bits worth using."""
    if folder and files.is_complete(folder):
        has_head = has_own_head(name, folder, config)
    else:  # Without the weights to look at, a conversion is taken to have dropped its head, as most do.
        is_whole = "quantization" not in config or mtp_files.added_head_path(name).exists()
        has_head = mtp_files.declares_head(config) and is_whole
    nearby = _neighbours(folder, text_config(config), target_bytes) if folder and Path(name).exists() else []
    return [*known(name, folder, config, has_head, nearby), LOOKUP]
