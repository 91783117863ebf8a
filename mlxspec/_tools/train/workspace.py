"""A training run's folder. Every file in it is replaced whole, so a run can be killed at any moment."""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._checkpoint.files import read_json
from ..._errors import MlxspecError, log
from ..._files import acquire_lock, replacing

VERSION = 2  # Version 1 has no starting head, and other designs for EAGLE-3 and Medusa.


class Workspace:
    def __init__(self, output: Path, recipe: dict[str, Any]) -> None:
        """Opens the run that will become `output`, or starts it. On resuming, only the prompts may differ."""
        self.folder = output.absolute().with_name(f"{output.name}.training")
        record = self.folder / "run.json"
        if not record.exists() and any(self.folder.glob("[!.]*")):
            raise MlxspecError(f"{self.folder} is in the way, and is not a training run. Choose another --output.")
        self._lock = acquire_lock(
            self.folder / ".lock", if_held=f"Another run is using {self.folder}. Wait, or choose another --output."
        )
        try:
            self.record = self._claim(record, {"version": VERSION, "recipe": recipe, "seconds": {}})
        except BaseException:
            self.close()
            raise
        self._since = time.monotonic()
        self.spend("answering")

    def _claim(self, path: Path, fresh: dict[str, Any]) -> dict[str, Any]:
        record = read_json(path) if path.exists() and self.batches() else fresh
        if record.get("version") not in range(1, VERSION + 1):
            raise MlxspecError(f"{self.folder} is from a newer mlxspec. Upgrade, or choose another --output.")
        for key, value in fresh["recipe"].items():
            if record["recipe"].get(key) == value:
                continue
            if key != "--prompts":
                raise MlxspecError(
                    f"{self.folder} holds an unfinished run with another {key}. Repeat its command, delete that "
                    "folder, or choose another --output."
                )
            log.warning(f"The prompts have changed. The answers in {self.folder} are kept; delete it to start over.")
        for leftover in self.folder.glob(".*.safetensors"):  # A killed run may have left half a file.
            leftover.unlink()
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
        self.write("run.json", lambda path: path.write_text(json.dumps(self.record, indent=2)))

    def batches(self) -> list[Path]:
        return sorted(self.folder.glob("answers-*.safetensors"))

    def remove(self) -> None:
        shutil.rmtree(self.folder)

    def close(self) -> None:
        self._lock.release()
