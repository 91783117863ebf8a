"""What the terminal shows. Results go to standard output, and everything else to standard error."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._progress import Progress

if TYPE_CHECKING:
    from .._chat.result import Chunk, Result


class _ErrorConsole(Console):
    def on_broken_pipe(self) -> None:
        """A server goes on serving when nobody reads its log any more. Rich would exit."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


errors = _ErrorConsole(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
GIST_LENGTH = 50
QUIET_SECONDS = 0.5  # Work that ends sooner shows no progress.


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        with suppress(OSError):  # A terminal that has been closed must not cut a shutdown short.
            say(record.getMessage(), "warning" if warning else "note", "yellow" if warning else "cyan")


def inert(text: str) -> str:
    """Text that cannot steer a terminal."""
    return CONTROL.sub("\ufffd", text)


def can_redraw() -> bool:
    """Whether standard output is a terminal whose cursor can be moved."""
    return sys.stdout.isatty() and Console().is_interactive


def say(message: str, label: str, colour: str) -> None:
    errors.print(Text.assemble((f"{label}: ", colour), inert(message)))


def tell(text: str) -> None:
    errors.print(inert(text), style="dim", soft_wrap=not errors.is_terminal)


def gist(message: dict[str, Any]) -> str:
    """The start of a message's last text, on one line."""
    content = message["content"]
    if not isinstance(content, str):
        content = next((part["text"] for part in reversed(content) if isinstance(part, dict) and "text" in part), "")
    line = " ".join(str(content).split())
    return line if len(line) <= GIST_LENGTH else f"{line[:GIST_LENGTH]}..."


@contextmanager
def progress_bar(label: str, in_bytes: bool = False) -> Iterator[Progress]:
    """A bar on a terminal; elsewhere a line every ten seconds."""
    from rich import progress

    count = progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn()
    columns = (label, progress.BarColumn(), count, progress.TimeRemainingColumn())
    bar = progress.Progress(*columns, console=errors, transient=True, redirect_stdout=False)
    task = bar.add_task(label)
    due = time.monotonic() + QUIET_SECONDS

    def update(done: int, total: int) -> None:
        nonlocal due
        bar.update(task, completed=done, total=total)
        if done >= total:
            bar.live.stop()
        elif time.monotonic() > due and errors.is_terminal:
            bar.start()
        elif time.monotonic() > due and done:
            errors.print(f"{label}: {done / total:.0%}")
            due = time.monotonic() + 10

    try:
        yield update
    finally:
        bar.live.stop()


def table(title: str, header: list[str], rows: list[list[str]]) -> None:
    """On standard output. No cell is cut short or read as markup."""
    grid = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        grid.add_row(*(Text(inert(cell)) for cell in row))
    Console(width=10_000, highlight=False, markup=False, emoji=False).print(
        Text(inert(title), "bold"), grid, "", sep="\n"
    )


def show(chunk: "Chunk", colour: bool) -> None:
    text = inert(chunk.text) if sys.stdout.isatty() else chunk.text
    sys.stdout.write(f"\x1b[32m{text}\x1b[0m" if colour and chunk.from_draft and text else text)
    sys.stdout.flush()


def reply_figures(result: "Result", with_acceptance: bool = True) -> str:
    parts = [f"{len(result.tokens)} tokens, {result.generation_tps:.1f} tokens/s"]
    if result.rounds:
        # The model's own token counts in every round, even where it is the end token and so not in the reply.
        parts.append(f"{1 + result.accepted / result.rounds:.2f} tokens/round")
    if with_acceptance:
        parts.append(_acceptance(result))
    if result.finish_reason == "length":
        parts.append("cut at the length limit")
    return ", ".join(parts)


def _acceptance(result: "Result") -> str:
    if result.method == "none":
        return "no drafting"
    if not result.drafted:
        return f"{result.method} drafted nothing"
    return f"{result.method} acceptance {result.accepted / result.drafted:.0%} ({result.accepted} of {result.drafted})"


def summarise(result: "Result") -> None:
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    errors.print(
        f"Prompt: {result.prompt_tokens} tokens{cached}, {result.prompt_tps:.1f} tokens/s\n"
        f"Reply: {reply_figures(result)}\n"
        f"Peak memory: {result.peak_memory:.2f} GB",
        style="dim",
    )
