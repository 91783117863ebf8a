"""A chat in progress: its messages, its commands, and each reply."""

import re
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event

from .._chat.images import question
from .._chat.result import Chunk, Result, assistant_message
from .._chat.tools import Json
from .._engine.conversation import Conversation
from .._engine.core import EngineCore
from .._errors import MlxspecError, as_flag
from .._vision.image import Image
from . import dropped, terminal
from .chat_input import is_interactive, keys_held, read_turns
from .reply_view import reply_view

GREETING = "/help lists the commands. Ctrl-C stops a reply, and /bye or Ctrl-D leaves."
HELP = """\
/clear, r         Start over
/think [on|off]   Switch the model's reasoning
/stats            Show the last reply's figures, and how full the context is
/help, h          Show this
/bye, q, Ctrl-D   Leave

Enter             Send. A paste is one message.
Alt-Enter         Start a new line. So does \\ before Enter.
Drop a file       Show the model an image. A path in backticks stays text.
Up, Ctrl-R        Recall or search earlier messages
Ctrl-C            Stop the reply"""
LEAVING = ("/bye", "/exit", "/quit", "q", "exit", "quit")
LIKE_A_COMMAND = re.compile(r"/[a-z]+( \w+)?")


class ChatSession:
    def __init__(self, core: EngineCore, colour: bool = False, images: Sequence[Image] = ()) -> None:
        """`images` go with the first question."""
        self._conversation = Conversation(core)
        self._colour = colour
        self._first_images = images
        self._messages: list[Json] = []
        self._last: Result | None = None
        self._commands: dict[str, Callable[[], None]] = {
            "/clear": self._clear,
            "r": self._clear,
            "/think": self._think,
            "/think on": partial(self._think, True),
            "/think off": partial(self._think, False),
            "/stats": self._stats,
            **dict.fromkeys(("/help", "/?", "h"), partial(_tell, HELP)),
        }

    def run(self) -> None:
        _tell(GREETING)
        for turn in read_turns([*self._commands, "/bye"]):
            if turn in LEAVING:
                return
            if turn in self._commands:
                self._commands[turn]()
            elif is_interactive() and LIKE_A_COMMAND.fullmatch(turn):
                _tell(f"{turn} is not a command. /help lists them.")
            elif turn:
                try:
                    self.answer(*self._with_dropped_images(turn))
                except MlxspecError as error:
                    terminal.say(f"{error.spelled(as_flag)} (/clear starts over.)", "error", "red")
            if turn and is_interactive():
                print()

    def _with_dropped_images(self, turn: str) -> Sequence[str | Image]:
        parts = dropped.split(turn)
        paths = [part for part in parts if isinstance(part, Path)]
        if paths and not self._conversation.core.resolved.can_see:
            _tell("This model cannot see images, so it gets only the path.")
            return [turn]
        for path in paths:
            _tell(terminal.inert(f"Added the image {path.name}."))
        return [Image.from_file(part) if isinstance(part, Path) else part for part in parts]

    def answer(self, *parts: str | Image) -> None:
        """The conversation keeps what was shown of a stopped reply, and forgets a question that got none."""
        messages = [*self._messages, question(*self._first_images, *parts)]
        shown = self._stream(messages)
        self._last = None
        if shown:
            self._first_images = ()
            reasoning = "".join(chunk.reasoning for chunk in shown)
            self._messages = [*messages, assistant_message(reasoning, "".join(chunk.answer for chunk in shown))]
            self._last = shown[-1].result
        if self._last is None:
            _tell("Stopped.")
        elif terminal.can_redraw():
            _tell(terminal.reply_figures(self._last, with_acceptance=False))
        else:
            terminal.summarise(self._last)

    def _stream(self, messages: list[Json]) -> list[Chunk]:
        """Show the reply until it ends or is stopped, and return its chunks."""
        shown = []
        with ExitStack() as stack:
            pressed = stack.enter_context(_interrupts())
            if is_interactive():
                stack.enter_context(keys_held())
            is_rendered = terminal.can_redraw() and not self._colour
            view = stack.enter_context(reply_view()) if is_rendered else None
            bar = stack.enter_context(terminal.progress_bar("Reading the prompt"))

            def progress(done: int, total: int) -> None:
                if pressed.is_set():
                    raise InterruptedError
                bar(done, total)

            chunks = self._conversation.stream(messages, progress, goes_on=True)
            with suppress(InterruptedError), closing(chunks):
                for chunk in chunks:
                    shown.append(chunk)
                    if view is None:
                        terminal.show(chunk, self._colour)
                    else:
                        view.show(chunk)
                    if pressed.is_set():
                        break
        if view is None:
            print(flush=True)
        return shown

    def _clear(self) -> None:
        self._messages = []
        self._last = None
        _tell("Starting over.")

    def _think(self, wanted: bool | None = None) -> None:
        """With None, it switches to the other state."""
        template = self._conversation.core.prompts.template
        if template.family.reasoning is None:
            _tell("This model does not reason.")
            return
        options = self._conversation.options
        variables = dict(options.chat_template_config or {})
        switches = (variables.pop("enable_thinking", None), options.thinking, template.thinks_by_default)
        is_on = next(switch for switch in switches if switch is not None) and not options.thinking_is_off
        thinking = not is_on if wanted is None else wanted
        budget = options.thinking_budget or None  # A budget of zero would keep reasoning off.
        changes = {"thinking": thinking, "thinking_budget": budget, "chat_template_config": variables}
        self._conversation.options = options.updated(changes)
        _tell(f"Thinking is {'on' if thinking else 'off'}.")

    def _stats(self) -> None:
        if self._last is None:
            _tell("There are no figures until a reply has run to its end.")
            return
        terminal.summarise(self._last)
        used = self._last.prompt_tokens + len(self._last.tokens)
        _tell(f"Context: {used:,} of {self._conversation.core.context_length:,} tokens")


def _tell(text: str) -> None:
    terminal.errors.print(text, style="dim", soft_wrap=not terminal.errors.is_terminal)


@contextmanager
def _interrupts() -> Iterator[Event]:
    """Ctrl-C sets the event, so that a reply can stop between rounds, where its cache stays usable."""
    pressed = Event()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
