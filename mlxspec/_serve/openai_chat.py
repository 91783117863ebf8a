"""OpenAI's /v1/chat/completions and /v1/completions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt

from .._chat.events import CallDelta, CallDropped, CallEnd, CallStart, End, Event, Reasoning, Text
from .._chat.infill import Infill
from .._chat.tools import Tool
from .chat_request import ChatRequest, Json, Refusal
from .fields import set_option
from .history import SYSTEM_ROLES, History
from .protocol import Body, Format, Items, Name, Part, Writer
from .tool_table import INPUT, CustomInput, Origin, custom_tool


class Definition(Part):
    name: Annotated[Name, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None


class ChatTool(Part):
    type: str = "function"
    function: Definition | None = None
    custom: Definition | None = None

    def declare(self, history: History) -> None:
        if function := self.function:
            tool = Tool.function(function.name, function.description, function.parameters, function.strict)
            history.tools.add(Origin(function.name), tool)
        elif custom := self.custom:
            tool = custom_tool(custom.name, custom.description, custom.format)
            history.tools.add(Origin(custom.name, "custom"), tool)
        elif self.type in ("function", "custom"):
            raise Refusal(400, f"A tool of type {self.type} has no key {self.type!r}. Define the tool in it.", "tools")
        else:
            history.leave_out("Built-in tools", self.type)

    def name(self) -> str:
        definition = self.function or self.custom
        return definition.name if definition else ""


class AllowedTools(Part):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChatTool]


class ChatToolChoice(ChatTool):
    allowed_tools: AllowedTools | None = None


class Called(Part):
    name: Name | None = None
    arguments: Any = None
    input: Any = None


class ChatCall(Part):
    id: str | None = None
    function: Called = Called()
    custom: Called | None = None

    def plain(self, history: History) -> Json:
        if self.custom:
            return history.call(self.id, self.custom.name, {INPUT: self.custom.input})
        return history.call(self.id, self.function.name, self.function.arguments)


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Json | str] | Json | None = None
    name: Name | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ChatCall] | None = None
    tool_call_id: str | None = None

    def add_to(self, history: History) -> None:
        if self.role in SYSTEM_ROLES:
            history.add_system(self.content)
        elif self.role == "user":
            history.add_user(self.content, self.name)
        elif self.role == "tool":
            history.add_result(self.tool_call_id, self.content, self.name)
        else:
            calls = [call.plain(history) for call in self.tool_calls or []]
            reasoning = self.reasoning_content or self.reasoning
            history.add_assistant(self.content or self.refusal, reasoning, calls, self.name)


class StreamOptions(Part):
    include_usage: bool | None = False


class UsageOptions(Part):
    """OpenRouter's way to ask for usage in a stream."""

    include: bool | None = False


class Common(Body):
    logprobs: Any = None  # Chat gives a switch here, and the older protocol a number of alternatives.
    top_logprobs: Any = None
    n: Annotated[int, Field(ge=1)] | None = None
    response_format: Format | None = None
    stream_options: StreamOptions | None = None
    usage: UsageOptions | bool | None = None

    @property
    def streams_usage(self) -> bool:
        asked = self.usage.include if isinstance(self.usage, UsageOptions) else self.usage
        return bool(asked or (self.stream_options and self.stream_options.include_usage))

    def start(self, prompt: Any) -> ChatRequest:
        request = super().start(prompt)
        request.replies_each = self.n or 1
        set_option(request, "logprobs", "logprobs", self.logprobs)
        set_option(request, "top_logprobs", "logprobs", self.top_logprobs or None)
        if self.response_format:
            self.response_format.apply(request, "response_format")
        return request


