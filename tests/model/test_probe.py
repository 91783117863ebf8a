"""The probe at load: changes to mlx-lm end in the right text or a clear error, and healthy models are left alone."""

import inspect
import json
import sys
import textwrap
from functools import cache

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models import base, deepseek_v3, gated_delta, llama, qwen3_5
from mlx_lm.models.cache import KVCache
from support.oracles import END, PROMPT, linux_only, script, stock_model
from support.tiny import architectures

import mlxspec
from mlxspec._backends import choose
from mlxspec._backends.base import Backend
from mlxspec._model import kv, recurrent, verdicts
from mlxspec._model.model import Model
from mlxspec._model.parts import weight_bytes
from mlxspec._model.probe import Probe
from mlxspec._views import view

SHALLOW = {"num_hidden_layers": 2}
LENGTH = 12


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """These tests change code in memory, which a stored verdict could not know of."""
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path / "probes")
    return tmp_path / "probes"


@pytest.fixture
def rewrite(monkeypatch):
    """Edits the source of a class's `__call__`, as a release of mlx-lm might."""

    def edit(kind, old, new, **names):
        module = sys.modules[kind.__module__]
        source = textwrap.dedent(inspect.getsource(kind.__call__))
        assert old in source
        for name, value in names.items():
            monkeypatch.setattr(module, name, value, raising=False)
        defined = {}
        exec(source.replace(old, new), vars(module), defined)
        monkeypatch.setattr(kind, "__call__", defined["__call__"])

    return edit


@pytest.fixture
def load(checkpoint):
    tokenizer = stock_model(checkpoint("llama"))[1]
    return lambda network, backend="stock", **options: mlxspec.load(network, tokenizer, backend=backend, **options)


def stock_tokens(network):
    tokens = [token for token, _ in generate_step(mx.array(PROMPT), network, max_tokens=LENGTH)]
    assert END not in tokens
    return tokens


def assert_drafts_the_stock_text(engine, network):
    expected = stock_tokens(network)
    assert engine.generate(PROMPT, method="none", max_tokens=LENGTH).tokens == expected
    result = script(engine, PROMPT + expected, (0, 3, 1)).generate(PROMPT, max_tokens=LENGTH)
    assert result.tokens == expected and 0 < result.accepted < result.drafted


def test_latent_attention_that_is_called_through_its_module(rewrite, load, notices):
    rewrite(deepseek_v3.DeepseekV3Attention, "= scaled_dot_product", "= base.scaled_dot_product", base=base)
    network = architectures.build("deepseek_v3", **SHALLOW)
    # The name is now an attribute's, and the module still imports it, so only the numbers can tell.
    assert_drafts_the_stock_text(load(network), network)
    assert notices.text.count("Turned off") == 1 and "latent attention" in notices.text


def test_latent_attention_that_is_called_by_another_name(rewrite, load, notices):
    attend = base.scaled_dot_product_attention
    rewrite(deepseek_v3.DeepseekV3Attention, "= scaled_dot_product_attention", "= attend", attend=attend)
    network = architectures.build("deepseek_v3", **SHALLOW)
    assert_drafts_the_stock_text(load(network), network)
    assert notices.text.count("Turned off") == 1 and "latent attention" in notices.text


@linux_only
def test_a_llama_block_that_gains_a_residual_scale(rewrite, load, notices):
    rewrite(llama.TransformerBlock, "out = h + r", "out = h + 0.99 * r")
    network = architectures.build("llama", **SHALLOW)
    assert_drafts_the_stock_text(load(network, "auto"), network)
    assert notices.text.count("Turned off") == 1 and "fused CPU layers" in notices.text


def test_a_llama_that_builds_its_mask_without_asking_the_cache(rewrite, load):
    rewrite(llama.LlamaModel, "create_attention_mask(h, cache[self.fa_idx])", "create_attention_mask(h)")
    network = architectures.build("llama", **SHALLOW)
    engine = load(network)
    with pytest.raises(mlxspec.MlxspecError, match=r"tree_nodes.*logits of a tree are off"):
        engine.generate(PROMPT, method="suffix", tree_nodes=4)
    assert_drafts_the_stock_text(engine, network)


def test_a_delta_rule_that_is_called_through_its_module(rewrite, load, notices):
    rewrite(qwen3_5.GatedDeltaNet, "= gated_delta_update", "= rules.gated_delta_update", rules=gated_delta)
    network = architectures.build("qwen3_5", **SHALLOW)
    engine = load(network)
    assert "costs a further pass" in notices.text and not engine._core.target.capabilities.trees
    assert_drafts_the_stock_text(engine, network)


def test_a_family_that_gets_its_own_kind_of_cache(monkeypatch, load):
    class OwnCache(KVCache):
        pass

    monkeypatch.setattr(llama.Model, "make_cache", lambda model: [OwnCache() for _ in model.layers])
    network = architectures.build("llama", **SHALLOW)
    assert_drafts_the_stock_text(load(network), network)


