"""One model's blocks on the disk. A thread writes them, so that no reply waits for the disk."""

import os
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..._errors import brief, log
from . import backups, block_file
from .folder import SUFFIX, CacheFolder
from .tree import ROWS, Arrays, CachedBlock, Segment

HEADER_BYTES = 20_000  # No header is expected to be larger.
MAX_JOBS = 16  # The writer holds at most this many conversations.
LOCK_SECONDS = 20  # A process that holds the folder's lock for longer has been suspended, or its disk hangs.
SWEEP_SECONDS = 86_400


@dataclass(frozen=True)
class _Write:
    path: Path
    header: block_file.Header
    arrays: Arrays | None  # A block that is only on the disk has none, and is just marked as used.
    nbytes: int


class DiskTier:
    def __init__(self, folder: CacheFolder, name: str, key: str) -> None:
        """`key` covers everything that changes the cached values or their files."""
        self.folder = folder
        self.key = key
        self.path = folder.for_model(name, key)
        self._writer = ThreadPoolExecutor(1, "prompt-cache")
        self._jobs: list[tuple[Future[None], dict[str, Arrays]]] = []
        self._removed: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._warned = False
        self._failing = False
        self._sweep_at = 0.0
        self.sweep_if_due()

    def _file(self, block: CachedBlock) -> Path:
        return self.path / (block.name + SUFFIX)

    def index(self, roots: list[Segment]) -> list[CachedBlock]:
        """Hang the stored blocks on the tree, without their arrays."""
        self.wait()
        headers = []
        for file in self.folder.files(self.path.name):
            if not file.path.name.startswith("."):
                with _removed_if_damaged(file.path):
                    header = self._checked(block_file.read_header(file.path), file.path.stem)
                    headers.append((int(header["start"]), header["kind"] != ROWS, file.path, header))
        segments = {root.name: root for root in roots}
        blocks = []
        for _, _, path, header in sorted(headers, key=lambda entry: entry[:3]):
            with _removed_if_damaged(path):
                if block := _attach(header, segments):
                    blocks.append(block)
        return blocks

    def _checked(self, header: block_file.Header, name: str) -> block_file.Header:
        if (header["key"], header["name"]) != (self.key, name):
            raise ValueError("it holds another block")
        return header

    def read(self, block: CachedBlock) -> Arrays | None:
        """A file that is missing, damaged or not this block's is a miss."""
        for _, waiting in self._jobs:
            if block.name in waiting:
                return waiting[block.name]
        with _removed_if_damaged(self._file(block)):
            header, arrays = block_file.read(self._file(block))
            self._checked(header, block.name)
            return arrays
        return None

    def save(self, blocks: list[CachedBlock]) -> None:
        """Have these blocks written, but for those that are there already. Each may need those before it."""
        writes = [_Write(self._file(block), self._header(block), block.arrays, block.nbytes) for block in blocks]
        unwritten = {block.name: block.arrays for block in blocks if block.arrays is not None and not block.saved}
        self._jobs.append((self._writer.submit(self._with_lock, partial(self._write, writes)), unwritten))

    def sweep_if_due(self) -> None:
        """Blocks expire even while none is written, and the limit may be lower than it was in the last run."""
        if time.time() >= self._sweep_at:
            self._sweep_at = time.time() + SWEEP_SECONDS
            self._jobs.append((self._writer.submit(self._with_lock, self._sweep), {}))

    def _header(self, block: CachedBlock) -> block_file.Header:
        segment = block.segment
        assert segment.parent is not None
        header = {"key": self.key, "name": block.name, "kind": block.kind, "start": segment.start}
        return header | {"parent": segment.parent.name, "tokens": segment.tokens} if block.kind == ROWS else header

    def _with_lock(self, job: Callable[[], None]) -> None:
        try:
            self.folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.folder.lock(0 if self._failing else LOCK_SECONDS):
                job()
            self._failing = False
        except OSError as error:
            self._failing = True
            self._warn(f"cannot be written to {self.folder.path}: {brief(error)}")

    def _sweep(self) -> None:
        self.folder.announce()
        _, removed = self.folder.sweep(0, spared=set())
        self._report(removed)

    def _write(self, writes: list[_Write]) -> None:
        if missing := [write for write in writes if write.arrays is not None and not write.path.exists()]:
            self._write_missing(missing, spared={write.path for write in writes})
        _mark_as_used([write.path for write in writes])

    def _write_missing(self, missing: list[_Write], spared: set[Path]) -> None:
        room, removed = self.folder.reserve(sum(write.nbytes + HEADER_BYTES for write in missing), spared)
        self._report(removed)
        self.path.mkdir(mode=0o700, exist_ok=True)
        backups.exclude(self.path)
        for write in missing:
            if room < write.nbytes + HEADER_BYTES:
                self._warn("has no room on the disk for all of a conversation")
                return
            block_file.write(write.path, write.header, write.arrays or {})
            room -= write.path.stat().st_size

    def _report(self, removed: list[Path]) -> None:
        for path in removed:
            if path.parent == self.path:
                self._removed.put(path.stem)

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                f"The prompt cache {problem}. Replies are not affected. Free some space, or change "
                "--prompt-cache-dir or --prompt-cache-disk-bytes."
            )

    def removed(self) -> list[str]:
        """The names of the blocks that have expired or made room since the last call."""
        return [self._removed.get() for _ in range(self._removed.qsize())]

    @property
    def busy(self) -> bool:
        """Whether the writer still holds arrays."""
        while self._jobs and self._jobs[0][0].done():
            self._jobs.pop(0)[0].result()
        return bool(self._jobs)

    @property
    def full(self) -> bool:
        """Whether the writer has fallen too far behind to be given more."""
        return self.busy and len(self._jobs) >= MAX_JOBS

    def wait(self) -> None:
        while self.busy:
            self._jobs[0][0].result()

    def close(self) -> None:
        self.wait()
        self._writer.shutdown()


@contextmanager
def _removed_if_damaged(path: Path) -> Iterator[None]:
    """A file that cannot be used is a miss. It has to go, or it would never be written again."""
    try:
        yield
    except FileNotFoundError:
        pass
    except block_file.UNREADABLE as error:
        log.info(f"{path} cannot be used ({brief(error, 80)}), so its tokens will be prefilled again.")
        with suppress(OSError):
            path.unlink()


def _attach(header: block_file.Header, segments: dict[str, Segment]) -> CachedBlock | None:
    """A block whose earlier tokens are gone is left alone, as they may be stored again."""
    segment_name, _, kind = header["name"].partition("-")
    if header.get("parent", segment_name) not in segments:
        return None
    if kind == ROWS:
        segment = segments[header["parent"]].add_child(header["start"], header["tokens"])
        if segment.name != segment_name:  # The name is a digest of the tokens, so this finds damage to them.
            segment.detach()
            raise ValueError("its tokens are damaged")
        segments[segment_name] = segment
    segment = segments[segment_name]
    block = CachedBlock(segment, int(kind) if kind.isdecimal() else kind, saved=True)
    segment.blocks[block.kind] = block
    return block


def _mark_as_used(paths: list[Path]) -> None:
    """Each file is dated before those that it needs, so that it is removed before them."""
    now = time.time_ns()
    for number, path in enumerate(paths):
        with suppress(FileNotFoundError):
            os.utime(path, ns=(now, now - 1000 * number))