class ChatBody(Common):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    tools: Items[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = True
    continue_final_message: bool | None = False
    add_generation_prompt: bool | None = None
    add_special_tokens: Literal[False] | None = None  # The template writes them.

    def ask(self, history: History) -> ChatRequest:
        for tool in self.tools or []:
            tool.declare(history)
        for message in self.messages:
            message.add_to(history)
        request = self.start_chat(history)
        request.one_call = self.parallel_tool_calls is False
        request.continues = bool(self.continue_final_message)
        if self.add_generation_prompt is False and not request.continues:
            message_text = "add_generation_prompt is false. Leave it out, or add continue_final_message."
            raise Refusal(400, message_text, "add_generation_prompt")
        self._choose_tools(request)
        return request

    def _choose_tools(self, request: ChatRequest) -> None:
        choice = self.tool_choice
        if not isinstance(choice, ChatToolChoice):
            request.choose_tools(choice or "auto", [])
        elif allowed := choice.allowed_tools:
            request.choose_tools(allowed.mode if allowed.tools else "none", [tool.name() for tool in allowed.tools])
        else:
            request.choose_tools("required", [choice.name()])


class CompletionBody(Common):
    PROMPT_FIELD: ClassVar[str] = "prompt"
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    suffix: str | None = None
    add_special_tokens: Literal[True] | None = None

    def ask(self, history: History) -> ChatRequest:
        is_several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_several else [self.prompt]
        if self.suffix:
            if not all(isinstance(prompt, str) for prompt in prompts):
                raise Refusal(400, "With a suffix, the prompt has to be text. Send no token ids.", "prompt")
            prompts = [Infill(prompt, self.suffix) for prompt in prompts]
        request = self.start(prompts[0])
        request.further_prompts = prompts[1:]
        return request


def usage(end: End) -> Json:
    return {
        "prompt_tokens": end.prompt,
        "completion_tokens": end.written,
        "total_tokens": end.prompt + end.written,
        "prompt_tokens_details": {"cached_tokens": end.cached},
        "completion_tokens_details": {
            "reasoning_tokens": end.thought,
            "accepted_prediction_tokens": end.accepted,
            "rejected_prediction_tokens": end.drafted - end.accepted,
        },
    }


def timings(end: End) -> Json:
    """llama.cpp's object, which several chat apps show."""
    read = end.prompt - end.cached
    return {
        "cache_n": end.cached,
        "prompt_n": read,
        **_speed("prompt", read, end.timings.prefill_seconds),
        "predicted_n": end.written,
        **_speed("predicted", end.written - 1, end.timings.decode_seconds),  # The prefill gave the first token.
        "draft_n": end.timings.drafted,
        "draft_n_accepted": end.timings.accepted,
    }


def _speed(name: str, tokens: int, seconds: float) -> Json:
    is_timed = tokens > 0 and seconds > 0
    return {
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if is_timed else 0.0,
        f"{name}_per_second": tokens / seconds if is_timed else 0.0,
    }


@dataclass
class ChatWriter(Writer):
    ID_PREFIX = "chatcmpl"
    NAMES_EVENTS = False
    CHUNK_OBJECT: ClassVar[str] = "chat.completion.chunk"
    WHOLE_OBJECT: ClassVar[str] = "chat.completion"

    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    scored: list[Json] = field(default_factory=list)
    call_index: int = -1  # It also counts the calls that were dropped.
    custom: bool = False  # If so, the open call is to a custom tool.
    arguments_begun: bool = False

    def envelope(self, choice: Json | None) -> Json:
        choices = [{"index": 0, "logprobs": None, "finish_reason": None} | choice] if choice else []
        return {
            "id": self.id,
            "object": self.CHUNK_OBJECT,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def begin(self) -> Iterator[Json]:
        yield self.envelope({"delta": {"role": "assistant", "content": ""}})

    def keep_alive(self) -> Iterator[Json]:
        yield self.envelope(self.chunk("", []))

    def chunk(self, text: str, scored: list[Json]) -> Json:
        return {"delta": {"content": text} if text else {}, "logprobs": {"content": scored} if scored else None}

    def add(self, event: Event) -> Iterator[Json]:
        match event:
            case Reasoning(text):
                self.reasoning += text
                yield self.envelope({"delta": {"reasoning_content": text, "reasoning": text}})
            case Text(text):
                scored = self.logprobs(event)
                choice = self.chunk(text, scored)
                self.text += text
                self.scored += scored
                yield self.envelope(choice)
            case CallStart(identity, name):
                self.custom = self.request.tool_table.origin(name).kind == "custom"
                if not self.custom:
                    self.call_index += 1
                    self.arguments_begun = False
                    yield self._call_delta(_function_call(identity, name, ""))
            case CallEnd(identity, name, arguments) if self.custom:
                # It is sent only now, because a client could not tell half of a free text from the whole.
                text = CustomInput(arguments).whole()
                self.calls.append({"id": identity, "type": "custom", "custom": {"name": name, "input": text}})
                self.call_index += 1
                yield self._call_delta(self.calls[-1])
            case CallEnd(identity, name, arguments):
                self.calls.append(_function_call(identity, name, arguments))
            case CallDelta(text) if not self.custom:
                self.arguments_begun = self.arguments_begun or bool(text.strip())
                yield self._call_delta({"function": {"arguments": text}})
            case CallDropped() if not self.custom and not self.arguments_begun:
                # Some clients read no arguments as {} and run the call. None runs one whose JSON is left open.
                yield self._call_delta({"function": {"arguments": "{"}})
            case End(reason):
                self.end = event
                last = self.envelope(self.chunk("", []) | {"finish_reason": reason})
                if self.body.streams_usage:
                    yield last
                    last = self.envelope(None) | {"usage": usage(event)}
                yield last | {"timings": timings(event)}

    def _call_delta(self, fields: Json) -> Json:
        return self.envelope({"delta": {"tool_calls": [{"index": self.call_index} | fields]}})

    def choice(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message |= {"reasoning_content": self.reasoning, "reasoning": self.reasoning}
        if self.calls:
            message |= {"content": self.text or None, "tool_calls": self.calls}
        scored = None if self.request.options.get("logprobs") is None else {"content": self.scored}
        return {"message": message, "logprobs": scored}

    def whole(self) -> Json:
        assert self.end is not None
        reply = self.envelope(self.choice() | {"finish_reason": self.end.reason})
        return reply | {"object": self.WHOLE_OBJECT, "usage": usage(self.end), "timings": timings(self.end)}


def _function_call(identity: str, name: str, arguments: str) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


class CompletionWriter(ChatWriter):
    ID_PREFIX = "cmpl"
    CHUNK_OBJECT = "text_completion"
    WHOLE_OBJECT = "text_completion"

    def begin(self) -> Iterator[Json]:
        return iter(())

    def chunk(self, text: str, scored: list[Json]) -> Json:
        return {"text": text, "logprobs": _table(scored, len(self.text))}

    def choice(self) -> Json:
        return {"text": self.text, "logprobs": _table(self.scored, 0)}


def _table(scored: list[Json], offset: int) -> Json | None:
    """Log probabilities as /v1/completions gives them. The first token starts at `offset` in the text."""
    if not scored:
        return None
    tokens = [entry["token"] for entry in scored]
    # Where two alternatives are spelled alike, the likelier one is kept.
    alternatives = [{best["token"]: best["logprob"] for best in reversed(entry["top_logprobs"])} for entry in scored]
    return {
        "tokens": tokens,
        "token_logprobs": [entry["logprob"] for entry in scored],
        "top_logprobs": alternatives,
        "text_offset": list(accumulate(map(len, tokens[:-1]), initial=offset)),
    }
