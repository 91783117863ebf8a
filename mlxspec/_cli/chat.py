"""`mlxspec chat`."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from threading import Event
from typing import TYPE_CHECKING, Any

from .._errors import MlxspecError
from . import flags, terminal
from .chat_input import read_turns
from .generate import Colour

if TYPE_CHECKING:
    from .._engine.conversation import Conversation
    from .._engine.core import EngineCore

HELP = "Ctrl-C stops a reply. r starts over, h shows this, and q or Ctrl-D leaves."


@flags.with_flags(flags.MODELS, flags.REPLY, flags.CACHE)
def chat(settings: dict[str, Any], colour: Colour = False) -> None:
    """Hold a conversation that keeps its cache between turns."""
    from .._engine.load import load_core

    converse(load_core(**settings), colour)


def converse(core: "EngineCore", colour: bool = False) -> None:
    """Chat with a loaded model until the user leaves."""
    from .._engine.conversation import Conversation
    from .._machine import wired_memory

    if not core.tokenizer.has_chat_template:
        raise MlxspecError("This model has no chat template. Use `mlxspec generate`, or an instruction-tuned model.")
    with wired_memory():  # Wiring the weights again would delay every reply.
        _converse(Conversation(core), colour)


def _converse(conversation: "Conversation", colour: bool) -> None:
    messages: list[dict[str, str]] = []
    terminal.errors.print(HELP, style="dim")
    for line in read_turns():
        if line == "q":
            break
        if line == "r":
            messages.clear()
        elif line == "h":
            terminal.errors.print(HELP, style="dim")
        elif line:
            question = {"role": "user", "content": line}
            try:
                if (answer := _answer(conversation, [*messages, question], colour)) is not None:
                    messages += [question, {"role": "assistant", "content": answer}]
            except MlxspecError as error:
                terminal.say(f"{error} (r starts over.)", "error", "red")


@contextmanager
def _interrupts() -> Iterator[Event]:
    """Ctrl-C sets the event, so that a reply can stop between rounds, where its cache stays usable."""
    pressed = Event()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)


def _answer(conversation: "Conversation", messages: list[dict[str, str]], colour: bool) -> str | None:
    """Stream one reply and return what was shown of it; None if it was stopped before it began."""
    text = ""
    result = None
    with _interrupts() as pressed, terminal.progress_bar("Reading the prompt") as bar:

        def progress(done: int, total: int) -> None:
            if pressed.is_set():
                raise InterruptedError
            bar(done, total)

        with suppress(InterruptedError), closing(conversation.stream(messages, progress, goes_on=True)) as chunks:
            for chunk in chunks:
                terminal.show(chunk, colour)
                text += chunk.text
                result = chunk.result
                if pressed.is_set():
                    break
    print(flush=True)
    if result:
        terminal.summarise(result)
    else:
        terminal.errors.print("Stopped.", style="dim")
    return text if text or result else None
