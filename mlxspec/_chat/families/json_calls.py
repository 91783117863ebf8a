"""Calls that are one JSON object with a name and arguments, which several families write."""

from ..braces import Braces
from ..call_writer import CallWriter, read_literal, to_json
from ..grammar.lark import Lark, quoted
from ..scanner import GAP, Malformed, Reader, Scanner, literal
from ..tools import Json, Tool
from .base import Family

ARGUMENT_KEYS = ("arguments", "parameters")


def named_object(names: str) -> str:
    """Some models copy the type from the tool's description."""
    return rf'\{{{GAP}(?:"type": ?"function",{GAP})?"name"{GAP}:{GAP}"{names}"'


def as_object(arguments: object) -> Json:
    """Models also write arguments as a string of JSON, or as null."""
    try:
        parsed = read_literal(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        raise Malformed from None
    if parsed is not None and not isinstance(parsed, dict):
        raise Malformed
    return parsed or {}


def name_and_arguments(call: object) -> tuple[str, Json]:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise Malformed
    return call["name"], as_object(next((call[key] for key in ARGUMENT_KEYS if key in call), None))


def read_closer(scanner: Scanner, closer: str) -> Reader[None]:
    """A model that ends its turn after whole arguments may leave the closing marker out."""
    if closer:
        yield from scanner.space()
        if scanner.text or scanner.cut_off:
            yield from scanner.expect(literal(closer))


def object_grammar(lark: Lark) -> str:
    """JSON that fits the outline. Where we can, we let its keys come in any order, which llguidance does not."""
    root, *others = lark.outline.branches(lark.outline.root) or [{}]
    if others or not root.get("properties") or root["additionalProperties"] is not False:
        return lark.json(lark.outline.root)

    def member(key: str | None, node: Json) -> str:
        return f"{quoted(to_json(key) + ': ')} {lark.json(node)}"

    return f'"{{" {lark.members(root, member, ", ")} "}}"'


class JsonCalls(Family):
    call_marker = "<tool_call>"
    call_closer = "</tool_call>"
    padding = ""  # This stands between each marker and the object.
    arguments_key = "arguments"
    unnamed_header = rf'<tool_call>{GAP}\{{{GAP}"(?:arguments|parameters)"'

    def header(self, names: str) -> str:
        return literal(self.call_marker) + GAP + named_object(names)

    def read_arguments(self, scanner: Scanner, call: CallWriter) -> Reader[None]:
        braces = Braces(scanner)
        while (yield from scanner.accept(f"{GAP},")):
            yield from scanner.space()
            key = yield from braces.key()
            if key in ARGUMENT_KEYS and (yield from scanner.peek(rf"{GAP}\{{")):
                yield from braces.arguments(call)
                continue
            value = yield from braces.value()
            if key in ARGUMENT_KEYS:
                for name, argument in as_object(value).items():
                    call.put(name, argument)
            elif key not in ("id", "type"):  # It may be data that only looks like a call.
                raise Malformed
        yield from scanner.expect(rf"{GAP}\}}")
        yield from read_closer(scanner, self.call_closer)

    def read_unnamed(self, scanner: Scanner, tools: list[Tool]) -> Reader[list[tuple[str, Json]]]:
        yield from scanner.accept(literal(self.call_marker))
        call = yield from Braces(scanner).value()
        yield from read_closer(scanner, self.call_closer)
        return [name_and_arguments(call)]

    def write_header(self, name: str) -> str:
        return f'{self.call_marker}{self.padding}{{"name": {to_json(name)}'

    def write_arguments(self, arguments: Json) -> str:
        return f', "{self.arguments_key}": {to_json(arguments)}}}{self.padding}{self.call_closer}'

    def arguments_grammar(self, lark: Lark) -> str:
        key = quoted(f', "{self.arguments_key}": ')
        return f"{key} {object_grammar(lark)} {quoted('}' + self.padding + self.call_closer)}"
