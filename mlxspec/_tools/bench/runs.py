"""Interleaved runs, each written to a log as it ends, so that an interrupted benchmark loses none."""

import hashlib
import json
import os
import random
from pathlib import Path
from typing import Any

from ... import _machine
from ..._config import LoadConfig
from ..._errors import MlxspecError, log
from ..._options import Options
from ..._progress import Progress
from .arms import Arm, Run
from .suite import Task

VERSION = 1
KEY = ("arm", "prompt", "context", "temp", "repeat")
WARM_UP_TOKENS = 256
# A log's hash always covers these settings, in this order, as it did in release 0.1.0.
FIRST_SETTINGS = (
    *("model", "draft_model", "max_draft_tokens", "draft_vocab", "any_tokenizer", "backend", "adapter_path"),
    *("trust_remote_code", "system_prompt", "chat_template_config", "top_p", "top_k", "min_p", "seed"),
    *("prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start", "max_tokens"),
)


def changed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns those of `load`'s keywords that are not at their default."""
    defaults = vars(Options()) | LoadConfig().keywords()
    return {name: value for name, value in settings.items() if value is not None and value != defaults.get(name)}


def hashed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that identify a log. A newer one counts only if it is set, so that older logs resume."""
    first = {name: settings[name] for name in FIRST_SETTINGS if name in settings}
    return first | dict(sorted(changed_settings(settings).items()))


def folder() -> Path:
    return _machine.cache_folder() / "bench"


class Log:
    """A JSON Lines file. Its first line has the version and a hash of what is measured, and each other has a run."""

    def __init__(self, path: Path | None, subject: Any) -> None:
        """Without a `path` the log is in the cache, and if that cannot be written, only in memory."""
        header = {"version": VERSION, "subject": hashlib.sha256(json.dumps(subject, default=str).encode()).hexdigest()}
        self._is_optional = path is None
        path = path or folder() / f"{header['subject']:.16}.jsonl"
        self.path: Path | None = path
        self.rows: dict[tuple[Any, ...], Run] = {}
        first, *lines = (path.read_bytes() if os.path.exists(path) else b"").split(b"\n")
        if not first and not lines:
            self._append(header, "")
        elif _parsed(first) != header:
            raise MlxspecError(f"{path} is not the log of this benchmark. Repeat its command, or use another --log.")
        for row in map(_parsed, lines):
            if row.keys() >= {*KEY, "tps", "ttft"}:  # A killed benchmark may have left half a line.
                self.rows[tuple(row[key] for key in KEY)] = row
        if self.rows:
            log.info(f"Going on from the {len(self.rows)} runs in {path}.")

    def _append(self, row: dict[str, Any], before: str = "\n") -> None:
        if self.path is None:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(before + json.dumps(row))
        except OSError as error:
            if not self._is_optional:
                raise
            log.warning(
                f"Cannot write to {self.path.parent}: {error.strerror}. If this benchmark is interrupted it will "
                "start over, unless you give --log a file elsewhere."
            )
            self.path = None

    def add(self, key: tuple[Any, ...], run: Run) -> None:
        row = dict(zip(KEY, key, strict=True)) | run
        self._append(row)
        self.rows[key] = row


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def schedule(arms: list[Arm], tasks: list[Task], temps: list[float], repeats: int) -> list[tuple[Any, Arm, Task]]:
    """A prompt's arms run back to back, in an order that changes, so that drift favours none."""
    order = random.Random(tasks[0].number)
    planned = []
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
        if key in results.rows:
            continue
        temp = key[KEY.index("temp")]
        if arm.name not in warm:  # An arm's first run compiles kernels and fills buffers, so it is not timed.
            warm.add(arm.name)
            arm.run(task.tokens[-WARM_UP_TOKENS:], temp)
        results.add(key, arm.run(task.tokens, temp) | {"category": task.category})
    progress(len(planned), len(planned))
