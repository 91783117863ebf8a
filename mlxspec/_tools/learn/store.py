"""The folder of `--learn`, which all models and processes share. Only its owner can enter it.

Turns are in one SQLite database, so a kill leaves each of them whole or absent. Each learned drafter is a file beside.
"""

import shutil
import sqlite3
import time
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

from ... import _machine
from ..._decode.prompt import Prompt
from ..._engine.prompt_cache import backups
from ..._errors import MlxspecError, brief
from .turns import Turn, endings, questions

VERSION = 1
DATABASE = "conversations.sqlite"
MAX_BYTES = 50 * 10**6  # Past this size, the oldest turns go.
LOCK_SECONDS = 0.2  # Replies wait while a turn is written, so another process's lock is not waited for any longer.
QUOTED_TURNS = 500  # A prompt is searched for the endings of this many of the latest replies.
# A conversation has the id of its first turn. Ids only grow, since each is the time in nanoseconds or later.
SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS turns (
    id INTEGER PRIMARY KEY, target TEXT, model TEXT, conversation INTEGER, question BLOB, ending BLOB,
    reply_length INTEGER, prompt BLOB, reply BLOB
);
CREATE INDEX IF NOT EXISTS by_question ON turns (target, question);
CREATE INDEX IF NOT EXISTS by_age ON turns (target, id, conversation, reply_length, ending);
CREATE TABLE IF NOT EXISTS progress (
    drafter TEXT PRIMARY KEY, last_turn INTEGER, updates INTEGER, original REAL, present REAL
);
PRAGMA user_version = {VERSION};
COMMIT;
"""


def folder() -> Path:
    return _machine.cache_folder() / "learning"


class ListedTurn(NamedTuple):
    id: int
    conversation: int
    reply_length: int


class KeptModel(NamedTuple):
    model: str
    conversations: int
    bytes: int


@dataclass(frozen=True)
class LessonRecord:
    """How far one drafter has come."""

    last_turn: int = 0  # This turn was the newest when the last lesson that ran to its end began.
    updates: int = 0
    before: float | None = None  # These two are as in `LearningReport`.
    after: float | None = None


class LearningStore:
    """Any failure is an MlxspecError. `target` tells one model's turns from another's, and `drafter` one pairing."""

    def __init__(self) -> None:
        self.path = folder()

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """The block is one transaction. Nothing stays open, since `mlxspec cache clear` may remove it at any time."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            backups.exclude(self.path)
            if not (self.path / DATABASE).exists():
                (self.path / DATABASE).touch(mode=0o600)
            with closing(sqlite3.connect(self.path / DATABASE, LOCK_SECONDS)) as database, database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise MlxspecError(
                        f"The conversations in {self.path} are from a newer mlxspec. Upgrade, or remove them with "
                        "`mlxspec cache clear`."
                    )
                if version == 0:
                    database.executescript(SCHEMA)
                database.execute("PRAGMA secure_delete = ON")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise MlxspecError(
                f"Conversations cannot be kept in {self.path}: {brief(error)}. If they are damaged, `mlxspec cache "
                "clear` removes them. Otherwise free some space, or point XDG_CACHE_HOME at a folder you can write."
            ) from error

    def add(self, target: str, model: str, whole_prompt: Prompt, turn: Turn) -> None:
        marks = questions(whole_prompt)
        with self._opened() as database:
            database.execute("BEGIN IMMEDIATE")
            (newest,) = database.execute("SELECT coalesce(max(id), 0) FROM turns").fetchone()
            own = max(newest + 1, time.time_ns())
            conversation = _asked_in(database, target, marks) or _quoted(database, target, whole_prompt.tokens) or own
            tokens = array("I", turn.prompt).tobytes(), array("I", turn.reply).tobytes()
            row = own, target, model, conversation, marks[0], turn.ending, len(turn.reply), *tokens
            database.execute("INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            while _used_bytes(database) > MAX_BYTES:
                if not database.execute("DELETE FROM turns WHERE id = (SELECT min(id) FROM turns)").rowcount:
                    break

    def listing(self, target: str) -> list[ListedTurn]:
        """The newest comes first."""
        query = "SELECT id, conversation, reply_length FROM turns WHERE target = ? ORDER BY id DESC"
        with self._opened() as database:
            return list(map(ListedTurn._make, database.execute(query, [target])))

    def turns(self, listed: list[ListedTurn]) -> list[Turn]:
        """Those that have been removed meanwhile are left out."""
        query = "SELECT prompt, reply FROM turns WHERE id = ?"
        with self._opened() as database:
            rows = [row for turn in listed for row in database.execute(query, [turn.id])]
        return [Turn(array("I", prompt).tolist(), array("I", reply).tolist()) for prompt, reply in rows]

    def progress(self, drafter: str) -> LessonRecord:
        query = "SELECT last_turn, updates, original, present FROM progress WHERE drafter = ?"
        with self._opened() as database:
            return LessonRecord(*database.execute(query, [drafter]).fetchone() or ())

    def set_progress(self, drafter: str, record: LessonRecord) -> None:
        with self._opened() as database:
            database.execute("INSERT OR REPLACE INTO progress VALUES (?, ?, ?, ?, ?)", (drafter, *astuple(record)))

    def drafter_file(self, drafter: str) -> Path:
        return self.path / f"{drafter}.v{VERSION}.safetensors"

    def models(self) -> list[KeptModel]:
        if not (self.path / DATABASE).exists():
            return []
        query = (
            "SELECT max(model), count(DISTINCT conversation), sum(length(prompt) + length(reply)) AS size "
            "FROM turns GROUP BY target ORDER BY size DESC"
        )
        with self._opened() as database:
            return list(map(KeptModel._make, database.execute(query)))

    def clear(self) -> None:
        """The drafters go too, since one may have learned a passage by heart."""
        if self.path.exists():
            shutil.rmtree(self.path)


def _asked_in(database: sqlite3.Connection, target: str, marks: list[bytes]) -> int | None:
    """The conversation in which one of a prompt's messages has been answered."""
    query = "SELECT conversation FROM turns WHERE target = ? AND question = ? LIMIT 1"
    return next((row[0] for mark in marks for row in database.execute(query, [target, mark])), None)


def _quoted(database: sqlite3.Connection, target: str, tokens: list[int]) -> int | None:
    """The conversation whose reply a prompt has in it. Some clients send no messages, or rewrite the earlier ones."""
    query = "SELECT ending, conversation FROM turns WHERE target = ? ORDER BY id DESC LIMIT ?"
    by_ending = dict(database.execute(query, [target, QUOTED_TURNS]))
    return next((by_ending[ending] for ending in endings(tokens) if ending in by_ending), None)


def _used_bytes(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size
