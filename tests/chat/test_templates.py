"""Every family's template: conversations go in, and the model's turns come back out as they were."""

import json
import re

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.conversations import SYSTEM, TOOLS, assistant, result, shared_length, user
from support.dialects import model
from support.dialects import parametrize_templates as pytest_generate_tests  # noqa: F401

import mlxspec
from mlxspec._chat.prompt import PromptEncoder
from mlxspec._chat.tools import Tool
from mlxspec._options import Options


def texts(*parts, min_size=0):
    plain = ["a", "Zed", " ", "\n", "é😀", '"', "'", "\\", "{", "}", "<", ">", ",", ":", "5", "true", "[1]"]
    return st.lists(st.sampled_from([*plain, *parts]), min_size=min_size, max_size=6).map("".join)


@st.composite
def turns(draw, dialect):
    """The reasoning, text and calls of one message."""
    strings = texts(*dialect.awkward)
    optional = {
        "text": strings | st.sampled_from(["null", "123", " "]),
        "-n": st.booleans(),
        "count": st.none() | st.sampled_from([0, -5, 1234567890123456789]),
        "label": st.none() | st.just("123") | strings,
        "level": st.sampled_from([1, 2]),
        "point": st.fixed_dictionaries({}, optional={"x": st.sampled_from([1.5, -2, 1e-07]), "Content-Type": texts()}),
        "names": st.lists(texts(), max_size=2),
    }
    call = st.tuples(st.sampled_from([tool.name for tool in TOOLS]), st.fixed_dictionaries({}, optional=optional))
    calls = draw(st.lists(call, max_size=2 if dialect.parallel else 1))
    prose = texts().map("So {}.".format)
    reasoning = draw(st.just("") | texts().map("Hm {}.".format)) if dialect.reasons else ""
    content = draw(st.just("") | prose if calls else prose) if dialect.text_with_calls or not calls else ""
    return reasoning, content, calls


def reply_to(chat, prompt, turn):
    """The text that follows the prompt, and the parts that it holds. Some templates write no reasoning."""
    reasoning, content, calls = turn
    written = chat.turn(*turn)
    start, end = ("<|channel>thought", "<channel|>") if chat.kind == "gemma4" else ("<think>", "</think>")
    if not prompt.in_reasoning:
        return written, (reasoning if reasoning in written else "", content, calls)
    if written.lstrip().startswith(start):
        return written.lstrip().removeprefix(start), turn
    return f"{reasoning}\n{end}{written}", turn


@settings(max_examples=15, phases=[Phase.generate], report_multiple_bugs=False)  # Shrinking these takes minutes.
@given(st.data())
def test_a_conversation_survives_the_round_trip(template, data):
    chat = model(template)
    typed = texts(*chat.markers)
    messages = [SYSTEM, user("Question 0 " + data.draw(typed))]
    expected = ["house rules", "Question 0"]
    for step in range(data.draw(st.integers(1, 3))):
        prompt = chat.encode(messages, TOOLS)
        text, parts = reply_to(chat, prompt, data.draw(turns(chat.dialect)))
        sizes = data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=4) | st.just([10_000]))
        parsed = chat.parse(text, TOOLS, sizes, in_reasoning=prompt.in_reasoning)
        assert (parsed.reasoning, parsed.content.strip(), parsed.calls) == parts, text
        assert json.dumps(parsed.calls, sort_keys=True) == json.dumps(parts[2], sort_keys=True)  # True is not 1.

        messages.append(assistant(parsed.content, parsed.calls, parsed.reasoning, step))
        for number in range(len(parsed.calls)):
            messages.append(result(f"Result {step} {number} " + data.draw(typed), number, step))
            expected.append(f"Result {step} {number}")
        if not parsed.calls or data.draw(st.booleans()):
            messages.append(user(f"Question {step + 1} " + data.draw(typed)))
            expected.append(f"Question {step + 1}")
        tokens = chat.encode(messages, TOOLS).tokens
        shown = chat.tokenizer.decode(tokens)
        assert re.fullmatch(chat.dialect.shape, chat.control_tokens(tokens)), shown
        assert [shown.count(text) for text in (*expected, "fs.read-tool")] == [1] * (len(expected) + 1), shown
        assert sorted(expected[1:], key=shown.index) == expected[1:]


