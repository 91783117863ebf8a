"""The reply of OpenAI's /v1/responses."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from .._chat.events import CallDelta, CallDropped, CallEnd, CallStart, End, Event, Reasoning, Text
from .chat_request import Json, Refusal, new_id
from .protocol import Writer
from .tool_table import CustomInput


@dataclass
class ResponsesWriter(Writer):
    ID_PREFIX = "resp"
    STREAMS_CONTEXT_ERROR = True  # Codex does not recognize it in a 400.

    output: list[Json] = field(default_factory=list)
    item: Json | None = None  # This is the item that is being written.
    index: int = -1  # It also counts the calls that were dropped from `output`.
    custom: CustomInput = field(default_factory=CustomInput)
    numbers: Iterator[int] = field(default_factory=count)

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self.whole())

    def add(self, event: Event) -> Iterator[Json]:
        match event:
            case Reasoning(text):
                yield from self._enter({"type": "reasoning", "summary": []}, {"type": "reasoning_text", "text": ""})
                yield self._write(text, [])
            case Text(text):
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
                yield from self._enter({"type": "message", "role": "assistant"}, part)
                yield self._write(text, self.logprobs(event))
            case CallStart(identity, name):
                yield from self._open(self._call(identity, name))
            case CallDelta(text):
                yield from self._write_call(text)
            case CallEnd(_, _, arguments):
                yield from self._finish_call(arguments)
            case CallDropped():
                # The item is never reported as done, because that is when a client runs it.
                self.output.pop()
                self.item = None
            case End():
                self.end = event
                yield from self._close(self._status())
                yield self._event(self._status(), response=self.whole())

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self.numbers), **fields}

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self.output[-1]["id"], output_index=self.index, **fields)

    def _open(self, fields: Json) -> Iterator[Json]:
        yield from self._close()
        self.item = {"id": new_id("item"), "status": "in_progress"} | fields
        self.output.append(self.item)
        self.index += 1
        yield self._event("output_item.added", output_index=self.index, item=self.item)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        item = self.item
        if item is None:
            return
        for part in item.get("content", []):
            yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            yield self._item_event("content_part.done", content_index=0, part=part)
        item["status"] = status
        self.item = None
        yield self._event("output_item.done", output_index=self.index, item=item)

    def _enter(self, fields: Json, part: Json) -> Iterator[Json]:
        """Opens an item with one part of text, unless one of its type is open."""
        if self.item is None or self.item["type"] != fields["type"]:
            yield from self._open(fields | {"content": []})
            self.output[-1]["content"].append(part)
            yield self._item_event("content_part.added", content_index=0, part=part)

    def _write(self, text: str, scored: list[Json]) -> Json:
        part = self.output[-1]["content"][0]
        part["text"] += text
        if scored:
            part["logprobs"] += scored
        return self._item_event(f"{part['type']}.delta", content_index=0, delta=text, logprobs=scored)

    def _call(self, identity: str, flat_name: str) -> Json:
        """The item for a call, in the form in which the client declared the tool."""
        origin = self.request.tool_table.origin(flat_name)
        if origin.kind == "tool_search":
            return {"type": "tool_search_call", "call_id": identity, "execution": "client", "arguments": {}}
        fields = {"call_id": identity, "name": origin.name}
        if origin.namespace:
            fields["namespace"] = origin.namespace
        if origin.kind == "custom":
            self.custom = CustomInput()
            return {"type": "custom_tool_call", "input": ""} | fields
        return {"type": "function_call", "arguments": ""} | fields

    def _write_call(self, text: str) -> Iterator[Json]:
        kind = self.output[-1]["type"]
        if kind == "function_call":
            yield self._item_event("function_call_arguments.delta", delta=text)
        elif kind == "custom_tool_call" and (added := self.custom.add(text)):
            yield self._item_event("custom_tool_call_input.delta", delta=added)

    def _finish_call(self, arguments: str) -> Iterator[Json]:
        item = self.output[-1]
        if item["type"] == "function_call":
            item["arguments"] = arguments
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=arguments)
        elif item["type"] == "custom_tool_call":
            item["input"] = self.custom.whole()
            if rest := item["input"][self.custom.sent :]:
                yield self._item_event("custom_tool_call_input.delta", delta=rest)
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        else:
            item["arguments"] = json.loads(arguments)
        yield from self._close()

    def _status(self) -> str:
        if self.end is None:
            return "in_progress"
        return "incomplete" if self.end.reason == "length" else "completed"

    def whole(self) -> Json:
        body = self.body
        options = self.request.options
        status = self._status()
        declared = body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True, exclude_none=True)
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": self.output,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": _usage(self.end) if self.end else None,
            "instructions": body.instructions,
            "max_output_tokens": options.get("max_tokens"),
            "temperature": options.get("temp"),
            "top_p": options.get("top_p"),
            "tools": declared.get("tools", []),
            "tool_choice": declared.get("tool_choice", "auto"),
            "parallel_tool_calls": not self.request.one_call,
        }

    def failed(self, refusal: Refusal) -> Json:
        problem = self.error(refusal)["error"]
        code = problem["code"] or ("server_error" if refusal.status >= 500 else "invalid_prompt")
        if self.item is not None:
            self.output.pop()
        failure = {"status": "failed", "error": {"code": code, "message": problem["message"]}}
        return self._event("failed", response=self.whole() | failure)


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.prompt,
        "input_tokens_details": {"cached_tokens": end.cached, "cache_write_tokens": 0},
        "output_tokens": end.written,
        "output_tokens_details": {"reasoning_tokens": end.thought, "accepted_prediction_tokens": end.accepted},
        "total_tokens": end.prompt + end.written,
    }
