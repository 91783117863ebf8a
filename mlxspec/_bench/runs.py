"""Interleaved runs, each written to a log as it ends, so that an interrupted benchmark loses none."""

import hashlib
import json
import random
from pathlib import Path
from typing import Any

from .. import _machine
from .._errors import MlxspecError, log
from .._progress import Progress
from .arms import Arm, Run
from .suite import Task

VERSION = 1
KEY = ("arm", "prompt", "context", "temp", "repeat")


def folder() -> Path:
    return _machine.cache_folder() / "bench"


class Log:
    """JSON Lines: the version and what is being measured, then a run on each line."""

    def __init__(self, path: Path | None, subject: Any) -> None:
        header = {"version": VERSION, "subject": hashlib.sha256(json.dumps(subject, default=str).encode()).hexdigest()}
        self.path = path or folder() / f"{header['subject']:.16}.jsonl"
        self.rows: dict[tuple[Any, ...], Run] = {}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        first, *lines = (self.path.read_bytes() if self.path.exists() else b"").split(b"\n")
        if not first and not lines:
            self._append(header, "")
        elif _parsed(first) != header:
            raise MlxspecError(
                f"{self.path} is not the log of this benchmark. Repeat its command, or use another --log."
            )
        for row in map(_parsed, lines):
            if row.keys() >= {*KEY, "tps", "ttft"}:  # a killed run may have left half a line
                self.rows[tuple(row[key] for key in KEY)] = row
        if self.rows:
            log.info(f"Going on from the {len(self.rows)} runs in {self.path}.")

    def _append(self, row: dict[str, Any], before: str = "\n") -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(before + json.dumps(row))

    def add(self, key: tuple[Any, ...], run: Run) -> None:
        self._append(row := dict(zip(KEY, key, strict=True)) | run)
        self.rows[key] = row


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def schedule(arms: list[Arm], tasks: list[Task], temps: list[float], repeats: int) -> list[tuple[Any, Arm, Task]]:
    """A prompt's arms run back to back, in an order that changes, so that drift favours none."""
    order, planned = random.Random(tasks[0].number), []
    for repeat in range(repeats):
        for temp in temps:
            for task in tasks:
                for arm in order.sample(arms, len(arms)):
                    planned.append(((arm.name, task.number, task.context, temp, repeat), arm, task))
    return planned


def measure(planned: list[tuple[Any, Arm, Task]], results: Log, progress: Progress) -> None:
    warm: set[str] = set()
    for done, (key, arm, task) in enumerate(planned):
        progress(done, len(planned))
        if key not in results.rows:
            if arm.name not in warm:  # the first run compiles kernels and fills buffers
                warm.add(arm.name)
                arm.run(task.tokens[-256:], key[3])
            results.add(key, arm.run(task.tokens, key[3]) | {"category": task.category})
    progress(len(planned), len(planned))
