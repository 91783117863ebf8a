"""Downloads and `add-head`, against a stand-in for the Hub on loopback."""

import json
import re
import shutil
from collections import namedtuple

import mlx.core as mx
import mlx_lm
import pytest
from huggingface_hub import constants, hf_hub_download
from support.hub_stand_in import serving
from support.oracles import PROMPT, assert_drafts_match, plain, reference
from support.tiny import heads

import mlxspec
from mlxspec import _machine
from mlxspec._resolve import catalogue, remote
from mlxspec._resolve.convert.add_head import add_head, fetched_tensors
from mlxspec._resolve.hub import listing


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        yield server


def without_head(source, folder, cli):
    assert cli("convert", "--hf-path", source, "--mlx-path", folder).status == 0
    (folder / "mtp.safetensors").unlink()
    return folder


@pytest.mark.parametrize(("name", "shards"), [("qwen3_5", 4), ("qwen3_5", 1), ("qwen3_next", 2), ("deepseek_v3", 3)])
def test_add_head_fetches_only_the_heads_tensors(hub, checkpoint, cli, tmp_path, name, shards):
    hub.repos["maker/original"] = original = checkpoint(name, shards=shards)
    folder = without_head(original, tmp_path / "converted", cli)
    assert cli("add-head", "--model", folder, "--hf-path", "maker/original").status == 0
    assert_drafts_match(mlxspec.load(folder), reference(name))

    head = sum(x.nbytes for x in mx.load(str(folder / "mtp.safetensors")).values())
    headers = sum(8 + int.from_bytes(path.read_bytes()[:8], "little") for path in original.glob("*.safetensors"))
    assert head <= hub.sent["maker/original"] <= head + headers + 4 * 64  # The target's final norm is fetched too.
    cli("add-head", "--model", folder, "--hf-path", "maker/original").refused("already has a head")


def test_a_folder_is_told_the_command_and_then_uses_the_head(hub, checkpoint, cli, tmp_path):
    name = tmp_path / "Qwen3.6-27B-4bit"
    hub.repos["Qwen/Qwen3.6-27B"] = checkpoint("qwen3_5", shards=2)
    mlx_lm.convert(str(checkpoint("qwen3_5")), str(name), quantize=True)

    first = cli("generate", "--model", name, "-m", 8, "--json")
    assert first.json()["method"] == "ngram" and hub.requests == 0
    command = re.search(r"mlxspec (add-head .*)", first.err)[1].split()
    assert cli(*command).status == 0
    second = cli("generate", "--model", name, "-m", 8, "--json").json()
    assert (second["method"], second["tokens"]) == ("mtp", first.json()["tokens"])
    assert "mtp.fc.scales" in mx.load(str(name / "mtp.safetensors"))


def test_add_head_refuses_what_it_cannot_use(hub, checkpoint, cli, tmp_path):
    folder = without_head(checkpoint("qwen3_5"), tmp_path / "converted", cli)
    before = sorted(folder.iterdir())
    hub.repos |= {
        "a/other": checkpoint("qwen3_5", seed=1),
        "a/headless": shutil.copytree(folder, tmp_path / "twin"),
        "a/right": checkpoint("qwen3_5"),
    }
    cli("add-head", "--model", folder).refused("--hf-path")
    cli("add-head", "--model", folder, "--hf-path", "a/other").refused("another model", "model.norm.weight")
    cli("add-head", "--model", folder, "--hf-path", "a/headless").refused("no MTP head either")
    cli("add-head", "--model", folder, "--hf-path", "a/absent").refused("a/absent", "Check the spelling")
    cli("add-head", "--model", checkpoint("llama")).refused("llama models have no MTP head")
    hub.ranges = False
    cli("add-head", "--model", folder, "--hf-path", "a/right").refused("parts of files")
    assert sorted(folder.iterdir()) == before
    assert cli("add-head", "--model", folder, "--hf-path", checkpoint("qwen3_5")).status == 0
    assert_drafts_match(mlxspec.load(folder), reference("qwen3_5"))


