"""Reading replies back, with the slips that models make."""

import json
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dialects import QUOTED_CALL, Parsed, model
from support.dialects import parametrize_templates as pytest_generate_tests  # noqa: F401

from mlxspec._chat import families
from mlxspec._chat.events import CallDelta, CallEnd, CallStart
from mlxspec._chat.parser import OutputParser
from mlxspec._chat.tools import Tool

TEXT = {"type": "object", "properties": {"text": {"type": "string"}, "path": {"type": "string"}}}
TOOLS = [Tool("run", parameters=TEXT), Tool("fs.read", parameters=TEXT)]
LS = [("run", {"text": "ls"})]
JSON_CALL = '<tool_call>\n{"name": "run", "arguments": {"text": "ls"}}\n</tool_call>'
GEMMA_CALL = '<|tool_call>call:run{text:<|"|>ls<|"|>}<tool_call|>'
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


def parsed(name, text, tools=TOOLS, **settings):
    """The parts of a reply, which must be the same however it is split."""
    whole = model(name).parse(text, tools, [len(text)], **settings).parts
    assert model(name).parse(text, tools, [1], **settings).parts == whole
    return whole


def tagged(**arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=run>\n{values}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"name": "run", "arguments": "{\\"text\\": \\"ls\\"}"}</tool_call>'),
        ("qwen3", '<tool_call>{"arguments": {"text": "ls"}, "name": "run"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"text": "ls",}}'),
        ("qwen3_8", "<function=run>\n<parameter=text>\nls\n</parameter>\n</function>"),
        ("qwen3_8", "<tool_call>\n<function=run>\n<parameter=text>\nls\n</function>\n</tool_call>"),
        ("qwen3_8", "<tool_call><function=run><parameter=text>ls</parameter></function></tool_call>"),
        ("llama3", '{"name": "run", "parameters": {"text": "ls"}}'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "run", "parameters": {"text": "ls"}}'),
        ("glm", "<tool_call>run\n<arg_key>text</arg_key>\n<arg_value>ls</arg_value>\n</tool_call><|observation|>x"),
        ("gemma4", '<|tool_call>call:run{ text: "ls" }<tool_call|><|tool_response>x'),
        ("mistral_args", '[TOOL_CALLS]run[CALL_ID]abcdefghi[ARGS]{"text": "ls"}'),
        ("mistral_list", '[TOOL_CALLS][{"name":"run","arguments":{"text":"ls"}}]'),
        ("gptoss", '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"text": "ls"}<|call|>x'),
        ("gptoss", '<|channel|>analysis to=functions.run code<|message|>{"text": "ls"}'),
        ("deepseek", '<｜tool▁call▁begin｜>run<｜tool▁sep｜>{"text": "ls"}<｜tool▁call▁end｜>'),  # noqa: RUF001
    ],
)
def test_a_call_that_is_nearly_right_is_taken(name, text):
    assert parsed(name, text) == ("", "", LS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm", "Use the <tool_call> tag to call tools."),
        ("qwen3", JSON_CALL.replace("run", "unknown")),
        ("qwen3", JSON_CALL.replace('"ls"', "NaN")),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"text": ' + "[" * 200),
        ("qwen3_8", "Write <function=run> to begin."),
        ("qwen3_8", "<tool_call>\n<function=run>\n<parameter=text>\nrm -r /tm"),
        ("llama3", '{"name": "run", "age": 3}'),
        ("llama3", 'It looks like {"name": "run", "parameters": {}}'),
        ("qwen3", "Plain <think> and </think> in an answer.\n\n"),
    ],
)
def test_what_is_not_a_call_stays_text(name, text):
    assert parsed(name, text) == ("", text, [])


def test_a_call_that_is_cut_off_anywhere_is_never_delivered(template):
    chat = model(template)
    arguments = {"path": "a b", "text": "rm -r /tmp/x"}
    text = chat.turn("Hm." if chat.dialect.reasons else "", "", [("run", arguments)])
    assert chat.parse(text, TOOLS).calls == [("run", arguments)]
    for length in range(text.index("/tmp/x") + len("/tmp/x") + 1):
        reply = chat.parse(text[:length], TOOLS, [7], cut_off=True)
        assert reply.calls == [] and "rm -r" not in reply.content
        streamed = "".join(event.text for event in reply.events if isinstance(event, CallDelta))
        assert not streamed.endswith("}")


