"""What a model's reply is read back as."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .._decode.reply import Logprobs, Token


@dataclass(frozen=True)
class _Event:
    # These were read since the event before, and each says where it came from. So every token is in one event, with
    # the text that it wrote or, if it wrote a marker, with the next.
    tokens: Sequence[Token] = field(default=(), kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Reasoning(_Event):
    text: str


@dataclass(frozen=True)
class Text(_Event):
    """More of the answer."""

    text: str

    @property
    def logprobs(self) -> list[Logprobs]:
        return [token.logprobs for token in self.tokens if token.logprobs]


@dataclass(frozen=True)
class CallStart(_Event):
    """The model has begun a call to one of the request's tools. It is not a call until its `CallEnd`."""

    id: str
    name: str


@dataclass(frozen=True)
class CallDelta(_Event):
    """More of the open call's arguments, as JSON text. The closing brace is held until the call is whole."""

    text: str


@dataclass(frozen=True)
class CallEnd(_Event):
    """The open call is whole. `arguments` is a JSON object, and equals the call's deltas joined."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class CallDropped(_Event):
    """The open call was cut off or malformed, and must not be run."""


@dataclass(frozen=True)
class Timings:
    """What a reply took. Unlike its text, this differs from run to run."""

    prefill_seconds: float = 0.0  # From the start of the prefill to the first token.
    decode_seconds: float = 0.0  # From the first token to the last.
    drafted: int = 0  # Drafts from earlier replies are left out, since they would measure another client's text.
    accepted: int = 0


@dataclass(frozen=True)
class End(_Event):
    reason: str  # This is stop, length or tool_calls.
    stop: str | None  # This is the stop string, if one ended the reply.
    # These are counts of tokens.
    prompt: int
    cached: int
    written: int
    thought: int
    drafted: int  # These are the prediction's. Other drafts are not counted, as they may be from others' replies.
    accepted: int  # Those of them that are in the reply.
    context_full: bool = False  # If so, the context ended the reply, and not its limit on length.
    timings: Timings = field(default=Timings(), compare=False)


ReplyEvent = Reasoning | Text | CallStart | CallDelta | CallEnd | CallDropped
Event = ReplyEvent | End
