"""`mlxspec run`, `mlxspec list` and short names, against a stand-in for the Hub on loopback."""

import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial

import mlx.core as mx
import mlx_lm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, macs
from support.hub_stand_in import contents, serving
from support.oracles import MARGIN, PROMPT, assert_follows, plain

import mlxspec
from mlxspec import _machine
from mlxspec._config import LoadConfig
from mlxspec._resolve import catalogue
from mlxspec._resolve.route import resolve, size_in_words

ORIGINAL = "Qwen/Qwen3.6-27B"
CONVERSION = "mlx-community/Qwen3.6-27B-4bit"
REPLY = ["Hello", "-m", 8, "--num-draft-tokens", 2, "--json"]
UNITS = {"kB": 10**3, "MB": 10**6, "GB": 10**9}


@pytest.fixture(scope="module")
def conversion(checkpoint, tmp_path_factory):
    """mlx-lm's own conversion of a model in the 27B's layout. Like the published ones, it has lost its head."""
    folder = tmp_path_factory.mktemp("published") / "conversion"
    mlx_lm.convert(str(checkpoint("qwen3_5", shards=2)), str(folder), quantize=True)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, checkpoint, conversion):
    with serving(monkeypatch, tmp_path) as server:
        server.repos |= {ORIGINAL: checkpoint("qwen3_5", shards=2), CONVERSION: conversion}
        yield server


@pytest.fixture
def typing(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def in_lm_studio(tmp_path, source, name):
    return shutil.copytree(source, tmp_path / "home/.lmstudio/models" / name)


def announced(outcome):
    size, unit = re.search(r"^([\d.]+) (\w+) to download in all", outcome.err, re.MULTILINE).groups()
    return float(size) * UNITS[unit]


def weights_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def greedy_reply(cli, folder):
    return cli("generate", "--model", folder, "--method", "none", "-p", "Hello", "-m", 8, "--json").json()["tokens"]


def test_from_nothing_to_a_drafted_reply_and_then_with_no_network(hub, cli, conversion):
    outcome = cli("run", "qwen3.6-27b", *REPLY, "--yes")
    first = outcome.json()
    assert first["method"] == "mtp" and first["drafted"] > 0
    assert first["tokens"] == greedy_reply(cli, conversion)
    assert "warning" not in outcome.err
    assert 0.99 * announced(outcome) < hub.file_bytes <= announced(outcome)
    assert hub.sent[CONVERSION] == weights_of(conversion)
    assert hub.sent[ORIGINAL] < weights_of(hub.repos[ORIGINAL]) / 3

    hub.requests = 0
    again = cli("run", "qwen3.6-27b", *REPLY)
    assert (again.json()["method"], again.json()["tokens"]) == ("mtp", first["tokens"])
    assert hub.requests == 0 and "ownload" not in again.err


@pytest.mark.parametrize("answer", ["n\n", pytest.param("\n", marks=pytest.mark.slow), ""])
def test_no_weights_are_fetched_without_a_yes(hub, cli, typing, answer):
    typing(answer)
    outcome = cli("run", "qwen3.6-27b")
    outcome.refused("--yes")
    assert f"Download {CONVERSION}: " in outcome.err and f"MTP head of {ORIGINAL}: " in outcome.err
    assert hub.sent[CONVERSION] == 0
    assert hub.sent[ORIGINAL] < 20_000  # These are the shards' headers.


def test_it_asks_once_and_chats_with_the_models_own_sampling(hub, cli, typing, conversion, tmp_path):
    folder = hub.repos[CONVERSION] = shutil.copytree(conversion, tmp_path / "sampling")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 1.5, "top_k": 20}))
    typing("y\nHello\n")
    chat = cli("run", "qwen3.6-27b", "-m", 12, "--seed", 3, "--method", "none")
    assert chat.status == 0 and chat.err.count("[Y/n]") == 1
    generate = ["generate", "--model", folder, "-p", "Hello", "-m", 12, "--seed", 3, "--method", "none"]
    assert chat.out == cli(*generate, "--temp", 1.5, "--top-k", 20).out != cli(*generate).out
    assert ORIGINAL not in hub.sent


