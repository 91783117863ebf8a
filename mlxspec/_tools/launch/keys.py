"""The key of a server that `launch` started is in a private file, so that the same user's next `launch` can join it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ... import _machine
from ..._files import replacing
from .server import Address


def _file(address: Address) -> Path:
    return _machine.cache_folder() / "keys" / f"{address.client_host}-{address.port}"


def stored(address: Address) -> str | None:
    with suppress(OSError, ValueError):
        return _file(address).read_text(encoding="utf-8")
    return None


@contextmanager
def storing(address: Address) -> Iterator[None]:
    with suppress(OSError), replacing(_file(address)) as temporary:
        temporary.touch(mode=0o600)
        temporary.write_text(address.api_key or "", encoding="utf-8")
    try:
        yield
    finally:
        with suppress(OSError):
            _file(address).unlink()