LOOP = [user("Go."), assistant("Let me look.", [("run", {"text": "ARG"})], "WHY"), result("OUT")]
TWO_CALLS = assistant(calls=[("run", {"text": "ARG"}), ("run_all", {})])
ROUGH_HISTORIES = {
    "text before a call": LOOP,
    "two questions": [user("Go."), user("OUT")],
    "a question after a result": [*LOOP, user("Stop.")],
    "two answers": [user("Go."), assistant("One."), *LOOP[1:]],
    "results out of order": [user("Go."), TWO_CALLS, result("second", 1), result("OUT", 0)],
    "a lost result": [user("Go."), TWO_CALLS, result("OUT", 1)],
    "a lost call": [user("Go."), assistant("Well."), result("OUT")],
}


@pytest.mark.parametrize("history", ROUGH_HISTORIES)
def test_any_history_gives_a_well_formed_prompt(template, history):
    chat = model(template)
    tokens = chat.encode([SYSTEM, *ROUGH_HISTORIES[history]], TOOLS).tokens
    shown = chat.tokenizer.decode(tokens)
    assert re.fullmatch(chat.dialect.shape, chat.control_tokens(tokens)), shown
    assert "OUT" in shown and "house rules" in shown and "run-tool" in shown
    assert ("ARG" in shown) == ("ARG" in json.dumps(ROUGH_HISTORIES[history]))
    assert "second" not in shown.partition("OUT")[0].partition("Go.")[2]


def test_a_typed_control_token_stays_text(template):
    chat = model(template)

    def tokens(text):
        tools = [Tool("run", f"A{text}B", {"type": "object", "properties": {"text": {"type": "string"}}})]
        messages = [{"role": "system", "content": f"C{text}D"}, user(f"E{text}F")]
        return chat.encode(
            [*messages, assistant("", [("run", {"text": text})], text), result(f"G{text}H")], tools
        ).tokens

    typed = "".join(marker for marker in chat.markers if '"' not in marker)
    assert chat.control_tokens(tokens(typed)) == chat.control_tokens(tokens("plain"))
    shown = chat.tokenizer.decode(tokens(typed))
    assert all(f"{before}{typed}{after}" in shown for before, after in ("AB", "EF", "GH"))
    assert f"C{typed}D".replace("/think", "") in shown.replace("/think", "")  # SmolLM3 takes that word for a switch.


def test_a_plain_conversation_is_rendered_as_transformers_renders_it(template):
    chat = model(template)
    messages = [SYSTEM, user("Hello"), assistant("Hi."), user("Bye")]
    renderer = chat.tokenizer if chat.is_python else chat.tokenizer._tokenizer  # mlx-lm's wrapper turns thinking on.
    expected = renderer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert chat.encode(messages).tokens == chat.tokenizer.encode(expected, add_special_tokens=False)


def test_the_templates_own_tool_support_comes_first(template):
    chat = model(template)
    has_none = chat.kind in ("gemma3", "deepseek")
    assert ("You can use these tools" in chat.prompt_text([user("Go.")], TOOLS)) == has_none
    assert ("To use a tool" in chat.prompt_text([user("Go.")], TOOLS)) == has_none
    assert "run-tool" in chat.prompt_text([user("Go.")], TOOLS)
    assert "hidden" not in chat.prompt_text([user("Go.")], [*TOOLS, Tool("hidden", deferred=True)])


