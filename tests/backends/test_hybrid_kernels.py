"""The CPU kernels of linear attention and of experts, against NumPy in float64."""

import io
import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models import gated_delta, qwen3_5, qwen3_moe, qwen3_next
from mlx_lm.models.cache import ArraysCache
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchGLU, SwitchLinear
from support.oracles import linux_only

from mlxspec._api import load_core
from mlxspec._backends.cpu import CPUBackend, recurrent
from mlxspec._backends.cpu.layers import pack
from mlxspec._drafters import vocabulary
from mlxspec._model import recurrent as recurrent_state
from mlxspec._model.context import forward_context
from mlxspec._model.tree import Tree
from mlxspec._views import view

pytestmark = linux_only
seeds = st.integers(0, 2**16)
trees = st.integers(1, 9).flatmap(lambda rows: st.tuples(*(st.integers(-1, row - 1) for row in range(rows))))
PER_ROW = ("q", "k", "v", "a", "b")


@pytest.fixture(scope="module")
def kernels():
    return CPUBackend()


def normal(random, *shape):
    return mx.array(random.normal(size=shape).astype(np.float32))


def exact(x):
    return np.array(x.astype(mx.float32), np.float64)


def on_kernels(kernels, stock):
    """A view of an mlx-lm layer, loaded as a part of a model would be."""
    network = view(nn.Sequential(stock))
    kernels.load(network)
    kernels.bind(network)
    return network.layers[0]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@st.composite
def delta_inputs(draw, rows):
    random = np.random.default_rng(draw(seeds))
    width = draw(st.sampled_from([16, 24, 128]))
    height = draw(st.sampled_from([7, 32, 48]))
    heads = 2 * draw(st.integers(1, 3))
    channels = draw(st.sampled_from([(), (width,)]))
    return {
        "q": normal(random, 2, rows, 2, width) / width**0.5,
        "k": normal(random, 2, rows, 2, width) / width**0.5,
        "v": normal(random, 2, rows, heads, 2 * height)[..., height:],  # Its rows are not contiguous.
        "a": 5 * normal(random, 2, rows, heads, *channels),
        "b": 3 * normal(random, 2, rows, heads),
        "A_log": normal(random, heads, *(1 for _ in channels)),
        "dt_bias": normal(random, heads, *channels),
        "state": normal(random, 2, heads, height, width),
        "lower_bound": draw(st.sampled_from([None, -5.0])),
        "allow_neg_eigval": draw(st.booleans()),
    }


