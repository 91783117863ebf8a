"""The folder of the prompt cache's disk tier, which all models and processes share."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ... import _machine
from ..._errors import MlxspecError

DEFAULT_BYTES = 10 * 10**9
KEPT_FREE = 5 * 10**9  # The cache gives way so as to leave this much of the disk free,
KEPT_FREE_SHARE = 0.1  # or this share of a small disk.
SUFFIX = ".kv"
# Only files that are named like this are ever counted or removed. The prefix marks one that is half written.
BLOCK_NAME = re.compile(r"(\.\d+\.\d+\.)?[0-9a-f]{32}-[a-z0-9-]+\.kv")
MODEL_FOLDER = re.compile(r"[\w.-]*-[0-9a-f]{32}")


def default_path() -> Path:
    return _machine.cache_folder() / "prompts"


@dataclass(frozen=True)
class StoredFile:
    path: Path
    nbytes: int
    used_at: int


class CacheFolder:
    def __init__(self, path: Path, limit: int = DEFAULT_BYTES) -> None:
        self.path = path
        self.limit = limit

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.lock():
                pass
        except OSError as error:
            raise MlxspecError(
                f"Cannot keep the prompt cache in {self.path}: {error.strerror}. Choose another --prompt-cache-dir."
            ) from error

    def lock(self) -> FileLock:
        """Whoever writes or removes files holds this. Readers need no lock, as files appear by renaming."""
        return FileLock(self.path / ".lock", mode=0o600)

    def for_model(self, name: str, key: str) -> Path:
        label = re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII)[:60]
        # The key alone identifies a model, so one that was moved or renamed finds its old folder.
        return next(self.path.glob(f"*-{key}"), self.path / f"{label}-{key}")

    def files(self) -> list[StoredFile]:
        """Every model's files, the least recently used first."""
        found = []
        for path in self.path.glob("*/*" + SUFFIX):
            if MODEL_FOLDER.fullmatch(path.parent.name) and BLOCK_NAME.fullmatch(path.name):
                with suppress(OSError):
                    status = path.stat()
                    found.append(StoredFile(path, status.st_size, status.st_mtime_ns))
        return sorted(found, key=lambda file: file.used_at)

    def allowance(self, used: int) -> int:
        """How many bytes the cache may take, given that it takes `used` now."""
        disk = shutil.disk_usage(self.path)
        kept_free = min(KEPT_FREE, int(KEPT_FREE_SHARE * disk.total))
        return min(self.limit, used + disk.free - kept_free)

    def make_room(self, wanted: int, spared: set[Path]) -> tuple[int, list[Path]]:
        """Remove old files to make room for `wanted` bytes. Returns the room, and what went. Hold the lock."""
        files = self.files()
        used = sum(file.nbytes for file in files)
        room = self.allowance(used) - used
        removed = []
        # Nobody else is writing, so a half-written file was left by a process that died.
        half_written = [file for file in files if file.path.name.startswith(".")]
        whole = [file for file in files if not file.path.name.startswith(".") and file.path not in spared]
        for number, file in enumerate(half_written + whole):
            if room >= wanted and number >= len(half_written):
                break
            file.path.unlink(missing_ok=True)
            room += file.nbytes
            removed.append(file.path)
        return room, removed

    def clear(self) -> None:
        if not self.path.is_dir():
            return
        with self.lock():
            files = self.files()
            for file in files:
                file.path.unlink(missing_ok=True)
            for folder in {file.path.parent for file in files}:
                with suppress(OSError):  # It may hold something that is not ours.
                    os.rmdir(folder)