def test_convert_and_generate_by_hub_id(hub, checkpoint, cli, tmp_path):
    hub.repos["maker/original"] = checkpoint("qwen3_5", shards=2)
    assert cli("convert", "--hf-path", "maker/original", "--mlx-path", tmp_path / "out", "-q").status == 0
    assert cli("generate", "--model", tmp_path / "out", "-m", 4, "--json").json()["method"] == "mtp"
    assert catalogue.origin("out", tmp_path / "out") == "maker/original"
    cli("generate", "--model", "maker/absent").refused("maker/absent", "Check the spelling")


def test_a_pickled_head_is_fetched_for_convert_and_a_pickled_model_is_not(hub, checkpoint, cli, tmp_path):
    hub.repos["maker/head"] = heads.write("medusa", tmp_path / "head")
    assert not list(hub.repos["maker/head"].glob("*.safetensors"))
    assert cli("convert", "--hf-path", "maker/head", "--mlx-path", tmp_path / "out").status == 0
    hub.repos["maker/old"] = old = shutil.copytree(checkpoint("llama"), tmp_path / "old")
    (old / "model.safetensors").rename(old / "pytorch_model.bin")
    cli("generate", "--model", checkpoint("llama"), "--draft-model", "maker/old").refused("no safetensors")
    assert "pytorch_model.bin" not in {file for _, file in hub.downloads}


def test_a_model_too_large_for_memory_is_refused_before_its_download(hub, checkpoint, cli, monkeypatch):
    hub.repos["maker/huge"] = checkpoint("llama", shards=2)
    monkeypatch.setattr(_machine, "memory", lambda: 1000)
    cli("generate", "--model", "maker/huge").refused("for its weights", "fewer bits")
    assert not hub.sent


def reply(name):
    return mlxspec.load(name, backend="stock", method="none").generate(PROMPT, max_tokens=4).tokens


@pytest.fixture
def published(hub, checkpoint, tmp_path):
    """A repository with a model card, which a test may change."""
    folder = hub.repos["maker/model"] = shutil.copytree(checkpoint("llama", shards=2), tmp_path / "published")
    (folder / "README.md").write_text("First")
    return folder


@pytest.fixture
def expected(checkpoint):
    return plain(checkpoint("llama", shards=2), count=4)[0]


def test_what_mlx_lm_downloaded_loads_while_the_hub_is_down_and_offline(hub, published, expected, monkeypatch):
    mlx_lm.load("maker/model")
    hub.status = 503
    assert reply("maker/model") == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reply("maker/model") == expected


def test_a_new_model_card_costs_no_disk_and_no_weights(hub, published, expected, monkeypatch):
    reply("maker/model")
    (published / "README.md").write_text("Second")
    hub.sent.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    assert reply("maker/model") == expected and not hub.sent


def test_planning_a_newer_commit_leaves_the_cached_one_loadable_offline(hub, published, expected, cli):
    reply("maker/model")
    (published / "README.md").write_text("Second")
    assert cli("plan", "--model", "maker/model").status == 0
    hub.status = 503
    mlx_lm.load("maker/model")
    assert reply("maker/model") == expected


def test_the_last_whole_commit_is_used_offline_after_another_tool_moved_on(hub, published, expected, notices):
    reply("maker/model")
    (published / "README.md").write_text("Second")
    hf_hub_download("maker/model", "README.md")
    hub.status = 503
    assert reply("maker/model") == expected and "newest commit" in notices.text


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", "commit"])
def test_a_revision_is_pinned_online_and_offline(hub, published, checkpoint, cli, revision):
    older = hub.repos[f"maker/model@{revision}"] = checkpoint("llama", seed=1)
    name = f"maker/model@{hub.commit(older) if revision == 'commit' else revision}"
    assert reply(name) == plain(older, count=4)[0] != plain(published, count=4)[0]
    cli("generate", "--model", "maker/model@v2").refused("no revision 'v2'")
    hub.status = 503
    assert reply(name) == plain(older, count=4)[0]
    cli("generate", "--model", "maker/model", "-m", 1).refused("did not supply")


