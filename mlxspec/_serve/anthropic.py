"""Anthropic's /v1/messages."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from .._chat.events import CallDelta, CallDropped, CallEnd, CallStart, End, Event, Reasoning, Text
from .._chat.tools import Tool
from .chat_request import ChatRequest, ContextRefusal, Json, Refusal
from .fields import refuse_if_set, set_option
from .history import History
from .protocol import Body, Format, Items, Name, Part, ThinkingSetting, Writer
from .tool_table import Origin

ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Some clients send a thinking block back as plain text unless it has a signature. If the client asked not to see the
# reasoning, it follows this prefix in Base64, so that it comes back with the history and the prompt stays cached.
SIGNATURE = "mlxspec.1."
# A client that forces a call may expect it as the first block, so an empty one opens only after this many pings.
PINGS_BEFORE_FORCED_CALL = 6


class AnthropicTool(Part):
    type: str | None = None
    name: Name = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = False

    def declare(self, history: History) -> None:
        if self.type not in (None, "custom"):
            history.leave_out("Built-in tools", self.type)
        elif not self.name:
            raise Refusal(400, "A tool has no name. Add one.", "tools")
        else:
            tool = Tool.function(self.name, self.description, self.input_schema, self.strict)
            history.tools.add(Origin(self.name), replace(tool, deferred=bool(self.defer_loading)))


class AnthropicMessage(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json] = ""

    def add_to(self, history: History) -> None:
        parts: list[Json | str] = []
        calls = []
        reasoning = []
        blocks: list[Json] = [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content
        for block in blocks:
            match block:
                case {"type": "thinking" | "redacted_thinking"}:
                    reasoning.append(_reasoning_of(block))
                case {"type": "tool_use"}:
                    calls.append(history.call(_text(block, "id"), _text(block, "name"), block.get("input")))
                case {"type": "tool_result"}:
                    prefix = "Error: " if block.get("is_error") else ""
                    history.add_result(_text(block, "tool_use_id"), prefix + history.text(block.get("content")))
                case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                    tool = AnthropicTool.model_validate(definition | {"defer_loading": True})
                    tool.declare(history)
                    parts.append(history.tools.loaded(tool.name))
                case {"type": "tool_addition", "tool": {"name": str(name)}}:
                    parts.append(history.tools.loaded(name))
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    parts.append(f"Do not call the tool {name} any more.")
                case _:
                    parts.append(block)
        if self.role == "assistant":
            history.add_assistant(parts, "".join(reasoning), calls)
        elif self.role == "system":
            history.add_system(parts)
        else:
            history.add_user(parts)


def _text(block: Json, key: str) -> str:
    value = block.get(key)
    return value if isinstance(value, str) else ""


def _reasoning_of(block: Json) -> str:
    shown = _text(block, "thinking")
    signature = _text(block, "signature")
    if shown or not signature.startswith(SIGNATURE):
        return shown
    try:
        return base64.b64decode(signature.removeprefix(SIGNATURE)).decode()
    except ValueError:
        return ""


class AnthropicToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = False

    def apply(self, request: ChatRequest) -> None:
        if self.type == "tool" and not self.name:
            raise Refusal(400, "tool_choice of type tool has no name. Add one.", "tool_choice")
        choice = "required" if self.type in ("any", "tool") else self.type
        request.choose_tools(choice, [self.name] if self.type == "tool" and self.name else [])
        request.one_call = bool(self.disable_parallel_tool_use)


class OutputConfig(Part):
    format: Format | None = None
    effort: str | None = None
    task_budget: Any = None


class MessagesBody(Body):
    messages: Annotated[Items[AnthropicMessage], Field(min_length=1)]
    system: str | Items[Json] | None = None
    tools: Items[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None
    max_tokens: Any = None

    @property
    def only_warms_cache(self) -> bool:
        return self.max_tokens == 0 and self.max_tokens is not False

    def _fill(self, history: History) -> None:
        tools = self.tools or []
        for tool in tools:
            tool.declare(history)
        # Without a search tool of the client's own, the model could never load a deferred tool.
        hosted_search = any((tool.type or "").startswith("tool_search") for tool in tools)
        if hosted_search or all(tool.deferred for tool in history.tools.tools):
            history.tools.show_all()
        if self.system:
            history.add_system(self.system)
        for message in self.messages:
            message.add_to(history)
        last = history.messages[-1] if history.messages else {}
        if last.get("role") == "assistant" and not last["content"] and "tool_calls" not in last:
            history.messages.pop()

    def ask(self, history: History) -> ChatRequest:
        self._fill(history)
        request = self.start_chat(history)
        last = request.prompt[-1]
        request.continues = last["role"] == "assistant" and "tool_calls" not in last
        if self.tool_choice:
            self.tool_choice.apply(request)
        if "max_tokens" not in request.options or self.only_warms_cache:
            # The engine writes at least one token. The writer leaves it out.
            set_option(request, "max_tokens", "max_tokens", 1 if self.only_warms_cache else self.max_tokens)
        config = self.output_config or OutputConfig()
        refuse_if_set("output_config.task_budget", config.task_budget)
        if config.format:
            config.format.apply(request, "output_config.format")
        elif self.output_format:
            self.output_format.apply(request, "output_format")
        # In this protocol an effort does not turn thinking on.
        request.reasoning_effort = config.effort or request.reasoning_effort
        return request


def _empty_block(kind: Literal["text", "thinking"]) -> Json:
    return {"type": "text", "text": ""} if kind == "text" else {"type": "thinking", "thinking": "", "signature": ""}


@dataclass
class MessagesWriter(Writer):
    ID_PREFIX = "msg"

    content: list[Json] = field(default_factory=list)
    block: Json | None = None  # This is the block that is being written.
    index: int = -1  # It also counts the calls that were dropped from `content`.
    hidden: str = ""  # This is the open block's reasoning, if the client asked not to see it.
    dropped_call: bool = False
    pings: int = 0

    @property
    def hides_reasoning(self) -> bool:
        return isinstance(self.body.thinking, ThinkingSetting) and self.body.thinking.display == "omitted"

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def add(self, event: Event) -> Iterator[Json]:
        if self.body.only_warms_cache:
            if not isinstance(event, End):
                return
            event = replace(event, reason="length", stop=None, written=0, thought=0, context_full=False)
        match event:
            case Reasoning(text):
                yield from self._enter(_empty_block("thinking"))
                if self.hides_reasoning:
                    self.hidden += text
                else:
                    yield self._write("thinking", text)
            case Text(text):
                yield from self._enter(_empty_block("text"))
                yield self._write("text", text)
            case CallStart(identity, name):
                yield from self._enter({"type": "tool_use", "id": identity, "name": name, "input": {}})
            case CallDelta(text):
                yield self._delta("input_json", partial_json=text)
            case CallEnd(_, _, arguments):
                self.content[-1]["input"] = json.loads(arguments)
                yield from self._close()
            case CallDropped():
                # The block is never closed, because a client may run a call as soon as its block closes.
                self.content.pop()
                self.block = None
                self.dropped_call = True
            case End():
                self.end = event
                yield from self._close()
                whole = self.whole()
                delta = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
                yield {"type": "message_delta", "delta": delta, "usage": whole["usage"]}
                yield {"type": "message_stop"}

    def keep_alive(self) -> Iterator[Json]:
        """Claude Code hangs up after ten minutes of pings alone, so an empty delta follows each."""
        yield {"type": "ping"}
        self.pings += 1
        if self.body.only_warms_cache:
            return
        if self.block is None:
            if self.request.tool_choice == "required" and self.pings <= PINGS_BEFORE_FORCED_CALL:
                return
            expects_thinking = self.request.options.get("thinking") and not self.content
            yield from self._enter(_empty_block("thinking" if expects_thinking else "text"))
        kind = self.content[-1]["type"]
        yield self._delta("input_json", partial_json="") if kind == "tool_use" else self._write(kind, "")

    def _enter(self, block: Json) -> Iterator[Json]:
        """Opens `block`, unless one of its type is open."""
        if self.block is None or self.block["type"] != block["type"]:
            yield from self._close()
            self.content.append(block)
            self.block = block
            self.index += 1
            self.pings = 0
            yield {"type": "content_block_start", "index": self.index, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self.block is None:
            return
        if self.block["type"] == "thinking":
            self.block["signature"] = SIGNATURE + base64.b64encode(self.hidden.encode()).decode()
            self.hidden = ""
            yield self._delta("signature", signature=self.block["signature"])
        self.block = None
        yield {"type": "content_block_stop", "index": self.index}

    def _write(self, kind: str, text: str) -> Json:
        self.content[-1][kind] += text
        return self._delta(kind, **{kind: text})

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self.index, "delta": {"type": f"{kind}_delta", **fields}}

    def _stop_reason(self, end: End) -> str:
        if end.context_full:
            return "model_context_window_exceeded"
        # Only this reason tells a client that a call which it saw begin is not whole.
        if end.reason == "length" or (self.dropped_call and self.body.stream):
            return "max_tokens"
        if end.reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if end.stop else "end_turn"

    def whole(self) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": self.content}
        end = self.end
        if end is None:
            usage: Json = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
            return message | {"stop_reason": None, "stop_sequence": None, "usage": usage}
        usage = {
            "input_tokens": end.prompt - end.cached,
            "output_tokens": end.written,
            "output_tokens_details": {"thinking_tokens": end.thought},
            "cache_read_input_tokens": end.cached,
            "cache_creation_input_tokens": 0,
            "accepted_prediction_tokens": end.accepted,
        }
        return message | {"stop_reason": self._stop_reason(end), "stop_sequence": end.stop, "usage": usage}

    @staticmethod
    def error(refusal: Refusal) -> Json:
        message = str(refusal)
        if isinstance(refusal, ContextRefusal):
            # Claude Code looks for these words, and reads from the two numbers how much it must drop.
            counts = f": {refusal.tokens} tokens > {refusal.limit} maximum" if refusal.tokens else ""
            message = f"prompt is too long{counts}. {message}"
        kind = ERRORS.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
