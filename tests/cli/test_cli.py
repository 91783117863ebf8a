"""`generate` as users meet it."""

import io
import json
import os
import re
import shutil
import subprocess
import sys

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.tuner.utils import linear_to_lora_layers
from support.oracles import PROMPT, plain

import mlxspec
from mlxspec import _machine
from mlxspec._engine.runner import READ_AHEAD

RAW = ["-p", bytes(PROMPT).decode(), "--ignore-chat-template"]
KEYS = "text tokens finish_reason method prompt_tokens prompt_tps generation_tps rounds drafted accepted peak_memory"


@pytest.fixture
def broken(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("llama", shards=2), tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def type_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))


def test_text_goes_to_standard_output_and_figures_to_standard_error(checkpoint, cli):
    folder = checkpoint("llama")
    command = ["generate", "--model", folder, "-md", folder, *RAW, "-m", 20, "--num-draft-tokens", 3]
    result, shown, coloured = cli(*command, "--json").json(), cli(*command), cli(*command, "--color")
    assert set(KEYS.split()) <= result.keys() and result["tokens"] == plain(folder, count=20)[0]
    assert shown.out == result["text"] + "\n" == re.sub(r"\x1b\[(32|0)m", "", coloured.out) != coloured.out
    assert re.search(r"tokens/s, 3\.80 tokens/round, draft-model acceptance 100%", shown.err)
    assert "ngram drafted nothing" in cli("generate", "--model", folder, *RAW, "-m", 1).err
    assert "100% of the target's" in shown.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_prompt_on_standard_input(checkpoint, cli, monkeypatch, encoding):
    type_in(monkeypatch, "café\\n".encode(encoding))
    result = cli("generate", "--model", checkpoint("llama"), "-p", "-", RAW[2], "-m", 5, "--json").json()
    assert result["tokens"] == plain(checkpoint("llama"), list("café\\n".encode()), 5)[0]


def test_an_empty_standard_input_is_refused(checkpoint, cli, monkeypatch):
    type_in(monkeypatch, b"")
    cli("generate", "--model", checkpoint("llama"), "-p", "-").refused("empty")


def test_flags_mean_what_they_do_in_mlx_lm(checkpoint, cli):
    folder = checkpoint("llama")
    expected, _ = plain(folder)
    command = ["generate", "--model", folder, "--json"]
    assert (
        cli(*command, *RAW, "--extra-eos-token", "<|endoftext|>", expected[2], "-m", -1).json()["tokens"]
        == expected[:2]
    )
    assert cli(*command, "-p", "a\\nb", RAW[2], "-m", 1).json()["prompt_tokens"] == 3
    templated = cli(*command, "-p", "a", "-m", 1, "--chat-template-config", '{"add_generation_prompt": false}')
    assert templated.json()["prompt_tokens"] == len("<user\na>\n")


def test_an_adapter(checkpoint, cli, tmp_path, backend):
    model, _ = mlx_lm.load(str(checkpoint("llama")))
    settings = {"num_layers": 2, "lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.0}}
    linear_to_lora_layers(model, 2, settings["lora_parameters"])
    lora = {name: x for name, x in tree_flatten(model.parameters()) if "lora_" in name}
    lora = {name: 0.1 * mx.random.normal(x.shape, key=mx.random.key(i)) for i, (name, x) in enumerate(lora.items())}
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), lora)
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    tuned, _ = mlx_lm.load(str(checkpoint("llama")), adapter_path=str(tmp_path))
    expected = [token for token, _ in generate_step(mx.array(PROMPT), tuned, max_tokens=8)]
    command = ["generate", "--model", checkpoint("llama"), *RAW, "-m", 8, "--backend", backend, "--json"]
    assert cli(*command, "--adapter-path", tmp_path).json()["tokens"] == expected != cli(*command).json()["tokens"]
    cli(*command, "--adapter-path", tmp_path / "absent").refused("--adapter-path")


@pytest.mark.parametrize(
    "flags",
    [
        ["--temp", -1],
        ["--temp", "nan"],
        ["--top-p", 1.5],
        ["--top-k", -2],
        ["--min-p", 2],
        ["--seed", -2],
        ["--max-tokens", 0],
        ["--num-draft-tokens", 65],
        ["--kv-bits", 7],
        ["--kv-group-size", 128, "--kv-bits", 4],
        ["--prefill-step-size", 0],
        ["--repetition-penalty", -1],
        ["--method", "psychic"],
        ["--method", "draft-model"],
        ["--backend", "cuda"],
        ["--stop", ""],
        ["--extra-eos-token", "two words"],
        ["--chat-template-config", "{"],
        ["--chat-template-config", "[]"],
    ],
)
def test_an_out_of_range_flag_is_named(checkpoint, cli, flags):
    cli("generate", "--model", checkpoint("llama"), *flags).refused(flags[0])


