"""Seeded JSON schemas, each with a value that fits it."""

import random

WORDS = ["red", "tea", "Oslo", "two words", "é", "12", "true"]
PATTERNS = {"^[a-c]{2}$": "ab", "^a|[^x]$": "ac", r"^\d+-x$": "12-x", "(^p$)|(^q$)": "q", "^(?:no|yes)": "yes!"}


class Generator:
    """If `enforceable`, it keeps to what a grammar can enforce in every family's form."""

    def __init__(self, seed, enforceable):
        self.rng = random.Random(seed)
        self.enforceable = enforceable
        self.definitions = {}

    def root(self):
        schema, value = self.rng.choice([self.record, self.record, self.extended, self.tagged, self.either_key])(2)
        return schema | {"$defs": self.definitions}, value

    def any(self, depth):
        kinds = [self.string, self.number, self.listed]
        if depth:
            kinds += [self.record, self.array, self.pair, self.map, self.optional, self.referred, self.extended]
            kinds += [self.tagged, self.either_key, self.tree]
        if not self.enforceable:
            kinds += [self.unenforceable] * 3
        return self.rng.choice(kinds)(depth - 1)

    def string(self, depth):
        pattern, value = self.rng.choice(list(PATTERNS.items()))
        limits = [{}, {"pattern": pattern}, {"minLength": 1}, {"format": "path"}]
        longest = {"maxLength": self.rng.choice([4, 200, 2083, 10_000])} if self.rng.random() < 0.5 else {}
        return {"type": "string"} | self.rng.choice(limits) | longest, value

    def number(self, depth):
        value = 3 * self.rng.randint(-5, 40)
        limits = {"minimum": value - 2, "exclusiveMaximum": value + 7, "multipleOf": 3, "maximum": 1.7e308}
        chosen = self.rng.sample(sorted(limits), self.rng.randint(0, 3))
        return {"type": "integer"} | {key: limits[key] for key in chosen}, value

    def listed(self, depth):
        values = self.rng.sample([*WORDS, 7, 2.5, None, False], 3)
        return self.rng.choice([{"enum": values}, {"const": values[0]}]), values[0]

    def record(self, depth, keys="abc"):
        members = {key: self.any(depth) for key in keys[: self.rng.randint(1, len(keys))]}
        required = [key for key in members if self.rng.random() < 0.6]
        schema = {"type": "object", "properties": {key: part for key, (part, _) in members.items()}}
        return schema | {"required": required}, {key: value for key, (_, value) in members.items()}

    def array(self, depth):
        part, value = self.any(depth)
        return {"type": "array", "items": part, "minItems": self.rng.randint(0, 2), "maxItems": 3}, [value, value]

    def pair(self, depth):
        parts, values = zip(self.any(depth), self.any(depth), strict=True)
        return {"type": "array", "prefixItems": list(parts), "items": False, "minItems": 1}, list(values)

    def map(self, depth):
        part, value = self.any(depth)
        names = self.rng.choice([{"type": "string"}, {"enum": ["k", "m"]}])
        return {"type": "object", "propertyNames": names, "additionalProperties": part}, {"k": value}

    def optional(self, depth):
        part, value = self.any(depth)
        return {"anyOf": [part, {"type": "null"}]}, value

    def define(self, part):
        name = f"Part{len(self.definitions)}"
        self.definitions[name] = part
        return {"$ref": f"#/$defs/{name}"}

    def referred(self, depth):
        part, value = self.any(depth)
        return self.define(part), value

    def extended(self, depth):
        base, value = self.record(depth)
        extension, more = self.record(depth, "xy")
        return {"allOf": [self.define(base), extension]}, value | more

    def tagged(self, depth):
        branches = []
        for tag, keys in (("cat", "ab"), ("dog", "xy")):
            part, value = self.record(depth, keys)
            part["properties"]["kind"] = {"const": tag}
            branches.append(part | {"required": [*part["required"], "kind"]})
        return {"oneOf": branches}, value | {"kind": tag}

    def either_key(self, depth):
        (first, value), (second, _) = self.any(depth), self.any(depth)
        choice = [{"required": ["a"]}, {"required": ["b"]}]
        return {"type": "object", "properties": {"a": first, "b": second}, "oneOf": choice}, {"a": value}

    def tree(self, depth):
        node = {"type": "object"}
        reference = self.define(node)
        node["properties"] = {"kids": {"type": "array", "items": reference, "maxItems": 1}}
        return reference, {"kids": [{"kids": []}]}

    def unenforceable(self, depth):
        digit = {"type": "integer", "minimum": 0, "maximum": 3}
        pair = {"type": "object", "properties": {"p": digit, "q": digit}}
        return self.rng.choice(
            [
                ({"type": "array", "items": digit, "uniqueItems": True, "minItems": 2, "maxItems": 3}, [1, 2]),
                ({"type": "array", "items": digit, "contains": {"const": 2}, "maxItems": 2}, [2]),
                (digit | {"not": {"const": 1}}, 2),
                ({"oneOf": [digit, digit | {"minimum": 2}]}, 1),
                ({"type": "string", "pattern": "^(?!a)[ab]{2}$"}, "ba"),
                ({"type": "string", "pattern": r"^([ab])\1$", "maxLength": 2}, "aa"),
                (pair | {"dependentRequired": {"p": ["q"]}}, {"p": 1, "q": 2}),
                (pair | {"if": {"required": ["p"]}, "then": {"required": ["q"]}}, {"q": 1}),
                (pair | {"minProperties": 1}, {"q": 1}),
            ]
        )