def test_a_wrong_replay_is_turned_off_even_in_16_bits(monkeypatch, load, notices):
    state_after = recurrent._ConvInput.state_after
    monkeypatch.setattr(recurrent._ConvInput, "state_after", lambda window, rows: state_after(window, rows + 1))
    network = architectures.build("lfm2", **SHALLOW, layer_types=["conv", "full_attention"])
    network.set_dtype(mx.bfloat16)
    capabilities = load(network)._core.target.capabilities
    assert "Turned off the replay" in notices.text and capabilities.rollback and not capabilities.replay


def test_a_model_whose_drafts_would_change_its_text_does_not_draft(rewrite, load, notices):
    rewrite(llama.LlamaModel, "create_attention_mask(h, cache[self.fa_idx])", "None")  # Each row sees the future.
    network = architectures.build("llama", **SHALLOW)
    result = load(network).generate(PROMPT, max_tokens=LENGTH)
    assert (result.method, result.tokens) == ("none", stock_tokens(network))
    assert notices.text.count("Nothing can draft") == 1
    with pytest.raises(mlxspec.MlxspecError, match=r"method must be none.*verify pass"):
        load(network, method="ngram")
    with pytest.raises(mlxspec.MlxspecError, match=r"cannot draft.*verify pass"):
        load(architectures.build("qwen2", **SHALLOW), draft_model=network)


def test_a_model_whose_plain_steps_would_be_wrong_is_refused(monkeypatch, load):
    monkeypatch.setattr(kv.PlainCache, "keys_and_values", lambda cache: (cache.keys, cache.values))
    monkeypatch.setattr(kv.PlainCache, "make_mask", lambda *_, **__: None)
    with pytest.raises(mlxspec.MlxspecError, match=r"cannot run this model as mlx-lm does.*plain step"):
        load(architectures.build("llama", **SHALLOW), method="none")


@cache
def rounded(name, bits):
    network = architectures.build(name, qk_nope_head_dim=32)
    network.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(network, 32, bits)
    return network


class Jittery(Backend):
    """Like Metal, it rounds a row differently when the pass has other rows."""

    def _attend(self, queries, *rest):
        mixed = super()._attend(queries, *rest)
        return mixed * (1 + 2**-7) if queries.shape[2] > 1 else mixed


@pytest.mark.parametrize(("name", "bits"), [("llama", None), ("qwen3_moe", 4), ("qwen3_5_moe", 4), ("deepseek_v3", 4)])
@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=linux_only)])
def test_rounding_and_swapped_experts_cost_no_capability(name, bits, kernels, notices):
    model = Model(view(rounded(name, bits)), {}, choose("auto") if kernels else Jittery())
    assert all(vars(model.capabilities).values()) and "Turned off" not in notices.text


def test_a_position_that_is_off_by_less_than_the_rounding_still_forbids_trees():
    network = architectures.build("gpt2")
    network.model.wpe.weight *= 0.01
    network.set_dtype(mx.bfloat16)
    capabilities = Model(view(network), {}, Jittery()).capabilities
    assert capabilities.rollback and not capabilities.trees


def test_the_probe_holds_no_second_copy_of_the_weights(backend):
    network = view(architectures.build("llama", intermediate_size=2048))
    size = weight_bytes(network)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    Model(network, {}, choose(backend))
    assert mx.get_peak_memory() - before < 0.6 * size


def test_a_verdict_is_stored_and_a_damaged_one_is_a_miss(stored, monkeypatch):
    runs = []
    run = Probe.run
    monkeypatch.setattr(Probe, "run", lambda probe: runs.append(1) or run(probe))

    def probes(seed=0):
        runs.clear()
        capabilities = Model(view(architectures.build("gpt2", seed, n_layer=1)), {}, Backend()).capabilities
        assert capabilities.rollback and "tree" in capabilities.trees.reason
        return bool(runs)

    assert probes() and not probes()
    (file,) = stored.iterdir()
    whole = file.read_text()
    newer = json.dumps(json.loads(whole) | {"version": verdicts.VERSION + 1})
    for damaged in (
        whole[:20].encode(),
        b"\xff\x00",
        b'{"version": 1, "verdict": {"capabilities": {}}}',
        newer.encode(),
    ):
        file.write_bytes(damaged)
        assert probes()
    assert not probes() and probes(seed=1)


def test_a_cache_folder_that_cannot_be_written_is_no_error(stored):
    stored.write_text("This is a file, where a folder should be.")
    assert Model(view(architectures.build("llama", num_hidden_layers=1)), {}, Backend()).capabilities.trees


def test_a_verdict_is_for_all_of_the_weights_and_not_for_a_sample(stored):
    network = architectures.build("llama", num_hidden_layers=1)
    for _ in range(2):
        Model(view(network), {}, Backend())
        network.layers[0].mlp.down_proj.weight *= 0.5
    assert len(list(stored.iterdir())) == 2
