"""A training run's folder. Every file in it is replaced whole, so a run can be killed at any moment."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._checkpoint.files import read_json
from ..._errors import MlxspecError, log
from ..._files import acquire_lock, replacing

# Version 1 has no starting head, and other designs for EAGLE-3 and Medusa. In versions 1 and 2 the answers lack the
# target's choices, and in version 2 a starting head's whole matrices are trained.
VERSION = 3
RECORD = "run.json"
RESULT = r"run\.json|(state|best|answers-\d{6})\.safetensors"
# These hold nothing of value: the lock, what Finder leaves, and a file that a killed run had half written.
HALF_WRITTEN = re.compile(rf"\.\d+\.\d+\.({RESULT})")
SCRAP = re.compile(rf"\.lock|\.DS_Store|{HALF_WRITTEN.pattern}")
OURS = re.compile(f"{RESULT}|{SCRAP.pattern}")


class Workspace:
    def __init__(self, output: Path, recipe: dict[str, Any]) -> None:
        """Opens the run that will become `output`, or starts it. On resuming, only the prompts may differ."""
        self.folder = output.absolute().with_name(f"{output.name}.training")
        if not _is_free_or_ours(self.folder):
            raise MlxspecError(f"{self.folder} is in the way, and is not a training run. Choose another --output.")
        self._lock = acquire_lock(
            self.folder / ".lock", if_held=f"Another run is using {self.folder}. Wait, or choose another --output."
        )
        try:
            self.record = self._claim({"version": VERSION, "recipe": recipe, "seconds": {}})
        except BaseException:
            self.close()
            raise
        self._since = time.monotonic()
        self.spend("answering")

    def _claim(self, fresh: dict[str, Any]) -> dict[str, Any]:
        path = self.folder / RECORD
        record = read_json(path) if path.exists() else fresh
        if record["version"] > VERSION:
            raise MlxspecError(f"{self.folder} is from a newer mlxspec. Upgrade, or choose another --output.")
        if not self.batches():
            record = fresh
        for key, value in fresh["recipe"].items():
            if record["recipe"].get(key) == value:
                continue
            if key != "--prompts":
                raise MlxspecError(
                    f"{self.folder} holds an unfinished run with another {key}. Repeat its command, delete that "
                    "folder, or choose another --output."
                )
            log.warning(f"The prompts have changed. The answers in {self.folder} are kept; delete it to start over.")
        self._delete(HALF_WRITTEN)
        return record | {"recipe": fresh["recipe"]}

    def write(self, name: str, writer: Callable[[Path], object]) -> None:
        with replacing(self.folder / name) as temporary:
            writer(temporary)

    def seconds(self, phase: str) -> float:
        return self.record["seconds"].get(phase, 0.0)

    def unrecorded(self) -> float:
        """Returns the seconds of work since the last `spend`."""
        return time.monotonic() - self._since

    def spend(self, phase: str) -> None:
        """Charges the unrecorded time to `phase`, and saves the record."""
        self.record["seconds"][phase] = self.seconds(phase) + self.unrecorded()
        self._since = time.monotonic()
        self.write(RECORD, lambda path: path.write_text(json.dumps(self.record, indent=2)))

    def batches(self) -> list[Path]:
        return sorted(self.folder.glob("answers-*.safetensors"))

    def remove(self) -> None:
        """Whatever someone else has put in the folder stays, and then so does the folder."""
        self._delete(OURS)
        with suppress(OSError):
            self.folder.rmdir()

    def close(self) -> None:
        self._lock.release()

    def _delete(self, names: re.Pattern[str]) -> None:
        for path in self.folder.iterdir():
            if names.fullmatch(path.name):
                path.unlink()


def _is_free_or_ours(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    if all(SCRAP.fullmatch(path.name) for path in folder.iterdir()):
        return True
    with suppress(MlxspecError):
        match read_json(folder / RECORD):
            case {"version": int(), "recipe": {"--model": _, "--method": _}, "seconds": dict()}:
                return True
    return False
