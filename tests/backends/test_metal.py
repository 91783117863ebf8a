"""The Metal back end's choices of shape. They are plain MLX operations, so they run on any device."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import architectures

from mlxspec._backends import choose, metal
from mlxspec._backends.base import Backend, PrefillShape
from mlxspec._backends.metal import MetalBackend
from mlxspec._model.model import Model
from mlxspec._views import view

QWEN_27B = PrefillShape(heads=24, head_width=256, itemsize=2, has_experts=False)


def normal(seed, *shape):
    return mx.array(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def attention_in_numpy(queries, keys, values, seen):
    repeats = queries.shape[1] // keys.shape[1]
    keys, values = (np.array(x, np.float64).repeat(repeats, axis=1) for x in (keys, values))
    weights = seen * np.exp(0.1 * np.array(queries, np.float64) @ keys.swapaxes(2, 3))
    return weights / weights.sum(axis=-1, keepdims=True) @ values


def block(seed, rows, past, repeats, width, causal):
    """Queries, keys, values, the mask to give, and what each row may see."""
    seen = np.arange(past, past + rows)[:, None] >= np.arange(past + rows)
    if not causal:
        seen &= np.random.default_rng(seed).random(seen.shape) < 0.7
        seen[:, 0] = True
    keys, values = (normal(seed + offset, 1, 2, past + rows, width) for offset in (1, 2))
    return normal(seed, 1, 2 * repeats, rows, width), keys, values, "causal" if causal else mx.array(seen), seen


def test_auto_is_named_metal_on_a_mac(monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    assert [choose.__wrapped__(name).name for name in ("auto", "stock")] == ["metal", "stock"]


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(2, 34), st.sampled_from([1, 6, 8]), st.sampled_from([64, 96]), st.booleans())
def test_a_block_that_is_cut_up_attends_as_a_whole_one(seed, rows, repeats, width, causal):
    queries, keys, values, mask, seen = block(seed, rows, 9, repeats, width, causal)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metal, "LONG_CONTEXT", 0)
        found = MetalBackend().attend(queries, keys, values, None, 0.1, mask)
    np.testing.assert_allclose(found, attention_in_numpy(queries, keys, values, seen), atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "width", "keys", "rows", "mask", "calls"),
    [
        ((24, 4), 256, 32_000, 3, "causal", [3]),
        ((24, 4), 256, 32_000, 4, "causal", [6]),
        ((24, 4), 256, 32_000, 8, "causal", [8]),
        ((24, 4), 256, 32_000, 9, "causal", [8, 1]),
        ((24, 4), 256, 32_000, 13, "causal", [8, 6]),
        ((24, 4), 256, 32_000, 512, "causal", [512]),
        ((24, 4), 256, 100, 9, "causal", [9]),
        ((24, 4), 256, 32_000, 8, "tree", [5, 3]),
        ((16, 2), 256, 32_000, 4, "causal", [5]),
        ((64, 8), 128, 32_000, 7, "tree", [4, 3]),
        ((64, 8), 128, 32_000, 16, "causal", [16]),
        ((32, 32), 64, 32_000, 5, "causal", [5]),
    ],
)
def test_attention_is_called_with_the_rows_of_its_fast_kernels(heads, width, keys, rows, mask, calls):
    backend = MetalBackend()
    seen = []
    backend.fast = SimpleNamespace(scaled_dot_product_attention=lambda q, *_, **__: seen.append(q.shape[2]) or q)
    cached = mx.zeros((1, heads[1], keys, width))
    given_mask = mask if mask == "causal" else mx.ones((rows, keys), mx.bool_)
    output = backend.attend(mx.zeros((1, heads[0], rows, width)), cached, cached, None, 1.0, given_mask)
    assert seen == calls and output.shape[2] == rows


@settings(max_examples=15)
@given(st.integers(0, 99), st.integers(1, 9), st.sampled_from([1, 6]), st.sampled_from([4, 8]), st.booleans())
def test_folded_heads_attend_to_a_quantized_cache(seed, rows, repeats, bits, causal):
    queries, keys, values, mask, seen = block(seed, rows, 20, repeats, 64, causal)
    packed = [mx.quantize(x, 32, bits) for x in (keys, values)]
    expected = attention_in_numpy(queries, *(mx.dequantize(*x, 32, bits) for x in packed), seen)
    np.testing.assert_allclose(Backend().attend(queries, *packed, None, 0.1, mask), expected, atol=2e-3)


def test_a_quantized_cache_is_multiplied_once_for_each_kv_head(monkeypatch):
    shapes = []
    multiply = mx.quantized_matmul
    monkeypatch.setattr(
        mx, "quantized_matmul", lambda x, *rest, **kw: shapes.append(x.shape) or multiply(x, *rest, **kw)
    )
    packed = mx.quantize(mx.zeros((1, 4, 100, 256)), 64, 8)
    Backend().attend(mx.zeros((1, 24, 3, 256)), packed, packed, None, 1.0, "causal")
    assert shapes == [(1, 4, 18, 256), (1, 4, 18, 100)]


@given(st.integers(0, 262_144), st.integers(1, 4096))
def test_prefill_chunks_are_whole_tiles_whose_scores_fit(context, most):
    rows = MetalBackend().prefill_rows(QWEN_27B, context, most)
    assert min(most, 32) <= rows <= most
    assert rows % 32 == 0 or most < 32
    assert 24 * rows * (context + rows) * 2 <= 1e9


def test_prefill_chunks_shrink_only_where_the_scores_are_stored():
    backend = MetalBackend()
    assert [backend.prefill_rows(QWEN_27B, context, 2048) for context in (0, 32_768, 262_144)] == [2048, 576, 64]
    assert backend.prefill_rows(PrefillShape(64, 128, 2, False), 100_000, 2048) == 2048
    assert backend.prefill_rows(PrefillShape(24, 256, 2, True), 262_144, 2048) == 128
    assert Backend().prefill_rows(QWEN_27B, 0, 35) == 35


def test_a_verify_pass_is_submitted_while_it_is_built(monkeypatch):
    network = architectures.build("llama", num_hidden_layers=6)
    model = Model(view(network), architectures.config("llama"), MetalBackend())
    cache = model.make_cache()
    built = []  # This is how many layers had been built at each submission.
    submit = mx.async_eval

    def note(*arrays):
        built.append(sum(layer.offset > cache.length for layer in cache.layers))
        submit(*arrays)

    monkeypatch.setattr(mx, "async_eval", note)
    model.forward(mx.array([1, 2, 3]), cache)
    model.forward(mx.array([4]), cache, undo=1)
    assert not built
    logits = model.forward(mx.array([5, 6]), cache, undo=2).logits
    assert built == [1, 5]
    np.testing.assert_allclose(logits, network(mx.arange(1, 7)[None])[0, 4:], atol=1e-3)
