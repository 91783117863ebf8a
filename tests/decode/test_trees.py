"""Tree verification, and growing trees."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.gated_delta import gated_delta_ops
from support import tiny
from support.drafting import unroll
from support.oracles import MARGIN, MLX_BACKEND, PROMPT, SETTINGS, assert_follows, intercept, linux_only, plain
from support.tiny import architectures, heads

import mlxspec
from mlxspec._backends import choose
from mlxspec._decode.draft import Budget
from mlxspec._decode.sampling import Sampler
from mlxspec._model import delta_tree
from mlxspec._model import tree as trees
from mlxspec._model.cache import KVQuantization
from mlxspec._model.model import Model
from mlxspec._options import Options
from mlxspec._views import view

BRANCHING = ["llama_sliding", "qwen3_moe", "gemma3", "gemma4", "gpt_oss", "deepseek_v3"]
KV_MARGIN = 0.1  # An 8-bit cache moves a tiny model's logits by less than this.
load = cache(mlxspec.load)


@st.composite
def random_trees(draw):
    size = draw(st.integers(2, 12))
    parents = [-1] + [draw(st.integers(max(0, row - 3), row - 1)) for row in range(1, size)]
    return (
        trees.Tree(parents),
        draw(st.lists(st.integers(0, 247), min_size=size, max_size=size)),
        draw(st.integers(0, size - 1)),
    )


@pytest.mark.parametrize(
    ("name", "kv_bits"),
    [(name, None) for name in BRANCHING] + [(n, 8) for n in ("llama_sliding", "gemma4", "deepseek_v3")],
)
@settings(max_examples=6)
@given(case=random_trees(), length=st.integers(1, len(PROMPT)))
def test_each_node_gets_the_logits_of_its_path_alone_and_commit_keeps_that_path(
    checkpoint, name, kv_bits, case, length
):
    (tree, tokens, last) = case
    for backend in ("stock", "auto"):
        target = load(checkpoint(name), backend=backend, method="none")._core.target
        tolerance = 0 if target.backend.batch_invariant else 0.05 if kv_bits else 1e-3

        def after(block, target=target):
            state = target.make_cache(kv_bits and KVQuantization(kv_bits, 64, 0))
            return state, target.forward(mx.array(PROMPT[:length] + block), state).logits[-1]

        state = after([])[0]
        logits = target.forward(mx.array(tokens), state, tree=tree).logits
        for row in range(len(tokens)):
            np.testing.assert_allclose(logits[row], after([tokens[r] for r in tree.path(row)])[1], atol=tolerance)

        state.commit(tree.path(last))
        alone = after([tokens[row] for row in tree.path(last)])[0]
        assert state.length == alone.length
        for index in range(0 if kv_bits else len(state.layers)):
            for ours, theirs in zip(state.visible(index), alone.visible(index), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=tolerance)
        following = [target.forward(mx.array([1, 2]), cache).logits for cache in (state, alone)]
        np.testing.assert_allclose(*following, atol=tolerance)


@cache
def hybrid(name, backend):
    network = architectures.build(name, **architectures.fewest_layers(name))
    return network, Model(view(network), {}, choose(backend))


@pytest.mark.parametrize(
    ("name", "backend"),
    # The stock back end takes the closed form for scalar gates. Everything else steps from each parent's state.
    [(name, "stock") for name in ("qwen3_5", "olmo_hybrid", "kimi_linear", "nemotron_h", "lfm2")]
    + [pytest.param("qwen3_5", "auto", marks=linux_only)],
)
@settings(max_examples=5)
@given(case=random_trees(), length=st.integers(1, 5))
def test_each_node_on_a_hybrid_gets_stock_logits_and_commit_leaves_the_state_of_its_path(name, backend, case, length):
    tree, tokens, last = case
    network, target = hybrid(name, backend)
    assert target.capabilities.trees

    def alone(row):
        """Stock mlx-lm's logits and caches for the path down to this row."""
        caches = make_prompt_cache(network)
        path = [tokens[above] for above in tree.path(row)]
        return network(mx.array([PROMPT[:length] + path]), cache=caches)[0, length:], caches

    state = target.make_cache()
    target.forward(mx.array(PROMPT[:length]), state)
    logits = target.forward(mx.array(tokens), state, tree=tree).logits
    for leaf in set(range(len(tokens))) - set(tree.parents):
        np.testing.assert_allclose(logits[mx.array(tree.path(leaf))], alone(leaf)[0], atol=2e-3)

    state.commit(tree.path(last))
    for ours, theirs in zip(state.layers, alone(last)[1], strict=True):
        pairs = (ours, theirs.cache) if hasattr(theirs, "cache") else (ours.visible(), theirs.keys_and_values())
        for found, expected in zip(*pairs, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3)


