"""`mlxspec list`: each model on disk, with its drafter or the command that gets one."""

import shlex
from pathlib import Path
from typing import Any

from .._checkpoint import language_model, layout
from .._drafters.registry import format_of
from .._errors import MlxspecError, silenced
from .._quantization import BITS
from . import catalogue, drafters, inventory, lm_studio, towers
from .inventory import Copy

VERSION = 1


def _size(folder: Path) -> int:
    paths = (folder / name for name in layout.names_in(folder))
    return sum(path.stat().st_size for path in paths if path.is_file())


def _is_listed_drafter(name: str) -> bool:
    """Some heads have a config that looks like a model's."""
    known = (drafter for entry in catalogue.entries() for drafter in entry["drafters"])
    return any(drafter["id"] == name for drafter in known) and not catalogue.by_name(name)


def _runs_here(copy: Copy) -> bool:
    try:
        language_model.require_supported(copy.config, copy.name, trust_remote_code=True)
    except MlxspecError:
        return False
    return True


def _briefly(name: str) -> str:
    """Our own conversions go by their short names, which are easier to read than their paths."""
    entry = catalogue.by_name(name)
    for bits in BITS:
        if entry and Path(name) == inventory.converted_folder(entry["id"], bits):
            return f"{catalogue.short_name(entry)}-{bits}bit"
    return name


def _command(*words: str) -> str:
    return shlex.join(["mlxspec", *words])


def _drafter(copy: Copy) -> dict[str, Any]:
    """Returns the drafter that `run` would take. It has a command if it is still to be got."""
    has_head = drafters.has_own_head(copy.folder, copy.config)
    ranked = drafters.ranked(copy.name, copy.folder, copy.config, has_head)
    if not ranked:
        return {"method": "mtp", "id": None, "command": _command("train", "--model", _briefly(copy.name))}
    best = ranked[0]
    command = None
    if best.needs_add_head and catalogue.origin(copy.name, copy.folder) in (None, copy.name):
        command = _command("add-head", "--model", copy.name, "--hf-path", "ORIGINAL")
    elif not best.is_at_hand:
        command = _command("run", _briefly(copy.name))
    return {"method": best.method, "id": best.id and _briefly(best.id), "command": command}


def _row(copy: Copy) -> dict[str, Any]:
    entry = catalogue.by_name(copy.name)
    return {
        "name": _briefly(copy.name),
        "short_name": catalogue.short_name(entry) if entry and inventory.is_known(copy, entry) else None,
        "store": copy.store,
        "path": str(copy.folder),
        "bytes": _size(copy.folder),
        "bits": inventory.bits_of(copy.config),
    }


def report() -> dict[str, Any]:
    """It reads only the disk. Other kinds of model, and those of which only a config was read, are left out."""
    models = []
    heads = []
    with silenced():
        for copy in inventory.copies():
            if format_of(copy.config) or _is_listed_drafter(copy.name):
                if inventory.is_whole_drafter(copy.folder):
                    heads.append(_row(copy))
            elif inventory.is_whole_model(copy.folder) and _runs_here(copy):
                can_see = towers.can_see(copy.name, copy.folder, copy.config)
                models.append(_row(copy) | {"can_see": can_see, "drafter": _drafter(copy)})
    gguf = [str(folder) for folder in lm_studio.folders() if any(folder.glob("*.gguf"))]
    return {"version": VERSION, "models": models, "heads": heads, "gguf": gguf}
