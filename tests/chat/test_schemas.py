"""Schemas of every kind, as answers and in each family's calls. The `jsonschema` package is the oracle."""

import json
import re
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pytest
from jsonschema import Draft202012Validator
from pydantic import UUID4, BaseModel, Field, HttpUrl, StringConstraints
from support import DATA
from support.random_schemas import Generator
from support.walks import Walk

import mlxspec
from mlxspec._chat.grammar import patterns
from mlxspec._chat.grammar.demands import Demands
from mlxspec._chat.tools import Tool
from mlxspec._chat.validation import mismatch

# There is one template for each way to write arguments. The answer's form is the same in all.
FORMS = ["answer", "qwen3", "qwen3_8", "gemma4", "glm", "deepseek_v32"]
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
SEEDS = range(8)


@pytest.fixture(autouse=True)
def no_grammar_is_given_up(caplog):
    yield
    assert [record.message for record in caplog.get_records("call")] == []


def start(form, schema):
    if form == "answer":
        return Walk("llama3", Demands(schema))
    tool = Tool("run", parameters=schema, strict=True)
    return Walk(form, Demands(tools=[tool], required=True, one_call=True), thinking=False)


def takes(form, schema, value):
    walk = start(form, schema)
    family = walk.chat.prompts.template.family
    call = family.write_calls([{"name": "run", "arguments": value}])
    text = json.dumps(value, ensure_ascii=False) if form == "answer" else call
    if not (walk.takes(text) and walk.allowed()[walk.chat.ends].all()):
        return False
    assert written(form, walk.reply()) == value
    return True


def written(form, reply):
    return json.loads(reply.content) if form == "answer" else reply.calls[0][1]


def holding(part, **more):
    return {"type": "object", "properties": {"v": part}, "required": ["v"]} | more


@pytest.mark.parametrize("form", FORMS)
def test_a_generated_schema_allows_its_value_and_only_what_fits(form):
    for seed in SEEDS:
        schema, value = Generator(f"{form}{seed}", enforceable=True).root()
        assert takes(form, schema, value), (schema, value)
        Draft202012Validator(schema).validate(written(form, start(form, schema).finish_at_random(seed)))


def test_what_no_grammar_enforces_is_found_afterwards():
    verdicts = set()
    for seed in SEEDS:
        for form in FORMS:
            schema, value = Generator(f"{form}{seed}", enforceable=False).root()
            assert takes(form, schema, value), (schema, value)
            result = written(form, start(form, schema).finish_at_random(seed))
            fits = Draft202012Validator(schema).is_valid(result)
            assert (mismatch(json.dumps(result), schema) is None) == fits, (schema, result)
            verdicts.add(fits)
    assert verdicts == {True, False}


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool


class Record(BaseModel):
    path: Path
    id: UUID4
    data: bytes
    url: HttpUrl
    price: Annotated[Decimal, Field(max_digits=5, decimal_places=2)]
    day: date
    moment: datetime
    span: timedelta
    tags: set[str]
    pair: tuple[int, str]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    by_colour: dict[Colour, int]
    by_id: dict[UUID, str]
    by_code: dict[Annotated[str, StringConstraints(pattern=r"^\p{Lu}+$")], float]
    share: Annotated[float, Field(gt=0, le=1, multiple_of=0.01)]
    note: Annotated[str, Field(min_length=2, max_length=500)] | None
    anything: Any


IDENTITY = "6fa459ea-ee8a-4ca4-894e-db77e160355e"
RECORD = {
    **{"path": "/a/b", "id": IDENTITY, "data": "xy", "url": "http://a.b/", "price": 12.5, "day": "2024-02-29"},
    **{"moment": "2024-02-29T10:00:00Z", "span": "P3D", "tags": ["a", "b"], "pair": [1, "2"]},
    **{"pet": {"kind": "cat", "kittens": [{"kind": "cat"}]}, "by_colour": {"red": 1}, "by_id": {IDENTITY: "a"}},
    **{"by_code": {"AB": 1.5}, "share": 0.07, "note": "123", "anything": [1, {"a": None}]},
}


@pytest.mark.parametrize("form", FORMS)
def test_pydantics_schema_is_followed(form):
    schema = Record.model_json_schema()
    Record.model_validate(RECORD)
    assert takes(form, schema, RECORD) and mismatch(json.dumps(RECORD), schema) is None
    for wrong in [{"id": IDENTITY.replace("-4", "-1")}, {"day": "today"}, {"tags": [1]}, {"note": "x"}, {"pair": [1]}]:
        assert not takes(form, schema, RECORD | wrong), wrong
    assert mismatch(json.dumps(RECORD | {"tags": ["a", "a"]}), schema) == "$.tags breaks the keyword uniqueItems"