def delta_rule(parents, lower_bound, allow_neg_eigval, **arrays):
    """Return each row's output and state."""
    q, k, v, a, b, a_log, dt_bias, first = map(exact, arrays.values())
    q, k = (x.repeat(v.shape[2] // 2, axis=2) for x in (q, k))
    rate = np.exp(a_log)
    logs = -rate * np.logaddexp(0, a + dt_bias) if lower_bound is None else lower_bound * sigmoid(rate * (a + dt_bias))
    decay = np.exp(logs).reshape(*b.shape, 1, -1)
    strength = sigmoid(b)[..., None] * (2 if allow_neg_eigval else 1)
    states = []
    for row, parent in enumerate(parents):
        state = (first if parent < 0 else states[parent]) * decay[:, row]
        delta = strength[:, row] * (v[:, row] - np.einsum("bhvk,bhk->bhv", state, k[:, row]))
        states.append(state + np.einsum("bhv,bhk->bhvk", delta, k[:, row]))
    return np.einsum("tbhvk,bthk->bthv", states, q), states


@given(st.data(), st.integers(1, 20))
def test_the_delta_rule_on_a_chain(kernels, data, rows):
    inputs = data.draw(delta_inputs(rows))
    y, state = recurrent.DeltaRule(kernels.native)(**inputs)
    expected, states = delta_rule(range(-1, rows - 1), **inputs)
    np.testing.assert_allclose(y, expected, atol=5e-5)
    np.testing.assert_allclose(state, states[-1], atol=5e-5)


@given(st.data(), trees)
def test_each_node_of_a_tree_gets_the_very_numbers_of_single_steps(kernels, data, parents):
    inputs = data.draw(delta_inputs(len(parents)))
    update = recurrent.DeltaRule(kernels.native)
    y = update.outputs(parents, inputs)
    np.testing.assert_allclose(y, delta_rule(parents, **inputs)[0], atol=5e-5)

    def on(rows, state):
        return update(**inputs | {name: inputs[name][:, mx.array(rows)] for name in PER_ROW} | {"state": state})

    states = {-1: inputs["state"]}
    for row, parent in enumerate(parents):
        alone, states[row] = on([row], states[parent])
        np.testing.assert_array_equal(alone[:, 0], y[:, row])
    last = len(parents) - 1
    np.testing.assert_array_equal(on(Tree(list(parents)).path(last), inputs["state"])[1], states[last])


@pytest.mark.parametrize("mask", [None, mx.array([[False, True, True]])])
def test_the_delta_rule_and_its_norms_are_mlx_lms(kernels, mask):
    random = np.random.default_rng(0)
    q, k, v = (1e-3 * normal(random, 1, 3, 2, 32) for _ in range(3))  # They are small, so that `eps` counts.
    rest = (1e3 * v, normal(random, 1, 3, 2), normal(random, 1, 3, 2), normal(random, 2), normal(random, 2), None, mask)
    norm = {"inv_scale": 32**-0.5, "eps": 1e-6}
    ours = recurrent.DeltaRule(kernels.native)(*recurrent.normalize_qk(kernels.native, q, k, **norm), *rest)
    theirs = gated_delta.gated_delta_update(*gated_delta.normalize_qk(q, k, **norm), *rest)
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@given(seeds, st.integers(1, 6), st.integers(1, 600), st.integers(1, 5))
def test_the_short_convolution_and_the_gates(kernels, seed, rows, channels, taps):
    random = np.random.default_rng(seed)
    x = normal(random, 2, rows + taps - 1, channels)
    weight = normal(random, channels, taps, 1)
    y = recurrent.conv1d(kernels.native, x, weight, groups=channels)
    windows = np.lib.stride_tricks.sliding_window_view(exact(x), taps, axis=1)
    np.testing.assert_allclose(y, (windows * exact(weight)[..., 0]).sum(-1), atol=1e-5)
    np.testing.assert_array_equal(y[1:, -1:], recurrent.conv1d(kernels.native, x[1:, -taps:], weight, groups=channels))
    wide = 30 * x
    np.testing.assert_allclose(kernels.native.sigmoid(wide), sigmoid(exact(wide)), rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(kernels.native.silu(wide), exact(wide) * sigmoid(exact(wide)), rtol=1e-5, atol=1e-30)


def test_other_convolutions_are_left_to_mlx(kernels):
    random = np.random.default_rng(0)
    x = normal(random, 1, 9, 4)
    weight = normal(random, 4, 3, 1)
    for settings in ((2, 0, 1, 4), (1, 1, 1, 4), (1, 0, 2, 4)):
        expected = mx.conv1d(x, weight, *settings)
        np.testing.assert_array_equal(recurrent.conv1d(kernels.native, x, weight, *settings), expected)


@given(
    seeds,
    st.sampled_from([5, 64, 100, 1100]),
    st.integers(1, 12),
    st.sampled_from([mx.float32, mx.float16, mx.bfloat16]),
    st.sampled_from([0, 4, 8]),
    st.sampled_from([32, 64, 128]),
    st.sampled_from([(1, 1), (3, 1), (1, 2)]),
)
def test_experts(kernels, seed, outputs, tokens, dtype, bits, group, each_token):
    random = np.random.default_rng(seed)
    experts, inputs = 4, 128
    layer = SwitchLinear(inputs, outputs, experts)
    layer.bias = normal(random, experts, outputs)
    if bits:
        layer = layer.to_quantized(group, bits)
        layer.weight = mx.array(random.integers(2**32, size=layer.weight.shape, dtype=np.uint32))
        layer.scales = (normal(random, *layer.scales.shape) / 2**bits).astype(dtype)
        layer.biases = normal(random, *layer.scales.shape).astype(dtype)
        levels = np.array(layer.weight)[..., None] >> np.arange(0, 32, bits) & 2**bits - 1
        scales, biases = (exact(x).repeat(group, -1) for x in (layer.scales, layer.biases))
        weights = levels.reshape(scales.shape) * scales + biases
    else:
        layer.weight = normal(random, experts, outputs, inputs).astype(dtype)
        weights = exact(layer.weight)
    # Whole numbers with a peak of 127 in every group lose nothing in a byte.
    x = random.integers(-127, 128, (tokens, *each_token, inputs)).astype(np.float32)
    x[..., ::32] = 127
    chosen = random.integers(experts, size=(tokens, 3))
    packed = pack(kernels.native, layer)
    y = packed(mx.array(x), mx.array(chosen))
    np.testing.assert_allclose(y, x @ weights[chosen].swapaxes(-1, -2) + exact(layer.bias)[chosen, None], atol=0.01)


@given(seeds, st.integers(1, 40), st.sampled_from([4, 8]))
def test_a_token_gets_the_same_from_its_experts_in_any_pass(kernels, seed, tokens, bits):
    random = np.random.default_rng(seed)
    stock = SwitchGLU(64, 64, 5)
    for name in ("gate_proj", "up_proj", "down_proj"):
        stock[name] = stock[name].to_quantized(32, bits)
    ours = on_kernels(kernels, stock)
    x = normal(random, 1, tokens, 64)
    chosen = mx.array(random.integers(5, size=(1, tokens, 3)))  # From 64 of these on, mlx-lm sorts them.
    y = ours(x, chosen)
    row = random.integers(tokens, size=1).item()
    own = x[:, row : row + 1], chosen[:, row : row + 1]
    np.testing.assert_array_equal(y[:, row], ours(*own)[:, 0])
    np.testing.assert_allclose(y[:, row], stock(*own)[:, 0], atol=0.01)


@given(seeds, st.integers(1, 12), st.booleans(), st.booleans(), st.integers(1, 5))
def test_the_fused_sparse_block_is_mlx_lms(kernels, seed, tokens, has_shared_expert, normalized, active):
    mx.random.seed(seed)
    sizes = qwen3_5.TextModelArgs(
        hidden_size=40,
        num_experts=19,
        num_experts_per_tok=active,
        moe_intermediate_size=18,
        shared_expert_intermediate_size=70,
        norm_topk_prob=normalized,
    )
    stock = (qwen3_next.Qwen3NextSparseMoeBlock if has_shared_expert else qwen3_moe.Qwen3MoeSparseMoeBlock)(sizes)
    ours = on_kernels(kernels, stock)
    x = 3 * mx.random.normal((2, tokens, 40))
    y = ours(x)
    assert primitives(y).count("Mixture") == 1
    np.testing.assert_allclose(y, stock(x), atol=1e-5)
    np.testing.assert_array_equal(y[1:, -1:], ours(x[1:, -1:]))


@given(seeds, trees, st.integers(2, 5))
def test_the_fused_delta_net_is_mlx_lms_on_chains_and_trees(kernels, seed, parents, taps):
    mx.random.seed(seed)
    sizes = qwen3_5.TextModelArgs(
        hidden_size=32,
        linear_num_value_heads=4,
        linear_num_key_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=16,
        linear_conv_kernel_dim=taps,
    )
    stock = qwen3_5.GatedDeltaNet(sizes)
    stock.A_log = mx.random.normal((4,)) - 1
    stock.norm.weight = mx.random.normal((16,))
    ours = on_kernels(kernels, stock)
    recurrent_state.record(ours, batch_invariant=True)
    prompt, x = mx.split(mx.random.normal((2, 2 + len(parents), 32)), [2], axis=1)
    tree = Tree(list(parents))

    def after_prompt(layer):
        cache = ArraysCache(2)
        layer(prompt, cache=cache)
        return cache

    cache = after_prompt(ours)
    with forward_context(tree, verifying=True):
        y = ours(x, cache=cache)
    assert "NormedDelta" in primitives(y)
    path = tree.path(len(parents) - 1)
    theirs = after_prompt(stock)
    np.testing.assert_allclose(y[:, mx.array(path)], stock(x[:, mx.array(path)], cache=theirs), atol=1e-4)
    cache = after_prompt(ours)
    for row in path:
        np.testing.assert_array_equal(ours(x[:, row : row + 1], cache=cache)[:, 0], y[:, row])
    for slot in range(2):
        np.testing.assert_allclose(cache[slot], theirs[slot], atol=1e-5)


def primitives(*arrays):
    text = io.StringIO()
    mx.export_to_dot(text, *arrays)
    return re.findall(r'label ="([^"]+)"', text.getvalue())


@pytest.mark.parametrize("parents", [[-1, 0, 1, 2], [-1, 0, 0, 1]])
@pytest.mark.parametrize(("name", "delta"), [("qwen3_5_moe", "NormedDelta"), ("qwen3_next", "GatedDelta")])
def test_a_hybrid_runs_on_the_kernels_and_writes_its_state_once_a_round(checkpoint, notices, name, delta, parents):
    target = load_core(checkpoint(name, bits=4), method="none").target
    assert not target.turned_off and "No CPU kernel" not in notices.text
    cache = target.make_cache()
    block = mx.array([5, 6, 7, 8])
    mx.eval(target.forward(block, cache, undo=4, tree=Tree(parents)).logits)
    cache.commit([0, 1])
    used = primitives(target.forward(block, cache, undo=4, tree=Tree(parents)).logits)
    layers = target.network.layers
    # The first pass's own new state is dropped unread. The kernel replays the kept rows, and then reads the block.
    assert used.count(delta) == 2 * sum(layer.is_linear for layer in layers)
    assert used.count("Mixture") == sum("switch_mlp" in layer.mlp for layer in layers) > 0
    assert not {"GatherQMM", "Convolution", "Sigmoid", "Exp", "ArgPartition"} & set(used)


def test_a_trimmed_drafter_borrows_the_rows_of_a_repacked_output_matrix(checkpoint):
    target = load_core(checkpoint("qwen3_5_moe", bits=4), method="none").target
    trimmed = vocabulary.trim(target, 77, [])
    assert np.shares_memory(trimmed.frequent.layers[0].panels, target.output_matrix.panels)
    states = target.embedding(mx.array([1, 2]))
    np.testing.assert_array_equal(trimmed.frequent(states), target.output_matrix(states)[:, :77])


def test_experts_that_no_kernel_covers_are_named(kernels, notices):
    experts = SwitchGLU(64, 64, 2)
    experts.up_proj = experts.up_proj.to_quantized(32, 4, "mxfp4")
    kernels.load(experts)
    assert "No CPU kernel covers 4-bit mxfp4 layers" in notices.text


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: MultiLinear(64, 64, 2), "latent attention"),
        (lambda: MultiLinear(64, 64, 2).to_quantized(64, 4), "latent attention"),
        (lambda: nn.AllToShardedLinear(64, 64), "sharded layers"),
        (lambda: nn.QuantizedShardedToAllLinear(64, 64), "sharded layers"),
    ],
)
def test_other_matrices_that_no_kernel_covers_are_named(kernels, notices, make, name):
    kernels.load(nn.Sequential(nn.Linear(64, 64)))
    assert not notices.text
    kernels.load(nn.Sequential(make()))
    assert f"No CPU kernel covers {name}" in notices.text
