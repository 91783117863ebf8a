"""Turns one call's arguments, in whatever form the model writes them, into a stream of JSON text."""

import ast
import json
import uuid
from contextlib import suppress
from typing import Any

from . import schemas
from .events import CallDelta, CallDropped, CallEnd, CallStart, ReplyEvent
from .scanner import Malformed
from .tools import Tool

WORDS = ("null", "None", "true", "True", "false", "False")
OTHER_STARTS = "[{-0123456789"  # A value that is neither a string nor one of those words starts with one of these.
NOT_A_VALUE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def to_json(value: Any) -> str:
    """Raises ValueError for what JSON or UTF-8 cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def read_literal(text: str) -> Any:
    """JSON, or the Python spelling that some templates teach their models. Raises ValueError for other text."""
    with suppress(*NOT_A_VALUE):
        return json.loads(to_json(json.loads(text, strict=False)))
    with suppress(*NOT_A_VALUE):
        value = ast.literal_eval(text.strip())
        if not isinstance(value, tuple):
            return json.loads(to_json(value))
    raise ValueError("The text is not a value.")


def typed(text: str, types: set[str]) -> Any:
    """The value that unquoted text stands for, where the schema allows `types`. It stays text when in doubt."""
    try:
        value = read_literal(text)
    except ValueError:
        return text
    name = schemas.TYPE_NAMES[type(value)]
    if name == "string":
        return text
    if name == "number" and "integer" in types and "number" not in types and value.is_integer():
        return int(value)
    allowed = name in types or (name == "integer" and "number" in types)
    return value if allowed or "string" not in types else text


class CallWriter:
    """The call is announced with its first argument, so that prose that only names a tool is never sent as one."""

    def __init__(self, tool: Tool, events: list[ReplyEvent]) -> None:
        self.tool = tool
        self.declared = schemas.properties(tool.parameters, tool.parameters)
        self._others = schemas.other_values(tool.parameters, tool.parameters)
        self.keys: set[str] = set()  # These have been written.
        self._events = events
        self._id = f"call_{uuid.uuid4().hex[:24]}"
        self._written: list[str] = []
        self._schema: Any = None  # This is the open value's.
        self._types: set[str] = set()  # The open value may have these types.
        self._held: list[str] = []  # This is the open value, until it is known to be a string.
        self._streaming = False
        self._may_stream = False

    def _write(self, text: str) -> None:
        if not self._written:
            self._events.append(CallStart(self._id, self.tool.name))
        self._written.append(text)
        self._events.append(CallDelta(text))

    def _write_key(self, key: str) -> None:
        self._write((", " if self.keys else "{") + to_json(key) + ": ")
        self.keys.add(key)
        self._schema = self.declared.get(key, self._others)
        self._types = schemas.types(self._schema, self.tool.parameters)

    def put(self, key: str, value: Any) -> None:
        """Writes a whole value that the format itself gave a type."""
        try:
            text = to_json(value)
        except NOT_A_VALUE:
            raise Malformed from None
        self._write_key(key)
        if isinstance(value, str):
            if self._types and "string" not in self._types:
                text = to_json(typed(value, self._types))
        elif value is not None and self._types - {"null"} == {"string"}:
            text = to_json(text)
        self._write(text)

    def open(self, key: str, quoted: bool) -> None:
        """Begins a value that arrives as text. It is `quoted` if the format marks it as a string."""
        self._write_key(key)
        self._held = []
        self._may_stream = not self._types or "string" in self._types
        self._streaming = self._may_stream and (quoted or self._types == {"string"})
        if self._streaming:
            self._write('"')

    def add(self, text: str) -> None:
        if self._streaming:
            self._write(to_json(text)[1:-1])
            return
        self._held.append(text)
        if self._may_stream and len(start := "".join(self._held)) > max(map(len, WORDS)):
            self._may_stream = False
            if start.lstrip()[:1] not in OTHER_STARTS and start.strip() not in WORDS:
                self._streaming = True
                self._write(to_json(start)[:-1])

    def close(self) -> None:
        if self._streaming:
            self._write('"')
            return
        text = "".join(self._held)
        branches = schemas.alternatives(self._schema, self.tool.parameters)
        is_listed = any(text in schemas.constants(branch) for branch in branches)
        self._write(to_json(text if is_listed else typed(text, self._types)))

    def finish(self) -> None:
        self._write("}" if self.keys else "{}")
        self._events.append(CallEnd(self._id, self.tool.name, "".join(self._written)))

    def drop(self) -> None:
        if self._written:
            self._events.append(CallDropped())
