"""Reads from the Hub by byte range, and downloads files so that they resume, and are checked before they are kept.

These requests are our own for three reasons. The Hub client discards a partial file, so an interruption would lose
gigabytes. It checks no hash unless it uses Xet. And `HfFileSystem` and its remote header parser do not check for a
partial reply, so a server that ignores ranges would make them hold a whole shard in memory and use the wrong bytes.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from urllib.parse import urljoin

from huggingface_hub import constants, errors, get_hf_file_metadata
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, tqdm

from .._errors import MlxspecError

TIMEOUT = 60  # A request fails after at least this many seconds without a byte.
RETRIES = 5  # So many replies in a row may bring nothing, as in the Hub client.
RETRY_SECONDS = 1
COPIES = 3  # A file is given up when so many copies of it had the wrong hash.
PARALLEL_FILES = 8
SHA256_DIGITS = 64
HUBS = ("https://huggingface.co/", "https://hf.co/")


class RangeIgnoredError(Exception):
    """The server answered a request for a part of a file with the whole of it."""


def _locate(url: str) -> tuple[str, dict[str, str]]:
    """Returns where a file's bytes are, and the headers to ask with. A signed address expires, so it is not kept."""
    metadata = get_hf_file_metadata(url, retry_on_errors=True)
    location = url if metadata.xet_file_data else metadata.location
    # A mirror may send us on to the Hub, which needs the token. No other host may see it.
    is_trusted = location.startswith((urljoin(url, "/"), *HUBS))
    return location, {**build_hf_headers(token=None if is_trusted else False), "Accept-Encoding": "identity"}


def _first_byte(content_range: str, start: int, size: int) -> int:
    """Returns where in the file a partial reply begins. It may begin before the `start` that was asked for."""
    stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", content_range)
    if stated is None:
        return start
    if int(stated[1]) > start or stated[2] not in (str(size), "*"):
        raise ConnectionError(f"it sent {content_range} when asked for byte {start} of {size}")
    return int(stated[1])


def _request(url: str, headers: dict[str, str], span: range, size: int, takes_whole: bool) -> Iterator[bytes]:
    """Yields those of one reply's bytes that lie in `span`. The Hub client waits and asks again after a 429 or 5xx."""
    is_part = len(span) < size
    if is_part:
        headers = headers | {"Range": f"bytes={span.start}-{span.stop - 1}"}
    timeout = max(TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    with http_stream_backoff("GET", url, headers=headers, timeout=timeout, retry_on_exceptions=()) as response:
        hf_raise_for_status(response)
        if response.status_code == 206:
            position = _first_byte(response.headers.get("Content-Range", ""), span.start, size)
        elif is_part and not takes_whole:
            raise RangeIgnoredError
        else:
            position = 0
        for chunk in response.iter_bytes():
            yield chunk[max(0, span.start - position) : max(0, span.stop - position)]
            position += len(chunk)
        if position < span.stop:
            raise ConnectionError(f"its reply ended at byte {position} of {size}")


def read(url: str, start: int, end: int, size: int, takes_whole: bool = False) -> Iterator[bytes]:
    """Yields a range of a file of `size` bytes. A reply that breaks off is continued from the offset it reached.

    With `takes_whole`, a server may ignore the range and send the whole file.
    """
    offset = start
    failures = 0
    while offset < end:
        span = range(offset, min(end, offset + constants.MAX_HTTP_DOWNLOAD_SIZE))
        location, headers = _locate(url)
        try:
            for chunk in _request(location, headers, span, size, takes_whole):
                offset += len(chunk)
                yield chunk
        except (errors.HfHubHTTPError, RangeIgnoredError):
            raise
        except Exception:  # The HTTP client's exceptions differ between releases of the Hub client.
            failures = failures + 1 if offset == span.start else 0
            if failures > RETRIES:
                raise
            time.sleep(RETRY_SECONDS if failures else 0)


def _has_hash(path: Path, expected: str) -> bool:
    """A large file is known by its SHA-256. Any other has a SHA-1, which is Git's on the Hub, but may be plain."""
    git_header = f"blob {path.stat().st_size}\0".encode()
    digests = [hashlib.sha256()] if len(expected) == SHA256_DIGITS else [hashlib.sha1(git_header), hashlib.sha1()]
    with path.open("rb") as file:
        while block := file.read(2**20):
            for digest in digests:
                digest.update(block)
    return any(digest.hexdigest() == expected for digest in digests)


@dataclass(frozen=True)
class Download:
    url: str
    size: int
    listed_hash: str
    partial: Path  # The bytes so far are kept here, among the cache's blobs.

    @property
    def done(self) -> int:
        size = self.partial.stat().st_size if self.partial.exists() else 0
        return size if size <= self.size else 0

    def finish(self, advance: Callable[[int], object], stop: Event) -> None:
        """Makes the file a blob of the Hub's cache. The Hub client then links it into any snapshot that needs it."""
        # A blob is named by its ETag. On the Hub that is the listed hash, but a mirror may have only one of them right.
        etag = str(get_hf_file_metadata(self.url, retry_on_errors=True).etag)
        for _ in range(COPIES):
            self._append(advance, stop)
            if stop.is_set():
                return
            if any(_has_hash(self.partial, expected) for expected in {self.listed_hash, etag}):
                self.partial.replace(self.partial.with_name(etag))
                return
            advance(-self.size)
            self.partial.unlink()
        raise MlxspecError(
            f"{self.url} arrived damaged {COPIES} times, with another hash than the Hub lists, and was not kept. "
            "Check your proxy or HF_ENDPOINT, then run the command again."
        )

    def _append(self, advance: Callable[[int], object], stop: Event) -> None:
        start = self.done
        self.partial.parent.mkdir(parents=True, exist_ok=True)
        with self.partial.open("ab") as file:
            file.truncate(start)
            for chunk in read(self.url, start, self.size, self.size, takes_whole=True):
                advance(file.write(chunk))
                if stop.is_set():
                    return


def finish_all(downloads: list[Download], label: str, quiet: bool) -> None:
    """Runs downloads side by side under one progress bar. An error or Ctrl-C stops them all, and keeps their bytes."""
    total = sum(download.size for download in downloads)
    done = sum(download.done for download in downloads)
    stop = Event()
    with (
        tqdm(desc=label, total=total, initial=done, unit="B", unit_scale=True, disable=quiet or None) as bar,
        ThreadPoolExecutor(PARALLEL_FILES) as pool,
    ):
        try:
            for future in as_completed([pool.submit(download.finish, bar.update, stop) for download in downloads]):
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
