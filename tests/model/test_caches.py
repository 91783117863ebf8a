"""The state interface: commit, rewind, checkpoint, snapshot, restore and size, for every kind of layer cache."""

import gc
import itertools
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.lora import LoRALinear
from support.oracles import linux_only, sequence_of, stock_model
from support.tiny import architectures

from mlxspec._api import load_core
from mlxspec._backends import choose
from mlxspec._engine.conversation import Conversation
from mlxspec._model import fingerprint
from mlxspec._model.cache import KVQuantization
from mlxspec._model.kv import PlainCache
from mlxspec._model.model import Model
from mlxspec._model.state import Snapshot
from mlxspec._views import view

# Between them these have plain, window, chunked, replayed, rerun, nested and unknown caches.
KINDS = ["llama", "gemma3_text", "llama4", "qwen3_5", "nemotron_h", "lfm2", "jamba", "baichuan_m1", "deepseek_v41"]
TEXT = np.random.default_rng(0).integers(0, 200, 30).tolist()


def ready(network, backend="stock"):
    return Model(view(network), dict(vars(network.args)) if hasattr(network, "args") else {}, choose(backend))


@cache
def built(name):
    """The engine's model, and stock mlx-lm's logits for TEXT, one token at a time."""
    network = architectures.build(name, **architectures.fewest_layers(name))
    layers = make_prompt_cache(network)
    expected = np.concatenate([network(mx.array([[token]]), cache=layers)[0] for token in TEXT])
    return ready(network), expected


def advance(model, state, rows, expected, undo=0, wrong=0):
    """Run the next rows of TEXT and then some wrong tokens, and check the logits of the former."""
    start = state.length
    logits = model.forward(mx.array(TEXT[start : start + rows] + [201] * wrong), state, undo).logits
    np.testing.assert_allclose(logits[:rows], expected[start : start + rows], atol=2e-3)


def through_a_file(snapshot, path):
    arrays = {f"rows/{name}": x for name, x in snapshot.rows.items()}
    mx.save_safetensors(path, arrays | {f"state/{name}": x for name, x in snapshot.state.items()})
    loaded = mx.load(path)
    mx.eval(loaded)
    rows = {name: loaded[f"rows/{name}"] for name in snapshot.rows}
    return Snapshot(snapshot.length, rows, {name: loaded[f"state/{name}"] for name in snapshot.state})


ACTIONS = st.tuples(st.sampled_from(["verify", "checkpoint", "rewind", "fork"]), st.integers(1, 4), st.integers(0, 3))


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=2)
@example(actions=[("checkpoint", 3, 2), ("fork", 4, 1), ("checkpoint", 4, 0), ("verify", 4, 3), ("rewind", 1, 2)])
@given(actions=st.lists(ACTIONS, min_size=5, max_size=5))
def test_any_history_gives_the_logits_of_plain_steps(name, actions):
    model, expected = built(name)
    state = model.make_cache()
    advance(model, state, 7, expected)
    for action, rows, wrong in actions:
        advance(model, state, rows, expected, undo=rows + wrong, wrong=wrong)
        length = state.length - wrong
        assert state.can_rewind(length)
        if action == "fork":
            twin = model.make_cache()
            twin.restore(state.snapshot(length))
            assert state.length == length + wrong
            state = twin
            continue
        state.commit(list(range(rows)))
        if action == "checkpoint":
            state.checkpoint()
        if action == "rewind" and state.checkpoints:
            state.rewind(state.checkpoints[wrong % len(state.checkpoints)])
    advance(model, state, 2, expected)


@pytest.mark.parametrize("name", KINDS)
def test_a_snapshot_survives_a_file_and_is_never_written_to(name, tmp_path):
    model, expected = built(name)
    state = model.make_cache()
    advance(model, state, 19, expected)
    snapshot = through_a_file(state.snapshot(19), str(tmp_path / "snapshot.safetensors"))
    before = {key: np.array(x) for key, x in (snapshot.rows | snapshot.state).items()}
    for _ in range(2):
        state.restore(snapshot)
        advance(model, state, 3, expected)
        state.restore(snapshot)
        if state.can_rewind(5):
            state.rewind(5)
        mx.eval(model.forward(mx.array([201, 202]), state).logits)
    for key, x in (snapshot.rows | snapshot.state).items():
        np.testing.assert_array_equal(x, before[key])


@pytest.mark.parametrize("backend", ["stock", pytest.param("auto", marks=linux_only)])
def test_a_prefix_of_the_rows_serves_a_shorter_sequence(backend):
    model, expected = (
        ready(architectures.build("llama", **architectures.fewest_layers("llama")), backend),
        built("llama")[1],
    )
    state = model.make_cache()
    advance(model, state, 20, expected)
    whole = state.snapshot(20)
    assert not whole.state
    state.rewind(2)
    mx.eval(model.forward(mx.array([201] * 9), state).logits)
    state.restore(Snapshot(8, {name: rows[..., :8, :] for name, rows in whole.rows.items()}))
    advance(model, state, 4, expected)


