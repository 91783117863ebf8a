"""What makes a round cheap: fused blocks, caches written in place, and the counts that stand for Metal's cost."""

import importlib
import io
import re

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT
from support.oracles import PROMPT, draft_logits, drafts_along, intercept, linux_only
from support.tiny import heads

import mlxspec
from mlxspec._api import load_core
from mlxspec._decode.draft import Budget
from mlxspec._decode.sampling import Sampler
from mlxspec._drafters.heads.autoregressive import AutoregressiveHead
from mlxspec._engine.conversation import Conversation
from mlxspec._model.model import FINAL, Block
from mlxspec._model.tree import Tree


def primitives(*arrays):
    mx.export_to_dot(text := io.StringIO(), *arrays)
    return re.findall(r'label ="(\w+)"', text.getvalue())


def address(array):
    return np.asarray(array).ctypes.data


FUSED = {
    "llama": ("llama", 4, {"dtype": "bfloat16"}),
    "qwen2": ("qwen2", None, {"dtype": "float32"}),
    "qwen3": ("qwen3", 8, {"dtype": "float16"}),
    "sliding": ("llama_sliding", None, {"dtype": "bfloat16"}),
    "smollm3": ("llama", None, {"model_type": "smollm3", "no_rope_layers": [0, 1]}),
}


@pytest.fixture(scope="module", params=FUSED)
def twins(request, checkpoint):
    """One model twice: fused, and running mlx-lm's own layers on the kernels."""
    name, bits, options = FUSED[request.param]
    folder = checkpoint(name, bits, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlxspec._backends.cpu.fused.install", lambda *_: False)
        apart = load_core(folder).target
    models = load_core(folder).target, apart
    for model in models:
        for tap in (0, 1, len(model.network.layers), FINAL):
            model.tap(tap)
    return models


@linux_only
@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 5, 150]), st.integers(0, 3), st.integers(0, 9)), max_size=5))
def test_fused_blocks_give_the_very_numbers_of_the_layers_one_by_one(twins, passes):
    def run(model):
        caches = [model.make_cache(), model.make_cache()]
        seen = []
        for rows, other, back in passes:
            blocks = [Block(mx.arange(n) + back, cache) for n, cache in zip((rows, other), caches, strict=True) if n]
            outputs = model.verify(blocks)
            assert ("BlocksBegin" in primitives(outputs[0].logits)) == (model is twins[0])
            seen += [x for output in outputs for x in (output.logits, *map(output.hidden.get, sorted(output.hidden)))]
            caches[0].rewind(max(0, caches[0].length - back))
            mx.eval(seen)
        return seen

    for ours, theirs in zip(*map(run, twins), strict=True):
        np.testing.assert_array_equal(ours, theirs)


trees = st.lists(st.integers(0, 2), min_size=2, max_size=12).map(
    lambda picks: Tree([-1, *(max(0, row - pick) for row, pick in enumerate(picks))])
)


