"""Conversion, finding heads, and what is wrong with a head."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support import tiny
from support.oracles import PROMPT, assert_drafts_match, drafts_along, plain, reference

import mlxspec
from mlxspec import _machine
from mlxspec._files import staged


def digest(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def raw_head(name="qwen3_5", **options):
    return {key: mx.array(x) for key, x in tiny.tensors(name, **options).items() if key.startswith("mtp.")}


def shifted(head, by=1):
    return {key: x + by if "norm" in key else x for key, x in head.items()}


@pytest.fixture
def headless(checkpoint, tmp_path):
    """What mlx-lm's own conversion leaves of a Qwen3.5 checkpoint."""
    mlx_lm.convert(str(checkpoint("qwen3_5")), str(tmp_path / "headless"))
    return tmp_path / "headless"


@pytest.mark.parametrize("flags", [[], ["--q-bits", 8, "--q-group-size", 32], ["--q-mode", "mxfp4"]])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_5_moe", "gemma4"])
def test_the_weights_equal_mlx_lms_conversion(checkpoint, cli, tmp_path, name, flags):
    source = checkpoint(name, dtype="bfloat16", shards=2)
    assert (
        cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "ours", "-q", "--dtype", "float16", *flags).out
        == ""
    )
    options = {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    mlx_lm.convert(str(source), str(tmp_path / "theirs"), quantize=True, dtype="float16", **options)
    ours, theirs = (dict(tree_flatten(mlx_lm.load(str(tmp_path / x))[0].parameters())) for x in ("ours", "theirs"))
    assert ours.keys() == theirs.keys()
    assert all(ours[key].dtype == theirs[key].dtype and mx.array_equal(ours[key], theirs[key]) for key in ours)


def assert_same_tensors(ours, theirs):
    ours, theirs = (mx.load(str(folder / "model.safetensors")) for folder in (ours, theirs))
    assert ours.keys() == theirs.keys()
    assert all(ours[key].dtype == theirs[key].dtype and mx.array_equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize("recipe", ["mixed_2_6", "mixed_3_4"])
def test_a_mixed_recipe_gives_mlx_lms_weights(checkpoint, cli, tmp_path, recipe):
    source = checkpoint("qwen3_5")
    cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "ours", "-q", "--quant-predicate", recipe)
    mlx_lm.convert(str(source), str(tmp_path / "theirs"), quantize=True, quant_predicate=recipe)
    assert_same_tensors(tmp_path / "ours", tmp_path / "theirs")
    result = mlxspec.load(tmp_path / "ours", backend="stock").generate(PROMPT, max_tokens=4)
    assert (result.method, result.tokens) == ("mtp", plain(tmp_path / "theirs", count=4)[0])


def test_dequantizing_gives_mlx_lms_weights(checkpoint, cli, tmp_path):
    source = checkpoint("qwen3_5_moe", bits=4)
    cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "ours", "-d")
    mlx_lm.convert(str(source), str(tmp_path / "theirs"), dequantize=True)
    assert_same_tensors(tmp_path / "ours", tmp_path / "theirs")
    assert "quantization" not in (tmp_path / "ours/config.json").read_text()


def test_a_dequantized_model_with_latent_attention_drafts_as_the_quantized_one(checkpoint, cli, tmp_path):
    source = checkpoint("deepseek_v3", bits=8)
    cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "out", "--dequantize")
    for file in ("model.safetensors", "mtp.safetensors"):
        assert not [name for name in mx.load(str(tmp_path / "out" / file)) if name.endswith(".scales")]
    tokens = reference("deepseek_v3")["tokens"].tolist()
    ours, expected = (drafts_along(mlxspec.load(f, backend="stock"), tokens)[0][6] for f in (tmp_path / "out", source))
    np.testing.assert_allclose(ours, expected, atol=2e-3)


def test_norms_are_shifted_once_however_often_they_are_converted(cli, tmp_path):
    def zero_norms(tensors):
        return {key: 0 * x if key.startswith("mtp.") and "norm" in key else x for key, x in tensors.items()}

    source = tiny.write("qwen3_5", tmp_path / "0", edit=zero_norms)
    for step in ("1", "2"):
        assert cli("convert", "--hf-path", source, "--mlx-path", tmp_path / step).status == 0
        source = tmp_path / step
        mlxspec.load(source)
        norms = [x for key, x in mx.load(str(source / "mtp.safetensors")).items() if "norm" in key]
        assert len(norms) == 7 and all((x == 1).all() for x in norms)


