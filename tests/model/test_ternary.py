"""Ternary Bonsai 2 in its published layout, against a plain Qwen3.5 that has the same weights unrotated."""

from functools import reduce

import mlx.core as mx
import numpy as np
import pytest
from support import macs, tiny
from support.hub_stand_in import hide_models, serving
from support.oracles import PROMPT, assert_follows, drafts_along, plain
from support.tiny import block_heads
from support.tiny.checkpoint import write_json, write_tokenizer

import mlxspec
from mlxspec._checkpoint.language_model import open_folder

WIDTH = 512  # This is the smallest block of a rotation.
SIZES = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 8, "linear_num_value_heads": 16}
HADAMARD = reduce(np.kron, [np.array([[1.0, 1.0], [1.0, -1.0]])] * 9) / np.sqrt(WIDTH)
SHIFTED_NORMS = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight", "mtp.norm.weight")
BONSAI = "prism-ml/Ternary-Bonsai-2-27B-mlx-2bit"


def packed(weight, random):
    """Returns a layer's tensors in the pack, and the matrix that they stand for."""
    signs = random.choice([-1.0, 1.0], WIDTH)
    codes = random.integers(0, 3, weight.shape, dtype=np.uint32)
    scales = np.full((len(weight), WIDTH // 128), 1.2 * weight.std(), np.float16)
    words = np.bitwise_or.reduce(codes.reshape(len(weight), -1, 16) << np.arange(0, 32, 2, dtype=np.uint32), axis=-1)
    tensors = {"weight": words, "scales": scales, "biases": -scales, "signs": signs.astype(np.float32)}
    return tensors, ((codes - 1.0) * float(scales[0, 0]) @ HADAMARD * signs).astype(np.float32)


def as_mlx_stores(name, tensor):
    if "conv1d" in name:
        return np.ascontiguousarray(tensor.swapaxes(1, 2))
    return tensor + 1 if name.endswith(SHIFTED_NORMS) or "pre_fc_norm" in name else tensor


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("ternary")
    random = np.random.default_rng(0)
    dense = tiny.tensors("qwen3_5", **SIZES)
    pack, head, modules = {}, {}, []
    for name, tensor in dense.items():
        path = name.replace("model.language_model", "model").removesuffix(".weight")
        if name.startswith("mtp."):
            head[name.removeprefix("mtp.")] = mx.array(as_mlx_stores(name, tensor))
        elif tensor.ndim == 2 and "visual" not in name and not path.endswith(("in_proj_a", "in_proj_b")):
            parts, dense[name] = packed(tensor, random)
            pack |= {f"language_model.{path}.{part}": value for part, value in parts.items()}
            modules.append({"path": path, "block": WIDTH, "embedding": "embed" in path, "dtype": "float16"})
        elif "visual" not in name:
            pack[f"language_model.{name.replace('model.language_model', 'model')}"] = as_mlx_stores(name, tensor)
    tiny.write("qwen3_5", root / "dense", edit=lambda _: dense, **SIZES)

    text = tiny.config("qwen3_5", **SIZES)["text_config"]
    write_tokenizer(root / "pack")
    layout = {"schema_version": 2, "tensor_namespace": "mlx-vlm-qwen3_5", "gdn_activation_layout": "grouped"}
    config = {"model_type": "prism_hadamard_qwen35", "base_model_type": "qwen3_5", "text_config": text}
    quantization = {"bits": 2, "group_size": 128, "mode": "affine"}
    write_json(root / "pack/config.json", config | layout | {"quantization": quantization, "modules": modules})
    mx.save_safetensors(str(root / "pack/model.safetensors"), {name: mx.array(x) for name, x in pack.items()})

    (root / "mtp").mkdir()
    write_json(root / "mtp/config.json", {"model_type": "qwen3_5_mtp", "text_config": text})
    mx.save_safetensors(str(root / "mtp/model.safetensors"), head)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_heads, "WIDTH", WIDTH)
        narrow = block_heads.config
        patch.setattr(block_heads, "config", lambda name: narrow(name) | {"hidden_size": WIDTH})
        block_heads.write("dflash2", root / "dflash2")
    return root


@pytest.mark.parametrize(("head", "draft_vocab"), [("mtp", None), ("mtp", 64), ("dflash2", None)])
def test_qwens_heads_draft_for_it_as_they_do_for_the_unrotated_model(models, head, draft_vocab):
    oracle = plain(models / "dense", count=6)
    tokens = [*PROMPT[:5], 200, *oracle[0]]  # With a trimmed vocabulary, that token's row is read by itself.
    engine = mlxspec.load(models / "pack", draft_model=models / head, draft_vocab=draft_vocab)
    result = engine.generate(PROMPT, max_tokens=6, num_draft_tokens=3)
    assert result.method == head and result.drafted
    assert_follows(result.tokens, oracle, margin=0.1)

    ours, _ = drafts_along(engine, tokens)
    theirs, _ = drafts_along(mlxspec.load(models / "dense", draft_model=models / head), tokens)
    first = min(ours)
    scored = np.isfinite(ours[first][0]) & np.isfinite(theirs[first][0])
    assert scored.sum() >= 4 and (scored[200] or head == "dflash2")
    assert np.abs(ours[first][0][scored] - theirs[first][0][scored]).max() < 0.05 * theirs[first][0][scored].std()


def test_its_float32_norms_do_not_widen_the_states(models):
    network = open_folder(models / "pack", "pack").network
    assert network(mx.array([[1]])).dtype == mx.float16


def test_the_head_inside_an_original_is_taken_though_the_norms_differ(models, tmp_path):
    tiny.write("qwen3_5", tmp_path, seed=1, **SIZES)
    assert mlxspec.load(models / "pack", draft_model=tmp_path, method="mtp").generate("a", max_tokens=2).method == "mtp"


def test_its_name_fetches_it_and_only_the_head_of_qwen(models, cli, monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        macs.pretend(monkeypatch, tmp_path, "M4", 12.7e9)
        hub.repos |= {BONSAI: models / "pack", "mlx-community/Qwen3.8-27B-MTP-4bit": models / "mtp"}
        outcome = cli("run", "bonsai-2:27b", "Hi", "-m", 3, "--num-draft-tokens", 2, "--yes", "--json")
        assert outcome.json()["method"] == "mtp" and "warning" not in outcome.err and set(hub.sent) == set(hub.repos)
        assert cli("rm", "ternary-bonsai-2-27b", "-y").status == 0
        assert cli("list", "--json").json()["total_bytes"] == 0


def test_a_mac_of_16_gb_is_planned_it(cli, monkeypatch, tmp_path):
    hide_models(monkeypatch, tmp_path)
    report = cli("plan", "--chip", "M4", "--memory", 16, "--json").json()
    [row] = [row for row in report["models"] if row["name"] == "ternary-bonsai-2-27b"]
    assert report["run"] == "mlxspec run ternary-bonsai-2-27b" and row["fits"] and row["method"] == "mtp"
    # Others measure 8.6 GB in memory with the vision tower, which has 0.92.
    assert row["weights_gb"] == pytest.approx(8.6 - 0.92, rel=0.03)
