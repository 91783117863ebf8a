"""How far each penalty looks back, and the order in which a model's own sampling applies."""

import json

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.oracles import dense

from mlxspec._checkpoint.generation_config import recommended_sampling
from mlxspec._decode.sampling import Sampler
from mlxspec._model.tree import Tree
from mlxspec._options import Options

SIZE = 60
seeds = st.integers(0, 999)


def repeated(sampler, block, start, tree=None):
    """The tokens that each row penalises."""
    scores = sampler.scores(mx.ones((len(block), SIZE)), mx.array(block), start, tree).logits
    return [set(np.flatnonzero(row < 1)) for row in np.array(scores)]


@given(seeds, st.integers(-1, 40), st.lists(st.integers(0, 80), min_size=1, max_size=6))
def test_the_repetition_penalty_sees_its_window_from_any_row_of_a_tree(seed, size, starts):
    """Ids past the vocabulary stand for an image's rows."""
    random = np.random.default_rng(seed)
    history = random.integers(SIZE + 9, size=90).tolist()
    sampler = Sampler(Options(repetition_penalty=2.0, repetition_context_size=size), SIZE, history)
    tree = Tree([-1, 0, 0, 1, 3, 2])
    for start in starts:
        block = random.integers(SIZE, size=6).tolist()
        texts = [history[:start] + [block[place] for place in tree.path(row)] for row in range(6)]
        expected = [set(text[-size:] if size > 0 else text) & set(range(SIZE)) for text in texts]
        assert repeated(sampler, block, start, tree) == expected


def following(tmp_path, recommended, **given):
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True} | recommended))
    return Options().updated(given).with_recommended(recommended_sampling(tmp_path))


def as_transformers_samples(logits, temperature, top_k, top_p, min_p):
    """Each step renormalises what the last has left."""
    p = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-p)
    p[order[top_k or SIZE :]] = 0
    p /= p.sum()
    p[order[np.cumsum(p[order]) - p[order] >= top_p]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


@given(
    seeds, st.sampled_from([0.6, 1.7]), st.sampled_from([0, 5]), st.sampled_from([1, 0.8]), st.sampled_from([0, 0.2])
)
def test_a_models_own_sampling_has_transformers_order(tmp_path_factory, seed, temperature, top_k, top_p, min_p):
    recommended = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    logits = 2 * np.random.default_rng(seed).normal(size=SIZE)
    sampler = Sampler(following(tmp_path_factory.mktemp("model"), recommended), SIZE, [0])
    scores = dense(sampler.scores(mx.array(logits)[None], mx.array([0]), 0), SIZE)
    np.testing.assert_allclose(mx.softmax(scores[0]), as_transformers_samples(logits, **recommended), atol=1e-5)


def test_values_that_the_user_gives_keep_mlx_lms_order(tmp_path):
    recommended = {"temperature": 0.6, "top_p": 0.95}
    assert following(tmp_path, recommended, temp=0.7).temperature_first
    assert not following(tmp_path, recommended, temp=0.7, top_p=0.9).temperature_first


@pytest.mark.parametrize(
    ("given", "seen"), [({}, 51), ({"repetition_penalty": 1.2}, 20), ({"repetition_context_size": 30}, 30)], ids=str
)
def test_a_models_own_repetition_penalty_covers_the_whole_context(tmp_path, given, seen):
    options = following(tmp_path, {"do_sample": False, "repetition_penalty": 1.1}, **given)
    (penalised,) = repeated(Sampler(options, SIZE, list(range(51))), [50], 50)
    assert len(penalised) == seen
