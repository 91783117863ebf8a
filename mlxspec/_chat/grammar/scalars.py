"""Which keywords of a string or a number llguidance can enforce."""

import json
from contextlib import suppress
from decimal import Decimal
from typing import Literal

from llguidance import LLMatcher, LLParserLimits

from ..tools import Json
from . import patterns
from .standard import BOUNDS

MAX_COUNT = 1_000_000  # No reply is long enough to reach a larger one.
MAX_BOUND = 10**18
MAX_DIVISOR = 10_000  # A grammar has a state for each remainder.
MAX_TRIED = 20_000  # The patterns of one request are tried up to this weight, which is about their length.
TRIAL_WEIGHT = 150
TRIAL_LIMITS = LLParserLimits(initial_lexer_fuel=50_000)
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
DATE = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
UUID = "[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-VERSION[0-9a-fA-F]{3}-VARIANT[0-9a-fA-F]{3}-[0-9a-fA-F]{12}"
# llguidance knows its formats only in JSON strings, and not Pydantic's versions of a UUID at all.
FORMAT_PATTERNS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "uuid": UUID.replace("VERSION", "[0-9a-fA-F]").replace("VARIANT", "[0-9a-fA-F]"),
    **{f"uuid{version}": UUID.replace("VERSION", version).replace("VARIANT", "[89abAB]") for version in "1345678"},
}


def counts(parts: list[Json], what: str) -> Json | None:
    """The narrowest limits on a length or a number of items. This is None if they leave no room."""
    least = max(part.get(f"min{what}", 0) for part in parts)
    most = min(part.get(f"max{what}", MAX_COUNT) for part in parts)
    if least > most:
        return None
    return ({f"min{what}": least} if least else {}) | ({f"max{what}": most} if most < MAX_COUNT else {})


class Scalars:
    """Each method takes the parts of a schema that all apply to one value, and gives a node of an outline.

    A string's patterns are in its `allOf`, each in the form `^WHOLE$`.
    """

    def __init__(self, types_only: bool) -> None:
        self._types_only = types_only
        self._verdicts: dict[str, bool] = {}
        self._tried = 0

    def string(self, parts: list[Json]) -> Json | Literal[False]:
        """Whether a pattern can be enforced, alone or with the rest, shows only when it is tried."""
        node: Json = {"type": "string"}
        limits = counts(parts, "Length")
        if limits is None or self._types_only:
            return limits is not None and node
        wanted = [part["pattern"] for part in parts if "pattern" in part]
        form = next((part["format"] for part in parts if "format" in part), None)
        if not wanted and form not in FORMATS and form in FORMAT_PATTERNS:
            wanted = [f"^{FORMAT_PATTERNS[form]}$"]
        for pattern in wanted:
            if self._tried < MAX_TRIED:
                with suppress(RecursionError):
                    added = {"pattern": f"^{patterns.whole(pattern)}$"}
                    node = self._with(node, {"allOf": [*node.get("allOf", ()), added]})
        if form in FORMATS and "allOf" not in node:  # A pattern beside a format says the same more exactly.
            node["format"] = form
        if node.keys() == {"type"}:
            return node | limits
        for keyword, count in limits.items():
            node = self._with(node, {keyword: count})
        return node

    def number(self, name: str, parts: list[Json]) -> Json | Literal[False]:
        node: Json = {"type": name}
        for keyword in BOUNDS:
            if bounds := [part[keyword] for part in parts if abs(part.get(keyword, MAX_BOUND)) < MAX_BOUND]:
                node[keyword] = max(bounds) if keyword.endswith("inimum") else min(bounds)
        if "minimum" in node and node["minimum"] > node.get("maximum", MAX_BOUND):
            return False
        if self._types_only:
            return {"type": name}
        for divisor in (part["multipleOf"] for part in parts if "multipleOf" in part):
            digits = int("".join(map(str, Decimal(str(divisor)).as_tuple().digits)))
            if digits <= MAX_DIVISOR and "multipleOf" not in node:
                node = self._with(node, {"multipleOf": divisor})
        return node

    def _with(self, node: Json, keywords: Json) -> Json:
        """The node with these keywords too, if it still compiles."""
        text = json.dumps(node | keywords)
        if text not in self._verdicts and self._tried < MAX_TRIED:
            # Unicode's classes are large, and so is any class once its cases are folded.
            self._tried += TRIAL_WEIGHT + len(text) * (20 if "(?i" in text else 1) + 100 * text.lower().count(r"\p")
            if self._tried < MAX_TRIED:
                self._verdicts[text] = not LLMatcher.validate_grammar(f"start: %json {text}", limits=TRIAL_LIMITS)
        return node | keywords if self._verdicts.get(text) else node
