"""Where a reply ends, what it counts, and what state it leaves."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx_lm.sample_utils import make_logits_processors
from support.oracles import PROMPT, intercept, plain, script, sequence_of

import mlxspec
from mlxspec._api import load_core
from mlxspec._decode.round import Round
from mlxspec._engine.conversation import Conversation
from mlxspec._model.kv import WindowCache


@pytest.fixture(scope="module")
def truth(checkpoint):
    tokens, _ = plain(checkpoint("llama"))
    assert len(tokens) == 40
    return tokens


@pytest.fixture
def perfect(checkpoint, truth, backend):
    return script(mlxspec.load(checkpoint("llama"), backend=backend), PROMPT + truth)


def last(chunks):
    return list(chunks)[-1].result


def test_an_end_token_inside_a_block_ends_the_reply(perfect, truth):
    result = perfect.generate(PROMPT, num_draft_tokens=4, extra_eos_token=[truth[2]])
    assert (result.tokens, result.finish_reason) == (truth[:2], "stop")
    assert (result.rounds, result.drafted, result.accepted) == (1, 4, 1)


def test_an_end_token_wins_over_the_length_limit(perfect, truth):
    result = perfect.generate(PROMPT, num_draft_tokens=6, max_tokens=5, extra_eos_token=[truth[3]])
    assert (result.tokens, result.finish_reason) == (truth[:3], "stop")


def test_a_block_is_cut_at_the_length_limit(perfect, truth):
    for limit in range(1, 13):
        *chunks, final = perfect.stream(PROMPT, num_draft_tokens=4, max_tokens=limit)
        result = final.result
        assert [chunk.token for chunk in chunks] == result.tokens == truth[:limit]
        assert result.finish_reason == "length"
        assert sum(chunk.from_draft for chunk in chunks) == result.accepted == result.drafted
        assert 1 + result.rounds + result.accepted == limit


def test_stop_strings_cut_as_in_plain_decoding(perfect, truth):
    text = perfect._core.tokenizer.decode(truth)
    stops = {text[at : at + size] for at in range(len(text) - 3) for size in (1, 2, 3)}
    stops = sorted(stop for stop in stops if "\ufffd" not in stop)
    assert len(stops) > 10
    for stop, depth in itertools.product(stops, (2, 12)):
        result = perfect.generate(PROMPT, stop=stop, num_draft_tokens=depth, max_tokens=40)
        assert (result.text, result.finish_reason) == (text[: text.index(stop)], "stop")
        assert result.tokens == perfect.generate(PROMPT, stop=stop, method="none").tokens


@pytest.mark.parametrize("name", ["llama", "llama_sliding", "qwen3_5"])
@pytest.mark.parametrize("miss_at", [0, 1, 3])
@pytest.mark.matrix
def test_a_drafter_recovers_from_a_miss(checkpoint, name, miss_at, backend):
    folder, rounds = checkpoint(name), itertools.count()

    def miss_once(drafter, propose, budget, sampler):
        draws, draw, now = itertools.count(), sampler.draw, next(rounds)
        sampler.draw = lambda *args: (draw(*args) + (now == 1 and next(draws) == miss_at)) % 256
        try:
            return propose(budget, sampler)
        finally:
            del sampler.draw

    engine = intercept(mlxspec.load(folder, draft_model=folder, backend=backend), miss_once)
    expected, _ = plain(folder, count=30)
    result = engine.generate(PROMPT, num_draft_tokens=4, max_tokens=len(expected))
    assert result.tokens == expected
    assert result.drafted - result.accepted == 4 - miss_at


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_an_exception_inside_a_round_leaves_no_damaged_cache(perfect, truth, monkeypatch, failure):
    conversation, reads, read = (
        Conversation(perfect._core, num_draft_tokens=3, max_tokens=20),
        itertools.count(),
        Round.read,
    )

    def fail_after_three_accepts(self):
        if next(reads) == 2:
            raise failure
        return read(self)

    monkeypatch.setattr(Round, "read", fail_after_three_accepts)
    with pytest.raises(failure):
        list(conversation.stream(PROMPT))
    assert conversation.scheduler.cache.sequence is None and not conversation.scheduler.busy
    assert last(conversation.stream(PROMPT + truth[:7])).tokens == truth[7:27]


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 1.0}, {"presence_penalty": 2.0}, {"repetition_penalty": 1.8}]
)
@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:2]])
@pytest.mark.matrix
def test_penalties_equal_mlx_lms_at_every_row(checkpoint, backend, penalty, prompt):
    folder = checkpoint("llama")
    (process,) = make_logits_processors(**penalty, presence_context_size=99, frequency_context_size=99)
    # mlx-lm gives a processor the prompt too, where presence and frequency count the reply alone.
    first = 0 if "repetition_penalty" in penalty else len(prompt)
    expected, _ = plain(folder, prompt, logits_processors=[lambda tokens, logits: process(tokens[first:], logits)])
    assert expected != plain(folder, prompt)[0]
    engine = mlxspec.load(folder, draft_model=folder, backend=backend, max_tokens=len(expected), **penalty)
    result = engine.generate(prompt, num_draft_tokens=5)
    assert result.tokens == expected == engine.generate(prompt, method="none").tokens
    assert result.accepted == result.drafted > 0


@pytest.mark.parametrize(("rows", "draft_rows"), [(256, 320), (320, 256)])
def test_a_drafter_may_pad_its_vocabulary_differently(checkpoint, backend, rows, draft_rows):
    folder = checkpoint("llama", vocab_size=rows)
    engine = mlxspec.load(folder, draft_model=checkpoint("llama", vocab_size=draft_rows), backend=backend)
    proposed = []

    def note(drafter, propose, budget, sampler):
        draft = propose(budget, sampler)
        proposed.extend(draft.tokens.tolist())
        return draft

    intercept(engine, note)
    prompt = [*PROMPT, rows - 1, 7]  # the drafter may have no row for that id
    assert engine.generate(prompt, max_tokens=40).tokens == plain(folder, prompt)[0]
    seeded = {"max_tokens": 40, "temp": 2.0, "seed": 0}
    assert engine.generate(PROMPT, **seeded).tokens == engine.generate(PROMPT, method="none", **seeded).tokens
    engine.generate(PROMPT, max_tokens=40, temp=2.0)
    assert max(proposed) < rows


@pytest.mark.parametrize(
    ("name", "drafter", "method"),
    [
        ("llama", None, "none"),
        ("llama", None, "ngram"),
        ("llama_sliding", "llama_sliding", "auto"),
        ("qwen3_5", None, "none"),
        ("qwen3_5", None, "mtp"),
        ("qwen3_5", "qwen3_5", "auto"),
        ("gemma4", "gemma4_assistant", "auto"),
        ("mamba", None, "none"),
    ],
)
@pytest.mark.parametrize("leave_after", [3, None])
@pytest.mark.matrix
def test_a_warm_cache_gives_the_cold_reply(checkpoint, name, drafter, method, leave_after, backend):
    paths = {"model": checkpoint(name), "draft_model": drafter and checkpoint(drafter)}
    engine = mlxspec.load(**paths, method=method, backend=backend, max_tokens=12, num_draft_tokens=3)
    conversation = Conversation(engine._core)
    stream = conversation.stream(PROMPT)
    said = [chunk.token for chunk in itertools.islice(stream, leave_after) if chunk.token is not None]
    stream.close()

    follow_up = [*PROMPT, *said, 7, 8, 9]
    warm, cold = last(conversation.stream(follow_up)), engine.generate(follow_up)
    assert (warm.tokens, warm.drafted, warm.accepted) == (cold.tokens, cold.drafted, cold.accepted)
    assert warm.cached_tokens >= len(PROMPT) and cold.cached_tokens == 0
    branch = [*PROMPT[:9], 1, 2]
    assert last(conversation.stream(branch)).tokens == engine.generate(branch).tokens


@pytest.mark.parametrize("method", ["none", "ngram", "mtp", "draft-model"])
def test_one_host_read_a_round(checkpoint, monkeypatch, method):
    folder, reads = checkpoint("qwen3_5"), []
    drafter = folder if method == "draft-model" else None
    engine = mlxspec.load(folder, draft_model=drafter, method=method, backend="stock", num_draft_tokens=3)
    stream = engine.stream(PROMPT, max_tokens=20, temp=0.01, top_p=0.9, frequency_penalty=0.5)
    next(stream)

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (reads.append(name), original(*args))[1])

    for name in ("tolist", "item", "__bool__", "__int__", "__float__"):
        count(mx.array, name)
    count(mx, "eval")
    assert last(stream).rounds == len(reads)


def test_plain_decoding_queues_a_pass_before_it_reads_the_last(checkpoint):
    conversation = Conversation(load_core(checkpoint("llama"), method="none"))
    stream = conversation.stream(PROMPT)
    next(stream)
    assert sequence_of(conversation).cache.length == len(PROMPT) + 1


def test_prefill_is_chunked(checkpoint, truth, backend):
    conversation = Conversation(load_core(checkpoint("llama"), backend=backend), prefill_step_size=8, max_tokens=5)
    seen = []
    assert last(conversation.stream(PROMPT, lambda done, total: seen.append(done))).tokens == truth[:5]
    assert seen == [0, 8, 16, len(PROMPT)]


def test_a_reply_ends_at_the_context_limit(checkpoint, truth):
    result = mlxspec.load(checkpoint("llama", max_position_embeddings=32)).generate(PROMPT)
    assert (result.tokens, result.finish_reason) == (truth[: 32 - len(PROMPT)], "length")


def test_drafting_stops_aloud_at_the_draft_models_context_limit(checkpoint, truth, notices):
    engine = mlxspec.load(checkpoint("llama"), draft_model=checkpoint("gpt2", n_positions=30), num_draft_tokens=3)
    assert engine.generate(PROMPT, max_tokens=40).tokens == truth
    assert notices.text.count("context ends at 30") == 1


@pytest.mark.parametrize(
    ("name", "drafter"), [("qwen3_5", None), ("qwen3_5", "qwen3_5"), ("gemma4", "gemma4_assistant"), ("llama", None)]
)
@pytest.mark.matrix
def test_a_chat_keeps_its_cache_when_the_template_rewrites_the_last_reply(
    checkpoint, name, drafter, monkeypatch, backend
):
    monkeypatch.setattr(WindowCache, "step", 8)
    engine = mlxspec.load(checkpoint(name), draft_model=drafter and checkpoint(drafter), backend=backend, max_tokens=24)
    method = engine._core.methods[0].name  # In `auto`, the cold reply would be drafted from the warm one.
    engine._core.defaults = engine._core.defaults.updated({"method": method, "num_draft_tokens": 3})
    engine._core.tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    conversation, messages, settled = Conversation(engine._core), [], 0
    for question in ("one", "two", "three"):
        messages.append({"role": "user", "content": question})
        warm, cold = last(conversation.stream(messages, goes_on=True)), engine.generate(messages)
        assert (warm.tokens, warm.accepted) == (cold.tokens, cold.accepted)
        assert warm.cached_tokens >= settled
        settled = warm.prompt_tokens - len("<assistant\n<think>") - 1
        messages.append({"role": "assistant", "content": "Without its reasoning."})


def test_a_stream_may_change_thread(checkpoint):
    stream = mlxspec.load(checkpoint("qwen3_5")).stream(PROMPT, max_tokens=12)
    first = next(stream)
    with ThreadPoolExecutor(1) as pool:
        *rest, _ = pool.submit(list, stream).result()
    assert [chunk.token for chunk in (first, *rest)] == plain(checkpoint("qwen3_5"), count=12)[0]