def test_the_head_is_kept_and_its_loss_is_reported(checkpoint, cli, tmp_path, headless):
    cli("convert", "--hf-path", checkpoint("qwen3_5"), "--mlx-path", tmp_path / "kept")
    assert mx.load(str(tmp_path / "kept/mtp.safetensors")).keys() == raw_head().keys() and len(raw_head()) == 15
    assert_drafts_match(mlxspec.load(tmp_path / "kept"), reference("qwen3_5"))

    outcome = cli("generate", "--model", headless, "-m", 2, "--json")
    assert outcome.json()["method"] == "ngram" and f"mlxspec add-head --model {headless}" in outcome.err
    cli("generate", "--model", headless, "--method", "mtp").refused("no MTP head", "add-head")
    assert "no MTP head" in cli("convert", "--hf-path", headless, "--mlx-path", tmp_path / "again").err


def test_a_quantized_head_drafts_as_its_dequantized_twin_and_needs_its_scales(checkpoint, cli, tmp_path):
    folder = tmp_path / "out"
    cli("convert", "--hf-path", checkpoint("qwen3_5"), "--mlx-path", folder, "--head-bits", 4)
    stored, metadata = mx.load(str(folder / "mtp.safetensors"), return_metadata=True)
    mx.eval(stored)
    assert stored["mtp.fc.weight"].shape == (64, 128 * 4 // 32)

    def round_trip(tensors):
        def rounded(x):
            return np.array(mx.dequantize(*mx.quantize(mx.array(x))))

        return {key: rounded(x) if key.startswith("mtp.") and x.ndim == 2 else x for key, x in tensors.items()}

    tokens = reference("qwen3_5")["tokens"].tolist()
    twin = tiny.write("qwen3_5", tmp_path / "twin", edit=round_trip)
    ours, expected = (drafts_along(mlxspec.load(f, backend="stock"), tokens)[0] for f in (folder, twin))
    np.testing.assert_allclose(np.concatenate(list(ours.values())), np.concatenate(list(expected.values())), atol=2e-3)

    del stored["mtp.fc.scales"]
    mx.save_safetensors(str(folder / "mtp.safetensors"), stored, metadata)
    cli("generate", "--model", folder, "--method", "mtp").refused("mtp.fc.scales", "missing")


@pytest.mark.parametrize(
    ("file", "prefix", "shift"),
    [
        ("mtp.safetensors", "mtp.", 0),  # This is a raw head beside a converted trunk.
        ("mtp.safetensors", "mtp.", 1),
        ("mtp/weights.safetensors", "mtp.", 1),
        ("optiq/mtp.safetensors", "mtp.", 0),
        ("model-mtp.safetensors", "language_model.mtp.", 1),
        ("model-mtp.safetensors", "mtp.", 0),
    ],
)
def test_heads_are_read_where_other_tools_put_them(headless, file, prefix, shift):
    (headless / file).parent.mkdir(exist_ok=True)
    head = {prefix + key.removeprefix("mtp."): x for key, x in shifted(raw_head(), shift).items()}
    mx.save_safetensors(str(headless / file), head)
    assert_drafts_match(mlxspec.load(headless), reference("qwen3_5"))


def test_a_head_in_a_repository_of_its_own_loads_and_converts(headless, cli, tmp_path):
    own = tmp_path / "own"
    own.mkdir()
    config = {"model_type": "qwen3_5_mtp", "block_size": 3, "text_config": tiny.config("qwen3_5")["text_config"]}
    (own / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(own / "model.safetensors"), {key[4:]: x for key, x in shifted(raw_head()).items()})
    assert_drafts_match(mlxspec.load(headless, draft_model=own), reference("qwen3_5"))
    assert cli("convert", "--hf-path", own, "--mlx-path", tmp_path / "small", "-q").status == 0
    assert cli("generate", "--model", headless, "-md", tmp_path / "small", "-m", 4, "--json").json()["method"] == "mtp"
    cli("generate", "--model", own).refused("is a draft head", "--draft-model")


Q_NORM = "mtp.layers.0.self_attn.q_norm.weight"
UP = "mtp.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda head: {key: x for key, x in head.items() if key != UP}, [UP, "missing"]),
        (lambda head: head | {UP: head[UP][:-1]}, [UP, "has shape"]),
        (lambda head: head | {"mtp.layers.1.extra.weight": head[UP]}, ["mtp.layers.1.extra.weight", "no place"]),
        (lambda head: shifted(raw_head(hidden_size=128)), ["mtp.pre_fc_norm_embedding.weight", "another model"]),
        (shifted, ["mtp.pre_fc_norm_embedding.weight", "twice"]),
        (lambda head: head | {Q_NORM: head[Q_NORM] - 1}, [Q_NORM, "never shifted"]),
        # As mlx-lm's own rule would leave it: only the norms inside the layer are shifted.
        (lambda head: {k: x if "layers" in k else raw_head()[k] for k, x in head.items()}, ["pre_fc_norm", "never"]),
    ],
)
def test_a_bad_head_is_named_by_tensor_and_blocks_only_its_own_method(headless, cli, damage, words):
    mx.save_safetensors(str(headless / "mtp.safetensors"), damage(shifted(raw_head())))
    cli("generate", "--model", headless, "--method", "mtp").refused(*words)
    outcome = cli("generate", "--model", headless, "-m", 2, "--backend", "stock", "--json")
    assert outcome.json()["method"] == "ngram" and all(word in outcome.err for word in words)


