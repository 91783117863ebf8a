"""Projections that share an input, as one matmul. The oracle is mlx-lm's own network, loaded apart."""

import gc
import json

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from support import macs, tiny
from support.oracles import MLX_BACKEND, PROMPT, script
from support.tiny import architectures

import mlxspec
from mlxspec import _backends
from mlxspec._api import load_core
from mlxspec._backends.metal import MetalBackend
from mlxspec._model import stacking
from mlxspec._model.model import Block, Model
from mlxspec._model.tree import Tree
from mlxspec._model.wiring import FastPath
from mlxspec._views import view


@pytest.fixture(autouse=True)
def on_metal(monkeypatch):
    monkeypatch.setattr(_backends, "choose", lambda name: MetalBackend())


@pytest.fixture
def heights(monkeypatch):
    """The height of each quantized matrix that is multiplied."""
    seen = []
    multiply = mx.quantized_matmul

    def noted(x, weight, *rest, **options):
        seen.append(len(weight))
        return multiply(x, weight, *rest, **options)

    monkeypatch.setattr(mx, "quantized_matmul", noted)
    return seen


def stacked_names(model):
    return [sorted(path.rpartition(".")[2] for path in stack.members) for stack in model._stacks]


@pytest.mark.parametrize(("name", "bits"), [("llama", 4), ("qwen3_5", 4), ("gemma4", None), ("qwen3_5_moe", None)])
def test_chains_trees_and_shared_passes_have_mlx_lms_logits(checkpoint, name, bits):
    folder = checkpoint(name, bits)
    model = load_core(folder, method="none").target
    assert FastPath.STACKED in model.fast_paths and not model.turned_off
    expected = mlx_lm.load(str(folder))[0](mx.array([[1, 2, 3]]))[0]
    chain, tree, *shared = (model.make_cache() for _ in range(4))
    logits = [
        model.forward(mx.array([1, 2, 3]), chain, undo=3).logits,
        model.forward(mx.array([1, 9, 2, 3]), tree, tree=Tree([-1, 0, 0, 2])).logits[mx.array([0, 2, 3])],
        model.verify([Block(mx.array([7, 8]), shared[0]), Block(mx.array([1, 2, 3]), shared[1])])[1].logits,
    ]
    for found in logits:
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_only_a_verify_pass_of_several_rows_is_stacked(checkpoint, heights):
    model = load_core(checkpoint("llama", 4), method="none").target
    layers = len(model.network.layers)

    def multiplied(*blocks, undo):
        heights.clear()
        model.verify([Block(mx.array(tokens), model.make_cache(), undo=undo) for tokens in blocks])
        return len(heights)

    assert multiplied([1, 2], undo=0) == multiplied([1], undo=1) == 7 * layers + 1
    assert multiplied([1, 2], undo=2) == multiplied([1], [2, 3], undo=2) == 4 * layers + 1
    assert all(len(stack.whole.weight) % 128 == 0 for stack in model._stacks)


def test_a_seeded_reply_and_the_caches_key_are_those_of_a_model_that_the_caller_loaded(checkpoint):
    folder = checkpoint("llama", 4)
    ours, theirs = mlxspec.load(folder), mlxspec.load(mlx_lm.load(str(folder)))
    assert ours._core.target._stacks and not theirs._core.target._stacks
    options = {"max_tokens": 12, "temp": 0.2, "seed": 1}
    expected = theirs.generate(PROMPT, method="none", **options).tokens
    drafted = script(ours, PROMPT + expected, pattern=(2, 0, 3)).generate(PROMPT, num_draft_tokens=3, **options)
    assert drafted.accepted and drafted.tokens == expected
    unstacked = Model(view(mlx_lm.load(str(folder))[0]), ours._core.source.config, MetalBackend())
    assert ours._core.target.fingerprint() == unstacked.fingerprint()


def test_stacks_take_no_more_memory_than_the_weights_and_one_group_while_they_are_made(checkpoint, monkeypatch):
    folder = checkpoint("llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=6, head_dim=64)
    group = 2 * 1024 * 256 * 4

    def load():
        gc.collect()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        gc.disable()  # A Mac must not wait for the collector to get half a model's memory back.
        try:
            core = load_core(folder, method="none")
        finally:
            gc.enable()
        return len(core.target._stacks), mx.get_active_memory() - before, mx.get_peak_memory() - before

    stacks, held, peak = load()
    monkeypatch.setattr(MetalBackend, "stacks_projections", False)
    none, usual, usual_peak = load()
    assert (stacks, none) == (12, 0) and usual > 6 * group
    assert held < 1.01 * usual and peak < usual_peak + 1.1 * group


def test_a_projection_of_another_width_is_left_out():
    network = architectures.build("llama", num_hidden_layers=1)
    nn.quantize(network, class_predicate=lambda path, _: path.endswith("_proj") and _bits(path))
    model = Model(view(network), {}, MetalBackend(), owns_weights=True)
    assert stacked_names(model) == [["k_proj", "q_proj"], ["gate_proj", "up_proj"]] and not model.turned_off


def _bits(path):
    return {"group_size": 32, "bits": 8 if path.endswith("v_proj") else 4}


def test_a_projection_with_an_adapter_is_left_out(checkpoint, tmp_path):
    folder = checkpoint("llama", 4)
    adapted, _ = mlx_lm.load(str(folder))
    lora = {"rank": 2, "scale": 2.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
    linear_to_lora_layers(adapted, -1, lora)
    weights = {name: mx.random.normal(x.shape) / 8 for name, x in tree_flatten(adapted.parameters()) if "lora_" in name}
    adapted.load_weights(list(weights.items()), strict=False)
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"num_layers": -1, "lora_parameters": lora}))
    model = load_core(folder, adapter_path=tmp_path, method="none").target
    assert stacked_names(model)[0] == ["k_proj", "v_proj"]
    logits = model.forward(mx.array([1, 2, 3]), model.make_cache(), undo=3).logits
    np.testing.assert_allclose(logits, adapted(mx.array([[1, 2, 3]]))[0], atol=2e-3)


def test_stacks_follow_a_cast_that_is_taken_back(tmp_path, monkeypatch):
    macs.pretend(monkeypatch, tmp_path, "M2 Max")
    folder = tiny.write("llama", tmp_path / "model", dtype="bfloat16")
    core = load_core(folder, method="none", backend=MLX_BACKEND)
    assert core.target.dtype == mx.float16
    core.take_back_cast()
    published = load_core(folder, method="none", backend=MLX_BACKEND).target
    found, expected = (each.forward(mx.array([1, 2]), each.make_cache(), 2).logits for each in (core.target, published))
    assert found.dtype == mx.bfloat16 and mx.array_equal(found, expected)


def test_the_probe_turns_off_stacks_that_are_wrong(monkeypatch, notices):
    gather = stacking.Stack._gather

    def upside_down(stack, names):
        gather(stack, names)
        stack.whole.weight = stack.whole.weight[::-1]

    monkeypatch.setattr(stacking.Stack, "_gather", upside_down)
    model = Model(view(architectures.build("llama", seed=77)), {}, MetalBackend(), owns_weights=True)
    assert model.turned_off == (FastPath.STACKED,) and model.capabilities.trees
    assert "the stacked projections" in notices.text
