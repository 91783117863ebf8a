"""A chat in progress: its messages, its model, and each reply."""

import gc
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import Any

import mlx.core as mx

from .._chat.images import question
from .._chat.result import Chunk, Result, assistant_message
from .._chat.tools import Json
from .._config import LoadConfig
from .._engine.conversation import Conversation
from .._engine.core import EngineCore
from .._engine.opening import open_core
from .._engine.resolved import Resolved
from .._errors import MlxspecError, as_flag, brief, log
from .._options import Options
from .._resolve.route import resolve
from .._vision.image import Image
from . import chat_commands, chat_settings, dropped, questions, saved_chats, terminal
from .chat_input import IdleWork, Unrecorded, is_interactive, keys_held, read_turns, unquoted
from .reply_view import reply_view
from .saved_chats import Chat
from .terminal import tell

GREETING = "/help lists the commands. Ctrl-C stops a reply, and /bye or Ctrl-D leaves."
PIPED_GREETING = "Each line of the input is a turn. To send it whole, give `mlxspec run` a question, or a dash."


class ChatSession:
    def __init__(
        self,
        core: EngineCore,
        colour: bool = False,
        images: Sequence[Image] = (),
        open_model: Callable[[Resolved], EngineCore] = open_core,
        is_kept: bool = True,
        learns: bool = False,
    ) -> None:
        for image in images:
            core.sight.grid(image)
        self._conversation = Conversation(core)
        self._colour = colour
        self._open_model = open_model
        self._is_kept = is_kept
        self._learns = learns  # Whether `open_model` gives a learner to the models that can have one.
        self._path = saved_chats.new_path()
        self._unanswered: Json | None = None
        self._unrecorded: list[Json] = []  # These questions, and the replies to them, are left out of the file.
        self.chat = Chat(model=_lasting_name(core), settings=chat_settings.typed(core.resolved.config.options))
        self.attached: list[str | Image] = list(images)  # These go with the next question.
        self.last: Result | None = None

    @property
    def core(self) -> EngineCore:
        return self._conversation.core

    @property
    def options(self) -> Options:
        return self._conversation.options

    @property
    def options_in_effect(self) -> Options:
        return self.options.with_recommended(self.core.recommended_sampling if self.options.sampling == "model" else {})

    def run(self) -> None:
        tell(GREETING if is_interactive() else PIPED_GREETING)
        idle = IdleWork(lambda: self._conversation.learn(), lambda: self._conversation.pause_learning())
        for turn in read_turns(chat_commands.NAMES, idle if self._learns else None):
            command = chat_commands.parsed(turn)
            if command and command[0] in chat_commands.LEAVING:
                return
            try:
                if command:
                    chat_commands.carry_out(self, *command)
                elif text := unquoted(turn):
                    self.answer(*self._with_dropped_images(text), is_recorded=not isinstance(turn, Unrecorded))
            except MlxspecError as error:
                if not hasattr(self, "_conversation"):  # Not even the earlier model would open again.
                    raise
                message = str(error) if command else f"{error.spelled(as_flag)} (/clear starts over.)"
                terminal.say(message, "error", "red")
            if turn and is_interactive():
                print()

    def _with_dropped_images(self, turn: str) -> Sequence[str | Image]:
        parts = dropped.split(turn)
        paths = [part for part in parts if isinstance(part, Path)]
        if paths and not self.core.resolved.can_see:
            tell("This model cannot see images, so it gets only the path.")
            return [turn]
        for path in paths:
            tell(f"Added the image {path.name}.")
        return [Image.from_file(part) if isinstance(part, Path) else part for part in parts]

    def answer(self, *parts: str | Image, is_recorded: bool = True) -> None:
        asked = question(*self.attached, *parts)
        if not is_recorded:
            self._unrecorded.append(asked)
            tell("This message starts with a space, so neither it nor its reply is saved.")
        self._unanswered = asked
        self._reply_to([*self.chat.messages, asked])

    def retry(self) -> None:
        """The reply that it replaces stays until the new one has begun."""
        messages = [*self.chat.messages, self._unanswered] if self._unanswered else self.chat.messages
        if messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise MlxspecError("There is no question to answer again. Ask one first.")
        if self.options.seed is not None or self.options_in_effect.temp == 0:
            tell("With these settings the reply is the same each time. /set temp 0.8 and /set seed off vary it.")
        self._reply_to(messages)

    def _reply_to(self, messages: list[Json]) -> None:
        """The conversation keeps what was shown of a stopped reply. Only /retry remembers a question that got none."""
        if self._unanswered:
            self.keep(self._unanswered)
        self.last = None
        if self._learns:  # Nothing that is written with a salt is kept.
            is_private = any(message is unrecorded for message in messages for unrecorded in self._unrecorded)
            self._conversation.options = self.options.updated({"cache_salt": "unrecorded" if is_private else ""})
        try:
            shown = self._stream(messages)
        except MlxspecError:
            self.keep()
            if self.attached:  # They may be what did not fit.
                self.attached = []
                tell("The attachments were dropped with that question.")
            raise
        if shown:
            reasoning = "".join(chunk.reasoning for chunk in shown)
            self.chat.messages = [*messages, assistant_message(reasoning, "".join(chunk.answer for chunk in shown))]
            if self._unanswered:
                self.attached = []
            self._unanswered = None
            self.last = shown[-1].result or self._conversation.reply.result()
        self.keep()
        if not shown or not shown[-1].result:
            tell("Stopped.")
        elif terminal.can_redraw():
            tell(terminal.reply_figures(shown[-1].result, with_acceptance=False))
        else:
            terminal.summarise(shown[-1].result)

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

    def recorded(self, *more: Json) -> Chat:
        """Returns the chat as it is saved."""
        messages = []
        is_left_out = False
        for message in [*self.chat.messages, *more]:
            if message["role"] == "user":
                is_left_out = any(message is unrecorded for unrecorded in self._unrecorded)
            if not is_left_out:
                messages.append(message)
        return self.chat.model_copy(update={"messages": messages})

    def keep(self, *more: Json) -> None:
        """Saves the chat among the recent ones. One with no messages does not displace the last."""
        if not self._is_kept:
            return
        try:
            if (chat := self.recorded(*more)).messages:
                saved_chats.write(chat, self._path)
            else:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            log.warning(f"The chat is not saved: {brief(error)}. Point XDG_DATA_HOME at a writable folder.")

    def change(self, settings: dict[str, Any]) -> None:
        self._conversation.options = self.options.updated(settings)
        self.chat.settings = self.chat.settings | settings
        self.keep()

    def _start(self, messages: list[Json]) -> None:
        self._path = saved_chats.new_path()
        self.chat.messages = messages
        self._unanswered = self.last = None

    def clear(self) -> None:
        self._start([])
        self.attached = []
        tell("Starting over.")

    def go_on_with(self, chat: Chat) -> None:
        """The model stays the one that is loaded."""
        settings = {chat_settings.name_of(name): value for name, value in chat.settings.items()}
        self._conversation.options = self._with_only(settings)
        self.chat.settings = settings
        self._start(chat.messages)
        self.keep()
        earlier = "" if chat.model == self.chat.model else f" It was with {chat.model}, which /model can bring back."
        tell(f"Going on after {len(chat.messages)} messages.{earlier}")
        for message in chat.messages[-2:]:
            tell(f"{message['role']}: {terminal.gist(message)}")
        if chat.messages and chat.messages[-1]["role"] == "user":
            tell("That question got no reply. /retry answers it.")

    def _with_only(self, settings: dict[str, Any]) -> Options:
        """Returns the model's options with these settings, and without those of the chat before."""
        defaults = self.core.defaults
        others = defaults.model_dump(exclude_unset=True, exclude=set(chat_settings.NAMES))
        follows_model = settings.get("sampling") != "greedy" and self.core.recommended_sampling
        return Options().updated(others | settings | {"sampling": "model" if follows_model else "greedy"})

    def switch_to(self, model: str) -> None:
        """The old model is freed first, since two may not fit. Flags about it and its drafter do not carry over."""
        before = self.core.resolved
        options = Options(sampling="model").updated(self.chat.settings)
        resolved = resolve(LoadConfig(model, backend=before.config.backend, options=options), questions.agrees_to)
        del self._conversation
        try:
            self._open(resolved)
        except MlxspecError as error:
            terminal.say(error.spelled(as_flag), "error", "red")
        if not hasattr(self, "_conversation"):
            self._open(before)

    def _open(self, resolved: Resolved) -> None:
        gc.collect()
        mx.clear_cache()
        self._conversation = Conversation(self._open_model(resolved))
        self._conversation.options = self._with_only(self.chat.settings)
        self.chat.model = _lasting_name(self.core)
        self.last = None
        self.keep()


def _lasting_name(core: EngineCore) -> str:
    """A folder must be found again from any other."""
    name = str(core.resolved.config.model)
    return os.path.abspath(name) if os.path.exists(name) else name


@contextmanager
def _interrupts() -> Iterator[Event]:
    """Ctrl-C sets the event, so that a reply can stop between rounds, where its cache stays usable."""
    pressed = Event()
    before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
