"""What a body may cost before it is refused. Memory and counts stand in for time."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from support.dialects import model
from support.large_bodies import BODIES, made

from mlxspec._errors import ContextLengthError
from mlxspec._options import Options
from mlxspec._serve import json_reader
from mlxspec._serve.chat_request import Refusal

# These are read, and are then too long for the context or past a limit of the server's.
READ = {"many ids", "many stops", "unknown fields", "nested namespaces", "wide text", "escapes"}
READ |= {"many system messages", "many reasoning items", "many reply items"}


@pytest.mark.parametrize("name", sorted(BODIES.keys() - READ))
def test_a_costly_body_is_refused_with_few_errors_and_little_memory(name):
    kind, data = made(name)
    tracemalloc.start()
    try:
        with pytest.raises(Refusal) as caught:
            kind.parse(data)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    causes = [caught.value]
    while earlier := causes[-1].__context__:
        causes.append(earlier)
    assert sum(cause.error_count() for cause in causes if isinstance(cause, ValidationError)) < 10
    assert caught.value.status == 400 and len(str(caught.value)) < 400


@pytest.mark.parametrize("name", ["many system messages", "many reasoning items", "many reply items"])
def test_the_longest_history_is_joined_whole(name):
    kind, data = made(name)
    (message,) = kind.parse(data)[1].prompt
    assert (message["content"] + message.get("reasoning_content", "")).count("x") == 200 * 59_000


def test_a_long_history_is_rendered_once_or_not_at_all(monkeypatch):
    prompts = model("qwen3").prompts
    turn = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    prompt = prompts.encode(turn * 2001, Options(), 10**6)
    monkeypatch.delattr(type(prompts.template), "_render")
    assert prompts.boundaries(prompt)[-1] > len(prompt) - 50
    with pytest.raises(ContextLengthError, match="24,000 messages"):
        prompts.encode(turn * 12_001, Options(), 10**6)


def containers(value):
    children = list(value.values()) if isinstance(value, dict) else value
    return 1 + sum(map(containers, children)) if isinstance(children, list) else 0


AWKWARD = st.text('\\"[{,u\ud83d\ude00', max_size=6)
VALUES = st.recursive(AWKWARD, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just('"['), inner))


@given(VALUES, st.integers(1, 7))
def test_only_brackets_outside_strings_count_and_half_characters_are_replaced(value, size):
    text = json.dumps(value)
    whole = json.dumps(json.loads(text), ensure_ascii=False).translate({0xD83D: 0xFFFD, 0xDE00: 0xFFFD})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "SLICE", size)
        patch.setitem(json_reader.LIMITS, "objects and lists", containers(value))
        reader = json_reader.JsonReader()
        assert reader.read(text.encode()) == json.loads(whole)
        with pytest.raises(Refusal, match="objects and lists"):
            reader.read(b"[]")


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_json_cannot_hold_is_refused(number):
    with pytest.raises(ValueError):
        json_reader.JsonReader().read(f'{{"a": [{number}]}}'.encode())
