"""Where the folders are that `convert` has written. They are their user's, and are only ever read."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from .._checkpoint import files
from .._errors import MlxspecError
from .._files import write_text
from .._machine import cache_folder

VERSION = 1


def notes_folder() -> Path:
    return cache_folder() / "conversions"


def remember(folder: Path) -> None:
    path = os.path.abspath(folder)
    name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
    write_text(notes_folder() / f"{name}.json", json.dumps({"version": VERSION, "folder": path}))


def folders() -> list[Path]:
    """Some may have been moved or deleted since."""
    found = []
    for path in notes_folder().glob("[!.]*.json"):
        with suppress(MlxspecError, KeyError, TypeError):
            if (note := files.read_json(path))["version"] == VERSION:
                found.append(Path(note["folder"]))
    return sorted(found)