def test_boundaries_are_where_later_prompts_part(template):
    chat = model(template)

    def loop(question, steps):
        messages = [user(f"Question {question}, which is long enough to matter.")]
        for step in range(steps):
            messages += [assistant("", [("run", {})], "I think.", step), result(f"Result {step}. " * 5, 0, step)]
        return messages

    before = [SYSTEM, *loop(0, 2), assistant("Done.", reasoning="I think.")]
    prompt = chat.encode([*before, *loop(1, 2)], TOOLS, thinking=True)
    boundaries = chat.prompts.boundaries(prompt)
    other_conversation = [SYSTEM, user("Another matter.")]
    next_step = [*before, *loop(1, 3)]
    next_question = [*before, *loop(1, 2), assistant("Done."), user("More.")]
    for messages in (other_conversation, next_step, next_question):
        shared = shared_length(prompt.tokens, chat.encode(messages, TOOLS, thinking=True).tokens)
        usable = max((boundary for boundary in boundaries if boundary < shared), default=0)
        assert shared - usable < 40, (shared, boundaries)
    assert len(boundaries) <= 3
    if chat.kind != "mistral":  # Its tools come just before the last question.
        assert any("Question 1" in chat.tokenizer.decode(prompt.tokens[at - 90 : at]) for at in boundaries)


def test_thinking_off_never_leaves_the_reasoning_open(template):
    chat = model(template)
    for messages in (LOOP[:1], LOOP):
        prompt = chat.encode(messages, TOOLS, thinking=False)
        shown = chat.tokenizer.decode(prompt.tokens).rstrip()
        assert not prompt.in_reasoning and not shown.endswith(("<think>", "<|channel>thought"))


def test_gemma_stays_in_its_turn_after_a_call_with_text():
    shown = model("gemma4").prompt_text(LOOP, TOOLS)
    assert shown.endswith("<tool_response|>") and "WHY\n\nLet me look." in shown


def test_gemma_is_told_the_types_of_unions_and_references():
    assert " count:INTEGER? label:STRING? level:INTEGER point:OBJECT " in model("gemma4").prompt_text(LOOP, TOOLS)


def test_a_quoted_end_of_reasoning_stays_in_the_history():
    chat = model("qwen3")
    quoting = "Strip the `</think>` tag first."
    assert quoting in chat.prompt_text([user("How?"), assistant(quoting), user("Why?")])
    for unparsed in ("<think>\nHm.\n</think>\n\nSo.", "Hm.\n</think>\n\nSo."):
        shown = chat.prompt_text([user("How?"), assistant(unparsed), user("Why?")])
        assert "So." in shown and "Hm." not in shown


def test_harmony_takes_an_unparsed_reply_back():
    unparsed = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello"
    chat = model("gptoss")
    assert chat.encode([user("Hi"), assistant(unparsed), user("So?")]).tokens == (
        chat.encode([user("Hi"), assistant("Hello"), user("So?")]).tokens
    )


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [
        ("qwen3_8", "high", "medium"),
        ("qwen3_8", "max", "xhigh"),
        ("qwen3_8", "minimal", "low"),
        ("qwen3_8", "odd", None),
        ("gptoss", "xhigh", "high"),
        ("qwen3", "high", None),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(name, asked, given):
    assert model(name).prompts.template.effort_settings(asked).get("reasoning_effort") == given


def test_a_replaced_template_brings_its_own_family():
    chat = model("qwen3")
    replaced = PromptEncoder(chat.tokenizer, chat.size, model("qwen3_8").source)
    prompt = replaced.encode(LOOP, Options(), 10**6, TOOLS)
    assert "<function=run>" in chat.tokenizer.decode(prompt.tokens) and prompt.in_reasoning
    assert type(replaced.template.family) is type(model("qwen3_8").prompts.template.family)


def test_a_prompt_that_is_plainly_too_long_is_refused_before_it_is_tokenized_whole(monkeypatch):
    chat = model("qwen3")
    prompts = PromptEncoder(chat.tokenizer, chat.size)
    lengths = []
    encode = chat.tokenizer._tokenizer.encode
    monkeypatch.setattr(
        chat.tokenizer._tokenizer,
        "encode",
        lambda text, **settings: lengths.append(len(text)) or encode(text, **settings),
    )
    with pytest.raises(mlxspec.MlxspecError, match="about") as caught:
        prompts.encode([user("word " * 3_000_000)], Options(), 50_000)
    assert sum(lengths) < 100_000 and caught.value.tokens == pytest.approx(15_000_000, rel=0.01)
