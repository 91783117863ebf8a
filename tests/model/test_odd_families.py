"""Families whose code does something that the others' does not."""

import importlib

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_map
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache
from support.oracles import END, PROMPT, linux_only, script, stock_model
from support.tiny import architectures

import mlxspec
from mlxspec._backends import choose
from mlxspec._backends.base import Backend
from mlxspec._model.model import FINAL, Block, Model
from mlxspec._model.tree import Tree
from mlxspec._views import view

COMMON = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "max_position_embeddings": 512}
ODD = {
    # Reads its embedding's weight directly.
    "minicpm": {"dim_model_base": 64, "scale_depth": 1.0, "scale_emb": 1.0, "tie_word_embeddings": True},
    # Masks for one key more than its cache holds.
    "plamo3": {"window_size": 8, "sliding_window_pattern": 2},
    # Attends twice with the same queries.
    "iquestloopcoder": {"loop_window_size": 8},
    # Keeps its output matrix inside its trunk.
    "gpt_neox": {"layer_norm_eps": 1e-5, "rotary_emb_base": 10000, "rotary_pct": 0.5},
}


def random_network(name):
    family = importlib.import_module(f"mlx_lm.models.{name}")
    network = family.Model(family.ModelArgs.from_dict(COMMON | ODD[name] | {"model_type": name}))
    mx.random.seed(1)
    weights = network.parameters()
    network.update(tree_map(lambda x: mx.random.normal(x.shape) * 1.5 / 8 if x.ndim > 1 else x, weights))
    return network


@pytest.mark.parametrize("name", ODD)
def test_speculation_gives_mlx_lms_tokens(checkpoint, name, backend):
    network = random_network(name)
    expected = [token for token, _ in generate_step(mx.array(PROMPT), network, max_tokens=14)]
    assert END not in expected
    engine = mlxspec.load(network, stock_model(checkpoint("llama"))[1], backend=backend, max_tokens=14)
    assert script(engine, PROMPT + expected, (0, 3, 1, 4)).generate(PROMPT).tokens == expected
    if name == "iquestloopcoder":
        assert engine.generate(PROMPT, kv_bits=8, kv_group_size=32, quantized_kv_start=0).tokens == expected

    engine._core.target.tap(FINAL)
    assert engine._core.target.forward(mx.array([1]), engine._core.target.make_cache()).hidden[FINAL].shape == (
        1,
        1,
        64,
    )


@pytest.mark.parametrize("tree", [None, Tree([-1, 0, 0, 2])])
def test_dynamic_rope_turns_draft_tokens_as_single_steps_would_past_the_trained_length(tree):
    settings = {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8}
    network = architectures.build("llama", **settings)
    caches = make_prompt_cache(network)
    network(mx.array([PROMPT[:10]]), cache=caches)
    expected = [network(mx.array([[token]]), cache=caches)[0, 0] for token in (1, 2, 3)]

    model = Model(view(network), architectures.config("llama", **settings), Backend())
    assert model.capabilities.trees
    cache = model.make_cache()
    model.forward(mx.array(PROMPT[:10]), cache)
    tokens, path = ([1, 9, 2, 3], [0, 2, 3]) if tree else ([1, 2, 3, 9], [0, 1, 2])
    logits = model.verify([Block(mx.array(tokens), cache, tree)])[0].logits
    np.testing.assert_allclose(logits[mx.array(path)], expected, atol=1e-3)


@linux_only
def test_on_our_kernels_mamba_2_verifies_and_rolls_back_to_the_last_bit():
    model = Model(view(architectures.build("mamba2", num_hidden_layers=2)), {}, choose("auto"))
    stepped, verified = model.make_cache(), model.make_cache()
    expected = [model.forward(mx.array([token]), stepped).logits[0] for token in PROMPT[:5]]
    found = list(model.forward(mx.array([*PROMPT[:3], 9]), verified, undo=4).logits[:3])
    verified.commit([0, 1, 2])
    found += list(model.forward(mx.array(PROMPT[3:5]), verified, undo=2).logits)
    np.testing.assert_array_equal(found, expected)