@pytest.mark.parametrize("then", ["resumes", "finds a damaged start", "meets a server without ranges"])
def test_a_download_that_failed_halfway(hub, checkpoint, cli, tmp_path, then):
    folder = hub.repos["maker/model"] = checkpoint("llama")
    size = (folder / "model.safetensors").stat().st_size
    hub.faults = ["cut", 404]
    cli("generate", "--model", "maker/model", "-m", 1).refused("run the command again")
    source = listing("maker/model")
    assert source.missing_bytes(source.weight_files()) == size // 2

    if then == "finds a damaged start":
        (partial,) = (tmp_path / "hub-cache").rglob("*.incomplete")
        partial.write_bytes(bytes(size // 2))
    hub.ranges = then != "meets a server without ranges"
    assert reply("maker/model") == plain(folder, count=4)[0]
    assert (source.folder / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
    assert (hub.sent["maker/model"] == size) == (then == "resumes")
    assert not list((tmp_path / "hub-cache").rglob("*.incomplete"))


def test_a_stale_index_does_not_make_a_model_too_large(hub, published, expected):
    index = {"metadata": {"total_size": 9e12}, "weight_map": {"a": "model-00001-of-00012.safetensors"}}
    (published / "model.safetensors.index.json").write_text(json.dumps(index))
    assert reply(published) == reply("maker/model") == expected


def test_variants_and_other_folders_are_not_downloaded(hub, published, expected):
    needed = {path.name for path in published.iterdir()} | {"additional_chat_templates/tools.jinja"}
    unwanted = ["model.fp16.safetensors", "model_fp16/model.safetensors", "onnx/config.json", "8bit/model.safetensors"]
    for name in [*unwanted, "8bit/mtp.safetensors", "additional_chat_templates/tools.jinja"]:
        (published / name).parent.mkdir(exist_ok=True)
        (published / name).write_text(name)
    assert reply("maker/model") == expected
    assert {file for _, file in hub.downloads} == needed


@pytest.mark.parametrize(("status", "words"), [(401, "does not accept your token"), (403, "token permission")])
def test_a_refused_token_is_named(hub, published, cli, status, words):
    hub.status = status
    cli("generate", "--model", "maker/model").refused(words)


def test_convert_keeps_the_licence_and_names_what_it_did_not_fetch(hub, published, cli, tmp_path):
    (published / "LICENSE").write_text("Terms")
    (published / "model.gguf").write_text("GGUF")
    outcome = cli("convert", "--hf-path", "maker/model@main", "--mlx-path", tmp_path / "out")
    assert (tmp_path / "out/LICENSE").read_text() == "Terms" and "README.md, model.gguf" in outcome.err
    assert catalogue.origin("out", tmp_path / "out") == "maker/model"


@pytest.fixture
def lost(hub, checkpoint, cli, tmp_path):
    """A conversion without its head, whose original is on the Hub."""
    hub.repos["maker/original"] = checkpoint("qwen3_5", shards=2)
    return without_head(checkpoint("qwen3_5", shards=2), tmp_path / "converted", cli)


def assert_has_its_head(folder):
    assert [path.name for path in folder.glob(".*")] == []
    assert_drafts_match(mlxspec.load(folder, backend="stock"), reference("qwen3_5"))


def test_ranged_reads_go_on_after_refusals_and_broken_replies_from_one_commit(hub, lost, cli):
    hub.faults = [429, "cut", 503, *["cut"] * 12]
    assert cli("add-head", "--model", lost, "--hf-path", "maker/original").status == 0
    assert hub.faults == []
    assert {revision for revision, _ in hub.downloads} == {hub.commit(hub.repos["maker/original"])}
    assert_has_its_head(lost)


def test_an_index_that_cannot_be_fetched_is_not_taken_for_a_missing_file(hub, lost, cli):
    hub.broken_files = {"model.safetensors.index.json": 503}
    outcome = cli("add-head", "--model", lost, "--hf-path", "maker/original")
    outcome.refused("did not supply")
    assert "404" not in outcome.err


def test_an_interrupted_add_head_fetches_only_the_rest(hub, lost, cli):
    fetched = []

    def interrupt(done, total):
        if done > total / 2:
            fetched.extend([done, total])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        add_head(str(lost), "maker/original", None, interrupt)
    done, total = fetched
    hub.sent.clear()
    config = json.loads((lost / "config.json").read_text())
    announced = remote.download_bytes("maker/original", fetched_tensors(config))
    headers = hub.sent.pop("maker/original")
    assert announced == total + 2 * headers
    assert cli("add-head", "--model", lost, "--hf-path", "maker/original").status == 0
    assert done < total and hub.sent["maker/original"] == headers + total - done
    assert_has_its_head(lost)


def test_what_a_killed_add_head_left_is_not_taken_for_the_head(hub, lost, cli):
    (lost / ".mtp.safetensors.partial").mkdir()
    (lost / ".mtp.safetensors.partial/mtp.safetensors").write_bytes(b"half")
    (lost / ".mtp.safetensors.download").write_bytes(b"another head's start")
    assert "has no MTP head" in cli("generate", "--model", lost, "-m", 1, "--backend", "stock").err
    assert cli("add-head", "--model", lost, "--hf-path", "maker/original").status == 0
    assert_has_its_head(lost)


def test_a_model_that_lost_its_head_is_not_tuned_as_its_own_draft_model(lost, cli, tmp_path):
    cli("train", lost, "--draft-model", lost, "--output", tmp_path / "tuned").refused("has no MTP head", "add-head")


def test_add_head_replaces_a_hub_models_unusable_head(hub, lost, cli):
    hub.repos["maker/converted"] = lost
    mx.save_safetensors(str(lost / "mtp.safetensors"), {"mtp.fc.qweight": mx.zeros((2, 2), mx.uint32)})
    assert cli("add-head", "--model", "maker/converted", "--hf-path", "maker/original").status == 0
    assert_drafts_match(mlxspec.load("maker/converted", backend="stock"), reference("qwen3_5"))


def test_a_folders_known_drafter_is_named_but_not_downloaded(hub, checkpoint, cli, tmp_path):
    folder = shutil.copytree(checkpoint("gemma4_dense"), tmp_path / "gemma-4-31b-it-4bit")
    outcome = cli("generate", "--model", folder, "-m", 2)
    assert re.search(r"--draft-model \S*gemma-4-31B-it-assistant", outcome.err)
    assert hub.requests == 0


def test_the_catalogue_covers_each_family_with_sources():
    entries = catalogue.entries()
    drafted = {re.match("[a-z]+", catalogue.short_name(entry))[0] for entry in entries if entry["drafters"]}
    assert {"qwen", "gemma", "llama", "deepseek", "glm", "smollm"} <= drafted
    assert all(drafter["source"] for entry in entries for drafter in entry["drafters"])
    assert all(catalogue.by_name(f"mlx-community/{e['id'].split('/')[1]}-8bit") is e for e in entries)
    assert catalogue.by_name("someone/Qwen3.6-27B-uncensored") is None


@pytest.mark.parametrize(
    ("card", "origin"),
    [
        ("---\nbase_model: maker/original\n---\n", "maker/original"),
        ("\ufeff---\r\nbase_model:\r\n- 'maker/original'\r\n- maker/other\r\n---\r\nText", "maker/original"),
        ("---\nbase_model: [maker/original]  # a comment\nmodel-index: 3\n---\n", "maker/original"),
        ("---\nlicense: mit\n---\nbase_model: maker/example\n", None),
        ("base_model: maker/example\n", None),
        ("---\nbase_model: maker/original; echo\n---\n", None),
        ("---\nbase_model: [unclosed\n---\n", None),
        ("---\n- a list\n---\n", None),
    ],
)
def test_the_original_is_read_from_the_model_cards_metadata(tmp_path, card, origin):
    (tmp_path / "README.md").write_bytes(card.encode())
    assert catalogue.origin("converted", tmp_path) == origin


def test_add_head_refuses_a_remote_file_that_is_not_safetensors(hub, checkpoint, cli, tmp_path):
    folder = without_head(checkpoint("qwen3_5"), tmp_path / "converted", cli)
    hub.repos["a/pointer"] = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "pointer")
    (tmp_path / "pointer" / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    cli("add-head", "--model", folder, "--hf-path", "a/pointer").refused("not a safetensors file")
