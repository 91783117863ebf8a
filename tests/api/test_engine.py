"""What Python has of the server's features: parsed replies, tools, schemas, the prompt cache, asyncio and `close`."""

import asyncio
import gc
import inspect
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Literal

import mlx.core as mx
import pydantic
import pytest
from support.oracles import END, PROMPT, plain
from support.tiny import agent

import mlxspec
from mlxspec import events
from mlxspec._engine.runner import READ_AHEAD
from mlxspec._keywords import CallKeywords
from mlxspec._model.model import Model
from mlxspec._options import Options

ASK = [{"role": "user", "content": "Weather in Oslo?"}]
ENDLESS = {"logit_bias": {END: -100}, "max_tokens": 10_000}
TERSE = {"logit_bias": dict.fromkeys(b" \n", -100)}


class City(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": City.model_json_schema()}}]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    with mlxspec.load(agent.write_agent(tmp_path_factory.mktemp("agent")), max_tokens=90) as engine:
        yield engine


@pytest.fixture
def engine(checkpoint):
    with mlxspec.load(checkpoint("llama"), method="none", max_tokens=8) as engine:
        yield engine


@pytest.fixture
def passes(engine, monkeypatch):
    """The number of sequences in each of the engine's verify passes."""
    sizes = []
    verify = Model.verify
    monkeypatch.setattr(Model, "verify", lambda model, blocks: sizes.append(len(blocks)) or verify(model, blocks))
    return sizes


def test_a_tool_loop_appends_the_result_and_what_the_tool_returned(thinker):
    first = thinker.generate(ASK, tools=TOOLS)
    (call,) = first.tool_calls
    assert (first.reasoning, first.answer, first.finish_reason) == ("I should look.", "Checking.", "tool_calls")
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    assert first.text == f"I should look.</think>\n\nChecking.<tool_call>{agent.CALL}</tool_call>"

    messages = [*ASK, first.message, call.result_message({"sky": "blå"})]
    assert json.loads(json.dumps(messages))[2] == {"role": "tool", "tool_call_id": call.id, "content": '{"sky":"blå"}'}
    second = thinker.generate(messages, tools=TOOLS)
    assert (second.answer, second.tool_calls, second.finish_reason) == ("It is sunny.", [], "stop")
    assert second.cached_tokens >= first.prompt_tokens - 3


def test_messages_may_have_openais_parts_and_its_developer_role(thinker):
    theirs = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    first = thinker.generate(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], tools=TOOLS
    )
    second = thinker.generate(theirs, tools=TOOLS)
    assert second.prompt_tokens == first.prompt_tokens and second.tool_calls


def test_tool_choice_forbids_or_forces_a_call(thinker):
    assert thinker.generate(ASK, tools=TOOLS, tool_choice="none", max_tokens=9).tool_calls == []
    named = {"type": "function", "function": {"name": "weather"}}
    forced = thinker.generate(ASK, tools=TOOLS, tool_choice=named, parallel_tool_calls=False, thinking=False, **TERSE)
    (call,) = forced.tool_calls
    assert call.name == "weather" and City(**call.arguments)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"tools": TOOLS[0]}, "tools should be a list"),
        ({"tools": [print]}, "tools should each have the form"),
        ({"tools": [{"name": "weather", "input_schema": {}}]}, "tools should each have the form"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice should be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not in tools"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS, "ignore_chat_template": True}, "tools are described by the chat template"),
        ({"json_schema": int}, "json_schema should"),
        ({"temperature": -1}, "temperature should"),
        ({"temperature": 1, "temp": 1}, "are one setting"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
    ],
)
def test_a_bad_keyword_is_named_before_the_first_chunk(thinker, keywords, words):
    with pytest.raises(mlxspec.MlxspecError, match=words):
        thinker.stream("Hi", **keywords)


def test_a_pydantic_class_gives_an_instance_after_the_reasoning(thinker):
    result = thinker.generate(ASK, json_schema=City, **TERSE)
    assert result.reasoning == "I should look." and result.parsed == City.model_validate_json(result.answer)
    assert thinker.generate(ASK, json_schema=City.model_json_schema(), **TERSE).parsed == result.parsed.model_dump()
    assert thinker.generate(ASK).parsed is None


