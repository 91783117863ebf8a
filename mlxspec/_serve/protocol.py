"""What every protocol provides: a checked body, and the reply in its own shapes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .._chat.events import End, Event, Text
from .._errors import OptionError, brief
from .chat_request import ChatRequest, ContextRefusal, Json, Refusal, new_id
from .fields import apply_fields, refuse_if_set, set_option
from .history import History
from .json_reader import JsonReader

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
CONTEXT_CODE = "context_length_exceeded"
# JSON has no infinity. OpenAI gives this for a token that cannot be chosen.
LEAST_LOGPROB = -9999.0
MAX_NAME = 256  # In characters.
MAX_TEMPLATE_SETTINGS = 100

T = TypeVar("T")
# Without fail_fast, pydantic would make an error for each wrong item, under each branch of a union.
Items = Annotated[list[T], Field(fail_fast=True)]
Name = Annotated[str, Field(max_length=MAX_NAME)]
TemplateSettings = Annotated[
    dict[str, bool | int | float | str | None], Field(fail_fast=True, max_length=MAX_TEMPLATE_SETTINGS)
]


class Part(BaseModel):
    """Inside a body, keys that we do not know are annotations, such as `cache_control`."""


class Schema(Part):
    definition: Annotated[Json | None, Field(alias="schema")] = None


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def apply(self, request: ChatRequest, where: str) -> None:
        """`where` is the JSON field that holds this format."""
        if self.type == "text":
            return
        definition = (self.json_schema or self).definition
        if definition is None and self.type == "json_schema":
            raise Refusal(400, "A format of type json_schema has no schema. Add one, or use json_object.", where)
        set_option(request, where, "json_schema", {"type": "object"} if definition is None else definition)


class ThinkingSetting(Part):
    """Anthropic's setting. Any type but `enabled` and `disabled` leaves the choice to the server."""

    type: str = "enabled"
    budget_tokens: Any = None
    display: str | None = None


class ReasoningSettings(Part):
    """The setting of the Responses API, with OpenRouter's additions."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Any = None
    mode: Any = None
    experimental: Any = None


class Body(BaseModel):
    """Fields that are not declared here, the sampling fields among them, are read by `apply_fields`."""

    model_config = ConfigDict(extra="allow")
    PROMPT_FIELD: ClassVar[str] = "messages"

    model: Annotated[str, Field(max_length=4096)] | None = None
    stream: bool | None = False
    chat_template_kwargs: TemplateSettings | None = None
    # Every server has its own way to ask for reasoning, and each route takes all of them.
    reasoning_effort: str | None = None
    reasoning: ReasoningSettings | None = None
    thinking: ThinkingSetting | bool | None = None
    enable_thinking: bool | None = None
    think: bool | str | None = None

    @classmethod
    def parse(cls, data: bytes) -> tuple[Self, ChatRequest]:
        """The checked body, and the request that it makes."""
        reader = JsonReader()
        with body_fields(data, reader, cls.PROMPT_FIELD) as fields:
            body = cls.model_validate(fields)
            return body, body.ask(History(cls.PROMPT_FIELD, reader))

    def ask(self, history: History) -> ChatRequest:
        """`history` is empty, for the body's conversation."""
        raise NotImplementedError

    def start(self, prompt: Any) -> ChatRequest:
        """A request with the settings that every protocol has."""
        request = ChatRequest(prompt, template=dict(self.chat_template_kwargs or {}))
        self._set_thinking(request)
        apply_fields(request, self.model_extra or {})
        return request

    def start_chat(self, history: History) -> ChatRequest:
        request = self.start(history.finished())
        request.tool_table = history.tools
        request.notices += history.notices
        request.attachments = history.attachments
        return request

    def _set_thinking(self, request: ChatRequest) -> None:
        reasoning = self.reasoning or ReasoningSettings()
        refuse_if_set("reasoning.mode", reasoning.mode)
        refuse_if_set("reasoning.experimental", reasoning.experimental)
        effort = self.reasoning_effort or reasoning.effort or (self.think if isinstance(self.think, str) else None)
        if effort:
            request.reasoning_effort = effort
            request.options["thinking"] = effort != "none"
        if reasoning.max_tokens is not None:
            set_option(request, "reasoning.max_tokens", "thinking_budget", reasoning.max_tokens)
        if isinstance(self.thinking, ThinkingSetting):
            if self.thinking.type in ("enabled", "disabled"):
                request.options["thinking"] = self.thinking.type == "enabled"
            if self.thinking.budget_tokens is not None:
                set_option(request, "thinking.budget_tokens", "thinking_budget", self.thinking.budget_tokens)
        for switch in (reasoning.enabled, self.think, self.thinking, self.enable_thinking):
            if isinstance(switch, bool):
                request.options["thinking"] = switch