@linux_only
@settings(max_examples=15)
@given(trees, st.sampled_from([3, 12, 250]), st.booleans())
def test_a_fused_tree_gives_each_path_the_very_numbers_of_a_chain(twins, tree, length, shared):
    fused, apart = twins
    tokens = mx.arange(len(tree.parents)) + 7
    leaf = tree.path(len(tree.parents) - 1)

    def prefilled(model):
        cache = model.make_cache()
        model.forward(mx.arange(length) % 200, cache)
        return cache

    cache = prefilled(fused)
    others = [Block(mx.arange(2), fused.make_cache())] if shared else []
    logits = fused.verify([*others, Block(tokens, cache, tree)])[-1].logits
    assert "Attend" not in primitives(logits)
    cache.commit(leaf)
    after = fused.forward(mx.array([1]), cache).logits

    for path in (tree.path(1), tree.path(len(tree.parents) // 2), leaf):
        chain = apart.forward(mx.concatenate([tokens[mx.array(path)], mx.array([1])]), prefilled(apart)).logits
        np.testing.assert_array_equal(logits[mx.array(path)], chain[:-1])
    np.testing.assert_array_equal(after, chain[-1:])


@linux_only
@pytest.mark.parametrize("name", ["eagle", "eagle3_speculators", "peagle_specforge"])
def test_a_fused_head_drafts_with_the_very_numbers_of_its_layers(checkpoint, tmp_path, monkeypatch, name):
    pair = {"model": checkpoint("qwen3", **heads.TARGET), "draft_model": heads.write(name, tmp_path)}
    fused = mlxspec.load(**pair)
    monkeypatch.setattr("mlxspec._backends.cpu.fused.install_in_head", lambda *_: False)
    apart = mlxspec.load(**pair)
    assert [engine._core.methods[0].network.writes_in_place for engine in (fused, apart)] == [True, False]
    tokens = PROMPT[:6] + fused.generate(PROMPT[:6], max_tokens=12, method="none").tokens
    np.testing.assert_equal(drafts_along(fused, tokens)[0], drafts_along(apart, tokens)[0])


@linux_only
def test_fused_blocks_write_in_place_unless_the_cache_is_shared(twins):
    model = twins[0]
    cache = model.make_cache()
    mx.eval(model.forward(mx.array(PROMPT), cache).logits)
    before = [address(x) for x in cache.arrays()]
    for token in range(5):  # Each is queued while the last may still be running.
        mx.async_eval(model.forward(mx.array([token]), cache).logits)
    assert [address(x) for x in cache.arrays()] == before

    for _ in range(2):
        twin = model.make_cache()
        twin.restore(cache.snapshot(cache.length))
        kept = [np.array(x[:, :, : twin.length]) for x in twin.arrays()]
        cache.rewind(2)
        mx.eval(model.forward(mx.arange(twin.length) + twin.length, cache).logits)
        for x, was in zip(twin.arrays(), kept, strict=True):
            np.testing.assert_array_equal(x[:, :, : twin.length], was)


@pytest.mark.parametrize("depth", [2, 3, 7])
def test_a_heads_lanes_draft_what_one_cache_would(checkpoint, monkeypatch, depth):
    engine = mlxspec.load(checkpoint("qwen3_5"), backend="stock", max_tokens=12, num_draft_tokens=depth)

    logits = []
    usual = Sampler.scores

    def noted(sampler, rows, *rest):
        logits.append(rows)
        return usual(sampler, rows, *rest)

    monkeypatch.setattr(Sampler, "scores", noted)

    def every_logit():
        logits.clear()
        talk = Conversation(engine._core)
        for prompt in (PROMPT, [*PROMPT[:-2], 5, 6, 7]):
            list(talk.stream(prompt))
        return mx.concatenate(logits)

    on_lanes = every_logit()
    monkeypatch.setattr(AutoregressiveHead, "hand_on", lambda self, _: self.caches)
    np.testing.assert_array_equal(on_lanes, every_logit())
    assert len(logits) > 4 * depth


@pytest.fixture(scope="module")
def counts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return importlib.import_module("counts")


@pytest.fixture(scope="module")
def table(counts):
    mx.enable_compile()  # Hollow arrays are a compiled function's placeholders.
    return counts.measure(counts.CASES, counted=1, timed=0)


def test_the_count_finds_mlx_lms_weights_and_its_sort(counts, table):
    plain = table[counts.PLAIN]
    assert plain["Weights read, GB"] == pytest.approx(25.62 * 4.5 / 8, rel=0.01)  # It reads 25.62 billion weights.
    assert plain["Longest sort or scan"] == 248_320
    # 48 recurrent layers have 8 matrices each, and 16 attention layers have 7. The last is the output matrix.
    assert plain["Matmuls in the target's pass"] == 48 * 8 + 16 * 7 + 1


@pytest.mark.parametrize(
    ("case", "least", "most", "waits"),
    [
        ("MTP, depth 3", 1.08, 1.10, 1),
        ("MTP, depth 3, watched", 1.08, 1.10, 4),
        ("MTP, controller up to 3", 1.02, 1.10, 4),
        ("MTP, controller", 1.02, 1.22, 8),
        ("DFlash 2, depth 7", 1.08, 1.09, 1),
        ("DFlash 2, controller", 1.08, 1.09, 2),
        ("Lookup, controller", 1.0, 1.001, 1),
    ],
)
def test_a_27b_round_reads_little_more_than_a_step_with_no_long_sort_and_no_cache_copy(table, case, least, most, waits):
    counted = table[case]
    assert least <= counted["Bytes against the plain step"] <= most
    assert 0 < counted["Longest sort or scan"] <= 4096
    assert counted["Cache copies"] == 0
    assert counted["Matmuls in the target's pass"] == 64 * 4 + 1  # A mixer and an MLP have one in and one out.
    assert 1 <= counted["Host waits"] <= waits


@pytest.mark.compiled
def test_without_lanes_the_count_finds_the_heads_cache_copied(counts, monkeypatch):
    monkeypatch.setattr(AutoregressiveHead, "hand_on", lambda self, _: self.caches)
    table = counts.measure({"one lane": counts.CASES["MTP, depth 3"]}, counted=1, timed=0)
    assert table["one lane"]["Cache copies"] == 4  # They are the keys and the values, at the second and third steps.


def test_steps_that_are_built_ahead_and_abandoned_change_no_draft(checkpoint, monkeypatch):
    engine = mlxspec.load(checkpoint("qwen3_5"), backend="stock", max_tokens=12)
    depths = [1, 3, 2, 4]
    drafts = []

    def stop_early(drafter, propose, budget, sampler):
        depth = depths[len(drafts) % len(depths)]
        draft = propose(Budget(5, stop_rule=lambda seen: (True, len(seen) < depth)), sampler)
        drafts.append(draft_logits(draft))
        return draft

    intercept(engine, stop_early).generate(PROMPT)
    one_at_a_time = np.concatenate(drafts)
    drafts.clear()
    monkeypatch.setattr(engine._core.target.backend, "submits_early", True)
    engine.generate(PROMPT)
    np.testing.assert_array_equal(np.concatenate(drafts), one_at_a_time)
    assert [len(draft) for draft in drafts[:4]] == depths
