"""A chat in progress: its messages, its commands, and each reply."""

import re
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from threading import Event

from .._chat.events import Reasoning, Text
from .._chat.parser import OutputParser
from .._decode.reply import Chunk, Result
from .._engine.conversation import Conversation
from .._engine.core import EngineCore
from .._errors import MlxspecError, as_flag
from . import terminal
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
Up, Ctrl-R        Recall or search earlier messages
Ctrl-C            Stop the reply"""
LEAVING = ("/bye", "/exit", "/quit", "q", "exit", "quit")
LIKE_A_COMMAND = re.compile(r"/[a-z]+( \w+)?")


class _Reply:
    """Sorts a reply's chunks into its reasoning and its answer."""

    def __init__(self, conversation: Conversation) -> None:
        template = conversation.core.prompts.template
        # Stop strings hold text back, and then a chunk is no longer one token's text.
        markers = () if conversation.options.stop else template.marker_tokens
        in_reasoning = conversation.prompt.in_reasoning
        self._parser = OutputParser(template.family, in_reasoning=in_reasoning, marker_tokens=markers)
        self.message = {"role": "assistant", "content": ""}
        self.has_begun = False
        self.result: Result | None = None

    def add(self, chunk: Chunk, is_last: bool) -> list[Reasoning | Text]:
        self.has_begun = True
        self.result = chunk.result
        parsed = self._parser.end(chunk.text) if is_last else self._parser.add(chunk.text)
        events = [event for event in parsed if isinstance(event, Reasoning | Text)]
        for event in events:
            key = "reasoning_content" if isinstance(event, Reasoning) else "content"
            self.message[key] = self.message.get(key, "") + event.text
        return events


class ChatSession:
    def __init__(self, core: EngineCore, colour: bool = False) -> None:
        self._conversation = Conversation(core)
        self._colour = colour
        self._messages: list[dict[str, str]] = []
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
                    self.answer(turn)
                except MlxspecError as error:
                    terminal.say(f"{error.spelled(as_flag)} (/clear starts over.)", "error", "red")
            if turn and is_interactive():
                print()

    def answer(self, text: str) -> None:
        """The conversation keeps what was shown of a stopped reply, and forgets a question that got none."""
        messages = [*self._messages, {"role": "user", "content": text}]
        reply = self._stream(messages)
        if reply.has_begun:
            self._messages = [*messages, reply.message]
        self._last = reply.result
        if reply.result is None:
            _tell("Stopped.")
        elif terminal.can_redraw():
            _tell(terminal.reply_figures(reply.result, with_acceptance=False))
        else:
            terminal.summarise(reply.result)

    def _stream(self, messages: list[dict[str, str]]) -> _Reply:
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
            reply = _Reply(self._conversation)
            with suppress(InterruptedError), closing(chunks):
                for chunk in chunks:
                    is_last = pressed.is_set() or chunk.result is not None
                    events = reply.add(chunk, is_last)
                    if view is None:
                        terminal.show(chunk, self._colour)
                    else:
                        for event in events:
                            view.add(event)
                        if not chunk.from_draft:  # This token ends its round.
                            view.draw()
                    if is_last:
                        break
        if view is None:
            print(flush=True)
        return reply

    def _clear(self) -> None:
        self._messages = []
        self._last = None
        _tell("Starting over.")

    def _think(self, wanted: bool | None = None) -> None:
        """With None, it switches to the other state."""
        if self._conversation.core.prompts.template.family.reasoning is None:
            _tell("This model does not reason.")
            return
        options = self._conversation.options
        variables = dict(options.chat_template_config or {})
        is_off = variables.pop("enable_thinking", None) is False or options.thinking_is_off
        thinking = is_off if wanted is None else wanted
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