@contextmanager
def body_fields(data: bytes, reader: JsonReader, main_field: str) -> Iterator[Json]:
    """Gives a body's fields, and turns what goes wrong in checking them into a refusal that names one."""
    fields = _json_object(data, reader)
    try:
        yield fields
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that the client meant.
        problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
        where = _field_path(fields, problem["loc"], problem["type"] == "missing") or main_field
        reason = "Input should be a JSON object" if problem["type"] == "model_type" else problem["msg"]
        raise Refusal(400, f"{where}: {reason}.", where) from error
    except OptionError as error:
        raise Refusal(400, str(error), error.option) from error
    except RecursionError as error:
        raise Refusal(400, "The body is nested too deeply. Flatten it.", "body") from error


def _json_object(data: bytes, reader: JsonReader) -> Json:
    try:
        value = reader.read(data)
    except Refusal:
        raise
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {brief(error)}. Send one JSON object.", "body") from error
    if not isinstance(value, dict):
        raise Refusal(400, "The body is not a JSON object. Send one.", "body")
    return value


def _field_path(value: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """Pydantic's location of an error, without the names of our types that it puts among the client's keys."""
    path = []
    for step in location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    if missing:
        path.append(location[-1])
    return ".".join(str(step)[:200] for step in path)[:200]


@dataclass
class Writer(ABC):
    """Turns one reply's events into a stream, and afterwards into the whole answer.

    A message that it yields may share objects with later ones, so serialize each before asking for the next.
    """

    ID_PREFIX: ClassVar[str]
    # If this is set, each streamed message is named by its type. If not, the stream ends with [DONE].
    NAMES_EVENTS: ClassVar[bool] = True
    # If this is set, a client that streams is told of a full context inside the stream, and not by the status.
    STREAMS_CONTEXT_ERROR: ClassVar[bool] = False

    body: Any
    request: ChatRequest
    model: str
    spelling: Callable[[int], Json]
    prompt_tokens: int = 0
    created: int = field(default_factory=lambda: int(time.time()))
    end: End | None = None

    @cached_property
    def id(self) -> str:
        return new_id(self.ID_PREFIX)

    def begin(self) -> Iterator[Json]:
        return iter(())

    @abstractmethod
    def add(self, event: Event) -> Iterator[Json]: ...

    @abstractmethod
    def keep_alive(self) -> Iterator[Json]:
        """Messages that add nothing to the reply. Agents time out on a stream that has only comments."""

    @abstractmethod
    def whole(self) -> Json: ...

    @staticmethod
    def error(refusal: Refusal) -> Json:
        message = str(refusal)
        code = "model_not_found" if (refusal.status, refusal.field) == (404, "model") else None
        if isinstance(refusal, ContextRefusal):
            # LiteLLM, and so aider, looks for this sentence and ignores the code.
            message = f"This model's maximum context length is {refusal.limit} tokens. {message}"
            code = CONTEXT_CODE
        kind = ERROR_TYPES.get(refusal.status, "server_error" if refusal.status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": refusal.field, "code": code}}

    def failed(self, refusal: Refusal) -> Json:
        """The error in the middle of a stream."""
        return self.error(refusal)

    def logprobs(self, event: Text) -> list[Json]:
        def entry(token: int, logprob: float) -> Json:
            return self.spelling(token) | {"logprob": max(logprob, LEAST_LOGPROB)}

        return [
            entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*pair) for pair in scored.top_logprobs]}
            for scored in event.logprobs
        ]