def test_the_python_api_refuses_unknown_options(checkpoint):
    engine = mlxspec.load(checkpoint("llama"))
    with pytest.raises(mlxspec.MlxspecError, match="Did you mean 'max_tokens'"):
        engine.generate("a", max_token=1)
    with pytest.raises(mlxspec.MlxspecError, match="'mtp', and this engine was not loaded for it"):
        engine.generate("a", method="mtp")


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, ["no folder"]),
        (lambda f: (f / SHARD).unlink(), [SHARD, "missing"]),
        (lambda f: os.truncate(f / SHARD, 20_000), [SHARD, "incomplete"]),
        (lambda f: os.truncate(f / SHARD, 0), [SHARD, "incomplete"]),
        (lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1"), ["git lfs pull"]),
        (lambda f: (f / "config.json").unlink(), ["no config.json"]),
        (lambda f: (f / "config.json").write_text('{"model_type": '), ["config.json", "Fix the file"]),
        (lambda f: (f / "config.json").write_text("[]"), ["JSON object"]),
        (lambda f: (f / "config.json").write_text("{}"), ["no model_type"]),
        (lambda f: (f / "config.json").write_text('{"model_type": "llama"}'), ["hidden_size"]),
        (lambda f: edit_json(f / "config.json", model_type="whisper"), ["'whisper'"]),
        (lambda f: edit_json(f / "config.json", hidden_size=128), ["does not fit its weights"]),
        (lambda f: edit_json(f / "config.json", hidden_size="wide"), ["config.json"]),
        (lambda f: edit_json(f / "config.json", max_position_embeddings=16), ["context holds 16", "Shorten"]),
        (lambda f: (f / "tokenizer.json").unlink(), ["no tokenizer"]),
        (lambda f: (f / "tokenizer.json").write_text("{"), ["tokenizer"]),
    ],
)
def test_a_broken_model_gets_one_message(broken, cli, damage, words):
    damage(broken)
    cli("generate", "--model", broken).refused(*words)


def test_gguf_is_recognised(cli, tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(20))
    for name in (tmp_path, tmp_path / "model.gguf", "absent.gguf"):
        cli("generate", "--model", name).refused("GGUF", "safetensors")


def test_a_checkpoints_code_runs_only_when_asked(broken, cli):
    (broken / "own.py").write_text(f"open({str(broken / 'ran')!r}, 'w').close()\nfrom mlx_lm.models.llama import *\n")
    edit_json(broken / "config.json", model_file="own.py")
    cli("generate", "--model", broken).refused("--trust-remote-code")
    assert not (broken / "ran").exists()
    assert cli("generate", "--model", broken, "--trust-remote-code", "-m", 1).status == 0 and (broken / "ran").exists()


def test_a_mismatched_drafter_is_refused_by_token(checkpoint, broken, cli):
    tokenizer = json.loads((broken / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (broken / "tokenizer.json").write_text(json.dumps(tokenizer))
    cli("generate", "--model", checkpoint("llama"), "-md", broken).refused("token 97 is 'a'", "'b' for the drafter")
    cli("generate", "--model", broken, "-md", broken, "--method", "mtp").refused("draft-model")


def test_a_model_too_large_for_memory(checkpoint, cli, monkeypatch):
    monkeypatch.setattr(_machine, "memory", lambda: 100_000)
    cli("generate", "--model", checkpoint("llama")).refused("of memory", "convert -q")


def test_memory_is_wired_on_metal_for_as_long_as_any_reply_runs(checkpoint, monkeypatch):
    engine, limits = mlxspec.load(checkpoint("llama"), max_tokens=3), [5]
    monkeypatch.setattr(_machine, "gpu_memory", lambda: 2**34)
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: (limits.append(limit), limits[-2])[1])
    first = engine.stream(PROMPT, max_tokens=4 * READ_AHEAD, logit_bias={7: 100})
    next(first)
    engine.generate(PROMPT)
    assert limits == [5, 2**34]
    first.close()
    engine.close()  # This waits for the engine's thread.
    assert limits == [5, 2**34, 5]


def test_a_closed_pipe_is_not_an_error_message(checkpoint):
    command = [sys.executable, "-m", "mlxspec", "generate", "--model", checkpoint("llama"), *RAW, "-m", "30"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.close()
        assert job.stderr.read() == b""


def test_every_command_takes_the_model_as_run_does(checkpoint, cli, tmp_path):
    folder = checkpoint("llama")
    assert cli("generate", "-m", 2, folder).out == cli("generate", "-m", 2, "--model", folder).out != ""
    cli("generate", folder, "Hello").refused("one model", "'Hello'")
    cli("chat", folder, "--model", folder).refused("one model")
    for command in ("serve", "plan", "chat", "convert", "add-head", "check", "bench", "train"):
        cli(command, tmp_path / "absent", *["--port", 0] * (command == "serve")).refused("absent")
    cli("show", folder).refused("mlxspec plan")


def test_run_shows_its_common_flags_first_and_cuts_none(cli):
    first, _, rest = cli("run", "--help").out.partition("Models")
    assert all(flag in first for flag in ("--resume", "--system-prompt", "--temp", "--max-tokens", "--image"))
    assert first.count("\n│ --") <= 12 and "--kv-bits" in rest and "…" not in first + rest


def test_help_does_not_load_the_engine():
    probe = "import sys; from mlxspec._cli import app; print('mlx_lm' in sys.modules, 'mlx.core' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout == "False False\n"