def test_quantized_and_float_rows_serve_only_their_own_side_of_the_start():
    model = built("llama")[0]
    setting = KVQuantization(8, 32, start=6)
    state = model.make_cache(setting)
    model.forward(mx.array(TEXT[:6]), state)
    floats = state.snapshot(6)
    model.forward(mx.array(TEXT[6:12]), state)
    packed = state.snapshot(10)
    expected = model.forward(mx.array(TEXT[12:14]), state).logits
    assert not floats.rows.keys() & packed.rows.keys()
    assert not state.can_rewind(5) and not state.can_restore(Snapshot(5, packed.rows))
    assert not model.make_cache().can_restore(packed)
    for snapshot in (floats, packed):
        state.restore(snapshot)
        logits = model.forward(mx.array(TEXT[snapshot.length : 14]), state).logits
        np.testing.assert_allclose(logits[-2:], expected, atol=1e-3)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5"])
def test_sizes_agree_with_the_allocator(name):
    model = built(name)[0]
    predicted = model.cache_size().at(300)
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    state = model.make_cache()
    state.reserve(300)
    for _ in range(3):
        model.forward(mx.array(TEXT[:25] * 4), state)
        mx.eval(state.arrays())
        state.checkpoint()
    mx.eval(model.forward(mx.array([1]), state).logits)
    mx.synchronize()
    assert state.nbytes == pytest.approx(mx.get_active_memory() - before, rel=0.05)
    assert 0.7 * predicted < sum(x.nbytes for x in state.arrays()) <= predicted


def test_the_fingerprint_changes_with_anything_that_changes_cached_values():
    def adapted(scale, nudge=0.0):
        network = architectures.build("llama")
        attention = network.layers[0].self_attn
        mx.random.seed(0)
        attention.k_proj = LoRALinear.from_base(attention.k_proj, scale=scale)
        attention.k_proj.lora_b[-1, -1] = nudge
        return ready(network).fingerprint()

    network = architectures.build("llama")
    model = ready(network)
    assert model.fingerprint() == ready(architectures.build("llama")).fingerprint()
    network.layers[0].mlp.down_proj.weight[5, 7] *= 1.001
    others = [ready(network).fingerprint(), adapted(1.0), adapted(2.0), adapted(1.0, nudge=1e-3)]
    others += [model.fingerprint(KVQuantization(8, 32, start)) for start in (0, 9)]
    assert len({model.fingerprint(), *others}) == 7


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_weights_that_are_rescaled_or_reordered_have_another_hash(dtype):
    def hashed(weight):
        layer = nn.Module()
        layer.weight = weight
        return fingerprint.all_weights(layer)

    weight = mx.random.normal((64, 64)).astype(dtype)
    changed = [weight * 0.5, weight * 2, -weight, weight.T, weight[::-1], mx.roll(weight, 2, axis=1)]
    assert len({hashed(x) for x in [weight, *changed]}) == 7
    strided = weight.flatten()[::2]
    assert hashed(strided) == hashed(mx.array(strided.tolist(), dtype))


def test_a_latent_attention_model_is_wholly_freed(backend):
    def held_after_a_load():
        model = ready(architectures.build("deepseek_v3", num_hidden_layers=2), backend)
        mx.eval(model.forward(mx.array(TEXT[:3]), model.make_cache()).logits)
        del model
        gc.collect()
        gc.collect()  # The first collection frees the instances, and the second their classes.
        mx.synchronize()
        return mx.get_active_memory()

    first = held_after_a_load()
    assert held_after_a_load() - first < 1000


@linux_only
def test_input_embeddings_reach_the_layers_on_our_kernels():
    network = architectures.build("llama")
    nn.quantize(network, 32, 8)
    model = ready(network, "auto")
    embeddings = model.embedding(mx.array([TEXT[:5]]))
    logits = model.network(mx.zeros((1, 5), mx.int32), model.make_cache().layers, embeddings)[0]
    np.testing.assert_allclose(logits, model.forward(mx.array(TEXT[:5]), model.make_cache()).logits, atol=1e-5)


def test_dead_buffers_stay_below_the_live_caches_over_a_long_reply(checkpoint):
    """Metal keeps nearly any amount of freed buffers. A CPU's limit of 32 MB would hide them, so it is lifted."""
    network = architectures.build("llama", num_hidden_layers=2, num_key_value_heads=2, max_position_embeddings=4000)
    core = load_core((network, stock_model(checkpoint("llama"))[1]))
    conversation = Conversation(core, method="ngram", num_draft_tokens=7, logit_bias={7: 100}, max_tokens=3000)
    limit = mx.set_cache_limit(2**40)
    try:
        chunks = itertools.islice(conversation.stream([7] * 500), 2990)
        shares = [mx.get_cache_memory() / sequence_of(conversation).cache.nbytes for _ in chunks]
    finally:
        mx.set_cache_limit(limit)
    assert len(shares) == 2990 and max(shares) < 1
    assert np.median(shares) < 0.25


def test_a_long_buffer_is_outgrown_only_rarely():
    layer = PlainCache()
    rows = mx.zeros((1, 1, 256, 1))
    layer.update_and_fetch(*[mx.zeros((1, 1, 32_768, 1))] * 2)
    capacities = {layer.update_and_fetch(rows, rows) and layer.capacity for _ in range(12)}
    assert len(capacities) <= 2 and max(capacities) < 1.15 * 32_768
