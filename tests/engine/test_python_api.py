"""What Python callers get beyond one plain reply, and how their mistakes are named."""

import json

import mlx.core as mx
import numpy as np
import pytest
from support.oracles import PROMPT, plain, stock_model

import mlxspec
from mlxspec._api import load_core
from mlxspec._engine.conversation import Conversation
from mlxspec._errors import ContextLengthError
from mlxspec._options import Options


@pytest.fixture(scope="module")
def engine(checkpoint):
    return mlxspec.load(checkpoint("llama"), draft_model=checkpoint("llama_tied"), backend="stock", max_tokens=8)


def test_many_prompts_share_passes_and_get_plain_decodings_tokens(engine, checkpoint, monkeypatch):
    target, sizes = engine._core.target, []
    verify = target.verify
    monkeypatch.setattr(target, "verify", lambda blocks: sizes.append(len(blocks)) or verify(blocks))
    prompts = [PROMPT[:length] for length in (21, 2, 9, 9, 14)]
    results = engine.generate_many(iter(prompts), num_draft_tokens=2)
    assert [result.tokens for result in results] == [plain(checkpoint("llama"), prompt, 8)[0] for prompt in prompts]
    assert [result.prompt_tokens for result in results] == [21, 2, 9, 9, 14]
    assert max(sizes) >= 4
    assert engine.generate_many([]) == []


def test_a_bad_prompt_among_many_is_named_before_any_runs(engine):
    with pytest.raises(mlxspec.MlxspecError, match=r"prompts\[1\].*empty"):
        engine.generate_many([PROMPT, []])
    with pytest.raises(mlxspec.MlxspecError, match="list of prompts"):
        engine.generate_many("one prompt")


def test_logprobs_are_plain_decodings(engine, checkpoint):
    tokens, expected = plain(checkpoint("llama"), count=8)
    *chunks, last = engine.stream(PROMPT, logprobs=2, num_draft_tokens=3)
    assert [chunk.logprobs for chunk in chunks] == last.result.logprobs
    for entry, token, row in zip(last.result.logprobs, tokens, expected, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token], abs=1e-3))
        assert [other for other, _ in entry.top_logprobs] == np.argsort(-row)[:2].tolist()
    assert engine.generate(PROMPT).logprobs is None
    assert engine.generate(PROMPT, logprobs=True).logprobs[0].top_logprobs == []


def test_logit_bias_takes_ids_as_numbers_or_as_json_keys(engine, checkpoint):
    best, second = np.argsort(-np.array(stock_model(checkpoint("llama"))[0](mx.array([PROMPT]))[0, -1]))[:2].tolist()
    for key in (best, str(best), np.int64(best)):
        assert engine.generate(PROMPT, logit_bias={key: -100}).tokens[0] == second
    with pytest.raises(mlxspec.MlxspecError, match="logit_bias has token 256"):
        engine.generate(PROMPT, logit_bias={256: 1})


def test_a_schema_is_followed_with_drafting_on(engine):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    settings = {"json_schema": schema | {"additionalProperties": False}, "max_tokens": 30}
    result = engine.generate(PROMPT, num_draft_tokens=3, **settings)
    assert json.loads(result.text) in ({"ok": True}, {"ok": False})
    assert result.drafted and result.tokens == engine.generate(PROMPT, method="none", **settings).tokens


def test_none_keeps_the_length_limit_and_minus_one_lifts_it(checkpoint):
    engine = mlxspec.load(checkpoint("llama"), max_tokens=3, max_context=len(PROMPT) + 6)
    assert [len(engine.generate(PROMPT, max_tokens=limit).tokens) for limit in (None, -1)] == [3, 6]
    with pytest.raises(ContextLengthError) as refused:
        engine.generate(PROMPT * 2)
    assert (refused.value.tokens, refused.value.limit) == (42, 27)


def test_options_take_numpys_numbers_and_one_value_for_a_list():
    options = Options().updated({"top_k": np.int32(4), "temp": np.float32(0.5), "top_p": 1, "stop": "a", "min_p": None})
    assert (options.top_k, options.temp, options.top_p, options.stop, options.min_p) == (4, 0.5, 1, ("a",), 0)


@pytest.mark.parametrize(
    ("name", "value"), [("top_p", 2), ("temp", float("nan")), ("top_k", True), ("stop", [""]), ("kv_bits", 7)]
)
def test_an_error_names_the_keyword_in_python_and_the_flag_in_the_terminal(engine, cli, name, value):
    with pytest.raises(mlxspec.MlxspecError, match=f"^{name} should"):
        engine.generate(PROMPT, **{name: value})
    if value is not True:
        flag = "--" + name.replace("_", "-")
        cli("generate", flag, value[0] if name == "stop" else value).refused(f"{flag} should")


@pytest.mark.parametrize(
    ("name", "value"), [("backend", "cuda"), ("adapter_path", "absent"), ("method", "draft-model")]
)
def test_an_error_at_load_names_the_keyword_and_no_flag(checkpoint, cli, name, value):
    with pytest.raises(mlxspec.MlxspecError, match=f"^{name} ") as refusal:
        mlxspec.load(checkpoint("llama"), **{name: value})
    assert " --" not in str(refusal.value)
    flag = "--" + name.replace("_", "-")
    cli("generate", "--model", checkpoint("llama"), flag, value).refused(f"error: {flag} ")


def test_a_cache_setting_that_cannot_work_is_refused_at_load(checkpoint):
    with pytest.raises(mlxspec.MlxspecError, match=r"kv.bits"):
        mlxspec.load(checkpoint("mamba"), kv_bits=8)


def test_a_reply_that_is_left_early_ends_like_any_other(checkpoint, calibrations):
    core = load_core(checkpoint("llama"), method="suffix")
    conversation = Conversation(core)
    stream = conversation.stream(PROMPT)
    said = [next(stream).token for _ in range(12)]
    stream.close()
    assert conversation.request.finish_reason == "cancelled"
    assert len(list(calibrations.iterdir())) == 1
    again = mlxspec.Engine(core).generate(PROMPT, max_tokens=12, num_draft_tokens=5)
    assert again.tokens == said and again.accepted >= 8


def test_a_kept_sequence_counts_its_index_and_has_let_go_of_its_scratch_caches(checkpoint):
    def kept_bytes(method, **options):
        conversation = Conversation(load_core(checkpoint("qwen3_5"), backend="stock"), method=method, **options)
        stream = conversation.stream(PROMPT)
        for _ in range(8):
            next(stream)
        running = conversation.request.sequence.drafters.nbytes
        stream.close()
        sequence = conversation.scheduler.cache.sequence
        assert conversation.scheduler.cache.nbytes == sequence.cache.nbytes + sequence.drafters.nbytes
        return running, sequence.drafters.nbytes

    assert kept_bytes("suffix")[1] >= 4 * 4 * 3**7  # Its four hash tables are at least so large.
    running, kept = kept_bytes("mtp", num_draft_tokens=3)
    assert running == pytest.approx(3 * kept, rel=0.1)
