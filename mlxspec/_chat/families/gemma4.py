"""Gemma 4. Keys have no quotes, and strings have a token for a quote and no escapes.

<|channel>thought
I should look.<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

from typing import Any

from .. import history, schemas
from ..braces import Braces
from ..call_writer import CallWriter, to_json
from ..grammar.lark import Lark, quoted, regex, repeated
from ..grammar.outline import TYPES
from ..reasoning import ReasoningMarkers
from ..scanner import GAP, Malformed, Reader, Scanner, Sink, literal
from ..tools import Json
from .base import Family
from .json_calls import read_closer

QUOTE = '<|"|>'
CALL_END = "<tool_call|>"
VALUE_START = rf"""{literal(QUOTE)}|["{{\[\d-]|[Tt]rue|[Ff]alse|null|None"""


class GemmaBraces(Braces):
    QUOTE = f'{literal(QUOTE)}|"'

    def string(self, quote: str, sink: Sink) -> Reader[None]:
        """A quote ends a string only where the call goes on after it."""
        scanner = self.scanner
        if quote != QUOTE:
            yield from super().string(quote, sink)
            return
        while (yield from scanner.until(rf"{literal(QUOTE)}{GAP}[,:}}\]]", sink)):
            if not scanner.is_spelled_out():
                scanner.take(len(QUOTE))
                return
            sink(scanner.take(len(QUOTE)))
        raise Malformed

    def key(self) -> Reader[str]:
        if quote := (yield from self.scanner.accept(self.QUOTE)):
            key = yield from self._whole_string(quote[0])
            yield from self.scanner.expect(f"{GAP}:")
            return key
        found = yield from self.scanner.peek(rf"(?P<key>[^{{}}<\n]{{1,128}}?){GAP}(?P<colon>:){GAP}(?:{VALUE_START})")
        if not found:
            raise Malformed
        self.scanner.take(found.end("colon"))
        return found["key"]


class Gemma4(Family):
    reasoning = ReasoningMarkers("<|channel>thought", "<channel|>", anywhere=True, after_end="")
    ignored = r"<channel\|>"
    turn_end = r"<\|tool_response>|<turn\|>"
    call_marker = "<|tool_call>"
    before_calls = ""
    call_separator = ""

    @staticmethod
    def recognises(template: str) -> bool:
        return "<|tool_call>" in template and CALL_END in template

    def header(self, names: str) -> str:
        return rf"<\|tool_call>{GAP}call:{names}{GAP}\{{"

    def read_arguments(self, scanner: Scanner, call: CallWriter) -> Reader[None]:
        yield from GemmaBraces(scanner).members(call)
        yield from read_closer(scanner, CALL_END)

    def write_header(self, name: str) -> str:
        return f"<|tool_call>call:{name}{{"

    def write_arguments(self, arguments: Json) -> str:
        return _written(arguments)[1:] + CALL_END

    def arguments_grammar(self, lark: Lark) -> str:
        objects = [_members(lark, branch) for branch in lark.outline.branches(lark.outline.root)]
        return f"({' | '.join(objects)}) {quoted('}' + CALL_END)}"

    def history(self, messages: list[Json]) -> list[Json]:
        """The templates write a call's text after its result, and then close a turn that has to stay open."""
        return [history.text_as_reasoning(message) for message in history.joined(messages, "assistant")]

    def parameters(self, schema: Json) -> Json:
        return schemas.simplified({"type": "object"} | schema)

    def repair(self, prompt: str) -> str:
        """The earlier templates leave the model's turn open when the user speaks after a tool's result."""
        return prompt.replace("<tool_response|><|turn>", "<tool_response|><turn|>\n<|turn>")


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else to_json(value)


def _members(lark: Lark, node: Json) -> str:
    def member(key: str | None, value: Json) -> str:
        written = regex(r"[\w.-]{1,128}:") if key is None else quoted(f"{key}:")
        return f"{written} {_value(lark, value)}"

    return lark.members(node, member, ",")


def _value(lark: Lark, node: Json) -> str:
    return lark.rule_for(node, lambda: " | ".join(_branch(lark, branch) for branch in lark.outline.branches(node)))


def _branch(lark: Lark, node: Json) -> str:
    if "enum" in node:
        return " | ".join(quoted(_written(value)) for value in node["enum"])
    match node.get("type"):
        case None:
            return " | ".join(_value(lark, {"type": name}) for name in TYPES)
        case "string":
            return f"{quoted(QUOTE)} {lark.raw_string(node, QUOTE)}"
        case "object":
            return f'"{{" {_members(lark, node)} "}}"'
        case "array":
            return f'"[" {_items(lark, node)} "]"'
    return lark.json(node)


def _items(lark: Lark, node: Json) -> str:
    """The items that have schemas of their own are added from the last to the first."""
    least = node.get("minItems", 0)
    most = node.get("maxItems")
    first = node.get("prefixItems", [])[:most]
    rest = _value(lark, node.get("items", {}))
    most_after = None if most is None else most - len(first)
    if not first:
        return repeated(rest, '","', least, most_after)
    items = "" if most_after == 0 else repeated(f'"," {rest}', "", max(0, least - len(first)), most_after)
    for index in reversed(range(len(first))):
        comma = '"," ' if index else ""
        items = lark.rule(f"{comma}{_value(lark, first[index])} {items}") + ("" if index < least else "?")
    return items
