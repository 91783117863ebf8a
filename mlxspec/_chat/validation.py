"""Checks a finished answer or call against its schema, since a grammar cannot enforce every keyword."""

import json
import re
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from .._errors import brief
from .grammar.standard import Allowance, is_number, standard_form
from .tools import Json

MAX_SECONDS = 2.0  # Some patterns and unions take exponential time, and other replies wait meanwhile.
STOCK = Draft202012Validator.VALIDATORS

Errors = Iterator[ValidationError]


def mismatch(text: str, schema: Json) -> str | None:
    """Why the JSON text does not fit a schema that a grammar has accepted. This is None if it fits."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"it is not whole JSON ({brief(error)})"
    checker = validators.extend(Draft202012Validator, _Keywords().table())
    try:
        problem = best_match(checker(standard_form(schema, Allowance()), registry=Registry()).iter_errors(value))
    except (TimeoutError, RecursionError, re.error) as error:
        return f"it could not be checked ({brief(error)})"
    if problem is None:
        return None
    return f"{problem.json_path} breaks the keyword {problem.validator or 'false'}"


class _Keywords:
    """The keywords that need a time limit, exact decimals, or patterns beyond those of Python's `re`."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS

    def table(self) -> dict[str, Callable[..., Errors]]:
        return {
            "$ref": self._reference,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": self._multiple_of,
        }

    def _seconds_left(self) -> float:
        seconds = self._deadline - time.thread_time()
        if seconds <= 0:
            raise TimeoutError("it takes too long")
        return seconds

    def _is_found(self, pattern: str, text: str) -> bool:
        return regex.search(pattern, text, timeout=self._seconds_left()) is not None

    def _reference(self, validator: Any, reference: str, value: Any, schema: Json) -> Errors:
        self._seconds_left()
        yield from STOCK["$ref"](validator, reference, value, schema)

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
        if isinstance(value, str) and not self._is_found(pattern, value):
            yield ValidationError("The pattern is not found.")

    def _pattern_properties(self, validator: Any, parts: Json, value: Any, schema: Json) -> Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern, part in parts.items():
                if self._is_found(pattern, key):
                    yield from validator.descend(value[key], part, path=key)

    def _additional_properties(self, validator: Any, part: Any, value: Any, schema: Json) -> Errors:
        if isinstance(value, dict):
            known = schema.get("patternProperties", ())
            rest = {key: item for key, item in value.items() if not any(self._is_found(x, key) for x in known)}
            listed = {"properties": schema.get("properties", {})}
            yield from STOCK["additionalProperties"](validator, part, rest, listed)

    def _multiple_of(self, validator: Any, divisor: float, value: Any, schema: Json) -> Errors:
        if is_number(value) and (abs(value) == float("inf") or Fraction(str(value)) % Fraction(str(divisor))):
            yield ValidationError("The number is not a multiple.")
