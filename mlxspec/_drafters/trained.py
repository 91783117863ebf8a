"""Where the drafters are that `train` has made on this machine, and the tuned ones that come with mlxspec."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .. import _machine
from .._checkpoint import files
from .._errors import MlxspecError
from .._files import write_text

if TYPE_CHECKING:
    from .stored_difference import StoredDifference

VERSION = 1


@dataclass(frozen=True)
class Note:
    """One file in `folder()` holds this. The drafter itself stays where its user put it."""

    method: str
    output: Path
    target: Path
    base: Path | None = None  # Only a tuned drafter has one.


def folder() -> Path:
    return _machine.cache_folder() / "trained"


def remember(method: str, output: Path, target: Path, base: Path | None) -> None:
    note = Note(method=method, output=output.resolve(), target=target.resolve(), base=base and base.resolve())
    name = hashlib.sha256(os.fsencode(note.output)).hexdigest()[:16]
    write_text(folder() / f"{name}.json", json.dumps({"version": VERSION} | vars(note), default=str))


def notes() -> list[Note]:
    """Returns the newest first. A drafter that has been moved or deleted is left out."""
    found = []
    for path in folder().glob("[!.]*.json"):
        with suppress(OSError, MlxspecError, KeyError, TypeError):
            stored = files.read_json(path)
            base = Path(stored["base"]) if stored.get("base") else None
            note = Note(str(stored["method"]), Path(stored["output"]), Path(stored["target"]), base)
            if stored["version"] == VERSION:
                found.append(((note.output / "config.json").stat().st_mtime_ns, note))
    return [note for _, note in sorted(found, key=lambda pair: -pair[0])]


def made_for(target: Path | None) -> list[Note]:
    return [note for note in notes() if target and note.target == target.resolve()]


def _differences_in(folders: list[Path]) -> list["StoredDifference"]:
    from .stored_difference import StoredDifference, is_difference  # `mlxspec list` reads only the notes.

    found = []
    for place in folders:
        with suppress(MlxspecError):  # If it is damaged, it is also chosen by name, and that says so.
            if is_difference(config := files.read_json(place / "config.json")):
                found.append(StoredDifference.of(place, config))
    return found


def shipped_differences() -> list["StoredDifference"]:
    return _differences_in(sorted(path.parent for path in _machine.data_folder("models").glob("*/config.json")))


def differences(target: Path | None) -> list["StoredDifference"]:
    """Returns those that may fit a target, the preferred first."""
    return _differences_in([note.output for note in made_for(target)]) + shipped_differences()
