"""`mlxspec list`: each model on disk, with its drafter or the command that gets one."""

import shlex
from pathlib import Path
from typing import Any

from .._checkpoint import layout
from .._drafters import trained
from .._drafters.mtp import layout as mtp_layout
from .._errors import silenced
from .._quantization import UNQUANTIZED
from .._vision import layout as tower_layout
from . import catalogue, drafters, inventory, lm_studio
from .inventory import Copy, brief_name

VERSION = 1


def size(folder: Path) -> int:
    paths = (folder / name for name in layout.names_in(folder))
    return sum(path.stat().st_size for path in paths if path.is_file())


def _command(*words: str) -> str:
    return shlex.join(["mlxspec", *words])


def _drafter(copy: Copy) -> dict[str, Any]:
    """Returns the drafter that `run` would take. It has a command if it is still to be got."""
    has_head = drafters.has_own_head(copy.folder, copy.config)
    ranked = drafters.ranked(copy.name, copy.folder, copy.config, has_head)
    if not ranked:
        return {"method": "mtp", "id": None, "command": _command("train", "--model", brief_name(copy.name))}
    best = ranked[0]
    command = None
    if best.needs_add_head and catalogue.origin(copy.name, copy.folder) in (None, copy.name):
        command = _command("add-head", "--model", copy.name, "--hf-path", "ORIGINAL")
    elif not best.is_at_hand:
        command = _command("run", brief_name(copy.name))
    row = {"method": best.method, "id": best.id and brief_name(best.id), "command": command}
    return row | {"tuned": True} if best.is_tuned else row


def _trained(note: trained.Note) -> dict[str, Any]:
    return {
        "path": str(note.output),
        "method": note.method,
        "tuned": note.base is not None,
        "target": brief_name(str(note.target)),
        "bytes": size(note.output),
    }


def _row(copy: Copy) -> dict[str, Any]:
    entry = catalogue.by_name(copy.name)
    return {
        "name": brief_name(copy.name),
        "short_name": catalogue.short_name(entry) if entry and inventory.is_known(copy, entry) else None,
        "store": copy.store,
        "path": str(copy.folder),
        "bytes": size(copy.folder),
        "bits": inventory.bits_of(copy.config),
    }


def _can_see(copy: Copy) -> bool:
    """`run` fetches a tower that a conversion has lost."""
    can_fetch = tower_layout.is_of_a_family(copy.config) and catalogue.origin(copy.name, copy.folder)
    return bool(can_fetch) or tower_layout.has_tower(copy.folder, copy.config)


def _replaces(copy: Copy, original: Copy) -> bool:
    """Whether it is a conversion of `original` that has all it needs of that."""
    bits = inventory.bits_of(copy.config)
    if bits in (None, UNQUANTIZED) or catalogue.origin(copy.name, copy.folder) != original.name:
        return False
    entry = catalogue.by_id(original.name)
    if copy.store != inventory.OWN_FOLDER and not (entry and inventory.is_known(copy, entry)):
        return False
    has_wide_embedding = any(isinstance(setting, dict) for setting in copy.config["quantization"].values())
    if entry and bits <= entry.get("blurred_bits", 0) and not has_wide_embedding:  # `run` will make it again.
        return False
    lacks_head = mtp_layout.declares_head(copy.config) and not drafters.has_own_head(copy.folder, copy.config)
    has_towers = [tower_layout.has_tower(each.folder, each.config) for each in (copy, original)]
    return not lacks_head and has_towers[0] >= has_towers[1]


def _model_row(copy: Copy, models: list[Copy]) -> dict[str, Any]:
    is_original = copy.store == inventory.HUB_CACHE and inventory.bits_of(copy.config) == UNQUANTIZED
    conversion = next((other for other in models if is_original and _replaces(other, copy)), None)
    replaced_by = conversion and brief_name(conversion.name)
    return _row(copy) | {"can_see": _can_see(copy), "drafter": _drafter(copy), "replaced_by": replaced_by}


def report() -> dict[str, Any]:
    """It reads only the disk. Other kinds of model, and those of which only a config was read, are left out."""
    with silenced():
        copies = inventory.copies()
        whole = list(filter(inventory.is_model, copies))
        models = [_model_row(copy, whole) for copy in whole]
        heads = [_row(copy) for copy in copies if inventory.is_head(copy) and inventory.is_whole_drafter(copy.folder)]
    embedders = [_row(x) for x in copies if inventory.is_embedder(x.folder) and inventory.is_whole_model(x.folder)]
    gguf = [str(folder) for folder in lm_studio.folders() if any(folder.glob("*.gguf"))]
    total = sum(row["bytes"] for row in models + heads + embedders)
    return {
        "version": VERSION,
        "models": models,
        "heads": heads,
        "trained": [_trained(note) for note in trained.notes()],
        "embedding_models": embedders,
        "gguf": gguf,
        "total_bytes": total,
    }


def likeliest_model(preferred: str) -> str | None:
    """Returns `preferred` if it is on disk, or else the newest model that is not another's original or drafter."""
    models = report()["models"]
    if any(row["name"] == preferred for row in models):
        return preferred
    drafting = {row["drafter"]["id"] for row in models}
    wanted = [row for row in models if not row["replaced_by"] and row["name"] not in drafting]
    return max(wanted, key=lambda row: Path(row["path"]).stat().st_mtime)["name"] if wanted else None