def test_an_answer_that_cannot_be_parsed_is_none_if_cut_off_and_otherwise_an_error(thinker, notices):
    class Nowhere(City):
        @pydantic.field_validator("city")
        @classmethod
        def refuse(cls, city):
            raise ValueError("too far")

    assert thinker.generate(ASK, json_schema=City, max_tokens=4).parsed is None
    assert "cut off" in notices.text
    with pytest.raises(mlxspec.SchemaMismatchError, match="too far"):
        thinker.generate(ASK, json_schema=Nowhere, **TERSE)


NO_CITY = City.model_json_schema() | {"not": {"required": ["city"]}}


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"json_schema": NO_CITY}, "breaks the keyword not"),
        ({"json_schema": City, "stop": "city"}, "The stop string 'city' ended it"),
    ],
)
def test_an_answer_that_does_not_fit_is_an_error_with_its_text(thinker, keywords, words):
    with pytest.raises(mlxspec.SchemaMismatchError, match=words) as caught:
        thinker.generate(ASK, **keywords, **TERSE)
    assert caught.value.text.startswith('{"')


def test_a_strict_call_that_does_not_fit_is_never_closed(thinker):
    def tools(strict):
        return [{"type": "function", "function": {"name": "weather", "parameters": NO_CITY, "strict": strict}}]

    assert thinker.generate(ASK, tools=tools(False)).tool_calls
    seen = []
    with pytest.raises(mlxspec.SchemaMismatchError, match="call to weather does not fit"):
        for chunk in thinker.stream(ASK, tools=tools(True)):
            seen += chunk.events
    assert seen and not any(isinstance(event, events.CallEnd | events.End) for event in seen)
    assert "}" not in "".join(event.text for event in seen if isinstance(event, events.CallDelta))


def test_a_streams_chunks_and_events_add_up_to_its_result(thinker):
    chunks = list(thinker.stream(ASK, tools=TOOLS))
    result = chunks[-1].result
    for part in ("text", "reasoning", "answer"):
        assert "".join(getattr(chunk, part) for chunk in chunks) == getattr(result, part)
    seen = [event for chunk in chunks for event in chunk.events]
    kinds = [events.Reasoning, events.Text, events.CallStart, events.CallDelta, events.CallEnd, events.End]
    assert list(dict.fromkeys(map(type, seen))) == kinds
    assert [token.id for event in seen for token in event.tokens] == result.tokens


def origins(engine, prompt, **options):
    chunks = list(engine.stream(prompt, **options))
    tokens = [token for chunk in chunks for event in chunk.events for token in event.tokens]
    assert [token.origin for token in tokens] == [chunk.origin for chunk in chunks[:-1]]
    assert sum(chunk.from_draft for chunk in chunks) == chunks[-1].result.accepted
    return [token.origin for token in tokens]


def test_each_token_says_where_it_came_from(checkpoint):
    folder = checkpoint("llama")
    engine = mlxspec.load(folder, draft_model=folder, backend="stock", max_tokens=9, num_draft_tokens=3)
    assert origins(engine, PROMPT) == ["target", *["drafter", "drafter", "drafter", "target"] * 2]
    assert set(origins(engine, PROMPT, method="none")) == {"target"}

    engine.generate(PROMPT[3:], method="suffix")
    for shape in ({}, {"tree_nodes": 5}):
        assert set(origins(engine, PROMPT[3:], method="suffix", **shape)) == {"target", "earlier_reply"}
    assert "grammar" in origins(engine, PROMPT, json_schema={"const": "abcdefg"}, method="ngram")
    letters = {"method": "ngram", "logit_bias": {ord("a"): 100}}
    assert set(origins(engine, list(b"baaaaaaaaa"), **letters)) == {"target", "prompt"}
    assert origins(engine, list(b"xyz"), prediction="a" * 20, **letters)[1] == "prediction"


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_later_turn_reuses_the_prompt_and_gives_the_same_reply(checkpoint, name):
    engine = mlxspec.load(checkpoint(name), max_tokens=6)
    messages = [{"role": "user", "content": "Tell me a long story about the sea."}]
    first = engine.generate(messages)
    messages += [first.message, {"role": "user", "content": "Go on."}]
    second = engine.generate(messages)
    engine.clear_cache()
    fresh = engine.generate(messages)
    assert second.cached_tokens > len(messages[0]["content"]) and fresh.cached_tokens == 0
    assert second.tokens == fresh.tokens


