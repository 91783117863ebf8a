"""Every flag of mlx-lm's commands works, or is refused with a remedy. mlx-lm's own commands are the oracle."""

import argparse
import importlib
import itertools
import json
import os
import shutil
import sys

import pytest
import typer
from support import tiny
from support.oracles import MLX_BACKEND
from support.tiny import architectures

from mlxspec._cli.commands import application, in_our_spelling
from mlxspec._cli.serve import _size
from mlxspec._decode.round import Round

COMMANDS = {"generate": "generate", "chat": "chat", "server": "serve", "convert": "convert"}
REFUSED = [
    ("generate", ["--max-kv-size", 0], "--kv-bits"),
    ("generate", ["--quantize-activations"], "Leave it out"),
    ("generate", ["-qa"], "Leave it out"),
    ("chat", ["--max-kv-size", 512], "--max-context"),
    ("chat", ["--pipeline"], "tensor parallelism"),
    ("serve", ["--pipeline"], "tensor parallelism"),
    ("convert", ["--upload-repo", "me/model", "--hf-path", "a"], "hf upload"),
]
OTHER_CACHES = [
    "llama4",
    "mamba",
    "falcon_h1",
    "deepseek_v3",
    "deepseek_v32",
    "lfm2",
    "nemotron_h",
    "gemma4",
    "gpt_oss",
]
DOCUMENT = "six ten, six ten, six or nine, "


class ParserFound(Exception):
    pass


@pytest.fixture
def mlx_lm(monkeypatch, capsys):
    """Runs one of mlx-lm's commands in this process, and returns its output."""

    def run(command, *arguments):
        monkeypatch.setattr(sys, "argv", [command, *map(str, arguments)])
        capsys.readouterr()
        importlib.import_module(f"mlx_lm.{command}").main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def stored(mlx_lm, tmp_path):
    def store(folder, *flags):
        path = tmp_path / "prompt.safetensors"
        mlx_lm("cache_prompt", "--model", folder, "--prompt", DOCUMENT, "--prompt-cache-file", path, *flags)
        return path

    return store


@pytest.fixture
def same_reply(cli, mlx_lm):
    def check(*flags):
        flags = [*flags, "-p", "six ten, six", "-m", 12, "--verbose", "False"]
        outcome = cli("generate", *flags, "--backend", MLX_BACKEND)
        assert outcome.out == mlx_lm("generate", *flags) != "\n", outcome.err
        return outcome

    return check


@pytest.fixture
def base_model(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "base")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("theirs", COMMANDS)
def test_every_flag_is_known_and_a_hidden_one_is_refused(mlx_lm, monkeypatch, theirs):
    def give_up(parser):
        raise ParserFound(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", give_up)
    with pytest.raises(ParserFound) as found:
        mlx_lm(theirs)
    actions = [action for action in found.value.args[0]._actions if action.dest != "help"]
    name = COMMANDS[theirs]
    command = typer.main.get_command(application(name)).commands[name]
    ours = {flag: option for option in command.params for flag in option.opts}
    refused = {flags[0] for command, flags, _ in REFUSED if command == name}
    assert len(actions) > 10
    for action in actions:
        for flag in in_our_spelling(action.option_strings):
            assert ours[flag].is_flag == (action.nargs == 0), flag
            assert ours[flag].hidden == (flag in refused), flag


@pytest.mark.parametrize(("command", "flags", "remedy"), REFUSED)
def test_a_refused_flag_says_what_to_use_instead(cli, command, flags, remedy):
    cli(command, *flags).refused(remedy)


def test_sizes_are_read_as_mlx_lm_reads_them():
    assert [_size("--size", text) for text in ("8G", "1.5gb", "500M", "123")] == [8e9, 1.5e9, 5e8, 123]


def test_verbose_false_prints_only_the_reply(checkpoint, cli, same_reply):
    folder = checkpoint("llama")
    assert same_reply("--model", folder).err == ""
    assert "Peak memory" in cli("generate", "--model", folder, "-m", 1, "--verbose", "T").err


def test_a_prefilled_response_is_continued(checkpoint, cli, same_reply):
    flags = ["--model", checkpoint("llama"), "--system-prompt", "Count."]
    assert same_reply(*flags, "--prefill-response", "It is").out != same_reply(*flags).out
    cli("generate", *flags, "--prefill-response", "a", "--ignore-chat-template").refused("--prefill-response")


def test_only_a_model_without_a_template_gets_the_default_one(checkpoint, base_model, cli):
    def prompt_tokens(folder):
        flags = ["--use-default-chat-template", "-p", "Hi", "-m", 1, "--json"]
        return cli("generate", "--model", folder, *flags).json()["prompt_tokens"]

    assert prompt_tokens(base_model) == len("USER: Hi\nASSISTANT:")
    assert prompt_tokens(checkpoint("llama")) == len("<user\nHi>\n<assistant\n")


def test_a_cache_file_names_its_model_and_leaves_out_a_head(checkpoint, stored, same_reply):
    assert "text lookup only" in same_reply("--prompt-cache-file", stored(checkpoint("qwen3_5"))).err


@pytest.mark.parametrize(
    "family", ["gemma3_text", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_CACHES)]
)
def test_each_kind_of_layer_is_read_from_a_cache_file(stored, same_reply, tmp_path, family):
    folder = architectures.write(family, tmp_path / "model", **architectures.fewest_layers(family))
    same_reply("--prompt-cache-file", stored(folder))


