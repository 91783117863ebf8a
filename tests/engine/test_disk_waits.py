"""MLX reads files on the CPU. A Mac's GPU waits for any read that is submitted with the operation that it feeds."""

import io
import json
import re

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from support.oracles import MLX_BACKEND, PROMPT
from support.tiny import heads

import mlxspec


@pytest.fixture
def waits(monkeypatch):
    """For each evaluation that both reads and computes, the names of its operations."""
    found = []

    def watching(evaluate):
        def watched(*trees):
            graph = io.StringIO()
            mx.export_to_dot(graph, [x for _, x in tree_flatten(trees) if isinstance(x, mx.array)])
            operations = re.findall(r'\[label ="(\w+)"', graph.getvalue())
            if {"Load"} < set(operations):
                found.append(operations)
            evaluate(*trees)

        return watched

    monkeypatch.setattr(mx, "eval", watching(mx.eval))
    monkeypatch.setattr(mx, "async_eval", watching(mx.async_eval))
    return found


def reply(model, **settings):
    return mlxspec.load(model, backend=MLX_BACKEND, **settings).generate(PROMPT, max_tokens=4, num_draft_tokens=2)


def test_a_cast_target_and_its_head_are_read_first(checkpoint, waits):
    folder = checkpoint("qwen3_5", bits=4, dtype="bfloat16")
    waits.clear()
    assert reply(folder, dtype="float16").method == "mtp"
    assert waits == []


def test_an_adapter_is_read_first(checkpoint, tmp_path, waits):
    folder = checkpoint("llama", dtype="bfloat16")
    model, _ = mlx_lm.load(str(folder))
    settings = {"num_layers": 2, "lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.0}}
    linear_to_lora_layers(model, 2, settings["lora_parameters"])
    lora = {name: x.astype(mx.bfloat16) for name, x in tree_flatten(model.parameters()) if "lora_" in name}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), lora)
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    waits.clear()
    reply(folder, adapter_path=tmp_path, dtype="float16")
    assert waits == []


@pytest.mark.parametrize("head_bits", [None, 16])
@pytest.mark.parametrize("kind", ["eagle3_speculators", "dflash"])
def test_a_published_head_is_read_before_it_is_quantized_or_cast(checkpoint, tmp_path, waits, kind, head_bits):
    head = heads.write(kind, tmp_path, dtype="float16")
    assert reply(checkpoint("qwen3", dtype="bfloat16", **heads.TARGET), draft_model=head, head_bits=head_bits).drafted
    assert waits == []


def test_a_tensor_that_mlx_lm_rearranges_waits_for_no_other(checkpoint, waits):
    reply(checkpoint("qwen3_5"), method="none")
    assert waits and all(operations.count("Load") == 1 for operations in waits)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_convert_reads_each_tensor_before_it_casts_or_quantizes(checkpoint, cli, tmp_path, waits, name):
    """What rearranges a published layout may go with the read, since that runs on the CPU."""
    source = checkpoint(name, dtype="bfloat16")
    assert cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "out", "-q", "--dtype", "float16").status == 0
    assert not any("Quantize" in operations for operations in waits)
    assert name != "llama" or waits == []