def test_arguments_are_streamed_as_they_are_written(template):
    chat = model(template)
    text = chat.turn("Hm." if chat.dialect.reasons else "", "", [("run", {"text": "line one, line two, and the rest"})])
    parser = OutputParser(chat.prompts.template.family, TOOLS)
    events = parser.add(text[: text.index(" and the rest")])
    assert [event.name for event in events if isinstance(event, CallStart | CallEnd)] == ["run"]
    assert events[-1] == CallDelta('{"text": "line one, line two,')


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", 5),
        ({"type": ["boolean", "null"]}, "false", False),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "123", "123"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}\n', '{"a": 1}\n'),
        ({"$ref": "#/$defs/size"}, "7", 7),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "integer"}, "1234567890123456789", 1234567890123456789),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"$ref": "#/properties/text"}, "1", 1),
    ],
)
def test_a_raw_value_is_typed_by_its_schema(schema, written, value):
    tool = Tool("run", parameters={"properties": {"text": schema}, "$defs": {"size": {"type": "integer"}}})
    assert json.dumps(parsed("qwen3_8", tagged(text=written), [tool])[2]) == json.dumps([("run", {"text": value})])


@pytest.mark.parametrize(
    "text",
    ["x = '</parameter>' + y", "a\n</parameter>\nb", "</tool_call>", f"Say:\n{QUOTED_CALL}\nand so on.", QUOTED_CALL],
)
def test_a_value_may_hold_the_formats_own_markers(text):
    calls = [("run", {"text": text, "path": "p"}), *LS]
    assert parsed("qwen3_8", f"{tagged(text=text, path='p')}\n{tagged(text='ls')}") == ("", "", calls)


def test_json_strings_may_have_raw_line_breaks_and_any_escape():
    text = JSON_CALL.replace("ls", "a\nb \\ud83d\\ude00 \\d \\ud83d")
    assert parsed("qwen3", text)[2] == [("run", {"text": "a\nb 😀 \\d \\ud83d"})]


def test_gemma_keys_and_names_may_have_any_punctuation():
    text = '<|tool_call>call:fs.read{-n:true, h:{Content-Type:<|"|>a<|"|>},xml:lang:None}<tool_call|>'
    assert parsed("gemma4", text)[2] == [("fs.read", {"-n": True, "h": {"Content-Type": "a"}, "xml:lang": None})]


def test_prose_that_mentions_the_marker_is_kept_up_to_a_real_call():
    assert parsed("qwen3_8", f"I use <tool_call> tags.\n\n{tagged(text='ls')}") == ("", "I use <tool_call> tags.", LS)


@pytest.mark.parametrize(
    ("name", "call"), [("qwen3_8", tagged(text="ls")), ("qwen3", JSON_CALL), ("gemma4", GEMMA_CALL)]
)
def test_a_call_in_reasoning_is_real_only_if_nothing_follows_it(name, call):
    end = "<channel|>" if name == "gemma4" else "</think>"
    unclosed = call[: call.index("ls") + 2]
    for text, parts in [
        (f"I will list.\n\n{call}", ("I will list.", "", LS)),
        (f"I will list.\n\n{call}\n{end}\n", ("I will list.", "", LS)),
        (f"Try {call} or not.{end}No.", (f"Try {call} or not.", "No.", [])),
        (f"Try {call}{end}\n\n{call}", (f"Try {call}", "", LS)),
        (f"Try {unclosed}{end}\n\n{call}", (f"Try {unclosed}", "", LS)),
    ]:
        assert parsed(name, text, in_reasoning=True) == parts


def test_gemma_may_reason_at_any_point():
    text = "<|channel>thought\none\n<channel|>Sure. <|channel>thought\ntwo<channel|>Done"
    assert parsed("gemma4", text, []) == ("one\ntwo", "Sure. Done", [])


def test_a_marker_that_is_spelled_out_is_only_quoted():
    chat = model("gemma4")
    parser = OutputParser(chat.prompts.template.family, TOOLS, marker_tokens=chat.prompts.template.marker_tokens)
    tokens = ["<|channel>", "thought", *"\nNot <channel|> yet", "<channel|>", *"Type <|channel>thought."]
    tokens += ["<|tool_call>", "call:run{text:", '<|"|>', *'a<|"|>,b', '<|"|>', "}", "<tool_call|>"]
    reply = Parsed([event for token in tokens for event in parser.add(token)] + parser.end())
    assert reply.parts == ("Not <channel|> yet", "Type <|channel>thought.", [("run", {"text": 'a<|"|>,b'})])


def test_harmony_channels_become_reasoning_text_and_calls():
    assert parsed("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Hello", []) == ("hm", "Hello", [])
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    call = ' to=functions.run<|channel|>commentary json<|message|>{"text": "ls"}'
    assert parsed("gptoss", ANALYSIS + preamble + call) == ("hm", "Looking.", LS)


