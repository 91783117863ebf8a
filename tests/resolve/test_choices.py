"""What a name stands for: whose weights, which drafter, and how much memory."""

import shutil
from dataclasses import replace

import mlx_lm
import pytest
from support import macs, tiny
from support.batching import Batch
from support.hub_stand_in import serving
from support.tiny import block_heads

import mlxspec
from mlxspec._api import load_core
from mlxspec._config import LoadConfig
from mlxspec._engine.memory import PROCESS_BYTES
from mlxspec._engine.opening import open_core
from mlxspec._resolve import drafters, drafting, hub_cache, supply
from mlxspec._resolve.route import resolve
from mlxspec._serve.models import ServedModel
from mlxspec._serve.worker import ServerLimits, Worker

ORIGINAL = "Qwen/Qwen3.8-27B"
CONVERSION = "mlx-community/Qwen3.8-27B-4bit"
HEAD = "z-lab/Qwen3.8-27B-DFlash2"
REPLY = ["-m", 4, "--num-draft-tokens", 2, "--backend", "stock", "--json"]


@pytest.fixture(scope="module")
def conversion(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published") / "conversion"
    mlx_lm.convert(str(checkpoint("qwen3_5")), str(folder), quantize=True)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path, checkpoint, conversion):
    with serving(monkeypatch, tmp_path) as server:
        head = block_heads.write("dflash2", tmp_path / "head")
        server.repos |= {ORIGINAL: checkpoint("qwen3_5"), CONVERSION: conversion, HEAD: head}
        yield server


def test_a_name_means_the_same_to_every_command_and_then_needs_no_network(hub, cli):
    first = cli("generate", "--model", CONVERSION, "-p", "Hi", *REPLY).json()
    hub.requests = 0
    for name in (CONVERSION, "qwen3.8-27b"):
        ran = cli("run", name, "Hi", *REPLY).json()
        loaded = mlxspec.load(name, backend="stock").generate("Hi", max_tokens=4, num_draft_tokens=2)
        assert first["tokens"] == ran["tokens"] == loaded.tokens
        planned = cli("plan", "--model", name, "--json").json()["drafters"][0]
        [listed] = cli("list", "--json").json()["models"]
        assert {first["method"], ran["method"], loaded.method, planned["method"], listed["drafter"]["method"]} == {
            "dflash2"
        }
    assert hub.requests == 0


def test_an_originals_id_is_its_own_weights_under_run_too(hub, cli):
    ran = cli("run", ORIGINAL, "Hi", "--yes", *REPLY)
    assert ran.json()["tokens"] == cli("generate", "--model", hub.repos[ORIGINAL], "-p", "Hi", *REPLY).json()["tokens"]
    assert "qwen3.8-27b gets them quantized" in ran.err and list(hub.sent) == [ORIGINAL]


def test_opening_what_was_resolved_needs_no_network(hub):
    resolved = resolve(LoadConfig("qwen3.8-27b", backend="stock"))
    hub.requests = 0
    assert open_core(resolved).methods[0].name == "dflash2" and hub.requests == 0


@pytest.mark.parametrize("place", ["the Hub's cache", "the Hub's cache, unquantized", "LM Studio"])
def test_another_owners_copy_is_only_suggested(hub, checkpoint, tmp_path, notices, place):
    name = "alice/Qwen3.8-27B" if "unquantized" in place else "alice/Qwen3.8-27B-4bit"
    hub.repos[name] = checkpoint("qwen3_5", seed=1) if "unquantized" in place else checkpoint("qwen3_5", bits=4, seed=1)
    if place == "LM Studio":
        shutil.copytree(hub.repos[name], tmp_path / "home/.lmstudio/models" / name)
    else:
        supply.find(name).get()
    resolved = resolve(LoadConfig("qwen3.8-27b").without_drafter())
    assert resolved.folder == hub_cache.cached(CONVERSION)
    assert f"{name} is on disk" in notices.text


def with_a_new_key(folder):
    def settings(config):
        return config | {"dflash_config": config["dflash_config"] | {"selector_dropout": 0.0}}

    block_heads.write("dflash2", folder, settings=settings)