def test_the_closed_form_is_stable_on_a_deep_branch_of_one_repeated_key():
    """With equal keys, full writes and no decay, the powers of the coupling matrix grow like binomial coefficients."""
    nodes = 40
    k = mx.broadcast_to(mx.ones(32) / 32**0.5, (1, nodes, 1, 32))
    v = mx.random.normal((1, nodes, 2, 32))
    beta = mx.ones((1, nodes, 2))
    gates = mx.ones((1, nodes, 2))
    gates[0, 30, 1] = 0
    state = mx.random.normal((1, 2, 32, 32))
    chain = trees.Tree(list(range(-1, nodes - 1)))
    found = delta_tree.outputs(k, k, v, gates, beta, state, chain.ancestry, nodes - 1)
    np.testing.assert_allclose(found, gated_delta_ops(k, k, v, gates, beta, state)[0], atol=1e-4)


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 4))
def test_a_tree_holds_the_likeliest_paths(seed, depth, nodes):
    table = 2 * mx.random.normal((5, 5), key=mx.random.key(seed))  # a bigram drafter
    shares, chances, level = np.array(mx.softmax(table, axis=-1)), {}, {(0,): 1.0}
    for _ in range(depth):
        level = {(*path, t): chance * shares[path[-1], t] for path, chance in level.items() for t in range(5)}
        chances |= level

    draft = unroll([0], Budget(depth, nodes), Sampler(Options(), 5, [0]), table[:1], lambda tokens, _: table[tokens])
    tree, tokens = draft.tree or trees.Tree(list(range(-1, draft.num_draft_tokens))), draft.tokens.tolist()
    grown = [chances[tuple(tokens[r] for r in tree.path(row))] for row in range(1, len(tokens))]
    np.testing.assert_allclose(sorted(grown), sorted(chances.values())[-nodes:], rtol=1e-3)


def seeded_scores(temp, seed, frequency_penalty):
    """A logits processor for mlx-lm, after which its greedy token is the one that this seed samples."""

    def process(tokens, logits):
        counts = np.bincount(tokens[-20:].tolist(), minlength=logits.size)
        key = np.random.SeedSequence(seed, spawn_key=(0, len(tokens))).generate_state(2)
        noise = mx.random.gumbel((logits.size,), key=mx.array(key))
        return logits.astype(mx.float32) - frequency_penalty * mx.array(counts) + temp * noise

    return process


