"""Real sizes: networks built from publishers' configs without weights, and a conversion of several gigabytes."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from support import ROOT, tiny
from support.oracles import linux_only

from mlxspec import MlxspecError
from mlxspec._checkpoint.language_model import stock_classes
from mlxspec._drafters.assistant.network import AssistantHead
from mlxspec._drafters.block import config as block_config
from mlxspec._drafters.block import kinds as block_kinds
from mlxspec._drafters.block.network import BlockHead
from mlxspec._drafters.heads import quantize
from mlxspec._drafters.heads.head import parameters
from mlxspec._drafters.mtp.network import FAMILIES, MTPHead
from mlxspec._resolve import catalogue

QWEN_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "head_dim": 256}
QWEN_27B |= {"num_attention_heads": 24, "num_key_value_heads": 4}


def shapes(head):
    return {f"mtp.{name}": list(x.shape) for name, x in parameters(head).items()}


def test_the_27b_head_has_its_published_size():
    found = shapes(MTPHead(FAMILIES["qwen3_5"], tiny.config("qwen3_5", **QWEN_27B)))
    assert found.keys() == {name for name in tiny.tensors("qwen3_5") if name.startswith("mtp.")}
    assert found["mtp.fc.weight"] == [5120, 10240]
    assert found["mtp.layers.0.self_attn.q_proj.weight"] == [12288, 5120]
    assert found["mtp.layers.0.self_attn.o_proj.weight"] == [5120, 6144]


def test_the_27bs_dflash2_head_has_its_published_size_and_reads_a_gigabyte_at_4_bits():
    config = json.loads((ROOT / "benchmarks/qwen-27b-dflash2.json").read_text())
    head = BlockHead(block_config.read("dflash2", config, [], "here"))
    head.set_dtype(mx.bfloat16)
    tensors = parameters(head)
    assert len(tensors) == 81
    assert sum(x.size for x in tensors.values()) == 1_924_404_480
    quantize.quantize(head, 4)
    assert quantize.bytes_read(head) == pytest.approx(1.01e9, rel=0.01)


def full_size_configs(folder):
    """The sizes that mlxspec ships, and any publishers' own files in the folder that `--configs` names."""
    names = tomllib.loads((catalogue.FOLDER / "shapes.toml").read_text()).keys() - {"version"}
    configs = {name: catalogue.config(name) for name in names if re.search(r"3\.8|3\.6-35B|gemma", name)}
    if folder:
        configs |= {path.name: json.loads(path.read_text()) for path in Path(folder).glob("*.json")}
    return configs


def test_full_size_models_and_heads_build_without_allocating(request):
    before = mx.get_active_memory()
    built = 0
    for name, config in sorted(full_size_configs(request.config.getoption("--configs")).items()):
        kind = config.get("model_type")
        if "DSpine" in name:
            with pytest.raises(MlxspecError, match="DSpine"):
                block_kinds.require_supported(config, [], name)
        elif block_kind := block_kinds.kind_of(config, []):
            assert block_kind in name.lower()
            block_kinds.require_known_keys(block_kind, config, None, name)
            head = BlockHead(block_config.read(block_kind, config, [], name))
            assert head.fc.weight.shape[1] == len(head.config.taps) * head.config.hidden_size
        elif kind == "gemma4_assistant":
            head = AssistantHead(config, config["backbone_hidden_size"])
            assert parameters(head)["pre_projection.weight"].shape[1] == 2 * config["backbone_hidden_size"]
        elif kind in (*FAMILIES, "gemma4"):
            network, args = stock_classes(config)
            text = config.get("text_config", config)
            assert network(args.from_dict(config))(mx.array([[1, 2]])).shape == (1, 2, text["vocab_size"])
            if kind in FAMILIES:
                width = text["hidden_size"]
                assert shapes(MTPHead(FAMILIES[kind], config))["mtp.fc.weight"] == [width, 2 * width]
        else:
            continue
        built += 1
    assert built >= 4
    assert mx.get_active_memory() - before < 50e6


PEAK = """
import atexit, pathlib, re
from mlxspec._cli import app
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
app.main()
"""


@pytest.fixture(scope="module")
def four_gigabytes(tmp_path_factory):
    """A Qwen3.5 of 26 layers in as many shards. Layers repeat one another, which makes it quick to write."""
    sizes = {"hidden_size": 2048, "intermediate_size": 12288, "vocab_size": 32768}
    folder = tiny.write("qwen3_5", tmp_path_factory.mktemp("large"), dtype="bfloat16", **sizes)
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    for layer in range(4, 26):
        old, new = (f"language_model.layers.{index}." for index in (layer % 4, layer))
        shard = {name.replace(old, new): x for name, x in tensors.items() if old in name}
        mx.save_safetensors(str(folder / f"model-{layer:05}.safetensors"), shard)
    (folder / "config.json").write_text(json.dumps(tiny.config("qwen3_5", num_hidden_layers=26, **sizes)))
    return folder


@linux_only
@pytest.mark.large
@pytest.mark.parametrize("flags", [["-q"], ["--dtype", "float16"]])
def test_conversion_peaks_below_half_the_checkpoints_size(four_gigabytes, tmp_path, flags):
    size = sum(path.stat().st_size for path in four_gigabytes.glob("*.safetensors"))
    command = ["convert", "--hf-path", four_gigabytes, "--mlx-path", tmp_path / "out", *flags]
    peak = 1024 * int(subprocess.run([sys.executable, "-c", PEAK, *command], capture_output=True, check=True).stdout)
    print(f"{size / 1e9:.2f} GB converted with a peak of {peak / 1e9:.2f} GB")
    assert size > 4e9 and peak < size / 2
    assert len(mlx_lm.load(str(tmp_path / "out"), lazy=True)[0].layers) == 26
    assert (tmp_path / "out/mtp.safetensors").exists()
