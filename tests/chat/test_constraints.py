"""Grammars and thinking budgets, walked token by token with no model."""

import json

import jsonschema
import pytest
from support.dialects import model
from support.dialects import parametrize_templates as pytest_generate_tests  # noqa: F401
from support.walks import Walk

import mlxspec
from mlxspec._chat.grammar.demands import Demands
from mlxspec._chat.tools import Tool

NODE = {"type": "object", "properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}}}
STRICT = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Rome", 3]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "note": {"type": ["string", "null"], "maxLength": 4},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
        "node": {"$ref": "#/$defs/node"},
    },
    "required": ["city", "code", "days"],
    "additionalProperties": False,
    "$defs": {"node": NODE | {"additionalProperties": False}},
}
TEXT = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}, "required": ["a"]}
WEATHER = Tool("weather", parameters=STRICT, strict=True)
LOOSE = Tool("weather_all", parameters=TEXT)
GOOD = ("weather", {"days": 2, "code": "ab", "city": "Oslo", "node": {"next": {"next": {}}}})
BAD = ("weather", {"days": 20, "code": "ab", "city": "Oslo"})
OTHER = ("weather_all", {"b": 1, "a": 'x\n"y" é'})


def test_a_required_call_fits_its_schema_whatever_the_model_writes(template):
    for seed in range(2):
        walk = Walk(template, Demands(tools=[WEATHER], required=True), thinking_budget=3 * seed)
        reply = walk.finish_at_random(seed)
        assert reply.calls and not reply.content, walk.text()
        for _, arguments in reply.calls:
            jsonschema.validate(arguments, STRICT)


def test_an_answer_fits_its_schema_whatever_the_model_writes(template):
    for seed in range(2):
        walk = Walk(template, Demands(STRICT), thinking_budget=3 * seed)
        jsonschema.validate(json.loads(walk.finish_at_random(seed).content), STRICT)


def test_strict_holds_one_tool_in_the_native_form_and_leaves_the_rest_alone(template):
    dialect = model(template).dialect
    demands = Demands(tools=[WEATHER, LOOSE])
    loose = ("weather_all", {"b": "not as declared"})
    assert Walk(template, demands).takes_turn("Just text.", [])
    assert Walk(template, demands).takes_turn("", [loose])
    if model(template).kind not in ("gemma3", "mistral"):  # Their templates write calls otherwise than the models do.
        assert Walk(template, demands).takes_turn("", [loose, GOOD] if dialect.parallel else [GOOD])
    assert not Walk(template, demands).takes_turn("", [BAD])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "gemma4", "glm", "deepseek", "deepseek_v32"])
def test_required_lets_the_model_reason_and_make_parallel_calls(name):
    demands = Demands(tools=[WEATHER, LOOSE], required=True)
    walk = Walk(name, demands)
    assert walk.takes_turn("", [OTHER, GOOD]), walk.text()
    assert walk.reply().parts == ("Hm.", "", [OTHER, GOOD])
    assert not Walk(name, demands).takes_turn("Just text.", [])
    assert not Walk(name, Demands(tools=[WEATHER, LOOSE], required=True, one_call=True)).takes_turn("", [OTHER, GOOD])


def test_required_takes_a_call_in_unclosed_reasoning():
    walk = Walk("qwen3_8", Demands(tools=[WEATHER], required=True))
    assert walk.takes("I will look.") and not walk.allowed()[walk.chat.ends].any()
    assert walk.takes("<tool_call>")
    reply = walk.finish_at_random(0)
    assert reply.reasoning == "I will look."
    jsonschema.validate(reply.calls[0][1], STRICT)


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "llama3", "mistral_list"])
def test_only_the_allowed_tools_can_be_called(name):
    demands = Demands(tools=[LOOSE], restricted=True)
    assert not Walk(name, demands).takes_turn("", [GOOD])
    assert Walk(name, demands).takes_turn("Just text.", [])
    assert Walk(name, demands).takes(model(name).prompts.template.family.write_header(LOOSE.name))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "gemma4"])
