"""From a client's request to the engine's reply, within the limits that a server sets. It does no MLX work."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from .._chat.events import End, Event, Reasoning, Text
from .._decode.request import Request, Status
from .._engine.core import EngineCore
from .._engine.stream import ReplyStream
from .._errors import ContextLengthError, MlxspecError, log
from .._options import Options
from . import attachments
from .chat_request import ChatRequest, Json, Refusal
from .json_reader import leaves
from .pace import Pace

MAX_STOPS = 32
MAX_STOP_LENGTH = 256
# A prompt is refused unread if it has more characters than the first of these for each token of the context, or more
# than the second and a margin. Templates leave out earlier reasoning, so some prompts are far shorter than they look.
CHARACTERS_A_TOKEN = 64
USUAL_CHARACTERS_A_TOKEN = 6
MARGIN = 2_000_000
# A request may set a template's variables, but not the template, nor anything else that renders it.
RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}
ONLY_THOUGHT = (
    "A reply has no answer, since reasoning took all of its {} tokens. Allow more tokens, send "
    'reasoning_effort "none", or serve with --thinking off.'
)

Delivery = Event | MlxspecError | Json  # JSON is a message of a stream that needs no writer.


class Standing(NamedTuple):
    """How far a request has come. Other threads read this, since the request itself changes under them."""

    status: Status = Status.WAITING
    prefilled: int = 0
    written: int = 0
    written_at: float = 0.0


@dataclass(eq=False)
class ServedReply:
    """The worker's thread calls `forward`. Any thread may set `cancelled`."""

    stream: ReplyStream
    deliver: Callable[[Delivery], object] = lambda event: None
    cancelled: bool = False
    preface: str = ""  # This comes before all but the reasoning.
    pace: Pace = field(default_factory=Pace)
    standing: Standing = field(default_factory=Standing)

    @property
    def request(self) -> Request:
        return self.stream.request

    def forward(self) -> None:
        """Deliver the events that have come since the last call, or raise what ended the reply."""
        request = self.request
        before = self.standing
        now = self.standing = Standing(
            request.status, request.prefilled, len(request.reply.tokens), request.reply.last_at
        )
        if now.written > before.written > 0:  # The first token took the prefill, which is no part of the speed.
            self.pace.add(now.written - before.written, before.written_at, now.written_at)
        self._deliver_news()

    def _deliver_news(self) -> None:
        for chunk in self.stream.take():
            for event in chunk.events:
                if self.preface and not isinstance(event, Reasoning):
                    self.deliver(Text(self.preface))
                    self.preface = ""
                if isinstance(event, End) and event.reason == "length" and event.thought == event.written:
                    log.warning(ONLY_THOUGHT.format(event.written))
                self.deliver(event)


def open_reply(core: EngineCore, ask: ChatRequest) -> ServedReply:
    options = _options(core, ask)
    prompt, unread = attachments.read(ask, core.sight)
    if unread and options.json_schema is not None:  # A JSON answer has no place for a note.
        raise MlxspecError(unread.reason)
    return ServedReply(core.open(prompt, options, ask.toolset), preface=unread.note if unread else "")


def count_tokens(core: EngineCore, ask: ChatRequest) -> int:
    """Counts even a prompt that does not fit, since that is how a client finds out."""
    options = _options(core, ask)
    prompt, _ = attachments.read(ask, core.sight)
    try:
        return len(core.encode(prompt, options, ask.toolset))
    except ContextLengthError as error:
        if error.tokens is None:
            raise
        return error.tokens


def spelling(core: EngineCore, token: int) -> Json:
    data = core.prompts.spelling.token_bytes(token) if token < core.known_ids else b""
    return {"token": data.decode(errors="replace"), "bytes": list(data)}


def characters(ask: ChatRequest) -> int:
    """The prompt's rough size. The body's is no guide, since it has images and deferred tools."""
    shown = [[tool.description, tool.parameters] for tool in ask.tools if not tool.deferred]
    return sum(len(leaf) + 2 if type(leaf) is str else 4 for leaf in leaves([ask.prompt, shown, ask.template]))


def _options(core: EngineCore, ask: ChatRequest) -> Options:
    limit = core.context_length
    if characters(ask) > min(CHARACTERS_A_TOKEN * limit, USUAL_CHARACTERS_A_TOKEN * limit + MARGIN):
        raise ContextLengthError(
            f"The prompt is too long: this model's context holds {limit} tokens. Shorten it.", limit
        )
    if reserved := ask.template.keys() & RESERVED:
        message = f"chat_template_kwargs cannot set {min(reserved)!r}. Leave it out."
        raise Refusal(400, message, "chat_template_kwargs")
    is_chat = bool(ask.prompt) and isinstance(ask.prompt[0], dict)
    changes = {key: value for key, value in ask.options.items() if value is not None}
    changes |= {"chat_template_config": _template_settings(core, ask), "ignore_chat_template": not is_chat}
    options = core.defaults.updated(changes)
    if len(options.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in options.stop):
        message = f"A request may have {MAX_STOPS} stop strings of {MAX_STOP_LENGTH} characters. Use less."
        raise Refusal(400, message, ask.option_fields.get("stop", "stop"))
    return options


def _template_settings(core: EngineCore, ask: ChatRequest) -> Json:
    """The request's fields win over the server's settings, and its `chat_template_kwargs` over both."""
    settings = dict(core.defaults.chat_template_config or {})
    thinking = ask.options.get("thinking")
    if thinking is None:
        thinking = core.defaults.thinking
    else:
        settings.pop("enable_thinking", None)
    if ask.reasoning_effort and thinking is not False:
        settings |= core.prompts.template.effort_settings(ask.reasoning_effort)
    if ask.continues:
        settings |= {"add_generation_prompt": False, "continue_final_message": True}
    return settings | ask.template
