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

from .._errors import SchemaMismatchError, brief
from .grammar.demands import Demands
from .grammar.standard import Allowance, is_number, standard_form
from .tools import Json

MAX_SECONDS = 2.0  # Some patterns and unions take exponential time, and other replies wait meanwhile.
STOCK = Draft202012Validator.VALIDATORS
REMEDY = "Not every keyword can be enforced while a model writes. Try again, or state the rule in the prompt."

Errors = Iterator[ValidationError]


def check_call(demands: Demands, name: str, arguments: str) -> None:
    for tool in demands.tools:
        if tool.name == name and tool.strict and (reason := mismatch(arguments, tool.parameters)):
            raise SchemaMismatchError(f"The call to {name} does not fit its schema: {reason}. {REMEDY}", arguments)


def check_answer(demands: Demands, answer: str, stop_string: str | None) -> None:
    """For a reply that has no calls, and that no limit on its length has cut off."""
    remedy = REMEDY if stop_string is None else f"The stop string {stop_string!r} ended it, so leave that out."
    if demands.required:
        raise SchemaMismatchError(f"The reply has no whole call, though tool_choice asks for one. {remedy}", answer)
    if demands.schema is not None and (reason := mismatch(answer, demands.schema)):
        raise SchemaMismatchError(f"The answer does not fit its schema: {reason}. {remedy}", answer)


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
