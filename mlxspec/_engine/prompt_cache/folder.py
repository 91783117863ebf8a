"""The folder of the prompt cache's disk tier, which all models and processes share."""

import json
import logging
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ... import _machine
from ..._errors import MlxspecError, log
from ..._files import replacing
from . import backups

DEFAULT_BYTES = 10 * 10**9
KEPT_DAYS = 14  # A block that has not been used for this long is removed.
KEPT_FREE = 5 * 10**9  # The cache gives way so as to leave this much of the disk free,
KEPT_FREE_SHARE = 0.1  # or this share of a small disk.
HEADROOM = 0.05  # A sweep frees this share more than it must, so that a full folder is not listed for every write.
SUFFIX = ".kv"
TALLY = ".tally"  # This file says how many bytes the blocks take, at most.
TALLY_VERSION = 1
ANNOUNCED = ".announced"  # This empty file is there once the user has been told of the folder.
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
            with suppress(Timeout), self.lock(seconds=0):
                pass
        except OSError as error:
            raise MlxspecError(
                f"Cannot keep the prompt cache in {self.path}: {error.strerror}. Choose another --prompt-cache-dir."
            ) from error

    def announce(self) -> None:
        if log.isEnabledFor(logging.INFO) and not (self.path / ANNOUNCED).exists():
            (self.path / ANNOUNCED).touch(mode=0o600)
            log.info(
                f"Prompts are kept on disk, in {self.path}, so that later sessions start warm. Only you can read them, "
                f"they are marked to stay out of backups, and they expire after {KEPT_DAYS} days without use. "
                "`mlxspec cache clear` removes them, and --prompt-cache-disk-bytes 0 keeps none."
            )

    def lock(self, seconds: float = -1) -> FileLock:
        """Whoever writes or removes files holds this. Readers need no lock, as files appear by renaming."""
        return FileLock(self.path / ".lock", timeout=seconds, mode=0o600)

    def for_model(self, name: str, key: str) -> Path:
        label = re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII)[:60]
        # The key alone identifies a model, so one that was moved or renamed finds its old folder.
        with suppress(OSError, StopIteration):
            return next(self.path.glob(f"*-{key}"))
        return self.path / f"{label}-{key}"

    def files(self, model: str = "*") -> list[StoredFile]:
        """The files in one model's folder or in all, the least recently used first."""
        found = []
        with suppress(OSError):
            for path in self.path.glob(f"{model}/*{SUFFIX}"):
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

    def reserve(self, wanted: int, spared: set[Path]) -> tuple[int, list[Path]]:
        """Set aside `wanted` bytes, or as many as there can be. Returns those, and the files that went. Hold the lock.

        The bytes are counted before they are written, so a writer that dies never leaves the tally too low.
        """
        used = self._read_tally()
        removed: list[Path] = []
        if used is None or used + wanted > self.allowance(used):
            used, removed = self.sweep(wanted, spared)
        granted = max(0, min(wanted, self.allowance(used) - used))
        self._write_tally(used + granted)
        return granted, removed

    def sweep(self, wanted: int, spared: set[Path]) -> tuple[int, list[Path]]:
        """Remove what has expired, and old files until `wanted` bytes fit. Returns the bytes left, and what went.

        This lists every file, and corrects the tally. Hold the lock.
        """
        files = self.files()
        used = sum(file.nbytes for file in files)
        most = (1 - HEADROOM) * self.allowance(used) - wanted
        expiry = time.time_ns() - KEPT_DAYS * 86_400e9
        removed = []
        for file in files:
            # Nobody else is writing, so a half-written file was left by a process that died.
            is_dead = file.path.name.startswith(".") or file.used_at < expiry
            if file.path not in spared and (is_dead or used > most):
                file.path.unlink(missing_ok=True)
                used -= file.nbytes
                removed.append(file.path)
        self._write_tally(used)
        for model in {file.path.parent for file in files}:
            backups.exclude(model)
        return used, removed

    def _read_tally(self) -> int | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            tally = json.loads((self.path / TALLY).read_bytes())
            if tally["version"] == TALLY_VERSION:
                return int(tally["bytes"])
        return None

    def _write_tally(self, used: int) -> None:
        with replacing(self.path / TALLY) as temporary:
            temporary.touch(mode=0o600)
            temporary.write_text(json.dumps({"version": TALLY_VERSION, "bytes": used}), encoding="ascii")

    def clear(self) -> None:
        if not self.path.is_dir():
            return
        with self.lock():
            files = self.files()
            for file in files:
                file.path.unlink(missing_ok=True)
            (self.path / TALLY).unlink(missing_ok=True)
            for folder in {file.path.parent for file in files}:
                (folder / backups.TAG).unlink(missing_ok=True)
                with suppress(OSError):  # It may hold something that is not ours.
                    os.rmdir(folder)