def test_only_a_strict_tool_is_refused_for_its_schema(name):
    odd = [
        {"properties": {"a": {"type": "string", "pattern": "(a"}}},
        {"properties": {"a": {"$ref": "#/$defs/missing"}}},
        {"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["a"]},
        {"properties": {"a": {"type": "colour"}}},
        {"properties": {"a": {"type": "array", "minItems": "x"}}, "required": 5},
    ]
    loose = [Tool(f"odd{number}", parameters=schema) for number, schema in enumerate(odd)]
    assert Walk(name, Demands(tools=[WEATHER, *loose], required=True)).takes_turn("", [GOOD])
    for schema in odd:
        with pytest.raises(mlxspec.MlxspecError, match="strict tool odd, whose schema") as caught:
            Walk(name, Demands(tools=[Tool("odd", parameters=schema, strict=True), LOOSE]))
        assert "rule" not in str(caught.value) and "start:" not in str(caught.value)


def test_a_schema_has_no_keys_but_those_that_it_lists():
    assert Walk("llama3", Demands(TEXT)).takes('{"a": "x", "b": 1}')
    assert not Walk("llama3", Demands(TEXT)).takes('{"a": "x", "c"')
    assert Walk("llama3", Demands(TEXT | {"additionalProperties": True})).takes('{"a": "x", "c"')


def test_gemma_may_reason_before_an_answer_that_has_a_schema():
    walk = Walk("gemma4", Demands(TEXT))
    assert walk.takes('<|channel>thought\nHm.\n<channel|>{"a": "<|channel>thought"}')
    assert walk.allowed()[walk.chat.ends].all() and walk.reply().reasoning == "Hm."


OPENINGS = {
    "qwen3_8": "",
    "qwen3": "<think>",
    "gemma4": "<|channel>thought",
    "gptoss": "<|channel|>analysis<|message|>",
}
ENDINGS = {"qwen3_8": "\n</think>", "qwen3": "\n</think>", "gemma4": "\n<channel|>", "gptoss": "<|end|>"}


@pytest.mark.parametrize("name", OPENINGS)
def test_a_spent_budget_forces_the_end_of_the_reasoning(name):
    walk = Walk(name, thinking_budget=5)
    assert walk.takes(OPENINGS[name]) and walk.constraint.is_idle(5) and not walk.constraint.is_idle(6)
    assert walk.takes("12345")
    while walk.allowed().sum() == 1:
        walk.add(int(walk.allowed().argmax()))
    assert walk.text() == OPENINGS[name] + "12345" + ENDINGS[name]
    is_over = name.startswith("qwen")  # The others could open their reasoning again.
    assert walk.constraint.is_idle(100) == is_over
    assert is_over or not walk.takes("<|start|>assistant" * (name == "gptoss") + OPENINGS[name])


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gptoss"])
def test_thinking_off_keeps_a_model_from_opening_its_reasoning(name):
    assert Walk(name).takes(OPENINGS[name])
    assert not Walk(name, thinking=False).takes(OPENINGS[name][:19])
    assert Walk(name, thinking=False).takes("<|channel|>final<|message|>Yes" if name == "gptoss" else "Yes")


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_a_drafts_rows_have_the_masks_of_plain_decoding(name):
    demands = Demands(tools=[WEATHER], required=True)
    plain = Walk(name, demands, thinking_budget=2)
    assert plain.takes(OPENINGS[name])
    plain.finish_at_random(1)
    stepping = Walk(name, demands, thinking_budget=2)
    drafting = Walk(name, demands, thinking_budget=2)
    for start in range(0, len(plain.tokens), 5):
        block = plain.tokens[start : start + 5]
        paths = [block[:length] for length in range(len(block))]
        rows = list(map(drafting.constraint.allowed, [*paths, [0, 0], plain.chat.ends[:1]]))
        for row, token in zip(rows, block, strict=False):
            assert (row == stepping.allowed()).all()
            stepping.add(token)
        drafting.constraint.advance(block)
    assert drafting.constraint.problem is None
