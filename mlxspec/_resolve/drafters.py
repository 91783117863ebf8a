"""The drafters that are known for a model, in the order in which they are chosen. `plan` and `list` read it too."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._checkpoint import files
from .._drafters import trained
from .._drafters.mtp import layout as mtp_layout
from .._errors import MlxspecError
from .._model.config import Config, flat_config, text_config
from . import catalogue, hub_cache, inventory

ON_THE_HUB = "on the Hub"


@dataclass(frozen=True)
class KnownDrafter:
    method: str
    id: str | None  # The value for --draft-model, or None if the drafter needs none.
    where: str
    size: int | None = None  # The bytes of its stored weights, if they are known.
    config: Config | None = None  # Its flattened config, if it is on disk.
    needs_add_head: bool = False
    is_tuned: bool = False  # A difference for this target is applied to it.
    outranked: bool = False  # The catalogue expects less of it than of the head that the target's makers trained.

    @property
    def is_at_hand(self) -> bool:
        return self.where != ON_THE_HUB and not self.needs_add_head


LOOKUP = KnownDrafter("ngram", None, "needs no weights, and joins any other")
OWN_HEAD = KnownDrafter("mtp", None, "in the checkpoint")
LOST_HEAD = KnownDrafter("mtp", None, "needs `mlxspec add-head`", needs_add_head=True)


def on_disk(method: str, name: str, folder: Path, where: str = "on disk") -> KnownDrafter:
    config = flat_config(text_config(files.read_config(folder, name)))
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return KnownDrafter(method, name, where, size or None, config)


def has_own_head(folder: Path, config: Config) -> bool:
    """One that cannot be read counts too, so that loading says what is wrong with it."""
    try:
        return mtp_layout.has_head(folder, config, inventory.added_head_path(str(folder)))
    except MlxspecError:
        return True


def _listed(drafter: dict[str, Any]) -> KnownDrafter:
    name = drafter["id"]
    method = drafter["method"]
    if (shipped := catalogue.shipped(name)) != name:
        return on_disk(method, name, Path(shipped), "comes with mlxspec")
    with suppress(MlxspecError):
        if (entry := catalogue.by_name(name)) and (copies := inventory.usable_copies(entry)):
            is_tuned = "tuned_bits" in drafter and drafter["tuned_bits"] == inventory.bits_of(copies[0].config)
            return replace(on_disk(method, copies[0].name, copies[0].folder), is_tuned=is_tuned)
        if (folder := hub_cache.cached(name)) and inventory.is_whole_drafter(folder):
            return on_disk(method, name, folder)
    return KnownDrafter(method, name, ON_THE_HUB, int(drafter["gb"] * 1e9) if "gb" in drafter else None)


def _trained(note: trained.Note) -> KnownDrafter:
    """A tuned drafter has the size of its base. A model's own head has no folder to tell that by."""
    known = KnownDrafter(note.method, str(note.output), "tuned here" if note.base else "trained here")
    with suppress(MlxspecError):  # If its files are damaged, loading it says so.
        sized = on_disk(note.method, str(note.output), note.base or note.output, known.where)
        if note.method != "mtp" or str((sized.config or {}).get("model_type")).endswith("_mtp"):
            return sized
    return known


def ranked(name: str, folder: Path | None, config: Config, has_head: bool) -> list[KnownDrafter]:
    """Returns the drafters for a model, the preferred first.

    What its user has tuned comes before its own head and the catalogue's drafters. A head that was trained from
    nothing has seen far less text than those, and comes after them.
    """
    found = []
    if has_head:
        found.append(OWN_HEAD)
    elif mtp_layout.declares_head(config):
        found.append(LOST_HEAD)
    methods: list[str] = []
    if entry := catalogue.of_model(name, folder):
        for drafter in entry["drafters"]:
            if drafter["id"] != entry["id"]:
                found.append(replace(_listed(drafter), outranked="mtp" in methods or "assistant" in methods))
            methods.append(drafter["method"])

    def preference(drafter: KnownDrafter) -> tuple[bool, bool, int]:
        """Heads cost least. One that is here saves a download, and otherwise the catalogue ranks their kinds."""
        rank = methods.index(drafter.method) if drafter.method in methods else len(methods)
        return drafter.method == "draft-model", not drafter.is_at_hand, rank

    notes = trained.made_for(folder)
    tuned = [replace(_trained(note), is_tuned=True) for note in notes if note.base]
    return tuned + sorted(found, key=preference) + [_trained(note) for note in notes if not note.base]
