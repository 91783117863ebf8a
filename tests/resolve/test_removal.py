"""`mlxspec rm`, `pull`, and the totals of `list`. Every store is a scratch folder."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rich.filesize import decimal
from support.hub_stand_in import hide_models, serving

from mlxspec._cli.flags import DEFAULT_MODEL
from mlxspec._drafters import trained
from mlxspec._errors import MlxspecError
from mlxspec._resolve import conversions, removal

BIG, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
ORIGINAL, FOUR, EIGHT = "Qwen/Qwen3-8B", "mlx-community/Qwen3-8B-4bit", "mlx-community/Qwen3-8B-8bit"
HEAD = "z-lab/Qwen3-8B-DFlash-b16"
COMMIT = "a" * 40  # All repositories share it, as a duplicated one shares its source's.


class Disk:
    def __init__(self, root, checkpoint):
        self.root = root
        self.checkpoint = checkpoint

    def storage(self, repo):
        return self.root / "hub-cache" / f"models--{repo.replace('/', '--')}"

    def cache(self, repo, bits=None, commit=COMMIT):
        """Lays a model out as the Hub client does."""
        storage = self.storage(repo)
        for name in ("blobs", "refs", f"snapshots/{commit}"):
            (storage / name).mkdir(parents=True, exist_ok=True)
        (storage / "refs/main").write_text(commit)
        for file in self.checkpoint("llama", bits=bits).iterdir():
            shutil.copy(file, storage / "blobs")
            (storage / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{file.name}")
        return storage / "snapshots" / commit

    def copy(self, path):
        return shutil.copytree(self.checkpoint("llama", bits=4), self.root / path)

    def files(self):
        """Each file and link, with its size. No link is followed."""
        paths = [Path(top, name) for top, folders, names in os.walk(self.root) for name in folders + names]
        return {x: 0 if x.is_symlink() else x.stat().st_size for x in paths if x.is_symlink() or x.is_file()}

    def repos(self):
        return {repo.repo_id for repo in scan_cache_dir(self.root / "hub-cache").repos}


@pytest.fixture
def disk(monkeypatch, tmp_path, checkpoint):
    for bits in (4, 8):  # These are converted before conversions are noted.
        checkpoint("llama", bits=bits)
    hide_models(monkeypatch, tmp_path)
    monkeypatch.setattr(conversions, "notes_folder", lambda: tmp_path / "our-cache/conversions")
    return Disk(tmp_path, checkpoint)


@pytest.mark.parametrize("answer", ["", "\n", "n\n", "yikes\n"])
def test_nothing_goes_without_a_yes(disk, cli, monkeypatch, answer):
    disk.cache(FOUR, 4)
    before = disk.files()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(answer.encode())))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    outcome = cli("rm", "qwen3-8b")
    assert outcome.status == 1 and FOUR in outcome.out and f"free {decimal(sum(before.values()))}?" in outcome.err
    assert disk.files() == before


def test_a_short_name_takes_its_known_copies_and_their_head_and_frees_what_it_said(disk, cli, monkeypatch):
    for repo in (ORIGINAL, HEAD, "stranger/Qwen3-8B-4bit", "Qwen/Qwen3-4B"):
        disk.cache(repo)
    disk.cache(FOUR, 4)
    (disk.storage(FOUR) / "blobs/half.incomplete").write_bytes(bytes(50_000))
    ours = disk.copy("our-cache/models/Qwen3-8B-3bit")
    (disk.copy(f"our-cache/heads/{FOUR.replace('/', '--')}")).joinpath("mtp.safetensors").touch()
    before = sum(disk.files().values())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"y\n")))
    outcome = cli("rm", "qwen3:8b")
    assert f"Freed {decimal(before - sum(disk.files().values()))}." in outcome.out
    assert disk.repos() == {"stranger/Qwen3-8B-4bit", "Qwen/Qwen3-4B", HEAD} and "can draft with it" in outcome.err
    assert not ours.exists() and not any((disk.root / "our-cache/heads").iterdir())
    assert cli("rm", "stranger/Qwen3-8B-4bit", "-y").status == 0 and disk.repos() == {"Qwen/Qwen3-4B"}


def test_a_width_or_an_id_takes_only_that_copy(disk, cli):
    for repo, bits in ((ORIGINAL, None), (FOUR, 4), (EIGHT, 8), (HEAD, None)):
        disk.cache(repo, bits)
    assert cli("rm", "qwen3-8b-8bit", "-y").status == 0 and disk.repos() == {ORIGINAL, FOUR, HEAD}
    assert cli("rm", ORIGINAL, "-y").status == 0 and disk.repos() == {FOUR, HEAD}


def test_lm_studios_copy_stays_with_the_head_that_it_uses(disk, cli):
    disk.cache(FOUR, 4)
    disk.cache(HEAD)
    theirs = disk.copy(f"home/.lmstudio/models/{FOUR}")
    assert "it is LM Studio's" in cli("rm", "qwen3-8b", "-y").err and disk.repos() == {HEAD}
    before = disk.files()
    cli("rm", theirs, "-y", "--force").refused("LM Studio's")
    cli("rm", "qwen3-8b", HEAD, "-y").refused("LM Studio's", "drafts with it", "--force")
    assert disk.files() == before
    assert cli("rm", HEAD, "-y", "--force").status == 0 and disk.repos() == set() and theirs.exists()


def test_a_draft_model_goes_only_when_it_is_named_and_unused(disk, cli):
    disk.cache(BIG)
    disk.cache(SMALL)
    cli("rm", "smollm2-135m", "-y").refused(f"{BIG} drafts with it")
    assert "in its own right" in cli("rm", "smollm2-1.7b", "-y").err and disk.repos() == {SMALL}
    disk.cache(BIG)
    assert cli("rm", "smollm2-135m", "smollm2-1.7b", "-y").status == 0 and disk.repos() == set()


def test_the_base_of_a_tuned_drafter_stays(disk, cli):
    trained.remember("dflash", disk.copy("tuned"), disk.cache(FOUR, 4), disk.cache(HEAD))
    assert "was tuned from it" in cli("rm", FOUR, "-y").err and disk.repos() == {HEAD}


def test_no_link_is_followed(disk, cli):
    precious = disk.copy("precious")
    snapshot = disk.cache(FOUR, 4)
    (snapshot / "model.safetensors").unlink()
    (snapshot / "model.safetensors").symlink_to(precious / "model.safetensors")
    (disk.storage(FOUR) / "blobs/folder").symlink_to(precious)
    (disk.copy("our-cache/models/Qwen3-8B-4bit") / "inner").symlink_to(precious)
    (disk.root / "our-cache/models/Qwen3-8B-6bit").symlink_to(precious)
    disk.cache(EIGHT, 8)
    disk.storage(EIGHT).symlink_to(disk.storage(EIGHT).rename(precious / "moved"))
    before = disk.files()
    outcome = cli("rm", "qwen3-8b", "-y")
    assert outcome.out.count("only a link") == 2
    assert disk.files() == {path: size for path, size in before.items() if precious in path.parents}
    assert f"Freed {decimal(sum(before.values()) - sum(disk.files().values()))}." in outcome.out


def test_files_that_another_model_links_to_stay(disk, cli):
    link = disk.root / "home/.lmstudio/models/me/mine"
    link.parent.mkdir(parents=True)
    link.symlink_to(disk.cache(FOUR, 4))
    cli("rm", FOUR, "-y", "--force").refused("links to its files")


def test_a_file_in_the_shared_store_goes_with_its_last_model(disk, cli):
    shared_blobs = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    for repo in ("a/one", "b/two"):
        disk.cache(repo)
        blob = disk.storage(repo) / "blobs/model.safetensors"
        place = {"xet_hash": "c" * 64, "cache_dir": disk.root / "hub-cache", "expected_size": blob.stat().st_size}
        shared_blobs.publish_blob_to_shared_store(blob_path=str(blob), **place)
        assert blob.is_symlink()
    size = blob.stat().st_size
    assert removal.freed_bytes(removal.plan(["a/one"], False).items[0]) < size
    assert cli("rm", "a/one", "-y").status == 0 and blob.stat().st_size == size
    assert removal.freed_bytes(removal.plan(["b/two"], False).items[0]) > size
    assert cli("rm", "b/two", "-y").status == 0 and sum(disk.files().values()) < size


def test_a_broken_download_can_be_removed_and_a_part_of_a_repository_cannot(disk, cli):
    (disk.storage(FOUR) / "blobs").mkdir(parents=True)
    (disk.storage(FOUR) / "blobs/x.mlxspec.incomplete").write_bytes(b"half")
    assert cli("rm", "qwen3-8b", "-y").status == 0 and disk.files() == {}
    disk.cache("a/b", commit="b" * 40)
    snapshot = disk.cache("a/b")
    cli("rm", snapshot, "-y").refused("several revisions")
    (disk.storage("a/b") / "refs/main").unlink()
    cli("rm", f"a/b@{COMMIT}", "-y").refused("several revisions")
    assert cli("rm", "a/b", "-y").status == 0 and disk.files() == {}


def test_one_wrong_name_stops_all(disk, cli, monkeypatch):
    disk.cache(FOUR, 4)
    (disk.root / "shortcut").symlink_to(disk.copy("our-cache/models/Qwen3-8B-4bit"))
    disk.copy("qwen3-8b")
    monkeypatch.chdir(disk.root)
    before = disk.files()
    cli("rm", FOUR, "mlx-community/Qwen3-8B-4bi", "-y").refused(f"Did you mean {FOUR}?")
    for name in ("", ".", "..", "*", "shortcut", "qwen3-8b", "hub-cache", "our-cache/models", "mlx-community"):
        cli("rm", name, "-y").refused()
    assert disk.files() == before


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["..", "/", "--", "@", "*", "a", "b", "models", "qwen3-8b", "-4bit", "."]), max_size=5))
def test_whatever_the_name_only_a_whole_stored_model_is_planned(disk, parts):
    if not disk.storage("a/b").exists():
        disk.cache("a/b")
        disk.copy("our-cache/models/Qwen3-8B-4bit")
    try:
        planned = {item.path for item in removal.plan(["".join(parts)], force=True).items}
    except MlxspecError:
        return
    assert planned <= {disk.storage("a/b"), disk.root / "our-cache/models/Qwen3-8B-4bit"}


def test_pull_list_and_rm_from_nothing_to_nothing(disk, cli, monkeypatch, checkpoint):
    with serving(monkeypatch, disk.root) as hub:
        hub.repos |= {BIG: checkpoint("llama"), SMALL: checkpoint("llama", seed=1)}
        cli("pull", "smollm2-1.7b").refused("--yes")
        pulled = cli("pull", "smollm2-1.7b", "--yes")
        assert "mlxspec run smollm2-1.7b" in pulled.err and f"mlxspec rm {BIG}" in pulled.err
        hub.requests = 0
        shown = cli("list").out
        snapshots = [path.resolve() for path in (disk.root / "hub-cache").glob("*/snapshots/*/*")]
        total = sum(path.stat().st_size for path in [*snapshots, *disk.root.glob("our-cache/models/*/*")])
        assert f"{decimal(total)} in all" in shown
        spare = re.findall(r"no longer needed.*: mlxspec rm (\S+)", shown)
        assert sorted(spare) == [BIG, SMALL] and cli("rm", *spare, "-y").status == 0
        assert cli("run", "smollm2-1.7b", "Hi", "-m", 2, "--json").json()["method"].startswith("draft-model")
        assert cli("rm", "smollm2-1.7b", "smollm2-135m", "-y").status == 0
        assert cli("list", "--json").json()["total_bytes"] == 0 and hub.requests == 0


def test_an_original_is_needed_while_its_conversion_is_a_strangers_or_lacks_its_head(disk, cli):
    disk.cache(ORIGINAL)
    disk.cache("stranger/Qwen3-8B-4bit", 4)
    assert "no longer needed" not in cli("list").out
    config = disk.cache(FOUR, 4) / "config.json"
    assert f"{ORIGINAL} is no longer needed" in cli("list").out
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "qwen3_next"}))
    assert "no longer needed" not in cli("list").out


def test_a_conversion_ends_with_its_size_and_is_listed_but_never_removed(disk, cli, checkpoint):
    folder = disk.root / "my model"
    last = cli("convert", checkpoint("llama"), "-q", "--mlx-path", folder).err.splitlines()[-1]
    size = sum(path.stat().st_size for path in folder.iterdir())
    assert decimal(size) in last and last.endswith(f"mlxspec run '{folder}'")
    assert [(row["name"], row["bytes"]) for row in cli("list", "--json").json()["models"]] == [(str(folder), size)]
    cli("rm", folder, "-y").refused("of your own")
    shutil.rmtree(folder)
    assert "no models" in cli("list").out


def test_a_bare_serve_takes_the_model_that_its_user_has(disk, cli, monkeypatch):
    served = []
    monkeypatch.setattr("mlxspec._serve.server.serve", lambda models, *_, **__: served.extend(models))
    for path in ("SmolLM2-1.7B-Instruct-4bit", "SmolLM2-135M-Instruct-4bit"):
        os.utime(disk.copy(f"our-cache/models/{path}"))
    disk.cache(BIG)
    assert "so smollm2-1.7b-4bit is served" in cli("serve", "--port", 0).err and len(served) == 1
    assert cli("serve", BIG, "--port", 0, "smollm2-135m").status == 0 and len(served) == 3
    disk.cache(DEFAULT_MODEL, 4)
    os.utime(disk.copy("our-cache/models/Qwen3-8B-4bit"))
    assert f"so {DEFAULT_MODEL} is served" in cli("serve", "--port", 0).err
