"""Chats on disk, each in one JSON file that only its owner can read."""

import base64
import json
import os
import re
import secrets
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError, field_validator

from .._errors import MlxspecError, brief
from .._files import replacing
from .._vision.image import Image

VERSION = 1
NAME = re.compile(r"\w[\w .-]{0,49}")
RECENT_KEPT = 100  # Chats that were given a name are never removed.


class Chat(BaseModel):
    """This is what a file holds. The messages are in OpenAI's form, with images as data URLs."""

    version: Literal[1] = 1
    model: str
    settings: dict[str, Any] = {}  # These are fields of `Options`.
    messages: list[dict[str, Any]] = []

    @field_validator("messages")
    @classmethod
    def _whole(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not all(isinstance(x.get("role"), str) and isinstance(x.get("content"), str | list) for x in messages):
            raise ValueError("A message lacks its role or its content")
        return messages


def folder() -> Path:
    """It is not in the cache folder, which users and cleaning tools empty."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "mlxspec" / "chats"


def _newest_first(place: Path) -> list[Path]:
    return sorted(place.glob("[!.]*.json"), key=lambda path: path.lstat().st_mtime_ns, reverse=True)


def named() -> list[Path]:
    return _newest_first(folder())


def recent() -> list[Path]:
    """Every chat is kept among these as it goes."""
    return _newest_first(folder() / "recent")


def new_path() -> Path:
    """Each sitting has a file of its own, so two terminals that go on with one chat lose nothing."""
    return folder() / "recent" / f"{time.strftime('%Y-%m-%d-%H%M')}-{secrets.token_hex(3)}.json"


def path_of(name: str) -> Path:
    if not NAME.fullmatch(name):
        raise MlxspecError("A chat's name is up to 50 letters, digits, spaces, dots and dashes. Choose another.")
    return folder() / f"{name}.json"


def _data_url(image: Image) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(image.data).decode()}"


def write(chat: Chat, path: Path) -> None:
    for place in (folder(), path.parent):
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.touch(mode=0o600)
        with temporary.open("w", encoding="utf-8") as file:
            json.dump(dict(chat), file, default=_data_url, indent=1)
            file.flush()
            os.fsync(file.fileno())
        os.utime(temporary, ns=(time.time_ns(),) * 2)  # The file system's own clock is too coarse to tell the last.
    for old in recent()[RECENT_KEPT:]:
        old.unlink(missing_ok=True)


def read(path: Path) -> Chat:
    try:
        stored = json.loads(path.read_bytes())
        version = stored.get("version") if isinstance(stored, dict) else None
        if not isinstance(version, int) or version <= VERSION:
            return Chat.model_validate(stored)
    except (OSError, ValueError, RecursionError) as error:
        reason = "it is not in the form that mlxspec writes" if isinstance(error, ValidationError) else brief(error)
        raise MlxspecError(f"Cannot read the chat {path}: {reason}. Mend or delete it.") from error
    raise MlxspecError(f"{path} is a chat of version {version}, from a newer mlxspec. Upgrade mlxspec.")


def find(name: str) -> Chat:
    path = path_of(name)
    for candidate in (path, path.parent / "recent" / path.name):
        if candidate.exists():
            return read(candidate)
    raise MlxspecError(f"There is no chat called {name}. /load lists them.")


def last() -> Chat:
    if not (paths := recent()):
        raise MlxspecError("There is no chat to resume yet. Start one with `mlxspec run MODEL`.")
    return read(paths[0])