def test_a_chosen_head_that_its_publisher_changed_gives_way_to_the_next(hub, cli):
    with_a_new_key(hub.repos[HEAD])
    outcome = cli("run", "qwen3.8-27b", "Hi", "--yes", *REPLY)
    assert outcome.json()["method"] == "mtp" and f"warning: Going on without {HEAD}" in outcome.err
    hub.requests = 0
    assert mlxspec.load("qwen3.8-27b", backend="stock").generate("Hi", max_tokens=4).method.startswith("mtp")
    assert hub.requests == 0
    cli("run", "qwen3.8-27b", "Hi", "--draft-model", HEAD, *REPLY).refused("selector_dropout")
    cli("run", "qwen3.8-27b", "Hi", "--method", "dflash2", *REPLY).refused("selector_dropout")


def test_the_next_drafter_is_not_fetched_without_a_yes(hub):
    with_a_new_key(hub.repos[HEAD])
    answers = iter([True, False])
    resolved = resolve(LoadConfig("qwen3.8-27b", backend="stock"), lambda route: next(answers))
    assert resolved.drafters == () and hub.sent[ORIGINAL] < 20_000  # These are the shards' headers.


def test_a_chosen_head_that_does_not_fit_its_target_gives_way_to_one_on_disk(hub, tmp_path, notices):
    def settings(config):
        return config | {"num_target_layers": 99, "dflash_config": config["dflash_config"] | {"target_layer_ids": ids}}

    ids = [layer + 50 for layer in block_heads.config("dflash2")["dflash_config"]["target_layer_ids"]]
    block_heads.write("dflash2", hub.repos[HEAD], settings=settings)
    supply.find(HEAD).get()
    assert [drafter.name for drafter in resolve(LoadConfig(ORIGINAL)).drafters] == [HEAD, "the model's own head"]
    assert load_core(ORIGINAL, backend="stock").methods[0].name == "mtp"
    assert f"Going on without {HEAD}" in notices.text


@pytest.mark.parametrize("name", [*block_heads.NAMES, "gemma4_assistant"])
def test_a_sound_head_of_any_layout_is_not_passed_over(name, tmp_path, checkpoint):
    folder = block_heads.write(name, tmp_path) if name in block_heads.NAMES else checkpoint(name)
    chosen = replace(drafting.named(folder, LoadConfig()), known=drafters.LOOKUP)
    chosen.get()
    assert chosen.drafter.source == folder


@pytest.mark.parametrize(("usable", "drafter"), [(17_179_885_568, "mtp"), (19_069_665_280, "dflash2")])
def test_a_mac_of_24_gb_is_planned_the_27b_at_4_bits_with_a_head(hub, cli, monkeypatch, tmp_path, usable, drafter):
    macs.pretend(monkeypatch, tmp_path, "M4 Pro", usable)  # These are its limits under macOS 15 and 26.
    report = cli("plan", "--model", "qwen3.8-27b", "--json").json()
    assert (report["recommended_bits"], report["drafters"][0]["method"]) == (4, drafter)
    [row] = [row for row in report["quantizations"] if row["bits"] == 4]
    assert row["fits"] and row["prefill_step_size"] < 2048


@pytest.mark.parametrize("flags", [{}, {"kv_bits": 4}])
def test_the_server_allows_the_context_that_plan_promised(cli, checkpoint, monkeypatch, tmp_path, flags):
    folder = checkpoint("qwen3_5", bits=4, max_position_embeddings=10**6)
    macs.pretend(monkeypatch, tmp_path, "M4 Pro", PROCESS_BYTES + 10**8)
    [row] = cli("plan", "--model", folder, "--json").json()["quantizations"]
    promised = row["longest_context"]["4" if flags else "unquantized"]
    model = ServedModel("tiny", lambda: load_core(folder, backend="stock", **flags))
    Worker([model], ServerLimits())
    assert 8192 < promised == model.context_length < 10**6


def test_a_prompt_is_read_in_smaller_chunks_only_where_memory_is_short(tmp_path, monkeypatch):
    macs.pretend(monkeypatch, tmp_path, "M4 Pro")
    core = load_core(tiny.write("llama", tmp_path / "model"), backend="stock", method="none")

    def first_chunk(room_for_rows):
        batch = Batch(core)
        batch.memory.capacity = core.resolved.memory.total(1100, room_for_rows) - batch.memory.pass_bytes
        request = batch.send([5] * 1100)
        batch.scheduler.cache.checkpoints = lambda request: set()
        batch.scheduler.step()
        return request.prefilled

    assert [first_chunk(rows) for rows in (2048, 600, 1)] == [1100, 512, 256]
