"""Mistral's two forms. The first is that of Mistral Small 3.2 and later, and the second that of 7B v0.3 and Nemo.

[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}}]
"""

import hashlib

from .. import history
from ..braces import Braces
from ..call_writer import CallWriter, to_json
from ..grammar.lark import Lark
from ..scanner import GAP, NEVER, Reader, Scanner
from ..tools import Json
from .base import Family
from .json_calls import JsonCalls, named_object, object_grammar

ID_LENGTH = 9


class Mistral(Family):
    call_marker = "[TOOL_CALLS]"
    before_calls = ""
    call_separator = ""
    other_markers = "[CALL_ID]"

    @staticmethod
    def recognises(template: str) -> bool:
        return "[TOOL_CALLS]" in template and "[ARGS]" in template

    def header(self, names: str) -> str:
        return rf"\[TOOL_CALLS\]{GAP}{names}(?:\[CALL_ID\][a-zA-Z0-9]{{1,32}})?\[ARGS\]"

    def read_arguments(self, scanner: Scanner, call: CallWriter) -> Reader[None]:
        yield from Braces(scanner).arguments(call)

    def write_header(self, name: str) -> str:
        return f"[TOOL_CALLS]{name}[ARGS]"

    def write_arguments(self, arguments: Json) -> str:
        return to_json(arguments)

    def arguments_grammar(self, lark: Lark) -> str:
        return object_grammar(lark)

    def history(self, messages: list[Json]) -> list[Json]:
        return _history(messages, self.template)


class MistralList(JsonCalls):
    call_marker = "[TOOL_CALLS]"
    call_closer = ""
    unnamed_header = NEVER
    calls_start = "[TOOL_CALLS] ["
    call_separator = ", "
    calls_end = "]"

    @staticmethod
    def recognises(template: str) -> bool:
        return "[TOOL_CALLS]" in template

    def header(self, names: str) -> str:
        return rf"\[TOOL_CALLS\]{GAP}\[?{GAP}{named_object(names)}"

    def next_header(self, names: str) -> str:
        return f",{GAP}{named_object(names)}"

    def read_arguments(self, scanner: Scanner, call: CallWriter) -> Reader[None]:
        yield from super().read_arguments(scanner, call)
        yield from scanner.accept(rf"{GAP}\]")

    def write_header(self, name: str) -> str:
        return f'{{"name": {to_json(name)}'

    def history(self, messages: list[Json]) -> list[Json]:
        return _history(messages, self.template)


def _history(messages: list[Json], template: str) -> list[Json]:
    if "[SYSTEM_PROMPT]" not in template and messages[-1]["role"] != "user":
        # These templates write the system prompt only if the conversation ends with the user's message.
        messages = history.system_in_user_message(messages, history.last_question(messages))
    # The tools are written before each user message that equals the last, so each gets a number to differ by.
    return [_with_short_ids(message) | {"number": number} for number, message in enumerate(messages)]


def _with_short_ids(message: Json) -> Json:
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": _short(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": _short(message["tool_call_id"])}
    return message


def _short(identity: str | None) -> str:
    """The templates take only ids of nine letters and digits."""
    if identity and len(identity) == ID_LENGTH and identity.isalnum():
        return identity
    return hashlib.sha256(str(identity).encode()).hexdigest()[:ID_LENGTH]
