"""Draws a reply on a terminal as it streams: the reasoning dimmed, and the answer as Markdown."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from .._chat import events
from .._chat.result import Chunk
from .._errors import log
from . import markdown
from .terminal import inert

FRAME_SECONDS = 0.05
DRAWING_SHARE = 0.05  # Drawing holds up the engine, so frames get at most this share of the time.


class ReplyView:
    """A finished block is printed once, and scrolls. Only the block that is being written is drawn again."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._console = live.console
        self._source = ""  # This text has not been printed for good.
        self._is_reasoning = False
        self._has_printed = False
        self._next_frame_at = 0.0

    def show(self, chunk: Chunk) -> None:
        for event in chunk.events:
            if isinstance(event, events.Reasoning | events.Text):
                self.add(event)
        if not chunk.from_draft:  # This token ends its round.
            self.draw()

    def add(self, event: events.Reasoning | events.Text) -> None:
        is_reasoning = isinstance(event, events.Reasoning)
        if is_reasoning != self._is_reasoning:
            self.finish()
            self._is_reasoning = is_reasoning
        self._source += inert(event.text).replace("\r", "")

    def draw(self) -> None:
        """Brings the screen up to date, unless the last frame was too recent."""
        started = time.monotonic()
        if started < self._next_frame_at:
            return
        *finished, self._source = self._blocks()
        self._print(finished)
        height = max(1, self._console.height - 2)  # Lines that have scrolled off the screen cannot be drawn again.
        unfinished = self._source if self._is_reasoning else markdown.ending(self._source, height)
        self._live.update(Group(*self._lines(unfinished)[-height:]), refresh=True)
        self._next_frame_at = started + max(FRAME_SECONDS, (time.monotonic() - started) / DRAWING_SHARE)

    def finish(self) -> None:
        self._source += "\n"
        finished = self._blocks()
        self._source = ""
        self._print(finished)

    def _blocks(self) -> list[str]:
        return self._source.split("\n\n") if self._is_reasoning else markdown.blocks(self._source)

    def _lines(self, block: str) -> list[Text]:
        content = Text(block, "dim") if self._is_reasoning else markdown.Markdown(block)
        lines = markdown.lines(self._console, content)
        return [Text(), *lines] if lines and self._has_printed else lines

    def _print(self, blocks: list[str]) -> None:
        for block in blocks:
            if lines := self._lines(block):
                self._live.update("")
                self._console.print(Group(*lines))
                self._has_printed = True


@contextmanager
def reply_view() -> Iterator[ReplyView]:
    live = Live("", console=Console(theme=markdown.THEME), auto_refresh=False, transient=True, redirect_stderr=False)
    view = ReplyView(live)

    def make_way(notice: logging.LogRecord) -> bool:
        """A notice takes the place of the unfinished block, which the next frame draws below it."""
        live.update("", refresh=True)
        return True

    with live:
        log.addFilter(make_way)
        try:
            yield view
        finally:
            log.removeFilter(make_way)
            view.finish()
            live.update("")
