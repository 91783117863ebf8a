"""Reads the JSON of a request, within limits on its structure.

Time and memory go with the number of values far more than with bytes, so the values are counted before any is made.
"""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from .chat_request import Refusal

LIMITS = {"objects and lists": 60_000, "strings and keys": 240_000, "values": 600_000}
SLICE = 2**18
MAX_HALVES = 10_000
HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
HALF_CHARACTER = re.compile(b"%s(?!%s)|%s(?<!%s%s)" % (HIGH, LOW, LOW, HIGH, LOW))


class JsonReader:
    """One reader has the body and the JSON in its strings, such as earlier calls' arguments. They share the limits."""

    def __init__(self) -> None:
        self._counts: dict[str, float] = dict.fromkeys(LIMITS, 0)

    def read(self, data: bytes) -> Any:
        """Raises ValueError if it is not JSON."""
        data = data.removeprefix(BOM_UTF8)
        for outside, quotes in _outside_strings(data):
            containers = outside.count(b"{") + outside.count(b"[")
            self._add("objects and lists", containers)
            self._add("strings and keys", quotes / 2)
            self._add("values", containers + outside.count(b","))
        try:
            value = from_json(data, allow_inf_nan=False)
        except ValueError:
            value = from_json(_with_whole_characters(data), allow_inf_nan=False)
        if any(type(leaf) is float and math.isinf(leaf) for leaf in leaves(value)):
            raise ValueError("a number is too large")
        return value

    def _add(self, what: str, count: float) -> None:
        self._counts[what] += count
        if self._counts[what] > LIMITS[what]:
            raise Refusal(400, f"A request's JSON may have {LIMITS[what]:,} {what}. Shorten it.", "body")


def leaves(value: Any) -> Iterator[Any]:
    """The keys and the plain values at every depth."""
    pending: list[Iterable[Any]] = [[value]]
    while pending:
        for item in pending.pop():
            if type(item) is dict:
                pending += item.keys(), item.values()
            elif type(item) is list:
                pending.append(item)
            else:
                yield item


def _outside_strings(data: bytes) -> Iterator[tuple[bytes, int]]:
    """For each slice of the data, what is not inside a string, and the number of quotes that open or close one."""
    is_inside = False
    open_escape = b""
    for start in range(0, len(data), SLICE):
        text = (open_escape + data[start : start + SLICE]).replace(b"\\\\", b"")
        open_escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[is_inside::2]), len(parts) - 1
        is_inside ^= len(parts) % 2 == 0


def _with_whole_characters(data: bytes) -> bytes:
    """A client that cuts a long text can leave half of a surrogate pair in it. That becomes U+FFFD."""
    if b"\0" in data:  # No JSON has this byte, so below it can stand for a backslash that is only text.
        return data
    return HALF_CHARACTER.sub(rb"\\ufffd", data.replace(b"\\\\", b"\0"), MAX_HALVES).replace(b"\0", b"\\\\")