@pytest.mark.parametrize("form", ["answer", "qwen3_8", "gemma4"])
def test_zods_schemas_are_followed(form):
    """The file has what Zod 4.6 writes for its types in each draft, and what zod-to-json-schema writes for Zod 3."""
    only_checked = {"dur", "emoji", "host", "opt", "set"}  # These have a lookahead, `not` or uniqueItems.
    if form != "answer":
        only_checked.add("starts")  # A closing marker can come before its pattern has been matched.
    if form == "gemma4":
        only_checked.add("rrec")  # It has a pattern for its keys.
    for name, schema in json.loads((DATA / "zod_schemas.json").read_text()).items():
        walk = start(form, schema)
        if name.rpartition(" ")[2] not in only_checked:
            assert mismatch(json.dumps(written(form, walk.finish_at_random(name))), schema) is None, name


@pytest.mark.parametrize("form", ["answer", "qwen3_8", "gemma4"])
@pytest.mark.parametrize("longest", [50, 600])
def test_a_strings_length_is_enforced(form, longest):
    for more in ({}, {"minLength": 1}, {"pattern": "^x"}):
        schema = holding(STRING | {"maxLength": longest} | more)
        assert takes(form, schema, {"v": "x" * longest})
        assert not takes(form, schema, {"v": "x" * (longest + 1)})
        assert takes(form, schema, {"v": ""}) == (not more)


@pytest.mark.parametrize("form", ["answer", "qwen3", "qwen3_8", "gemma4"])
def test_many_optional_keys_are_followed(form):
    schema = {"type": "object", "properties": {f"key{number}": INTEGER for number in range(1000)}}
    assert takes(form, schema, {"key3": 1, "key999": 2})
    assert not takes(form, schema, {"key1000": 1})


@pytest.mark.parametrize(
    "pattern", ["^a|b$", "ab", "^(a|b)$", "(^a)|(b$)", r"a\$", "^[|^]$", "(?i)^AB", "^$|^c", r"^(?:a$|b)", "^(a)(b)$"]
)
def test_a_pattern_is_found_anywhere_unless_its_branch_has_an_anchor(pattern):
    for text in ["", "a", "b", "ac", "cb", "ab", "cabc", "a$", "|", "c", "bc"]:
        assert bool(re.fullmatch(patterns.whole(pattern), text)) == bool(re.search(pattern, text)), text


def test_older_drafts_and_named_parts_mean_what_they_say():
    for part, more, good, bad in [
        ({"type": "array", "items": [STRING], "additionalItems": False}, {}, ["a"], ["a", "b"]),
        (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, {}, 2, 1),
        (STRING | {"nullable": True}, {}, None, 1),
        ({"$ref": "Code"}, {"definitions": {"a": INTEGER | {"$id": "Code"}}}, 1, "a"),
        ({"$ref": "#code"}, {"$defs": {"a": INTEGER | {"$anchor": "code"}}}, 1, "a"),
        ({"$ref": "#/components/a%20b/0"}, {"components": {"a b": [INTEGER]}}, 1, "a"),
    ]:
        schema = holding(part, **more)
        assert takes("answer", schema, {"v": good}) and not takes("answer", schema, {"v": bad})
        assert mismatch(json.dumps({"v": good}), schema) is None and mismatch(json.dumps({"v": bad}), schema)


def test_a_reference_to_another_file_is_refused_unread(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(INTEGER))
    with pytest.raises(mlxspec.MlxspecError, match="no other schema is fetched"):
        start("answer", holding({"$ref": (tmp_path / "other.json").as_uri()}))


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(number): {"type": "array", "items": {"$ref": f"#/d/{number + 1}"}} for number in range(3000)}
    assert takes("answer", {"$ref": "#/d/0", "d": links | {"3000": INTEGER}}, [[[]]])


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {f"key{number}": {} for number in range(7500)}},
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]},
        {"pattern": "((a{999}){999}){999}"},
        {"description": "x" * 256_000},
    ],
)
def test_a_schema_past_the_limits_is_refused_at_once(schema):
    with pytest.raises(mlxspec.MlxspecError, match="json_schema is too large"):
        start("answer", schema)


def test_a_check_that_would_not_end_is_a_mismatch(monkeypatch):
    monkeypatch.setattr("mlxspec._chat.validation.MAX_SECONDS", 0.05)
    doubling = {str(n): {"allOf": [{"$ref": f"#/d/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}
    for schema in [{"pattern": "^(a|aa)+$"}, {"$ref": "#/d/0", "d": doubling}, {"$ref": "#"}]:
        assert "could not be checked" in mismatch(json.dumps("a" * 80 + "b"), schema)


def test_a_reply_goes_on_under_a_looser_grammar_if_llguidance_gives_up(monkeypatch, caplog):
    monkeypatch.setattr("mlxspec._chat.grammar.lark.GUARDED_START", 10**6)
    properties = {"a": INTEGER, "b": STRING | {"pattern": "^x", "maxLength": 100_000}, "c": INTEGER}
    schema = {"type": "object", "properties": properties}
    assert takes("qwen3_8", schema, {"a": 1, "b": "xy", "c": 2})
    assert not takes("qwen3_8", schema, {"a": 1, "b": "xy", "c": "z"})
    assert "held to its types" in caplog.text
    caplog.clear()
