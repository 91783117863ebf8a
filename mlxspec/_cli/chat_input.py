"""Reads the user's turns in `mlxspec chat`, from a terminal or from a pipe."""

import re
import select
import sys
import termios
import tty
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.eventloop import InputHookContext
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import patch_stdout

from .._decoding import decode
from .._errors import brief, log
from .._machine import cache_folder
from . import terminal

PASTE_MARKS_ON = "\x1b[?2004h"
PASTE_MARKS_OFF = "\x1b[?2004l"
QUOTES = '"""'
OPENS_QUOTES = re.compile(rf"\s*(/\w+ +(\w+ +)?)?{QUOTES}")  # They may open a message, or a command's text.
IDLE_SECONDS = 0.5  # Idle work that has nothing to do is asked again after this long.


class IdleWork(NamedTuple):
    """It is done at the prompt of a terminal, while no key is pressed."""

    step: Callable[[], bool]  # This does a short piece, and returns whether there was any.
    pause: Callable[[], None]


class Unrecorded(str):
    """A line that was typed with a space before it. As in a shell, it is not written to any file."""


def unquoted(text: str) -> str:
    is_quoted = text.startswith(QUOTES) and text[len(QUOTES) :].endswith(QUOTES)
    return _trimmed(text[len(QUOTES) : -len(QUOTES)]) if is_quoted else text


def _is_within_quotes(text: str) -> bool:
    return OPENS_QUOTES.match(text) is not None and text.count(QUOTES) % 2 == 1


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def read_turns(commands: Iterable[str] = (), idle: IdleWork | None = None) -> Iterator[str]:
    """Yields each turn until the input ends. On a terminal a paste is one turn; from a pipe each line is one."""
    read = _terminal_reader(commands, idle) if is_interactive() else _read_line
    while True:
        try:
            turn = read()
        except KeyboardInterrupt:
            terminal.errors.print("/bye or Ctrl-D leaves.", style="dim")
        except EOFError:
            return
        else:
            is_unrecorded = is_interactive() and turn.startswith(" ") and "\n" not in turn
            yield Unrecorded(turn.strip()) if is_unrecorded else _trimmed(turn)


@contextmanager
def keys_held() -> Iterator[None]:
    """What is typed or pasted meanwhile is not echoed into the reply, and reaches the next prompt as it was."""
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin, termios.TCSANOW)
    print(PASTE_MARKS_ON, end="", flush=True)
    try:
        yield
    finally:
        print(PASTE_MARKS_OFF, end="", flush=True)
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


class _PrivateHistory(FileHistory):
    """Only its owner can read the file. As in a shell, a message that starts with a space is not written to it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._is_usable = True
        with self._or_only_in_memory():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)

    def load_history_strings(self) -> Iterator[str]:
        if self._is_usable:
            with self._or_only_in_memory():
                yield from super().load_history_strings()

    def store_string(self, string: str) -> None:
        if self._is_usable and not string.startswith(" "):
            with self._or_only_in_memory():
                super().store_string(string.encode(errors="replace").decode())

    @contextmanager
    def _or_only_in_memory(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._is_usable = False
            log.warning(f"The history is not saved: {brief(error)}. Point XDG_CACHE_HOME at a writable folder.")


def _terminal_reader(commands: Iterable[str], idle: IdleWork | None) -> Callable[[], str]:
    keys = KeyBindings()
    keys.add("enter", filter=~is_searching)(_send)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        ">> ",
        multiline=True,
        prompt_continuation=lambda width, line, is_wrapped: "" if is_wrapped else ".. ",
        key_bindings=keys,
        history=_PrivateHistory(cache_folder() / "chat_history"),
        completer=WordCompleter([command for command in commands if command.startswith("/")], sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
    )
    return _with_idle_work(session, idle) if idle else session.prompt


def _with_idle_work(session: PromptSession[str], idle: IdleWork) -> Callable[[], str]:
    def until_input(context: InputHookContext) -> None:
        seconds = 0.0
        while not select.select([context], [], [], seconds)[0]:
            seconds = 0 if idle.step() else IDLE_SECONDS

    def read() -> str:
        idle.pause()
        with patch_stdout(raw=True):  # What the work logs appears above the prompt.
            return session.prompt(inputhook=until_input)

    session.app.key_processor.before_key_press += lambda _: idle.pause()
    return read


def _send(event: KeyPressEvent) -> None:
    """A backslash before Enter starts a new line too, since a Mac's Option key is not Alt unless it is set to be."""
    buffer = event.current_buffer
    if _is_within_quotes(buffer.text):
        buffer.insert_text("\n")
    elif buffer.document.char_before_cursor == "\\":
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def _read_line() -> str:
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    turn = decode(line)
    while _is_within_quotes(turn) and (line := sys.stdin.buffer.readline()):
        turn += decode(line)
    return turn.replace("\r\n", "\n")


def _trimmed(turn: str) -> str:
    """Removes surrounding space, except the indentation that the first of several lines shares with the others."""
    if "\n" not in turn.strip():
        return turn.strip()
    return re.sub(r"\A\s*\n", "", turn.rstrip())
