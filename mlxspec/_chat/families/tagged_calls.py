"""Calls whose arguments are raw text between tags, which several families write. The schema gives the types."""

from abc import abstractmethod
from collections.abc import Iterator

from ..call_writer import CallWriter, to_json
from ..grammar.lark import Lark, quoted, regex
from ..raw_text import Delimiters, read_raw
from ..scanner import Match, Reader, Scanner, literal
from ..tools import Json
from .base import Family

KEY = r'[^<>"\n]{1,128}'


class TaggedCalls(Family):
    marks: Delimiters  # Its `next_value` has the group `key`, and may have the group `quoted`.
    value_closer: str
    arguments_end: str

    @abstractmethod
    def write_key(self, key: str, is_string: bool) -> str:
        """Everything before a value."""

    def read_arguments(self, scanner: Scanner, call: CallWriter) -> Reader[None]:
        def is_next(found: Match, quoting: bool) -> bool:
            if found["key"] in call.keys:
                return False
            return found["key"] in call.declared or (found["closer"] is not None and not quoting)

        while found := (yield from scanner.accept(self.marks.next_value)):
            if self.value_closer.startswith("\n"):  # The value is on lines of its own.
                yield from scanner.accept(r"\n")
            call.open(found["key"], quoted=bool(found.groupdict().get("quoted")))
            yield from read_raw(scanner, self.marks, call.add, is_next)
            call.close()
        yield from scanner.expect(self.marks.call_end)

    def write_arguments(self, arguments: Json) -> str:
        text = ""
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            text += self.write_key(key, is_string) + (value if is_string else to_json(value)) + self.value_closer
        return text + self.arguments_end

    def arguments_grammar(self, lark: Lark) -> str:
        def key_grammar(key: str | None, is_string: bool) -> str:
            if key is not None:
                return quoted(self.write_key(key, is_string))
            return regex(literal(self.write_key("KEY", is_string)).replace("KEY", KEY))

        def value_grammars(key: str | None, node: Json) -> Iterator[str]:
            """Listed values are spelled out, since those that are strings have no quotes here."""
            for value in [None] if node.get("type") == "null" else node.get("enum", ()):
                text = value if isinstance(value, str) else to_json(value)
                yield f"{key_grammar(key, isinstance(value, str))} {quoted(text + self.value_closer)}"
            if not node or node.get("type") == "string":
                yield f"{key_grammar(key, True)} {lark.raw_string(node, self.value_closer)}"
            marks_strings = self.write_key("", True) != self.write_key("", False)
            if node.get("type") not in (None, "null", "string") or (marks_strings and not node):
                yield f"{key_grammar(key, False)} {lark.json(node)} {quoted(self.value_closer)}"

        def member(key: str | None, node: Json) -> str:
            return " | ".join(text for branch in lark.outline.branches(node) for text in value_grammars(key, branch))

        objects = [lark.members(branch, member, "") for branch in lark.outline.branches(lark.outline.root)]
        return f"({' | '.join(objects)}) {quoted(self.arguments_end)}"
