"""A schema's outline is the part of it that a grammar can enforce. The validator checks the rest after the reply.

Each node of an outline is a `$ref`, an `anyOf`, an `enum`, one `type` with its own keywords, or `{}` for any value.
An outline allows all that its schema does, but an object that lists its keys has no others unless it says so.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from .. import schemas
from ..tools import Json
from .scalars import Scalars, counts
from .standard import DEFINITIONS, Allowance, BadSchema

# llguidance follows references by recursion, and a long enough chain of them would end the process.
MAX_DEPTH = 64
TYPES = ("string", "number", "boolean", "null", "array", "object")
COMBINING = {"$ref", "$defs", "allOf", "anyOf", "oneOf"}
# These may ask for keys that the object does not list.
CONDITIONS = {"then", "else", "dependentRequired", "dependentSchemas"}
STRING = {"type": ["string"]}
NOTHING: Json = {"type": []}

Node = Json | Literal[False]  # False allows no value.


@dataclass(frozen=True)
class Outline:
    root: Json
    definitions: dict[str, Node]

    def branches(self, node: Node) -> list[Json]:
        return _branches(node, self.definitions)

    def standalone(self, node: Json) -> Json:
        """The node as a schema of its own, with the definitions that it reaches."""
        reached: dict[str, Node] = {}
        pending: list[Node] = [node]
        while pending:
            part = pending.pop() or {}
            if (name := _name(part)) and name not in reached:
                reached[name] = self.definitions[name]
                pending.append(reached[name])
            pending += _children(part)
        return node | {"$defs": reached}


def outline(parts: list[Json], allowance: Allowance, scalars: Scalars) -> Outline:
    """The outline of the values that fit all the parts. The first is a schema in the standard form."""
    drawer = _Drawer(parts[0]["$defs"], allowance, scalars)
    root = drawer.node(parts, 0)
    if root is False:
        raise BadSchema("allows no value")
    return Outline(root, drawer.definitions)


def _name(node: Json) -> str:
    return node.get("$ref", "").removeprefix(DEFINITIONS)


def _children(node: Json) -> Iterator[Node]:
    for keyword in ("anyOf", "prefixItems"):
        yield from node.get(keyword, ())
    for keyword in ("properties", "patternProperties"):
        yield from node.get(keyword, {}).values()
    yield from (node[keyword] for keyword in ("items", "additionalProperties") if keyword in node)


def _branches(node: Node, definitions: dict[str, Node]) -> list[Json]:
    """The nodes that are neither references nor unions, of which a value must fit one."""
    found = []
    seen = set()
    pending = [node]
    while pending:
        node = pending.pop()
        if node is False or id(node) in seen:
            continue
        seen.add(id(node))
        if name := _name(node):
            pending.append(definitions[name])
        elif "anyOf" in node:
            pending += reversed(node["anyOf"])
        else:
            found.append(node)
    return found


class _Drawer:
    """Its methods take the parts of a schema that all apply to one value."""

    def __init__(self, targets: Json, allowance: Allowance, scalars: Scalars) -> None:
        self.definitions: dict[str, Node] = {}
        self._targets = targets
        self._allowance = allowance
        self._scalars = scalars
        self._names: dict[frozenset[int], str] = {}  # The ids of some parts give the name of their definition.
        self._made: dict[int, Any] = {}  # Parts are known by their ids, so one that is made here is made only once.

    def node(self, parts: Iterable[Any], depth: int) -> Node:
        return self._node([], [], list(parts), depth) if depth < MAX_DEPTH else {}

    def _node(self, plain: list[Json], unions: list[list[Any]], added: list[Any], depth: int) -> Node:
        """What is reached through a reference becomes a definition, since it may be reached again from inside."""
        plain, unions, is_referred = self._flattened(plain, unions, added)
        if not is_referred:
            return self._either(plain, unions, depth)
        key = frozenset(map(id, [*plain, *unions]))
        if key not in self._names:
            name = self._names[key] = str(len(self._names))
            self.definitions[name] = {}
            self.definitions[name] = self._either(plain, unions, depth)
        name = self._names[key]
        return False if self.definitions[name] is False else {"$ref": DEFINITIONS + name}

    def _flattened(
        self, plain: list[Json], unions: list[list[Any]], added: list[Any]
    ) -> tuple[list[Json], list[list[Any]], bool]:
        """Adds parts, with all that their `allOf` and `$ref` stand for. Also says whether they had a reference."""
        plain = list(plain)
        unions = list(unions)
        is_referred = False
        seen = set(map(id, [*plain, *unions]))
        self._allowance.spend(1 + len(seen) / 10)
        pending = added[::-1]
        while pending:
            self._allowance.spend(0.1)
            part = pending.pop()
            if part is True or id(part) in seen:
                continue
            seen.add(id(part))
            if part is False or part.get("not") in ({}, True):
                part = NOTHING
            if not COMBINING.issuperset(part):
                plain.append(part)
            unions += [union for union in self._unions(part) if id(union) not in seen]
            pending += reversed(part.get("allOf", ()))
            if name := _name(part):
                is_referred = True
                pending.append(self._targets[name])
        return plain, unions, is_referred

    def _unions(self, part: Json) -> Iterator[list[Any]]:
        if "anyOf" in part:
            yield part["anyOf"]
        if "oneOf" in part:
            if id(part["oneOf"]) not in self._made:
                self._made[id(part["oneOf"])] = self._exclusive(part["oneOf"])
            yield self._made[id(part["oneOf"])]

    def _exclusive(self, branches: list[Any]) -> list[Any]:
        """A branch of `oneOf` that only asks for one key forbids that key in the others."""
        asking = [branch for branch in branches if isinstance(branch, dict) and branch.keys() == {"required"}]
        asking = [branch for branch in asking if len(branch["required"]) == 1]
        self._allowance.spend(len(asking) * len(branches) / 10)

        def without_others(branch: Any) -> Json:
            forbidden = {other["required"][0]: False for other in asking if other is not branch}
            return {"allOf": [branch, {"properties": forbidden}]}

        return list(map(without_others, branches)) if asking else branches

    def _either(self, plain: list[Json], unions: list[list[Any]], depth: int) -> Node:
        if unions and depth < MAX_DEPTH:
            return _any_of(self._node(plain, unions[1:], [branch], depth + 1) for branch in unions[0])
        if not plain or unions:
            return {}
        types = _types(plain)
        if listed := [[part["const"]] if "const" in part else part["enum"] for part in plain if _lists_values(part)]:
            return self._values(listed, types)
        return _any_of(self._typed(name, plain, depth + 1) for name in types)

    def _values(self, listed: list[list[Any]], types: list[str]) -> Node:
        self._allowance.spend(sum(len(json.dumps(values)) for values in listed) / 50)
        values = [value for value in listed[0] if _has_type(value, types)]
        for others in listed[1:]:
            texts = {json.dumps(value, sort_keys=True) for value in others}
            values = [value for value in values if json.dumps(value, sort_keys=True) in texts]
        return {"enum": values} if values else False

    def _typed(self, name: str, plain: list[Json], depth: int) -> Node:
        self._allowance.spend(len(plain) / 10)
        match name:
            case "string":
                return self._scalars.string(plain)
            case "number" | "integer":
                return self._scalars.number(name, plain)
            case "array":
                return self._array(plain, depth)
            case "object":
                return self._object(plain, depth)
        return {"type": name}

    def _array(self, plain: list[Json], depth: int) -> Node:
        def item(index: int) -> Node:
            return self.node((_item_schema(part, index) for part in plain), depth)

        length = max(len(part.get("prefixItems", ())) for part in plain)
        items = [item(index) for index in range(length + 1)]
        if False in items:
            plain = [*plain, {"maxItems": items.index(False)}]
        limits = counts(plain, "Items")
        if limits is None:
            return False
        *first, rest = [item or {} for item in items]
        return {"type": "array", "items": rest} | ({"prefixItems": first} if first else {}) | limits

    def _object(self, plain: list[Json], depth: int) -> Node:
        names = [part["propertyNames"] for part in plain if "propertyNames" in part]
        name_forms = _branches(self.node([*names, STRING], depth), self.definitions) if names else [{}]
        lists_names = all("enum" in form for form in name_forms)
        listed = [key for part in plain for key in part.get("properties", ())]
        required = dict.fromkeys(key for part in plain for key in part.get("required", ()))
        keys = dict.fromkeys([*listed, *required, *(key for form in name_forms if lists_names for key in form["enum"])])
        # llguidance's work grows with the square of the number of optional keys.
        self._allowance.spend((len(keys) - len(required)) ** 2 / 150 + sum(map(len, keys)) / 100)
        values = {key: self.node((_value_schema(part, key) for part in plain), depth) for key in keys}
        limits = counts(plain, "Properties")
        if limits is None or any(values[key] is False for key in required):
            return False

        possible = {key for key in listed if values[key] is not False}
        is_complete = possible and possible.issuperset(required) and len(possible) >= limits.get("minProperties", 0)
        is_open = any(not part.keys().isdisjoint({*CONDITIONS, "patternProperties"}) for part in plain)
        others = [self._other_values(part) for part in plain]
        if lists_names or (is_complete and not is_open and all(schema is None for schema in others)):
            others = [False]
        rest = self.node((schema for schema in others if schema is not None), depth)
        if rest is False:
            values = {key: value for key, value in values.items() if value is not False}
        node = {"type": "object", "properties": values, "required": list(required), "additionalProperties": rest}
        if rest is not False and len(values) == len(required):  # llguidance counts keys in no other case.
            node |= limits
        if rest is not False and not values and (pattern := self._key_pattern(plain, name_forms)):
            node |= {"patternProperties": {pattern: rest}, "additionalProperties": False}
        return node

    def _other_values(self, part: Json) -> Any:
        """The schema of the values whose keys the part does not list, or None if it does not say."""
        others = part.get("additionalProperties", part.get("unevaluatedProperties"))
        if not part.get("patternProperties"):
            return others
        return self._made.setdefault(id(part), {"anyOf": [*part["patternProperties"].values(), others or False]})

    def _key_pattern(self, plain: list[Json], name_forms: list[Json]) -> str | None:
        for part in plain:
            if part.get("patternProperties") and not part.get("additionalProperties"):
                name_forms = [self._scalars.string([{"pattern": "|".join(part["patternProperties"])}]) or {}]
        return name_forms[0]["allOf"][0]["pattern"] if len(name_forms) == 1 and "allOf" in name_forms[0] else None


def _any_of(nodes: Iterable[Node]) -> Node:
    possible = [node for node in nodes if node is not False]
    if len(possible) > 1:
        return {"anyOf": possible}
    return possible[0] if possible else False


def _lists_values(part: Json) -> bool:
    return "const" in part or "enum" in part


def _types(plain: list[Json]) -> list[str]:
    """A schema that lists keys and names no type is meant for an object."""
    named = [part["type"] for part in plain if "type" in part]
    if not named:
        is_object = any("properties" in part for part in plain) and not any(map(_lists_values, plain))
        return ["object"] if is_object else list(TYPES)
    shared = [name for name in TYPES if all(name in names for names in named)]
    if "number" not in shared and all("integer" in names or "number" in names for names in named):
        shared.append("integer")
    return shared


def _has_type(value: Any, types: list[str]) -> bool:
    name = schemas.TYPE_NAMES[type(value)]
    if name in ("integer", "number"):
        return "number" in types or ("integer" in types and value == int(value))
    return name in types


def _item_schema(part: Json, index: int) -> Any:
    first = part.get("prefixItems", ())
    return first[index] if index < len(first) else part.get("items", True)


def _value_schema(part: Json, key: str) -> Any:
    others = True if part.get("patternProperties") else part.get("additionalProperties", True)
    return part.get("properties", {}).get(key, others)
