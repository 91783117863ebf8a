"""What a caller is given: a reply in chunks as it is written, and whole at its end."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from .._decode.reply import Logprobs, TokenOrigin
from .events import Event, Reasoning, Text
from .tools import Json


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Json

    def result_message(self, content: Any) -> Json:
        """The message that gives the model what the tool returned. Anything but text is written as JSON."""
        text = content if isinstance(content, str) else to_json(content, fallback=str).decode()
        return {"role": "tool", "tool_call_id": self.id, "content": text}


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished reply. The fields are the keys of `generate --json`."""

    text: str  # This is what the model wrote, with its markers. The next three are its parts.
    reasoning: str
    answer: str
    tool_calls: list[ToolCall]
    parsed: Any = None  # This is the answer's value under `json_schema`.
    tokens: list[int]
    finish_reason: str
    method: str
    backend: str
    prompt_tokens: int
    cached_tokens: int
    prompt_tps: float
    generation_tps: float
    rounds: int
    drafted: int
    accepted: int
    peak_memory: float
    logprobs: list[Logprobs] | None = None

    @property
    def message(self) -> Json:
        """The reply as a message in OpenAI's form, to append to the conversation."""
        return assistant_message(self.reasoning, self.answer, self.tool_calls)


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One token, with the text and the events that it completes. The last chunk has no token, and has the result."""

    text: str
    events: Sequence[Event] = ()
    token: int | None = None
    origin: TokenOrigin | None = None
    result: Result | None = None
    logprobs: Logprobs | None = None

    @property
    def from_draft(self) -> bool:
        return self.origin not in (None, TokenOrigin.TARGET)

    @property
    def reasoning(self) -> str:
        """What this chunk adds to the reasoning."""
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    @property
    def answer(self) -> str:
        """What this chunk adds to the answer."""
        return "".join(event.text for event in self.events if isinstance(event, Text))


def assistant_message(reasoning: str, answer: str, calls: Sequence[ToolCall] = ()) -> Json:
    message: Json = {"role": "assistant", "content": answer}
    if reasoning:
        message["reasoning_content"] = reasoning
    for call in calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return message