def test_stop_strings_apply_to_the_answer_alone():
    text = f"First.\n\nThen.</think>\n\n{tagged(text='a;b')}\n\nSeven;\n\nMore."
    assert parsed("qwen3_8", text, in_reasoning=True, stop=["\n\n", ";"]) == (
        "First.\n\nThen.",
        "Seven",
        [("run", {"text": "a;b"})],
    )


@given(st.text("ab\n", max_size=6), st.text("ab\n", max_size=6), st.text("ab\n", min_size=1, max_size=2), st.booleans())
def test_a_reply_that_is_shown_with_its_reasoning_stops_only_in_its_answer(reasoning, answer, stop, is_open):
    before = f"{'' if is_open else '<think>'}{reasoning}</think>\n\nX"
    parser = OutputParser(model("qwen3").prompts.template.family, stop=[stop], in_reasoning=is_open)
    shown = ""
    for character in before + answer:
        if not parser.finished:
            parser.add(character)
            shown += parser.take_written()
    parser.end()
    assert shown + parser.take_written() == before + answer.partition(stop)[0]


def test_a_stop_string_that_holds_the_end_of_the_reasoning_applies_to_the_whole_reply():
    assert parsed("qwen3", "<think>a;b</think>\n\nc", stop=["b</think>", ";"]) == ("a;", "", [])


def test_one_call_ends_the_reply_at_the_first():
    assert parsed("qwen3", f"{JSON_CALL}\n{JSON_CALL}", one_call=True) == ("", "", LS)


def test_other_families_are_read_by_mlx_lms_parser():
    tokenizer = SimpleNamespace(has_thinking=False, structural_markers=(), init_kwargs={})
    parser = OutputParser(families.choose("<|tool_call_start|>", tokenizer, is_replaced=True), TOOLS)
    text = 'So.<|tool_call_start|>[run(text="ls")]<|tool_call_end|><|tool_call_start|>oops<|tool_call_end|>'
    reply = Parsed([event for character in text for event in parser.add(character)] + parser.end())
    assert reply.parts == ("", "So.<|tool_call_start|>oops<|tool_call_end|>", LS)


@settings(max_examples=15)
@given(st.data())
def test_any_reply_is_read_the_same_however_it_is_split(template, data):
    chat = model(template)
    text = chat.turn("Hm." if chat.dialect.reasons else "", "", [("run", {"text": "ls"})])
    cuts = st.tuples(st.integers(0, len(text)), st.integers(0, len(text))).map(lambda ends: text[min(ends) : max(ends)])
    noise = st.sampled_from([text, "\n", " x", *chat.markers])
    parsed(template, "".join(data.draw(st.lists(cuts | noise, min_size=1, max_size=5))) + ".")


def work_for(name, opening, unit, count, **settings):
    """The calls that the parser makes for a long reply, and the most text that it searched for any token."""
    parser = OutputParser(model(name).prompts.template.family, TOOLS, stop=["abc"], **settings)
    calls = longest = 0

    def count_call(frame, event, argument):
        nonlocal calls
        calls += event == "c_call"

    parser.add(opening)
    sys.setprofile(count_call)
    try:
        for _ in range(count):
            parser.add(unit)
            longest = max(longest, len(parser._scanner.text))
        parser.end()
    finally:
        sys.setprofile(None)
    return calls, longest


OPEN_VALUE = "<function=run>\n<parameter=text>\n"


@pytest.mark.parametrize(
    ("name", "opening", "unit"),
    [
        ("qwen3", "", "\n"),
        ("qwen3", "x", "ab"),
        ("qwen3", "<think>", "<tool_call>"),
        ("qwen3", '<tool_call>{"name": "run", "arguments": {"text": "', "a\\n"),
        ("qwen3_8", "", OPEN_VALUE),
        ("qwen3_8", "<think>", OPEN_VALUE),
        ("qwen3_8", OPEN_VALUE, QUOTED_CALL),
        ("qwen3_8", "", QUOTED_CALL + "and"),
        ("gemma4", '<|tool_call>call:run{text:<|"|>', '<|"|> '),
        ("gptoss", "", "<|channel|>x"),
    ],
)
def test_the_work_for_a_token_does_not_grow_with_the_reply(name, opening, unit):
    work_for(name, opening, unit, 3)  # This compiles the patterns.
    short, _ = work_for(name, opening, unit, 100)
    long, longest = work_for(name, opening, unit, 400)
    assert long < 5 * short and longest < 200
