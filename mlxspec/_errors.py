"""How mlxspec tells its user about trouble: its exceptions, and one logger for notices."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("mlxspec")
GPU_TIMEOUT = re.compile("Impacting Interactivity|GPU Timeout Error")  # Metal says one of these.


class MlxspecError(ValueError):
    """Bad input. The message names the cause and the remedy."""

    def spelled(self, spell: Callable[[str], str]) -> str:
        """Return the message with each option named as its reader typed it: as a flag, say, or a JSON field."""
        return str(self)


class OptionError(MlxspecError):
    """A setting has a value that cannot be used. The message names it as a keyword, unless it is spelled otherwise."""

    def __init__(self, option: str, reason: str, other: str | None = None) -> None:
        """`reason` is the rest of a sentence that starts with the option. Its `{}` stands for the `other` option."""
        super().__init__(option, reason, other)
        self.option = option
        self.reason = reason
        self.other = other

    def spelled(self, spell: Callable[[str], str]) -> str:
        reason = self.reason.replace("{}", spell(self.other)) if self.other else self.reason
        return f"{spell(self.option)} {reason}"

    def __str__(self) -> str:
        return self.spelled(str)


class ContextLengthError(MlxspecError):
    """The prompt does not fit the context. `tokens` is None if it was refused without being counted."""

    def __init__(self, message: str, limit: int = 0, tokens: int | None = None) -> None:
        super().__init__(message)
        self.limit = limit
        self.tokens = tokens


class SchemaMismatchError(MlxspecError):
    """A finished answer or call does not fit its schema. `text` is what the model wrote."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class TokenizerMismatchError(MlxspecError):
    """A draft model's token ids do not mean what the target's do."""


class WrongTargetError(MlxspecError):
    """A draft head was made for another model."""


class NormShiftError(MlxspecError):
    """A draft head's norm weights are off by 1."""


class GpuTimeoutError(MlxspecError):
    """macOS stopped a job on the GPU. Nothing was wrong with the input."""

    def __init__(self) -> None:
        super().__init__(
            "macOS stopped the GPU's work, as it does when one job keeps the display waiting. Try again with a "
            "smaller --prefill-step-size, or with fewer other programs using the GPU."
        )


def is_gpu_timeout(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and GPU_TIMEOUT.search(str(error)) is not None


def as_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


@contextmanager
def silenced() -> Iterator[None]:
    """Hide the notices of models that are not the user's, which would mislead."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def brief(error: BaseException, limit: int = 300) -> str:
    """Turn another library's exception into a fragment of one of our messages."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if isinstance(error, KeyError):
        text = f"missing key {text}"
    return text if len(text) <= limit else text[:limit] + "..."