def test_a_side_file_that_is_cut_short_does_not_block_its_model(headless, cli):
    (headless / "mtp.safetensors").write_bytes(b"half")
    outcome = cli("generate", "--model", headless, "-m", 2, "--backend", "stock")
    assert outcome.status == 0 and "mtp.safetensors is damaged" in outcome.err
    assert cli("check", "--model", headless, "--backend", "stock").status == 1


def test_a_packed_head_is_left_out_of_an_awq_model_and_add_head_replaces_it(checkpoint, cli, tmp_path):
    def pack(tensors):
        for name in [name for name in tensors if name.endswith("mlp.up_proj.weight")]:
            rows, columns = tensors.pop(name).shape
            stem = name.removesuffix("weight")
            tensors[stem + "qweight"] = np.random.default_rng(0).integers(2**31, size=(columns, rows // 8), dtype="i4")
            tensors[stem + "scales"] = np.full((columns // 32, rows), 0.02)
        return tensors

    folder = tiny.write("qwen3_5", tmp_path / "awq", edit=pack)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 32}
    (folder / "config.json").write_text(json.dumps(config))
    assert mlxspec.load(folder, backend="stock").generate(PROMPT, max_tokens=4).tokens == plain(folder, count=4)[0]
    outcome = cli("convert", "--hf-path", folder, "--mlx-path", tmp_path / "out")
    assert outcome.status == 0 and "head is left out" in outcome.err and "packed by AWQ" in outcome.err
    assert cli("add-head", "--model", folder, "--hf-path", checkpoint("qwen3_5")).status == 0
    assert mlxspec.load(folder, backend="stock").generate(PROMPT, max_tokens=2).method == "mtp"


def test_norm_means_of_real_heads_are_told_apart(headless):
    """The means are those reported for Qwen's 35B-A3B head, whose query and key norms look shifted when raw."""
    means = {"embedding": -0.727, "hidden": -0.506, "input_": -0.095, "post_": 0.869, "q_n": 0.767, "k_n": 0.742}
    head = raw_head()
    for key in (key for key in head if "norm" in key):
        head[key] = mx.full(head[key].shape, next((mean for part, mean in means.items() if part in key), 1.925))

    def drafts(tensors):
        mx.save_safetensors(str(headless / "mtp.safetensors"), tensors)
        return drafts_along(mlxspec.load(headless, method="mtp"), reference("qwen3_5")["tokens"].tolist())[0][6]

    np.testing.assert_allclose(drafts(head), drafts(shifted(head)), atol=1e-4)
    with pytest.raises(mlxspec.MlxspecError, match="twice"):
        drafts(shifted(head, 2))
    with pytest.raises(mlxspec.MlxspecError, match=r"q_norm\.weight was never shifted"):
        drafts({key: x + 1 if "norm" in key and x.mean() < 0.5 else x for key, x in head.items()})


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3_next", "mtp.layers.0.mlp.experts.2.up_proj.weight"),
        ("mimo", "model.mtp_layers.0.token_layernorm.weight"),
        ("mimo", "model.mtp_layers.0.self_attn.k_proj.bias"),
        ("glm4_moe", "model.layers.{}.eh_proj.weight"),
        ("deepseek_v3", "model.layers.{}.self_attn.kv_b_proj.weight"),
    ],
)
def test_a_missing_tensor_is_named_as_its_publisher_names_it(cli, tmp_path, name, tensor):
    tensor = tensor.format(tiny.config(name)["num_hidden_layers"])
    folder = tiny.write(name, tmp_path / "in", edit=lambda tensors: (tensors.pop(tensor), tensors)[1])
    command = ["convert", "--hf-path", folder, "--mlx-path", tmp_path / "out"]
    cli(*command, "--head-bits", 16).refused(tensor, "missing")
    assert os.listdir(tmp_path) == ["in"]
    outcome = cli(*command)
    assert outcome.status == 0 and "head is left out" in outcome.err and tensor in outcome.err
    assert not (tmp_path / "out/mtp.safetensors").exists()


def test_a_head_of_the_right_shape_for_another_model_is_refused(checkpoint, cli):
    other = checkpoint("qwen3_5", bits=4, seed=1) / "mtp.safetensors"
    cli("generate", "--model", checkpoint("qwen3_5"), "-md", other).refused("another model", "model.norm.weight")
    whole = ["-md", checkpoint("qwen3_5", seed=1), "--method", "mtp"]
    cli("generate", "--model", checkpoint("qwen3_5"), *whole).refused("another model")
    cli("generate", "--model", checkpoint("llama"), "-md", other).refused("llama models have none")


def test_an_assistant_for_another_model_is_refused(checkpoint, cli):
    drafter = checkpoint("gemma4_assistant")
    wider = checkpoint("gemma4", hidden_size=128)
    cli("generate", "--model", wider, "-md", drafter).refused("pre_projection.weight", "another model")
    cli("generate", "--model", checkpoint("llama"), "-md", drafter).refused("assistant for Gemma 4")


def test_an_fp8_source_converts_as_its_dequantized_twin(cli, tmp_path):
    exact = {}
    folder = tiny.write("deepseek_v3", tmp_path / "fp8", dtype="bfloat16")
    tensors = dict(mx.load(str(folder / "model.safetensors")))
    for key in [key for key, x in tensors.items() if "_proj" in key and "eh_proj" not in key]:
        rows, columns = tensors[key].shape
        scale = 2.0 ** -(6 + np.add.outer(np.arange(-(-rows // 128)), np.arange(-(-columns // 128))))
        spread = mx.array(np.kron(scale, np.ones((128, 128)))[:rows, :columns])
        tensors[key] = mx.to_fp8(tensors[key] / spread)
        tensors[f"{key}_scale_inv"] = mx.array(scale)
        exact[key] = np.array(mx.from_fp8(tensors[key], mx.float32) * spread)
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.write("deepseek_v3", tmp_path / "floats", dtype="bfloat16", edit=lambda tensors: tensors | exact)

    for name in ("fp8", "floats"):
        assert cli("convert", "--hf-path", tmp_path / name, "--mlx-path", tmp_path / f"{name}-q", "-q").status == 0
    for file in ("model.safetensors", "mtp.safetensors"):
        ours, expected = (mx.load(str(tmp_path / name / file)) for name in ("fp8-q", "floats-q"))
        assert ours.keys() == expected.keys() and all(mx.array_equal(ours[key], expected[key]) for key in ours)


@pytest.mark.parametrize("name", ["llama", "gpt2", "deepseek_v3", "mimo"])
def test_a_conversion_that_loses_nothing_reports_nothing(checkpoint, cli, tmp_path, name):
    outcome = cli("convert", "--hf-path", checkpoint(name), "--mlx-path", tmp_path / "out")
    assert outcome.err.startswith("note: Wrote") and len(outcome.err.splitlines()) == 2


def test_convert_names_the_tensors_and_files_that_it_leaves_out(cli, tmp_path):
    tower = {"model.audio_tower.layers.0.weight": np.zeros((1000, 500))}
    folder = tiny.write("gemma4", tmp_path / "in", edit=lambda tensors: tensors | tower)
    kept = ["additional_chat_templates/tools.jinja", "LICENSE", "tokenizer.jsonl"]
    for name in [*kept, "adapters/adapters.safetensors", "notes.pdf", ".git/HEAD"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    outcome = cli("convert", "--hf-path", folder, "--mlx-path", tmp_path / "out")
    assert ", audio_tower (2.0 MB)." in outcome.err and ": adapters, notes.pdf." in outcome.err
    assert [(tmp_path / "out" / name).read_text() for name in kept] == kept


def test_convert_never_overwrites(checkpoint, cli, tmp_path):
    (tmp_path / "keep.txt").write_text("mine")
    cli("convert", "--hf-path", checkpoint("llama"), "--mlx-path", tmp_path).refused("already exists")
    assert os.listdir(tmp_path) == ["keep.txt"]
    with staged(tmp_path / "busy") as stage:
        cli("convert", "--hf-path", checkpoint("llama"), "--mlx-path", tmp_path / "busy").refused("Another run")
        stage.mkdir()


def test_convert_checks_disk_space_and_its_flags(checkpoint, cli, tmp_path, monkeypatch):
    command = ["convert", "--hf-path", checkpoint("llama"), "--mlx-path", tmp_path / "out"]
    cli(*command, "-q", "--q-bits", 7).refused("--q-bits", "7")
    cli(*command, "--q-bits", 8).refused("with -q")
    cli(*command, "--head-bits", 1).refused("--head-bits")
    cli(*command, "--head-bits", 8).refused("there is no head")
    cli("convert", "--hf-path", checkpoint("qwen3_5", bits=4), *command[3:], "--head-bits", 8).refused("already")
    cli(*command, "-q", "-d").refused("opposites")
    cli(*command, "--quant-predicate", "mixed_2_6").refused("needs -q")
    cli(*command, "-q", "--quant-predicate", "mixed").refused("mixed_4_6")
    cli("convert", "--model", checkpoint("gpt2"), *command[3:], "-q", "--quant-predicate", "mixed_2_6").refused("fit")
    cli(*command, "--upload-repo", "me/model").refused("hf upload me/model")
    cli(*command, "--dtype", "int8").refused("--dtype")
    cli("convert", "--hf-path", checkpoint("llama", bits=4), *command[3:], "-q").refused("so already")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    cli(*command).refused("disk space")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("chip", "advised"), [("Apple M2 Max", True), ("Apple M1", True), ("Apple M4 Pro", False)])
def test_float16_is_recommended_on_m1_and_m2(checkpoint, cli, tmp_path, monkeypatch, chip, advised):
    monkeypatch.setattr(_machine, "chip", lambda: chip)
    outcome = cli("convert", "--hf-path", checkpoint("llama", dtype="bfloat16"), "--mlx-path", tmp_path / "out")
    assert ("--dtype float16" in outcome.err) == advised


STALLED = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIGINT ignored.
import sys, time
from mlxspec._cli import app
from mlxspec._drafters.mtp import files as mtp_files
mtp_files.save = lambda path, *_: (path.write_bytes(b"half"), print("writing", flush=True), time.sleep(60))
app.main()
"""


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM, signal.SIGKILL]
)
def test_an_interrupted_conversion_leaves_nothing_half_written(checkpoint, cli, tmp_path, number):
    source = checkpoint("qwen3_5")
    before = digest(source)
    command = ["convert", "--hf-path", source, "--mlx-path", tmp_path / "out"]
    with subprocess.Popen(
        [sys.executable, "-c", STALLED, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as job:
        assert job.stdout.readline() == b"writing\n"
        time.sleep(0.05)
        job.send_signal(number)
        assert b"Traceback" not in job.communicate()[1] and job.returncode != 0
    assert digest(source) == before
    assert os.listdir(tmp_path) == ([".out.partial"] if number == signal.SIGKILL else [])
    assert cli(*command).status == 0 and os.listdir(tmp_path) == ["out"]
    assert plain(tmp_path / "out", PROMPT)[0] == plain(source, PROMPT)[0]


def test_add_head_killed_while_it_writes_leaves_a_model_that_loads_and_can_be_run_again(checkpoint, cli, tmp_path):
    folder = tmp_path / "converted"
    assert cli("convert", "--hf-path", checkpoint("qwen3_5"), "--mlx-path", folder).status == 0
    (folder / "mtp.safetensors").unlink()
    before = set(os.listdir(folder))
    command = ["add-head", "--model", folder, "--hf-path", checkpoint("qwen3_5")]
    with subprocess.Popen([sys.executable, "-c", STALLED, *command], stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"writing\n"
        job.kill()
    assert [path.read_bytes() for path in folder.rglob("mtp.safetensors")] == [b"half"]

    outcome = cli("generate", "--model", folder, "-m", 1, "--backend", "stock")
    assert outcome.status == 0 and "has no MTP head" in outcome.err
    assert cli(*command).status == 0
    assert set(os.listdir(folder)) == before | {"mtp.safetensors"}
    assert_drafts_match(mlxspec.load(folder, backend="stock"), reference("qwen3_5"))


def test_a_newer_format_is_refused(checkpoint, cli, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5", bits=4), tmp_path / "newer")
    mx.save_safetensors(str(folder / "mtp.safetensors"), raw_head(), {"mlxspec_format": "2"})
    cli("generate", "--model", folder, "--method", "mtp").refused("newer mlxspec")