def test_async_calls_that_overlap_share_one_batch(engine, checkpoint, passes):
    prompts = [PROMPT[:length] for length in (21, 2, 9)]

    async def streamed(prompt):
        return [chunk.token async for chunk in engine.astream(prompt, max_tokens=40) if chunk.result is None]

    async def main():
        calls = [engine.agenerate(prompt, max_tokens=40) for prompt in prompts]
        return await asyncio.gather(*calls, streamed(PROMPT[:5]))

    *results, tokens = asyncio.run(main())
    expected = [plain(checkpoint("llama"), prompt)[0] for prompt in (*prompts, PROMPT[:5])]
    assert [*(result.tokens for result in results), tokens] == expected
    assert max(passes) > 1


def test_threads_with_unlike_settings_get_their_own_replies(engine, checkpoint):
    settings = [{}, {"method": "ngram"}, {"method": "ngram", "num_draft_tokens": 2}, {}]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda options: engine.generate(PROMPT, max_tokens=20, **options), settings))
    assert [result.tokens for result in results] == [plain(checkpoint("llama"), count=20)[0]] * 4


@pytest.mark.parametrize("way", ["cancel", "break", "drop"])
def test_a_reply_whose_reader_has_left_leaves_the_batch(engine, passes, way):
    async def cancel():
        task = asyncio.create_task(engine.agenerate(PROMPT, **ENDLESS))
        while not passes:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    async def leave():
        async for _ in engine.astream(PROMPT, **ENDLESS):
            break

    if way == "drop":
        next(engine.stream(PROMPT, **ENDLESS))
    else:
        asyncio.run(cancel() if way == "cancel" else leave())
    assert len(engine.generate(PROMPT[:5]).tokens) == 8 and max(passes) == 1


def test_a_stream_that_nobody_reads_waits_for_its_reader(engine, passes):
    stream = engine.stream(PROMPT, **ENDLESS)
    next(stream)
    while len(passes) < READ_AHEAD:
        time.sleep(0.01)
    time.sleep(0.2)
    assert len(passes) <= READ_AHEAD + 3
    assert len(list(islice(stream, 2 * READ_AHEAD))) == 2 * READ_AHEAD


def test_many_prompts_may_have_their_own_keywords_and_come_as_they_end(engine):
    each = [{"max_tokens": 14}, {"max_tokens": 2}, {}]
    ended = engine.generate_as_completed([PROMPT] * 3, per_prompt=each)
    assert [(index, len(result.tokens)) for index, result in ended] == [(1, 2), (2, 8), (0, 14)]
    with pytest.raises(mlxspec.MlxspecError, match="for each of the 2 prompts"):
        engine.generate_many([PROMPT] * 2, per_prompt=each)


@pytest.mark.parametrize("way", ["with", "del"])
def test_an_engine_gives_back_its_memory_and_its_thread(checkpoint, way):
    folder = checkpoint("llama")
    gc.collect()
    before = mx.get_active_memory()
    threads = set(threading.enumerate())
    engine = mlxspec.load(folder, backend="stock", max_tokens=3)
    engine.generate(PROMPT)
    taken = mx.get_active_memory() - before
    if way == "with":
        with engine:
            assert engine.tokenizer.encode("ab") == list(b"ab")
    else:
        del engine
        gc.collect()
    assert mx.get_active_memory() - before < taken / 20 and set(threading.enumerate()) <= threads


def test_a_closed_engine_ends_its_streams_and_refuses_calls(engine):
    begun = engine.stream(PROMPT, **ENDLESS)
    next(begun)
    unread = engine.stream(PROMPT)
    engine.close()
    engine.close()
    for call in (lambda: list(begun), lambda: list(unread), lambda: engine.generate(PROMPT), lambda: engine.tokenizer):
        with pytest.raises(mlxspec.MlxspecError, match="closed"):
            call()


def test_temperature_is_temp_and_a_seed_of_minus_one_is_none(engine):
    assert engine.generate(PROMPT, temperature=2, seed=1).tokens == engine.generate(PROMPT, temp=2, seed=1).tokens
    assert len({engine.generate(PROMPT, temperature=9, seed=-1).text for _ in range(3)}) > 1


def test_the_typed_keywords_are_the_options():
    only_python = {"temperature", "images", "tools", "tool_choice", "parallel_tool_calls"}
    assert set(CallKeywords.__annotations__) == set(Options.model_fields) | only_python
    for name, field in Options.model_fields.items():  # Each keyword's type has room for the option's default.
        pydantic.TypeAdapter(CallKeywords.__annotations__[name]).validate_python(field.default)
    for method in ("generate", "stream", "agenerate", "astream", "generate_many", "generate_as_completed"):
        assert inspect.signature(getattr(mlxspec.Engine, method)).parameters.keys() > set(CallKeywords.__annotations__)