def test_a_kill_in_mid_download_loses_only_what_was_in_flight(hub, cli, conversion, tmp_path):
    hub.faults = [None] * 4 + ["stall"]  # The first four requests read the headers of the original's two shards.
    places = {"HF_ENDPOINT": hub.address, "HF_HUB_CACHE": str(tmp_path / "hub-cache"), "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "mlxspec", "run", "qwen3.6-27b", "Hello", "--yes"]
    with subprocess.Popen(command, env=os.environ | places, stderr=subprocess.DEVNULL) as process:
        while not (kept := sum(path.stat().st_size for path in tmp_path.rglob("*.mlxspec.incomplete"))):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert cli("list", "--json").json()["models"] == []

    hub.sent.clear()
    hub.file_bytes = 0
    outcome = cli("run", "qwen3.6-27b", *REPLY, "--yes")
    assert outcome.json()["method"] == "mtp" and outcome.json()["tokens"] == greedy_reply(cli, conversion)
    assert 0 < hub.sent[CONVERSION] <= weights_of(conversion) - kept
    assert 0.99 * announced(outcome) < hub.file_bytes <= announced(outcome)


def test_lm_studios_copy_needs_only_the_head_and_is_left_as_it_was(hub, cli, conversion, tmp_path):
    folder = in_lm_studio(tmp_path, conversion, CONVERSION)
    [model] = cli("list", "--json").json()["models"]
    assert (model["store"], model["bits"], model["short_name"]) == ("LM Studio", 4, "qwen3.6-27b")
    assert model["bytes"] == sum(map(len, contents(folder).values()))
    assert cli(*shlex.split(model["drafter"]["command"])[1:], *REPLY, "--yes").json()["method"] == "mtp"
    assert contents(folder) == contents(conversion)
    assert re.search(r"Qwen3.6-27B-4bit +4 .* LM Studio +yes +mtp: its own head", cli("list").out)
    assert cli("run", "qwen3.6:27b", *REPLY).json()["method"] == "mtp"
    assert CONVERSION not in hub.sent


def test_a_model_and_its_draft_model_are_quantized_where_no_conversion_is_published(hub, cli, checkpoint):
    hub.repos["HuggingFaceTB/SmolLM2-1.7B-Instruct"] = checkpoint("llama")
    hub.repos["HuggingFaceTB/SmolLM2-135M-Instruct"] = checkpoint("llama", seed=1)
    outcome = cli("run", "smollm2-1.7b", *REPLY, "--yes")
    assert outcome.json()["method"].startswith("draft-model") and hub.file_bytes <= announced(outcome)
    assert outcome.json()["tokens"] == greedy_reply(cli, checkpoint("llama", bits=4))
    hub.requests = 0
    assert cli("run", "smollm2-1.7b-8bit", *REPLY).json()["tokens"] == greedy_reply(cli, checkpoint("llama", bits=8))
    listed = {model["name"]: model["drafter"]["id"] for model in cli("list", "--json").json()["models"]}
    assert listed["smollm2-1.7b-8bit"] == listed["HuggingFaceTB/SmolLM2-1.7B-Instruct"] == "smollm2-135m-4bit"
    assert hub.requests == 0


@pytest.mark.slow
def test_a_conversion_that_has_left_the_hub_gives_way_to_the_original(hub, cli):
    del hub.repos[CONVERSION]
    outcome = cli("run", "qwen3.6-27b", *REPLY, "--yes")
    assert outcome.json()["method"] == "mtp" and f"does not have {CONVERSION}" in outcome.err


def test_a_published_head_is_fetched_without_the_rest_of_its_repository(hub, cli, checkpoint, tmp_path):
    hub.repos["mlx-community/gemma-4-31b-it-4bit"] = checkpoint("gemma4", bits=4)
    head = "mlx-community/gemma-4-31B-it-assistant-bf16"
    hub.repos[head] = shutil.copytree(checkpoint("gemma4_assistant"), tmp_path / "head")
    (hub.repos[head] / "optimizer.safetensors").write_bytes(bytes(100_000))
    outcome = cli("run", "gemma-4-31b", *REPLY, "--yes")
    assert outcome.json()["method"].startswith("assistant") and hub.file_bytes <= announced(outcome)
    assert hub.sent[head] == (hub.repos[head] / "model.safetensors").stat().st_size
    listed = cli("list", "--json").json()
    assert [model["drafter"] for model in listed["models"]] == [{"method": "assistant", "id": head, "command": None}]
    assert [each["name"] for each in listed["heads"]] == [head]


@pytest.mark.parametrize("fault", [pytest.param("is gone", marks=pytest.mark.slow), "is another model's"])
def test_a_head_that_cannot_be_had_does_not_block_its_model(hub, cli, checkpoint, fault):
    hub.repos[ORIGINAL] = checkpoint("qwen3_5", seed=1)
    if fault == "is gone":
        del hub.repos[ORIGINAL]
    outcome = cli("run", "qwen3.6-27b", *REPLY, "--yes")
    assert outcome.json()["method"] == "ngram" and re.search(f"warning: .*{ORIGINAL}", outcome.err)
    cli("run", "qwen3.6-27b", *REPLY, "--yes", "--method", "mtp").refused(ORIGINAL)


def test_short_names_work_wherever_a_model_is_named(hub, cli, conversion, tmp_path, monkeypatch):
    engine = mlxspec.load("qwen3.6-27b", backend="stock")
    result = engine.generate(PROMPT, max_tokens=6, num_draft_tokens=2)
    assert result.method == "mtp"
    assert_follows(result.tokens, plain(conversion, count=6), MARGIN["float32"])
    hub.requests = 0
    generate = ["generate", "--model", "Qwen3.6-27B", "-m", 4, "--json"]
    assert cli(*generate).json()["method"] == "mtp"
    assert cli(*generate, "--draft-model", "qwen3.6-27b", "--method", "draft-model").json()["method"] == "draft-model"
    cli("add-head", "--model", "qwen3.6-27b").refused(f"{CONVERSION} already has a head")
    assert hub.requests == 0
    assert cli("convert", "--hf-path", "qwen3.6-27b", "--mlx-path", tmp_path / "qwen3.6-27b").status == 0
    monkeypatch.chdir(tmp_path)
    assert catalogue.by_short_name("qwen3.6-27b") is None  # The folder takes precedence.


def test_check_and_train_take_short_names(hub, cli, checkpoint, tmp_path, monkeypatch):
    def loaded(resolved):
        raise mlxspec.MlxspecError(f"It loads {getattr(resolved.target, 'folder', resolved.target)}.")

    hub.repos["HuggingFaceTB/SmolLM2-360M-Instruct"] = checkpoint("llama")
    monkeypatch.setattr("mlxspec._tools.train.train.open_core", loaded)
    monkeypatch.setattr("mlxspec._tools.check.pairing.open_core", loaded)
    cli("train", "--model", "smollm2-360m", "-o", tmp_path / "head").refused("models/SmolLM2-360M-Instruct-4bit.")
    cli("check", "--model", "smollm2-360m").refused("models/SmolLM2-360M-Instruct-4bit.")


@pytest.fixture
def on_a_mac(monkeypatch, tmp_path):
    return partial(macs.pretend, monkeypatch, tmp_path)


def test_an_m2_gets_float16_except_where_it_may_overflow(hub, checkpoint, on_a_mac):
    qwen = str(checkpoint("qwen3_5", bits=4, dtype="bfloat16"))
    on_a_mac("M3 Max")
    assert resolve(LoadConfig(qwen)).dtype is None
    on_a_mac("M2 Max")
    assert resolve(LoadConfig(checkpoint("gemma4", dtype="bfloat16"))).dtype is None
    assert resolve(LoadConfig(checkpoint("qwen2", dtype="bfloat16"))).dtype is None
    assert resolve(LoadConfig(qwen, dtype="bfloat16")).dtype == "bfloat16"
    engine = mlxspec.load(qwen, backend="stock")
    assert engine._core.target.dtype == mx.float16
    assert engine.generate(PROMPT, max_tokens=4, num_draft_tokens=2).drafted > 0


def test_the_27b_gets_the_width_and_the_drafter_that_fit(hub, cli, on_a_mac, notices, tmp_path):
    def full_size(name, source):
        """Only the config is read before the user agrees, so the weights can be tiny."""
        folder = hub.repos[name] = shutil.copytree(source, tmp_path / name)
        (folder / "config.json").write_text(json.dumps(catalogue.config(name)))

    full_size("mlx-community/Qwen3.8-27B-4bit", hub.repos[CONVERSION])
    full_size("Qwen/Qwen3.8-27B", hub.repos[ORIGINAL])
    head = hub.repos["z-lab/Qwen3.8-27B-DFlash2"] = tmp_path / "head"
    shutil.copytree(hub.repos[CONVERSION], head)

    def summary(usable):
        on_a_mac("M4", usable)
        routes = []
        with pytest.raises(mlxspec.MlxspecError, match="No weights were downloaded"):
            resolve(LoadConfig("qwen3.8-27b"), routes.append)
        return routes[0].summary

    assert summary(22e9) == "mlx-community/Qwen3.8-27B-4bit at 4 bits, drafting with z-lab/Qwen3.8-27B-DFlash2"
    assert summary(17.18e9) == "mlx-community/Qwen3.8-27B-4bit at 4 bits, drafting with its MTP head"
    assert summary(15e9) == "Qwen/Qwen3.8-27B at 3 bits, drafting with its MTP head"
    assert "needs 16." in notices.text and "anyway, name qwen3.8-27b-4bit" in notices.text
    on_a_mac("M4", 11e9)
    cli("run", "qwen3.8-27b", "--yes").refused("does not fit", "mlxspec plan")


def test_bad_input_is_refused_before_any_weights(hub, cli, checkpoint, monkeypatch):
    cli("run", "qwen3.6-72b").refused("Similar short names: qwen3.6-27b")
    cli("run", "smollm2").refused("smollm2-1.7b, smollm2-360m")
    cli("run", "qwen3.6-27b-7bit").refused("-8bit")
    cli("run", "qwen3.6-27b", "--json").refused("needs a prompt")
    cli("run", "qwen3.6-27b", "--yes", "--method", "medusa").refused("medusa needs --draft-model")
    cli("run", "qwen3.6-27b", "--yes", "--draft-model", "a/absent").refused("a/absent")
    cli("run", checkpoint("gemma4_assistant")).refused("draft head")
    monkeypatch.setattr(_machine, "memory", lambda: 1000)
    cli("run", CONVERSION, "--yes").refused("needs", "mlxspec plan")
    assert not hub.sent


def test_list_finds_a_moved_lm_studio_and_passes_over_what_cannot_run(hub, cli, checkpoint, tmp_path):
    assert "no models on disk" in cli("list").out
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.lmstudio-home-pointer").write_text(f"{tmp_path / 'moved'}\n")
    models = tmp_path / "disk"
    shutil.copytree(checkpoint("llama"), models / "maker/my model")
    (shutil.copytree(checkpoint("llama"), models / "maker/broken") / "config.json").write_text("{")
    (shutil.copytree(checkpoint("llama"), models / "maker/bert") / "config.json").write_text('{"model_type": "bert"}')
    (models / "maker/quant").mkdir()
    (models / "maker/quant/model.gguf").write_bytes(b"GGUF")
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved/settings.json").write_text(json.dumps({"downloadsFolder": str(models)}))
    [model] = cli("list", "--json").json()["models"]
    assert shlex.split(model["drafter"]["command"]) == ["mlxspec", "train", "--model", str(models / "maker/my model")]
    assert "GGUF models (1) are left out" in cli("list").out and hub.requests == 0


def test_each_short_name_and_conversion_leads_back_to_its_model():
    for entry in catalogue.entries():
        assert catalogue.by_short_name(catalogue.short_name(entry)).entry is entry
        for bits, name in entry.get("conversions", {}).items():
            assert catalogue.by_name(name) is entry and name.endswith((f"-{bits}bit", f"-MXFP{bits}-Q8"))
        assert all(catalogue.by_short_name(alias).entry is entry for alias in entry.get("aliases", []))
    assert catalogue.by_short_name("Llama3.1:8b-8bit") == catalogue.ShortName(
        catalogue.by_name("Llama-3.1-8B-Instruct"), 8
    )


@pytest.mark.parametrize(
    ("typed", "repo"),
    [
        ("gpt-oss:20b", "gpt-oss-20b-MXFP4-Q8"),
        ("gpt-oss:latest", "gpt-oss-20b-MXFP4-Q8"),
        ("qwen3-coder:30b", "Qwen3-Coder-30B-A3B-Instruct-4bit"),
        ("qwen2.5-coder:7b", "Qwen2.5-Coder-7B-Instruct-4bit"),
        ("gemma3:4b", "gemma-3-4b-it-4bit"),
        ("muse-glimmer:30b", "Muse-Glimmer-30B-4bit"),
    ],
)
def test_ollamas_names_are_known(typed, repo):
    assert catalogue.published(typed) == f"mlx-community/{repo}"


def test_an_unknown_name_gets_the_nearest_and_a_fixed_width_stays(hub, cli):
    cli("pull", "gpt-oss:21b").refused("Similar short names: gpt-oss-20b")
    cli("pull", "bonsai").refused("Similar short names: ternary-bonsai-2-27b.")
    cli("pull", "qwen-coder:7b").refused("qwen2.5-coder-7b")
    cli("pull", "gpt-oss-20b-3bit").refused("-4bit")


def test_the_manual_lists_every_short_name():
    manual = (ROOT / "docs" / "start.md").read_text()
    table = manual[manual.index("| Family | Names |") :].partition("\n\n")[0]
    assert set(re.findall("`(.+?)`", table)) == {catalogue.short_name(entry) for entry in catalogue.entries()}


@given(st.integers(1, 10**12))
def test_an_announced_size_is_never_too_small(nbytes):
    size, unit = size_in_words(nbytes).split()
    assert 0 <= round(float(size) * UNITS[unit]) - nbytes < UNITS[unit] / 10
