"""Reads a JSON schema of any draft into one standard form, from which both grammars and the validator start.

The form is draft 2020-12 with no annotations, in which each reference is `#/$defs/NUMBER`. Nothing is ever fetched.
"""

import json
import reprlib
from collections.abc import Callable
from typing import Any
from urllib.parse import urldefrag, urljoin

import regex

from ..._errors import brief
from .. import schemas
from ..tools import Json
from . import patterns

MAX_BYTES = 256_000
MAX_PARTS = 10_000
DEFINITIONS = "#/$defs/"


class BadSchema(Exception):
    """A schema is not valid, or is past a limit. The message is the rest of a sentence that starts with its name."""


class Allowance:
    """The work that all the schemas of one request may cause. The unit is one ordinary part of a schema."""

    def __init__(self) -> None:
        self._left: float = MAX_PARTS

    def spend(self, parts: float) -> None:
        self._left -= parts
        if self._left < 0:
            raise BadSchema(
                f"is too large: a request's schemas may have about {MAX_PARTS:,} parts, with their unions multiplied "
                "out, and an object about 1,000 optional keys"
            )


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _map_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_item, value.values()))


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 0 and value == int(value)


is_number = _is(int, float)
_is_schema = _is(dict, bool)
ONE_SCHEMA = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
)
SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
COUNTS = [bound + what for what in ("Length", "Items", "Properties", "Contains") for bound in ("min", "max")]
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
# Each keyword that can make a value invalid, with a test of what it may hold. All others are annotations.
KEYWORDS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(ONE_SCHEMA, _is_schema),
    **dict.fromkeys(SCHEMA_LISTS, _list_of(_is_schema)),
    **dict.fromkeys(SCHEMA_MAPS, _map_of(_is_schema)),
    **dict.fromkeys(COUNTS, _is_count),
    **dict.fromkeys(BOUNDS, is_number),
    **dict.fromkeys(("$ref", "pattern", "format"), _is(str)),
    "type": _list_of(lambda name: name in schemas.TYPE_NAMES.values()),
    "enum": _is(list),
    "const": lambda value: True,
    "multipleOf": lambda value: is_number(value) and value > 0,
    "uniqueItems": _is(bool),
    "required": _list_of(_is(str)),
    "dependentRequired": _map_of(_list_of(_is(str))),
}


def standard_form(document: Json, allowance: Allowance, forgiving: bool = False) -> Json:
    """If `forgiving`, a keyword that is not valid is left out."""
    try:
        text = json.dumps(document, allow_nan=False)
        if len(text) > MAX_BYTES:
            raise BadSchema(f"is too large: a schema may have {MAX_BYTES:,} bytes")
        allowance.spend(len(text) / 100)
        return _SchemaReader(json.loads(text), allowance, forgiving).read()
    except (TypeError, ValueError, RecursionError) as error:
        raise BadSchema(f"is not a valid JSON schema: {brief(error)}") from error


class _SchemaReader:
    def __init__(self, document: Json, allowance: Allowance, forgiving: bool) -> None:
        self._document = document
        self._allowance = allowance
        self._forgiving = forgiving
        self._named: dict[str, Json] = {"": document}  # These are the parts that have an address.
        self._bases: dict[int, str] = {}  # By each part's id, this is the address that its references start from.
        self._parts: dict[int, Json] = {}  # By each part's id, this is its standard form.
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}  # By each target's id, this is its place in `_targets`.

    def read(self) -> Json:
        self._find_addresses(self._document, "", 0)
        root = self._part(self._document)
        # Reading a target may add more of them to the list.
        return root | {"$defs": {str(number): self._part(target) for number, target in enumerate(self._targets)}}

    def _find_addresses(self, node: Json | list[Any], base: str, depth: int) -> None:
        if depth > schemas.MAX_DEPTH:
            raise BadSchema(f"is too deep: a schema may nest {schemas.MAX_DEPTH} deep")
        self._allowance.spend(0.1)
        if isinstance(node, dict):
            if isinstance(node.get("$id"), str):
                self._allowance.spend(1 + len(base) / 100)
                address = urljoin(base, node["$id"]).removesuffix("#")
                self._named[address] = node
                base = urldefrag(address).url
            for key in ("$anchor", "$dynamicAnchor"):
                if isinstance(node.get(key), str):
                    self._allowance.spend(len(base) / 100)
                    self._named[f"{base}#{node[key]}"] = node
            self._bases[id(node)] = base
        for child in node.values() if isinstance(node, dict) else node:
            if isinstance(child, dict | list):
                self._find_addresses(child, base, depth + 1)

    def _part(self, node: Json | bool) -> Any:
        if isinstance(node, bool):
            return node
        if id(node) not in self._parts:
            part: Json = {}
            for keyword, value in _in_latest_draft(node).items():
                try:
                    if keyword in KEYWORDS:
                        part[keyword] = self._value(keyword, value, self._bases[id(node)])
                except _BadKeyword as fault:
                    if not self._forgiving:
                        raise BadSchema(f"is not valid: its {keyword} {reprlib.repr(value)} {fault}") from None
            self._parts[id(node)] = {"anyOf": [part, {"type": ["null"]}]} if node.get("nullable") is True else part
        return self._parts[id(node)]

    def _value(self, keyword: str, value: Any, base: str) -> Any:
        if not KEYWORDS[keyword](value):
            raise _BadKeyword("is not a value that this keyword takes")
        if keyword in ONE_SCHEMA:
            return self._part(value)
        if keyword in SCHEMA_LISTS:
            return [self._part(item) for item in value]
        if keyword == "patternProperties":
            return {self._pattern(key): self._part(item) for key, item in value.items()}
        if keyword in SCHEMA_MAPS:
            return {key: self._part(item) for key, item in value.items()}
        if keyword == "$ref":
            return self._reference(value, base)
        if keyword == "pattern":
            return self._pattern(value)
        return int(value) if keyword in COUNTS else value

    def _reference(self, reference: str, base: str) -> str:
        self._allowance.spend(len(base) / 100)
        address, _, fragment = reference.partition("#")
        address = urljoin(base, address) if address else base
        if fragment.startswith("/") or not fragment:
            target = schemas.pointed_to(fragment, self._named.get(address))
        else:
            target = self._named.get(f"{address}#{fragment}")
        if not _is_schema(target):
            raise _BadKeyword("points to nothing inside it, and no other schema is fetched")
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append(target)
        return f"{DEFINITIONS}{self._numbers[id(target)]}"

    def _pattern(self, pattern: str) -> str:
        self._allowance.spend(len(pattern) / 10)
        pattern = patterns.portable(pattern)
        self._allowance.spend(min(patterns.repeated_length(pattern), 10**9) / 20)
        try:
            regex.compile(pattern, cache_pattern=False)
        except regex.error as error:
            raise _BadKeyword(f"is not a regular expression ({brief(error)})") from None
        return pattern


class _BadKeyword(Exception):
    pass


def _in_latest_draft(node: Json) -> Json:
    """Libraries mix the drafts, whichever they name, so each older spelling is known by its form."""
    node = dict(node)
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node["items"]
        node["items"] = node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("dependencies"), dict):
        for keyword, kinds in (("dependentRequired", (list,)), ("dependentSchemas", (dict, bool))):
            node.setdefault(keyword, {key: item for key, item in node["dependencies"].items() if type(item) in kinds})
    for keyword in ("$dynamicRef", "$recursiveRef"):
        if keyword in node:
            node.setdefault("$ref", node[keyword])
    return node
