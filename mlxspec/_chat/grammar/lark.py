"""Builds grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from .. import schemas
from ..scanner import literal
from ..tools import Json

MAX_BYTES = 256_000  # This limits a schema.
MAX_KEYS = 64  # This many keys may come in any order, since llguidance has one bit for each.
ANY = "/(?s:.*)/"
REFERENCE = '"$ref": "#'
# There is one layout, because where white space is free a model can write it without end.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
# Keywords that `Lark.members` and its callers do not enforce. A strict tool that needs one of them is refused.
UNENFORCED = {
    *("allOf", "not", "if", "patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "prefixItems", "contains"),
}


class Unenforceable(Exception):
    """A schema asks for something that no grammar of ours can hold a model to."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def check_size(schema: Json) -> None:
    level: list[Any] = [schema]
    for _ in range(schemas.MAX_DEPTH + 1):
        containers = [node for node in level if isinstance(node, dict | list)]
        level = [child for node in containers for child in (node.values() if isinstance(node, dict) else node)]
    if level or len(json.dumps(schema)) > MAX_BYTES:
        raise Unenforceable(f"a schema may have {MAX_BYTES:,} bytes and nest {schemas.MAX_DEPTH} deep")


class Lark:
    """The rules of one grammar. Each method adds rules, and returns an expression that uses them."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._count = 0
        self._by_body: dict[str, str] = {}
        self._by_schema: dict[str, str] = {}
        self.root: Json = {}  # References point into this schema.
        self.lenient = False  # If so, keywords that cannot be enforced are passed over.

    def use(self, root: Json, lenient: bool) -> None:
        """Turns to another schema."""
        check_size(root)
        self.root = schemas.closed(root)
        self.lenient = lenient
        self._by_schema = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _new_name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def rule(self, body: str, options: str = "") -> str:
        if body not in self._by_body:
            self._by_body[body] = self._new_name()
            self._lines.append(f"{self._by_body[body]}{options}: {body}")
        return self._by_body[body]

    def terminal(self, body: str) -> str:
        name = self._new_name().upper()
        self._lines.append(f"{name}: {body}")
        return name

    def rule_for(self, schema: Any, build: Callable[[], str]) -> str:
        """The rule whose body is `build()`, made once for each schema so that a schema may refer to itself."""
        key = json.dumps(schema)
        if key not in self._by_schema:
            self._by_schema[key] = self._new_name()
            body = build()
            self._lines.append(f"{self._by_schema[key]}: {body}")
        return self._by_schema[key]

    def json(self, schema: Json) -> str:
        """JSON text that fits the schema, which is the root or a part of it."""
        if schema is not self.root:
            schema = schemas.without(schema, "description", "title", "default")  # Parts that are alike share a rule.
            if REFERENCE in json.dumps(schema):  # The part takes a copy of the root with it, to refer to.
                moved = json.dumps(schema | {"$defs": {"root": schemas.without(self.root, "$id", "$schema")}})
                schema = json.loads(moved.replace(REFERENCE, REFERENCE + "/$defs/root"))
        return self.rule("%json " + json.dumps(schema | {"x-guidance": LAYOUT | {"lenient": self.lenient}}))

    def text_through(self, pattern: str) -> str:
        """Any text, up to the end of the first match."""
        return self.rule(f"{ANY} {regex(pattern)}", "[lazy]")

    def raw_string(self, schema: Json, closer: str) -> str:
        """A string with no quotes or escapes, and the marker that closes it."""
        self.refuse_unenforced(schema)
        if values := schemas.constants(schema):
            return self.terminal(" | ".join(quoted(value + closer) for value in values if isinstance(value, str)))
        conditions = []
        if pattern := schema.get("pattern"):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "(?s:.*)"
            inner = pattern.removeprefix("^") if after else pattern.removeprefix("^")[:-1]
            conditions.append(regex(f"{before}(?:{inner}){after}"))
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"))
        if not conditions:
            return self.text_through(literal(closer))
        conditions.append("~" + regex(f"(?s:.*){literal(closer.strip())}(?s:.*)"))
        return self.terminal(f"({' & '.join(conditions)}) {quoted(closer)}")

    def refuse_unenforced(self, schema: Json) -> None:
        keywords = (UNENFORCED & schema.keys()) | ({"uniqueItems"} if schema.get("uniqueItems") else set())
        if keywords and not self.lenient:
            raise Unenforceable(f"this model's form of a call cannot express {min(keywords)}")

    def members(self, schema: Json, member: Callable[[str | None, Any], str], separator: str) -> str:
        """An object's keys in any order, each at most once. `member(key, schema)` gives a key with its value."""
        self.refuse_unenforced(schema)
        listed = schemas.properties(schema, self.root)
        required = list(dict.fromkeys(schema.get("required", [])))
        others = schema.get("additionalProperties", True)
        between = quoted(separator)
        if not listed and not required:
            if others is False:
                return '""'
            entry = self.rule(member(None, others))
            return f"({entry} ({between} {entry})*)?"
        keys = required + [key for key in listed if key not in required]
        entries = [self.rule(member(key, listed.get(key, others))) for key in keys]
        if len(keys) > MAX_KEYS:
            head = f" {between} ".join(entries[: max(1, len(required))])
            return " ".join([head, *(f"({between} {entry})?" for entry in entries[max(1, len(required)) :])])
        rest = self._new_name()
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        steps = [f"{between} {entry} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, entry in enumerate(entries)]
        self._lines.append(f"{rest}::_: " + "\n  | ".join([done, *steps]))
        firsts = [f"{entry} {rest}::{1 << bit:#x}" for bit, entry in enumerate(entries)]
        return self.rule(" | ".join(firsts)) + ("" if required else "?")