def test_a_cache_file_spares_its_tokens_on_any_back_end(checkpoint, stored, cli, backend):
    folder = checkpoint("llama", dtype="bfloat16")
    command = ["generate", "--model", folder, "--backend", backend, "-m", 4, "--num-draft-tokens", 2, "--json"]
    command += ["--prefill-response", "It is"]
    whole = cli(*command, "-p", DOCUMENT + "six").json()
    continued = cli(*command, "-p", "six", "--prompt-cache-file", stored(folder)).json()
    assert (continued["tokens"], continued["prompt_tokens"]) == (whole["tokens"], whole["prompt_tokens"])
    assert continued["cached_tokens"] == len("<user\n" + DOCUMENT)


def test_after_a_gpu_time_out_a_reply_starts_from_the_cache_file_again(checkpoint, stored, same_reply, monkeypatch):
    read, rounds = Round.read, itertools.count()

    def time_out_once(verified):
        if next(rounds) == 3:
            raise RuntimeError("[METAL] Command buffer execution failed: Impacting Interactivity")
        return read(verified)

    monkeypatch.setattr(Round, "read", time_out_once)
    assert "Trying once more" in same_reply("--prompt-cache-file", stored(checkpoint("llama"))).err


def test_a_quantized_cache_file_without_a_template(base_model, stored, cli, same_reply):
    path = stored(base_model, "--kv-bits", 8, "--quantized-kv-start", 0)
    same_reply("--prompt-cache-file", path)
    cli("generate", "--prompt-cache-file", path, "--kv-bits", 4).refused("--kv-bits is 4", "has 8")


def test_a_cache_file_that_cannot_be_used_is_named(checkpoint, base_model, stored, cli):
    path = stored(base_model)
    command = ["generate", "--prompt-cache-file", path, "-m", 1]
    cli(*command, "--model", checkpoint("llama")).refused("was made with", "Leave out --model")
    cli(*command, "--system-prompt", "a").refused("--system-prompt", "--prompt-cache-file")
    cli(*command, "-md", base_model, "--method", "draft-model").refused("Leave out --method")
    cli(*command, "--max-context", len(DOCUMENT)).refused("context holds")
    cli("generate", "--prompt-cache-file", path.with_suffix("")).refused("no file", ".safetensors")
    cli("generate", "--prompt-cache-file", base_model / "model.safetensors").refused("not a prompt cache")
    tiny.write("llama", base_model, num_hidden_layers=1)
    cli(*command).refused("does not fit")
    os.truncate(path, path.stat().st_size // 2)
    cli(*command).refused("damaged")
    stored(checkpoint("qwen2"), "--max-kv-size", 8)
    cli(*command).refused("--max-kv-size")
