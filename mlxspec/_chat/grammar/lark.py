"""Builds grammars in llguidance's dialect of Lark."""

import json
import math
from collections.abc import Callable

from llguidance import regex_to_lark

from ..scanner import literal
from ..tools import Json
from . import patterns
from .outline import Outline
from .scalars import FORMAT_PATTERNS

MAX_KEYS = 64  # This many keys are sure to come only once each, since llguidance has one bit for each.
MAX_SOURCE = 1_000_000  # This limits a grammar's characters.
JSON_RULE_WEIGHT = 200  # A rule for JSON takes as long to compile as this many more characters.
# llguidance runs out of fuel if it must keep a marker out of a string and count far along it too.
GUARDED_START = 48
MAX_GUARDED_COUNT = 300
ANY = f"/{patterns.ANYTHING}/"
# There is one layout, because where white space is free a model can write it without end.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class TooLong(Exception):
    """A grammar would take too long to compile."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def repeated(item: str, between: str, least: int, most: int | None) -> str:
    """From `least` to `most` items, with a separator between each two."""
    if most == 0:
        return '""'
    more = "" if most == 1 else f" ({between} {item}){{{max(0, least - 1)},{'' if most is None else most - 1}}}"
    return f"({item}{more})" + ("" if least else "?")


def _of_length(least: int, most: int | None) -> str:
    return f"(?s:.{{{least},{'' if most is None else most}}})"


class Lark:
    """The rules of one grammar. Each method adds rules, and returns an expression that uses them."""

    outline: Outline  # The nodes that methods take are from this outline.

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0
        self._count = 0
        self._by_body: dict[str, str] = {}
        self._by_node: dict[str, str] = {}

    def use(self, outline: Outline) -> None:
        """Turns to another schema."""
        self.outline = outline
        self._by_node = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _new_name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line) + JSON_RULE_WEIGHT * ("%json" in line)
        if self._size > MAX_SOURCE:
            raise TooLong("the grammar is too long")

    def rule(self, body: str, options: str = "") -> str:
        if body not in self._by_body:
            self._by_body[body] = self._new_name()
            self._add(f"{self._by_body[body]}{options}: {body}")
        return self._by_body[body]

    def terminal(self, body: str) -> str:
        name = self._new_name().upper()
        self._add(f"{name}: {body}")
        return name

    def rule_for(self, node: Json, build: Callable[[], str]) -> str:
        """The rule whose body is `build()`, made once for each node so that a node may refer to itself."""
        key = json.dumps(node)
        if key not in self._by_node:
            self._by_node[key] = self._new_name()
            body = build()
            self._add(f"{self._by_node[key]}: {body}")
        return self._by_node[key]

    def json(self, node: Json) -> str:
        """JSON text that fits the node."""
        key = "%json " + json.dumps(node)
        if key not in self._by_node:
            schema = self.outline.standalone(node) | {"x-guidance": LAYOUT}
            self._by_node[key] = self.rule("%json " + json.dumps(schema))
        return self._by_node[key]

    def text_through(self, pattern: str) -> str:
        """Any text, up to the end of the first match."""
        return self.rule(f"{ANY} {regex(pattern)}", "[lazy]")

    def raw_string(self, node: Json, closer: str) -> str:
        """A string with no quotes or escapes, and the marker that closes it.

        The string ends at the first marker that may follow it. A guard keeps the marker from coming any earlier,
        where the grammar would take it as text and the parser would not.
        """
        forms = [part["pattern"][1:-1] for part in node.get("allOf", ())]
        if node.get("format") in FORMAT_PATTERNS:
            forms.append(FORMAT_PATTERNS[node["format"]])
        least = node.get("minLength", 0)
        most = node.get("maxLength")
        guard = "~" + regex(patterns.ANYTHING + literal(closer.strip()) + patterns.ANYTHING)
        if not forms and not least:
            text = regex(_of_length(0, most))
        elif not forms and 2 * least <= GUARDED_START < (most or math.inf):
            rest = regex(_of_length(0, most and most - GUARDED_START))
            short = f"{regex(_of_length(least, GUARDED_START))} & {guard}"
            text = f"({short}) | ({regex(_of_length(GUARDED_START, GUARDED_START))} & {guard}) {rest}"
        else:
            longest = GUARDED_START if forms and most else MAX_GUARDED_COUNT
            forms.append(_of_length(least, most))
            text = " & ".join(map(regex, forms))
            if max(map(patterns.longest_count, forms)) <= longest:
                return self.rule(f"(({text}) {quoted(closer)}) & (({guard}) {quoted(closer)})", "[lazy]")
        return self.rule(f"({text}) {quoted(closer)}", "[lazy]")

    def members(self, node: Json, member: Callable[[str | None, Json], str], separator: str) -> str:
        """An object's keys in any order. `member(key, node)` gives a key with its value, or for None any key."""
        listed = {key: value for key, value in node.get("properties", {}).items() if value is not False}
        between = quoted(separator)
        if not listed:
            others = next(iter(node.get("patternProperties", {}).values()), node.get("additionalProperties", {}))
            if others is False:
                return '""'
            entry = self.rule(member(None, others))
            return repeated(entry, between, node.get("minProperties", 0), node.get("maxProperties"))
        required = [self.rule(member(key, listed.pop(key))) for key in node["required"]]
        optional = [self.rule(member(key, value)) for key, value in listed.items()]
        if len(required) + len(optional) <= MAX_KEYS:
            return self._each_once(required, optional, between)
        head = f" {between} ".join(required)
        if not optional:
            return head
        entry = self.rule(" | ".join(optional))
        return f"{head} ({between} {entry})*" if required else repeated(entry, between, 0, None)

    def _each_once(self, required: list[str], optional: list[str], between: str) -> str:
        entries = required + optional
        rest = self._new_name()
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        steps = [f"{between} {entry} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, entry in enumerate(entries)]
        self._add(f"{rest}::_: " + "\n  | ".join([done, *steps]))
        firsts = [f"{entry} {rest}::{1 << bit:#x}" for bit, entry in enumerate(entries)]
        return self.rule(" | ".join(firsts)) + ("" if required else "?")
