"""What parsers, grammars and templates need to know about a JSON schema. Any schema is accepted, however odd."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from .tools import Json

MAX_DEPTH = 40
MAX_BRANCHES = 200
# Each reference may hold more of them, so what they add to a schema is limited: to this many times its size, and a few
# more characters.
INLINED_SHARE = 8
INLINED_MARGIN = 4000
INDIRECT = ("$ref", "anyOf", "oneOf", "allOf")
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def resolve(schema: Any, root: Json) -> Json:
    """The schema with all that its `$ref` and `allOf` stand for. Of two values for one keyword, the outer is kept."""
    resolved: Json = {}
    pending = [schema]
    seen: set[int] = set()
    while pending and len(seen) < MAX_DEPTH:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        resolved = _merged(part, resolved)
        pending += _list(part, "allOf")[:MAX_DEPTH]
        if isinstance(part.get("$ref"), str) and part["$ref"].startswith("#"):
            pending.append(pointed_to(part["$ref"][1:], root))
    return without(resolved, "$ref", "allOf")


def _merged(first: Json, second: Json) -> Json:
    merged = first | second
    if isinstance(first.get("properties"), dict) and isinstance(second.get("properties"), dict):
        merged["properties"] = first["properties"] | second["properties"]
    if _list(first, "required") and _list(second, "required"):
        merged["required"] = list(dict.fromkeys(map(str, first["required"] + second["required"])))
    return merged


def pointed_to(pointer: str, node: Any) -> Any:
    """What a JSON pointer from a URL stands for, or None."""
    for step in unquote(pointer).split("/", MAX_DEPTH + 1)[1:]:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def without(schema: Json, *keys: str) -> Json:
    return {key: value for key, value in schema.items() if key not in keys}


def _list(schema: Json, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def alternatives(schema: Any, root: Json) -> Iterator[Json]:
    """The branches of a union, each with at most one type. A schema that is no union is its own only branch."""
    pending: list[tuple[Json, Any]] = [({}, schema)]  # Each part comes with what its union says of every branch.
    seen = set()
    for _ in range(MAX_BRANCHES):
        if not pending:
            break
        shared, part = pending.pop(0)
        if id(part) in seen:
            continue
        seen.add(id(part))
        node = _merged(shared, resolve(part, root))
        if union := _list(node, "anyOf")[:MAX_BRANCHES] + _list(node, "oneOf")[:MAX_BRANCHES]:
            shared = without(node, "anyOf", "oneOf")
            pending[:0] = [(shared, branch) for branch in union]
        elif isinstance(node.get("type"), list):
            yield from (node | {"type": name} for name in node["type"][: len(TYPE_NAMES)])
        else:
            yield node


def constants(schema: Json) -> list[Any]:
    """The only values that the schema allows, if it lists them."""
    return [schema["const"]] if "const" in schema else _list(schema, "enum")


def types(schema: Any, root: Json) -> set[str]:
    """The JSON types that the schema allows. The set is empty if it does not say."""
    found = set()
    for branch in alternatives(schema, root):
        if isinstance(branch.get("type"), str):
            found.add(branch["type"])
        elif values := constants(branch):
            found.update(TYPE_NAMES[type(value)] for value in values)
        elif "properties" in branch:
            found.add("object")
        else:
            return set()
        if branch.get("nullable"):
            found.add("null")
    return found


def properties(schema: Any, root: Json) -> Json:
    """The schema of each key that an object may have."""
    found: dict[str, list[Any]] = {}
    for branch in alternatives(schema, root):
        if isinstance(branch.get("properties"), dict):
            for key, part in branch["properties"].items():
                found.setdefault(key, []).append(part)
    return {key: {"anyOf": parts} for key, parts in found.items()}


def other_values(schema: Any, root: Json) -> Json:
    """The schema of the values whose keys an object does not list."""
    found = []
    for branch in alternatives(schema, root):
        if isinstance(branch.get("patternProperties"), dict):
            found += branch["patternProperties"].values()
        if isinstance(branch.get("additionalProperties"), dict):
            found.append(branch["additionalProperties"])
    return {"anyOf": found}


def simplified(root: Json) -> Json:
    """For templates that read only `type`: references are inlined, and a union with null becomes `nullable`."""
    room = INLINED_SHARE * len(json.dumps(root)) + INLINED_MARGIN

    def inlined(schema: Any) -> Iterator[Json]:
        """Once the room is used up, a reference or a union gives only its first type."""
        nonlocal room
        is_indirect = isinstance(schema, dict) and not schema.keys().isdisjoint(INDIRECT)
        if is_indirect and room <= 0:
            first = next(iter(_list(schema, "anyOf") or _list(schema, "oneOf")), schema)
            name = resolve(first, root).get("type")
            yield {"type": name if isinstance(name, str) else "object"}
            return
        for branch in alternatives(schema, root):
            branch = without(branch, "$defs", "definitions")
            yield branch
            room -= len(json.dumps(branch)) if is_indirect else 0
            if is_indirect and room <= 0:
                return

    def visit(schema: Any, inside: tuple[Any, ...]) -> Json:
        branches = list(inlined(schema))
        kept = [branch for branch in branches if branch.get("type") != "null"] or [{"type": "null"}]
        node = kept[0]
        if "type" not in node and (names := types(node, root) - {"null"}):
            node["type"] = min(names)
        if len(kept) < len(branches):
            node["nullable"] = True
        if len(kept) > 1:  # The first branch gives the type, and the description names the others.
            others = ", ".join(json.dumps(without(branch, "description")) for branch in kept[1:])
            node["description"] = f"{node.get('description', '')} May also be: {others}".strip()
        if schema in inside or len(inside) > MAX_DEPTH:
            return without(node, "properties", "items", "required")
        if isinstance(node.get("properties"), dict):
            node["properties"] = {key: visit(value, (*inside, schema)) for key, value in node["properties"].items()}
        if isinstance(node.get("items"), dict):
            node["items"] = visit(node["items"], (*inside, schema))
        return node

    return visit(root, ())