@pytest.mark.parametrize(("backend", "dtype"), SETTINGS)
@pytest.mark.parametrize("name", ["llama", "llama_sliding", "gemma4"])
@pytest.mark.parametrize(
    "options", [{}, {"temp": 0.9, "seed": 3, "frequency_penalty": 0.7}, {"kv_bits": 8, "quantized_kv_start": 25}]
)
@pytest.mark.matrix
def test_trees_give_plain_tokens(checkpoint, name, options, backend, dtype):
    folder = checkpoint(name, dtype=dtype)
    engine = mlxspec.load(
        folder, draft_model=checkpoint(name, bits=3, dtype=dtype), backend=backend, max_tokens=24, **options
    )
    branched = []

    def note(drafter, propose, budget, sampler):
        draft = propose(budget, sampler)
        branched.append(draft.tree is not None)
        return draft

    result = intercept(engine, note).generate(PROMPT, tree_nodes=8)
    assert any(branched) and result.accepted > 0
    if backend == MLX_BACKEND:  # Our CPU kernels draw other noise.
        oracle = plain(folder, count=24, logits_processors=[seeded_scores(**options)] if "seed" in options else [])
        assert_follows(result.tokens, oracle, MARGIN[dtype] + (KV_MARGIN if "kv_bits" in options else 0))
    if mx.default_device() == mx.cpu and (backend != MLX_BACKEND or dtype == "float32"):
        assert result.tokens == engine.generate(PROMPT, method="none").tokens


@pytest.mark.parametrize("name", ["llama", "glm4_moe", "deepseek_v3", "gemma4_assistant", "eagle3_speculators"])
def test_a_drafters_branches_have_the_logits_of_its_chains(checkpoint, tmp_path, monkeypatch, name):
    """Whatever a drafter says after a path of its tree, it says when made to draft that path alone."""
    if name in heads.HEADS:
        engine = mlxspec.load(checkpoint("qwen3", **heads.TARGET), draft_model=heads.write(name, tmp_path))
    else:
        drafter = {"llama": checkpoint("llama_sliding"), "gemma4_assistant": checkpoint(name)}.get(name)
        engine = mlxspec.load(checkpoint(tiny.ASSISTANTS.get(name, name)), draft_model=drafter)

    def first_round(**options):
        engine.generate(PROMPT, num_draft_tokens=3, max_tokens=9, **options)

    seen, scores_after, scores = {}, Sampler.scores_after, Sampler.scores

    def note_branches(self, logits, paths, start):
        if start == len(PROMPT):
            seen.update(zip(map(tuple, paths), np.array(logits), strict=True))
        return scores_after(self, logits, paths, start)

    monkeypatch.setattr(Sampler, "scores_after", note_branches)
    first_round(tree_nodes=40)
    max_depth = [path for path in seen if len(path) == 3]
    assert len(max_depth) > 1
    for path in max_depth:
        chained = []

        def force(drafter, propose, budget, sampler, path=path, chained=chained):
            draft_tokens = iter([*path[1:], 0])
            sampler.draw = lambda *_: mx.array([next(draft_tokens)])
            sampler.scores = lambda logits, *rest: (chained.append(logits[0]), scores(sampler, logits, *rest))[1]
            draft = propose(budget, sampler)
            del sampler.draw, sampler.scores
            mx.eval(chained)  # Only the engine's thread can do that.
            return draft

        methods = list(engine._core.methods)
        intercept(engine, force)
        first_round()
        engine._core.methods = methods
        # A sliding drafter's window is narrower by the rows of other branches, which costs only acceptance.
        if name != "llama":
            np.testing.assert_allclose(chained[2], seen[path], atol=1e-3)
        np.testing.assert_allclose(chained[1], seen[path[:2]], atol=1e-3)


def test_a_draft_model_that_keeps_to_chains_still_offers_alternatives(checkpoint):
    engine = mlxspec.load(checkpoint("llama"), draft_model=checkpoint("qwen3_5"), backend="stock", max_tokens=12)
    result = engine.generate(PROMPT, tree_nodes=30)
    assert result.tokens == plain(checkpoint("llama"), count=12)[0] and result.drafted > 100


def test_what_cannot_make_or_verify_a_tree_says_so(checkpoint, cli):
    cli("generate", "--model", checkpoint("gpt2"), "--tree-nodes", 4, "--method", "suffix").refused("a tree are off")
    cli("generate", "--model", checkpoint("llama"), "--tree-nodes", 4).refused("ngram", "--method suffix")
