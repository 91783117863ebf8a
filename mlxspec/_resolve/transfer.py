"""Reads from the Hub by byte range, and downloads large files so that they resume where they stopped.

These requests are our own for two reasons. The Hub client discards a partial file, so an interruption would lose
gigabytes. And `HfFileSystem` and the client's remote header parser do not check for a partial reply, so a server that
ignores ranges would make them hold a whole shard in memory and use the wrong bytes.
"""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from huggingface_hub import get_hf_file_metadata
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm

from .._errors import MlxspecError

TIMEOUT = 60  # A request fails after this many seconds without a byte.
PARALLEL_FILES = 8
SHA256_DIGITS = 64


class RangeIgnoredError(Exception):
    """The server answered a request for a part of a file with the whole of it."""


def _request(url: str, start: int, end: int, size: int) -> Iterator[bytes]:
    """Yields one reply's bytes. The Hub client waits and tries again after a 429, a 5xx or a failure to connect."""
    headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
    is_part = (start, end) != (0, size)
    if is_part:
        headers["Range"] = f"bytes={start}-{end - 1}"
    with http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as response:
        hf_raise_for_status(response)
        if is_part and response.status_code != 206:
            raise RangeIgnoredError
        yield from response.iter_bytes()


def read(url: str, start: int, end: int, size: int) -> Iterator[bytes]:
    """Yields a range of a file of `size` bytes. A reply that breaks off is continued from the offset it reached."""
    offset = start
    while offset < end:
        before = offset
        try:
            for chunk in _request(url, offset, end, size):
                offset += len(chunk)
                yield chunk
        except Exception:  # The HTTP client's exceptions differ between releases of the Hub client.
            if offset == before:
                raise
        if offset == before or offset > end:
            raise MlxspecError(f"The Hub sent the wrong part of {url}. Run the command again.")


@dataclass(frozen=True)
class Download:
    url: str
    size: int
    partial: Path  # The bytes so far are kept here, among the cache's blobs.

    @property
    def done(self) -> int:
        size = self.partial.stat().st_size if self.partial.exists() else 0
        return size if size <= self.size else 0

    def finish(self, advance: Callable[[int], object], stop: Event) -> None:
        """Makes the file a blob of the Hub's cache. The Hub client then links it into any snapshot that needs it."""
        etag = str(get_hf_file_metadata(self.url, retry_on_errors=True).etag)
        resumed_at = self.done
        try:
            self._append(resumed_at, advance, stop)
        except RangeIgnoredError:
            advance(-self.done)
            self._append(0, advance, stop)
        if stop.is_set():
            return
        # A crash may have left anything at the end of the partial file. A large file's ETag is its SHA-256.
        if resumed_at and len(etag) == SHA256_DIGITS and _sha256(self.partial) != etag:
            advance(-self.size)
            self.partial.unlink()
            self.finish(advance, stop)
        else:
            self.partial.replace(self.partial.with_name(etag))

    def _append(self, start: int, advance: Callable[[int], object], stop: Event) -> None:
        self.partial.parent.mkdir(parents=True, exist_ok=True)
        with self.partial.open("ab") as file:
            file.truncate(start)
            for chunk in read(self.url, start, self.size, self.size):
                advance(file.write(chunk))
                if stop.is_set():
                    return


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def finish_all(downloads: list[Download], label: str) -> None:
    """Runs downloads side by side under one progress bar. An error or Ctrl-C stops them all, and keeps their bytes."""
    total = sum(download.size for download in downloads)
    done = sum(download.done for download in downloads)
    stop = Event()
    with (
        tqdm(desc=label, total=total, initial=done, unit="B", unit_scale=True, disable=None) as bar,
        ThreadPoolExecutor(PARALLEL_FILES) as pool,
    ):
        try:
            for future in as_completed([pool.submit(download.finish, bar.update, stop) for download in downloads]):
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
