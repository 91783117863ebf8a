"""Text that comes with a question: piped in, or attached in a chat."""

import fcntl
import os
import re
import select
import sys
import termios
from contextlib import suppress
from typing import BinaryIO

from .._decoding import decode
from .._errors import MlxspecError, log

PATIENCE_SECONDS = 2


def _read(file: BinaryIO, name: str) -> str:
    from .._chat.prompt import MAX_CHARACTERS

    data = file.read(MAX_CHARACTERS + 1)
    if len(data) > MAX_CHARACTERS:
        raise MlxspecError(f"{name} has more than {MAX_CHARACTERS:,} bytes. Shorten it.")
    return decode(data)


def _plain(text: str, name: str) -> str:
    """However a file was saved, the model reads the same text. `cat` leaves byte-order marks between files."""
    if "\0" in text or text.startswith("%PDF-"):
        raise MlxspecError(f"{name} is not plain text. Export it as UTF-8 text, or give a picture as --image.")
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")).rstrip()


def standard_input() -> str:
    """Returns it as it is, for a prompt that is a dash."""
    if not (text := _read(sys.stdin.buffer, "Standard input")):
        raise MlxspecError("Standard input is empty. Pipe the prompt in, or give it in place of the dash.")
    return text


def piped() -> str:
    """Returns nothing if standard input is a terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError):
        if not select.select([sys.stdin], [], [], PATIENCE_SECONDS)[0]:
            log.info("Waiting for the text on standard input. If there is none, add </dev/null to the command.")
    return _plain(_read(sys.stdin.buffer, "Standard input"), "Standard input")


def is_waiting() -> bool:
    """Whether piped text is there. None of it is read, since a loop in the shell may own it."""
    with suppress(OSError, AttributeError):
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False


def attached(path: str) -> str:
    """Returns a file's text, under its name."""
    if not os.path.isfile(path):
        raise MlxspecError(f"There is no file {path[:200]}. Give only paths here, and your question next.")
    with open(path, "rb") as file:
        text = _plain(_read(file, path), path)
    if not text:
        raise MlxspecError(f"{path} is empty. Attach another file.")
    return f"{os.path.basename(path)}:\n\n{text}\n"
