"""How mlxspec tells its user about trouble: one exception type, and one logger for notices."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("mlxspec")


class MlxspecError(ValueError):
    """Bad input. The message names the cause and the remedy."""


@contextmanager
def silenced() -> Iterator[None]:
    """For work on models that are not the user's, whose notices would mislead."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def brief(error: BaseException, limit: int = 300) -> str:
    """Another library's exception as a fragment of one of our messages."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if isinstance(error, KeyError):
        text = f"missing key {text}"
    return text if len(text) <= limit else text[:limit] + "..."
