"""Every family gives plain decoding's tokens, whatever drafts for it."""

import threading

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU
from support import tiny
from support.oracles import (
    DTYPES,
    MARGIN,
    MLX_BACKEND,
    PROMPT,
    SETTINGS,
    assert_follows,
    linux_only,
    plain,
    script,
    sequence_of,
    stock_model,
)

import mlxspec
from mlxspec._api import load_core
from mlxspec._engine.conversation import Conversation
from mlxspec._model.kv import QuantizedCache

FAMILIES = [name for name in tiny.TARGETS if name != "mamba"]
MIXED = (0, 4, 2, 1, 4, 4, 3)


def for_mlx_lm(checkpoint, name, dtype):
    """On a CPU, mlx-lm runs experts in 16 bits only if they are quantized. It also needs DeepSeek's head gone."""
    experts = any("experts" in key for key in tiny.tensors(name))
    return checkpoint(name, bits=8 if experts else None, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.matrix
def test_stock_backend_follows_mlx_lm(checkpoint, name, dtype):
    folder = for_mlx_lm(checkpoint, name, dtype)
    oracle = plain(folder)
    engine = mlxspec.load(folder, backend="stock", method="ngram", max_tokens=40)
    assert_follows(engine.generate(PROMPT, method="none").tokens, oracle, MARGIN[dtype])
    assert engine._core.target.capabilities.rollback

    conversation = Conversation(script(engine, PROMPT + oracle[0], MIXED)._core, method="auto")
    result = list(conversation.stream(PROMPT))[-1].result
    assert_follows(result.tokens, oracle, MARGIN[dtype])
    assert_each_token_is_nearly_the_best(folder, result.tokens, MARGIN[dtype])
    assert result.drafted > result.accepted

    # Activations and caches keep the model's type. A recurrent state, with four axes, is float32 by design.
    wanted = getattr(mx, dtype)
    assert engine._core.target.dtype == wanted
    for layer in sequence_of(conversation).cache.layers:
        assert (layer.keys if hasattr(layer, "keys") else layer[0]).dtype == wanted


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("name", ["llama", "llama_sliding", "gemma3", "gpt2", "qwen3_5", "qwen3_next", "gemma4"])
@pytest.mark.matrix
def test_a_quantized_copy_drafts(checkpoint, name, backend, dtype):
    folder = for_mlx_lm(checkpoint, name, dtype)
    engine = mlxspec.load(folder, draft_model=checkpoint(name, bits=4, dtype=dtype), backend=backend, max_tokens=40)
    result = engine.generate(PROMPT, num_draft_tokens=4)
    assert result.method == "draft-model" and 0 < result.accepted < result.drafted
    if backend != MLX_BACKEND:
        assert result.tokens == engine.generate(PROMPT, method="none").tokens
    else:
        assert_each_token_is_nearly_the_best(folder, result.tokens, MARGIN[dtype])


def assert_each_token_is_nearly_the_best(folder, tokens, margin):
    """Stock mlx-lm scores the whole reply, so the tokens after a rounding tie are checked too."""
    logits = stock_model(folder)[0](mx.array([PROMPT + tokens[:-1]]))[0, len(PROMPT) - 1 :].astype(mx.float32)
    gaps = logits.max(axis=-1) - logits[mx.arange(len(tokens)), mx.array(tokens)]
    assert gaps.max().item() <= margin


@linux_only
@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.matrix
def test_on_our_kernels_logits_do_not_depend_on_the_block(checkpoint, name, bits):
    target = load_core(checkpoint(name, bits), method="none").target
    tokens = mx.array(PROMPT + PROMPT)

    def logits(sizes):
        cache, ends = target.make_cache(), np.cumsum(sizes).tolist()
        return np.concatenate([target.forward(block, cache).logits for block in mx.split(tokens, ends)])

    assert target.backend.name == "cpu-kernels"
    np.testing.assert_array_equal(logits([1] * (tokens.size - 1)), logits([3, 1, 9, 2, 17]))


@linux_only
@pytest.mark.parametrize("name", [name for name in tiny.TARGETS if name != "deepseek_v3"])
def test_our_kernels_give_mlx_lms_logits(checkpoint, name):
    folder = checkpoint(name)
    target = load_core(folder, method="none").target
    expected = stock_model(folder)[0](mx.array([PROMPT]))[0]
    np.testing.assert_allclose(target.forward(mx.array(PROMPT), target.make_cache()).logits, expected, atol=2e-3)


@pytest.mark.parametrize("name", ["llama_sliding", "gemma3", "gemma4"])
def test_rejections_past_the_sliding_window_leave_no_trace(checkpoint, name, backend):
    folder, prompt = checkpoint(name, sliding_window=8), PROMPT[:4]
    expected, _ = plain(folder, prompt)
    engine = script(mlxspec.load(folder, backend=backend), prompt + expected, MIXED)
    assert len(expected) > 16
    assert engine.generate(prompt, max_tokens=40).tokens == expected


@pytest.mark.parametrize("name", [pytest.param("qwen3_5", marks=pytest.mark.compiled), "qwen3_5_dk128", "qwen3_next"])
@pytest.mark.parametrize("pattern", [(0,), MIXED])
@pytest.mark.matrix
def test_recurrent_state_after_rejections_is_that_of_the_accepted_tokens(checkpoint, name, pattern):
    folder = checkpoint(name)
    expected, _ = plain(folder, count=20)
    engine = script(mlxspec.load(folder, backend="stock"), PROMPT + expected, pattern)
    conversation = Conversation(engine._core, max_tokens=len(expected))
    assert list(conversation.stream(PROMPT))[-1].result.tokens == expected

    model = stock_model(folder)[0]
    fresh = make_prompt_cache(model)
    model(mx.array([PROMPT + expected[:-1]]), cache=fresh)
    pairs = [
        pair for pair in zip(sequence_of(conversation).cache.layers, fresh, strict=True) if hasattr(pair[1], "cache")
    ]
    assert pairs
    for ours, theirs in pairs:
        for slot in (0, 1):
            np.testing.assert_allclose(ours[slot], theirs[slot], atol=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama", "llama_sliding", "qwen3_5"])
@pytest.mark.matrix
def test_a_cache_quantized_from_the_first_token_follows_mlx_lms(checkpoint, name, dtype):
    folder = checkpoint(name, dtype=dtype)
    caches = make_prompt_cache(stock_model(folder)[0])
    oracle = plain(folder, prompt_cache=[QuantizedKVCache(64, 8) if type(c) is KVCache else c for c in caches])
    engine = script(mlxspec.load(folder, backend="stock"), PROMPT + oracle[0], MIXED)
    conversation = Conversation(engine._core, kv_bits=8, quantized_kv_start=0, max_tokens=40)
    first, second = (list(conversation.stream(PROMPT))[-1].result for _ in range(2))
    assert_follows(first.tokens, oracle, MARGIN[dtype])
    assert_follows(second.tokens, oracle, MARGIN[dtype])
    quantized = [layer for layer in sequence_of(conversation).cache.layers if isinstance(layer, QuantizedCache)]
    assert len(quantized) == sum(type(layer) is KVCache for layer in caches)
    assert all((layer.keys[0].dtype, layer.keys[1].dtype) == (mx.uint32, getattr(mx, dtype)) for layer in quantized)


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_the_quantized_cache_starts_where_mlx_lms_does(checkpoint, bits):
    folder, setting = checkpoint("llama"), {"kv_bits": bits, "quantized_kv_start": len(PROMPT) + 6}
    oracle = plain(folder, **setting)
    engine = script(mlxspec.load(folder, backend="stock"), PROMPT + oracle[0])
    assert_follows(engine.generate(PROMPT, max_tokens=40, **setting).tokens, oracle, MARGIN["float32"])


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        ("llama", "llama_tied"),
        ("gpt_oss", None),
        ("qwen3_5", None),
        ("deepseek_v3", None),
        ("gemma4", "gemma4_assistant"),
    ],
)
@pytest.mark.matrix
def test_loading_on_one_thread_and_generating_on_another(checkpoint, name, drafter, backend, dtype):
    paths = {"model": checkpoint(name, dtype=dtype), "draft_model": drafter and checkpoint(drafter, dtype=dtype)}
    made = []

    def on_a_thread(work):
        thread = threading.Thread(target=lambda: made.append(work()))
        thread.start()
        thread.join()
        return made.pop()

    engine = on_a_thread(lambda: mlxspec.load(**paths, backend=backend, max_tokens=12, temp=0.8, seed=1))
    assert on_a_thread(lambda: engine.generate(PROMPT)).tokens == engine.generate(PROMPT).tokens


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "deepseek_v3", "gemma4"])
@pytest.mark.matrix
def test_a_model_from_mlx_lm_is_left_unchanged(checkpoint, name, backend):
    folder = checkpoint(name, bits=8, dtype="bfloat16")
    model, tokenizer = mlx_lm.load(str(folder))

    def snapshot():
        modules = [(path, id(module), type(module)) for path, module in model.named_modules()]
        arrays = [(path, id(array)) for path, array in tree_flatten(model.parameters())]
        return modules, arrays, set(tokenizer.eos_token_ids), model(mx.array([PROMPT])).tolist()

    before = snapshot()
    engine = mlxspec.load(model, tokenizer, draft_model=(model, tokenizer), backend=backend)
    result = engine.generate(PROMPT, max_tokens=8, extra_eos_token=[250])
    assert snapshot() == before
    assert result.tokens == mlxspec.load(folder, backend=backend).generate(PROMPT, max_tokens=8).tokens


def test_loading_changes_nothing_that_mlx_lms_models_share(checkpoint, backend):
    mlxspec.load(checkpoint("qwen3_5_moe"), backend=backend)
    assert type(SwitchGLU(64, 64, 2).activation) is SwiGLU
