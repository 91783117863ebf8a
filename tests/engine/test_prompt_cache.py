"""The prefix tree, its budgets and its tier on disk. A warm reply's oracle is a cold one, which uses none of them."""

import errno
import gc
import json
import os
import plistlib
import shutil
import stat
import subprocess
import threading
import time
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.batching import Batch
from support.oracles import END, linux_only

from mlxspec._api import load_core
from mlxspec._engine.conversation import generate
from mlxspec._engine.prompt_cache import backups, block_file, disk, prefix, tree
from mlxspec._engine.prompt_cache.folder import CacheFolder
from mlxspec._model import fingerprint

TOKEN_BYTES = 2 * 2 * 64 * 4  # The tiny Llama has two layers of keys and values, each of 64 floats.


def text(seed, length):
    return np.random.default_rng(seed).integers(97, 123, length).tolist()


def cold(core, request):
    limit = request.options.max_tokens
    return generate(core, request.prompt.tokens, max_tokens=limit, logit_bias={END: -100}, method="none").tokens


@pytest.fixture
def load(checkpoint):
    def get(name, drafter=None, **options):
        options = {"backend": "stock", "num_draft_tokens": 2} | options
        return load_core(checkpoint(name), draft_model=drafter and checkpoint(drafter), **options)

    return get


@pytest.fixture
def folder(tmp_path):
    return CacheFolder(tmp_path / "prompts")


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), min_size=1, max_size=12))
def test_the_tree_finds_the_longest_shared_prefix_and_stores_each_position_once(prompts):
    root, seen = tree.Segment("root"), {()}
    for prompt in prompts:
        path = tree.match(root, prompt)
        assert path.length == max(0, max(n for n in range(len(prompt) + 1) if tuple(prompt[:n]) in seen) - 1)
        path.extend(prompt, len(prompt) - 1, cuts=[3, 7])
        assert [token for part, end in path.spans() for token in part.tokens[: end - part.start]] == prompt[:-1]
        seen |= {tuple(prompt[:n]) for n in range(len(prompt) + 1)}
    stored = sum(segment.end - segment.start for segment in root.subtree() if segment is not root)
    assert stored == sum(len(start) >= 2 for start in seen)


@pytest.mark.parametrize(
    ("name", "drafter", "options"),
    [
        ("llama", "llama_tied", {}),
        ("llama", "qwen3_5", {}),
        ("llama", None, {"kv_bits": 8, "quantized_kv_start": 20}),
        ("qwen3_5", None, {}),
        ("qwen3_5", None, {"dtype": "bfloat16", "method": "none"}),
        ("gemma4", "gemma4_assistant", {}),
        ("mamba", None, {}),
        pytest.param("llama", None, {"backend": "auto"}, marks=linux_only),
    ],
    ids=str,
)
def test_random_traffic_with_evictions_and_restarts_gives_cold_replies(
    checkpoint, monkeypatch, folder, name, drafter, options
):
    monkeypatch.setattr(tree, "SEGMENT", 8)
    monkeypatch.setattr(prefix, "SEGMENT", 8)
    options = {"backend": "stock", "num_draft_tokens": 2, "prefill_step_size": 11} | options
    target = checkpoint(name, dtype=options.pop("dtype", "float32"))
    core = load_core(target, draft_model=drafter and checkpoint(drafter), **options)
    rng, texts, reused = np.random.default_rng(1), [text(0, 24)], 0
    for cache in ({"nbytes": 120_000, "conversations": 3}, {"folder": folder, "nbytes": 60_000}, {"folder": folder}):
        batch = Batch(core, **cache)
        for _ in range(3):
            requests = []
            for _ in range(2):
                earlier = texts[rng.integers(len(texts))]
                prompt = earlier[: rng.choice([len(earlier), rng.integers(2, len(earlier))])] + text(rng, 5)
                requests.append(batch.send(prompt, 4, checkpoints=[9, len(prompt) - 3]))
            batch.finish(*requests)
            for request in requests:
                assert request.reply.tokens == cold(core, request)
                texts.append(request.prompt.tokens + request.reply.tokens)
                reused += request.cached_tokens > 0
        batch.cache.close()
        assert batch.cache.nbytes <= cache.get("nbytes", np.inf) or batch.cache.busy
    assert reused >= 9


def test_a_shared_prefix_is_held_once_and_the_count_is_what_memory_holds(load):
    batch = Batch(load("llama", method="none"))
    batch.ask([1, 2])
    gc.collect()
    memory, counted = mx.get_active_memory(), batch.cache.nbytes
    for number in range(10):
        request = batch.ask([*text(0, 300), number, *text(number, 19)], 1)
        assert request.cached_tokens == (299 if number else 0)
    held = mx.get_active_memory() - memory
    assert held == pytest.approx((299 + 10 * 21) * TOKEN_BYTES, rel=0.02)
    assert held <= batch.cache.nbytes - counted <= 1.1 * held


@pytest.mark.parametrize("limit", [{"nbytes": 2.2 * 20 * TOKEN_BYTES}, {"conversations": 2}])
def test_the_least_recently_used_conversation_gives_way(load, limit):
    batch = Batch(load("llama"), **limit)
    assert [batch.ask([first] * 20, 1).cached_tokens for first in (1, 2, 1, 3, 1, 2)] == [0, 0, 19, 0, 19, 0]


def test_rewritten_replies_do_not_count_as_conversations(load):
    batch = Batch(load("llama"), conversations=2)
    batch.ask(other := text(1, 30))
    prompt = text(2, 20)
    for turn in range(6):
        batch.ask(prompt, 8, checkpoints=[len(prompt) - 3])
        prompt = prompt + text(turn, 10)
    assert batch.ask(other).cached_tokens == 29


def test_a_cancelled_prefill_is_kept_at_the_size_that_it_reached(load):
    batch = Batch(load("llama", prefill_step_size=100))
    request = batch.send(prompt := text(0, 3500))
    for _ in range(3):
        batch.scheduler.step()
    batch.scheduler.abort(request)
    batch.settle()
    assert batch.cache.reusable(prompt) == 300
    assert batch.cache.nbytes == pytest.approx(300 * TOKEN_BYTES, rel=0.1)


def test_recurrent_state_is_kept_where_an_earlier_prompt_diverged(load):
    batch = Batch(load("qwen3_5"))
    assert [batch.ask(text(0, 40) + [number] * 9).cached_tokens for number in range(3)] == [0, 0, 39]


def test_a_second_question_reuses_most_of_a_long_text(load, monkeypatch):
    """The intervals and the text are a hundredth of their real size."""
    monkeypatch.setattr(prefix, "NEAR_INTERVAL", prefix.NEAR_INTERVAL // 100)
    monkeypatch.setattr(prefix, "FAR_INTERVAL", prefix.FAR_INTERVAL // 100)
    core = load("qwen3_5")
    batch = Batch(core)
    batch.ask([*text(0, 199), 1, 1, 1, 1], checkpoints=[201])
    second = batch.ask([*text(0, 199), 2, 2, 2, 2], checkpoints=[201])
    assert second.cached_tokens >= 0.85 * 199
    assert second.reply.tokens == cold(core, second)


@pytest.mark.parametrize(("name", "drafter"), [("qwen3_5", None), ("llama", "llama")])
def test_after_a_restart_a_prompt_needs_no_prefill_and_its_drafter_is_ready(load, folder, name, drafter):
    first = Batch(load(name, drafter), folder=folder)
    first.finish(first.send(prompt := text(0, 300), 1, checkpoints=[299]))
    first.cache.close()

    core = load(name, drafter)
    second = Batch(core, folder=folder)
    request = second.send(prompt, 9)
    second.scheduler.step()
    assert request.cached_tokens == 299
    assert request.sequence.drafters.behind(core.methods[0]) == 0
    second.finish(request)
    expected = generate(core, prompt, max_tokens=9, logit_bias={END: -100})
    assert (request.reply.tokens, request.stats.accepted) == (expected.tokens, expected.accepted)


def test_a_restored_sequence_has_room_for_the_rest_of_its_prompt(load):
    batch = Batch(load("llama", method="none"))
    batch.ask(prompt := text(0, 300), 1)
    sequence = batch.cache.take(batch.send([*prompt, *text(1, 400)]))
    assert sequence.cache.length >= 299
    assert all(layer.capacity > 700 for layer in sequence.cache.leaves)


def test_a_branch_does_not_keep_an_earlier_conversations_state_off_the_disk(load, folder):
    core = load("qwen3_5", method="none")
    prompts = [text(0, 20), [*text(0, 10), 1, 1, 1]]
    assert filled(core, folder, prompts) == [0, 0]
    assert filled(core, folder, [[*prompt, *generate(core, prompt, max_tokens=1).tokens] for prompt in prompts]) == [
        20,
        13,
    ]


def filled(core, folder, prompts):
    batch = Batch(core, folder=folder)
    cached = [batch.ask(prompt, 1).cached_tokens for prompt in prompts]
    batch.cache.close()
    return cached


def test_the_disk_holds_each_token_once_in_private_files_that_are_never_rewritten(load, folder):
    core = load("llama", method="none")
    prompts = [[*text(0, 400), number, *text(number, 59)] for number in range(10)]
    filled(core, folder, prompts[:5])
    before = {file.path: file.path.stat().st_ino for file in folder.files()}
    filled(core, folder, prompts)
    assert {path: path.stat().st_ino for path in before} == before
    assert sum(file.nbytes for file in folder.files()) <= 1.1 * (400 + 10 * 60) * TOKEN_BYTES
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder.path, *folder.path.rglob("*"))} == {0}


def test_entries_are_keyed_by_weights_drafter_cache_type_and_back_end(load, checkpoint, folder, tmp_path):
    tuned = shutil.copytree(checkpoint("llama"), tmp_path / "llama")
    weights = mx.load(str(checkpoint("llama") / "model.safetensors"))
    weights["model.layers.0.self_attn.k_proj.weight"][3, 5] += 0.5
    mx.save_safetensors(str(tuned / "model.safetensors"), weights)
    others = [load_core(tuned, backend="stock"), load("llama", "llama_tied"), load("llama", kv_bits=4)]
    cores = [load("llama"), *others, load("llama", backend="auto"), load("llama")]
    assert [filled(core, folder, [text(0, 20)]) for core in cores] == [[0]] * 5 + [[19]]


def test_a_rescaled_adapter_does_not_get_the_other_adapters_entries(checkpoint, folder, tmp_path):
    def adapted(strength):
        random = np.random.default_rng(0)
        parts = {"a": random.normal(size=(64, 16)), "b": strength * random.normal(size=(16, 128))}
        weights = {f"model.layers.1.self_attn.q_proj.lora_{part}": mx.array(x) for part, x in parts.items()}
        mx.save_safetensors(str(tmp_path / "adapters.safetensors"), weights)
        settings = {"rank": 16, "scale": 0.1, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
        (tmp_path / "adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": settings}))
        return load_core(checkpoint("llama", num_hidden_layers=2), adapter_path=tmp_path, backend="stock")

    assert [filled(adapted(strength), folder, [text(0, 20)]) for strength in (1, 0.5, -1, 1)] == [[0]] * 3 + [[19]]


def test_entries_under_an_old_key_are_a_miss_and_are_evicted_first(load, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "all_weights", lambda network: "the sums that were once used")
        filled(load("llama"), folder, [text(0, 20)])
    old = folder.files()
    core = load("llama")
    assert filled(core, folder, [text(0, 20)]) == [0]
    assert set(old) < set(folder.files())
    folder.limit = int(2.5 * sum(file.nbytes for file in old))
    assert filled(core, folder, [text(0, 20), text(1, 20)]) == [19, 0]
    assert not any(file.path.exists() for file in old)


DAMAGE = {
    "flipped bit": lambda data, other: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    "cut short": lambda data, other: data[: len(data) // 2],
    "empty": lambda data, other: b"",
    "other tokens": lambda data, other: data.replace(b'"tokens": [1', b'"tokens": [2', 1),
    "newer version": lambda data, other: data.replace(b"cache 1\n", b"cache 2\n", 1),
    "another block": lambda data, other: other,
    "no header": lambda data, other: block_file.MAGIC + b"[1]\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("before_start", [True, False])
def test_a_damaged_file_is_a_miss_and_is_written_again(load, folder, damage, before_start):
    core, prompt = load("llama", method="none"), [110] * 300
    filled(core, folder, [prompt])
    first, second = (file.path for file in folder.files()[:-3:-1])
    batch = None if before_start else Batch(core, folder=folder)
    second.write_bytes(DAMAGE[damage](second.read_bytes(), first.read_bytes()))
    batch = batch or Batch(core, folder=folder)
    request = batch.ask(prompt)
    assert (request.cached_tokens, request.reply.tokens) == (256, cold(core, request))
    batch.cache.close()
    assert filled(core, folder, [prompt]) == [299]


def test_what_a_killed_writer_left_is_a_miss_and_is_removed(load, folder):
    core = load("llama", method="none")
    filled(core, folder, [text(0, 300)])
    second = folder.files()[-2].path
    half = second.rename(second.with_name(f".123.456.{second.name}"))
    assert filled(core, folder, [text(0, 300)]) == [256]
    assert not half.exists()


def test_a_full_disk_loses_no_request_and_is_named_once(load, folder, monkeypatch, notices):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(block_file, "_private", full)
    core = load("llama")
    batch = Batch(core, folder=folder, nbytes=0)
    for _ in range(3):
        request = batch.ask(text(0, 30))
        batch.cache.store.disk.wait()
        assert (request.cached_tokens, request.reply.tokens) == (0, cold(core, request))
    assert notices.text.count("No space left") == 1 and not folder.files()


def test_one_limit_holds_across_models_and_the_disk_keeps_room(load, folder, monkeypatch):
    folder.limit = 700 * TOKEN_BYTES
    cores = [load("llama", method="none"), load("llama_tied", method="none")]
    for core, seed in [(cores[0], 0), (cores[1], 1), (cores[0], 0), (cores[0], 2)]:
        filled(core, folder, [text(seed, 250)])
        assert 0 < sum(file.nbytes for file in folder.files()) <= folder.limit
    assert [filled(cores[seed], folder, [text(seed, 250)]) for seed in (0, 1)] == [[249], [0]]
    # The start of a conversation that is larger than the limit is kept.
    assert [filled(cores[0], folder, [text(3, 900)]) for _ in range(2)] == [[0], [512]]

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=10**9))
    filled(cores[0], folder, [text(4, 50)])
    assert not folder.files()


def test_two_servers_share_a_folder(load, folder):
    core = load("llama", method="none")
    prompts = [text(0, 30) + text(seed, 30) for seed in (1, 2)]
    batches = [Batch(core, folder=folder) for _ in prompts]
    for batch, prompt in zip(batches, prompts, strict=True):
        batch.ask(prompt)
        batch.cache.store.save()
    for batch in batches:
        batch.cache.close()
    assert filled(core, folder, prompts) == [59, 59]


def test_replies_do_not_wait_for_the_disk(load, folder, monkeypatch):
    release, write = threading.Event(), block_file.write
    monkeypatch.setattr(block_file, "write", lambda *arguments: release.wait(60) and write(*arguments))
    core = load("llama")
    batch = Batch(core, folder=folder, nbytes=0)
    batch.ask(text(0, 30))
    again = batch.ask(text(0, 30))
    assert batch.cache.writing and not folder.files()
    assert (again.cached_tokens, again.reply.tokens) == (29, cold(core, again))
    release.set()
    batch.cache.close()
    assert folder.files()


def test_a_writer_that_falls_behind_holds_only_so_much_and_loses_nothing_still_in_memory(load, folder, monkeypatch):
    release, write = threading.Event(), block_file.write
    monkeypatch.setattr(block_file, "write", lambda *arguments: release.wait(60) and write(*arguments))
    monkeypatch.setattr(disk, "MAX_JOBS", 2)
    core = load("llama", method="none")
    batch = Batch(core, folder=folder, conversations=4)
    prompts = [[number, *text(number, 9)] for number in range(16)]
    held = []
    for prompt in prompts:
        batch.ask(prompt, 1)
        held.append(batch.cache.nbytes)
    release.set()
    batch.cache.close()
    assert held[-1] == held[8]
    assert filled(core, folder, prompts[:2] + prompts[-4:]) == [9] * 6


@pytest.mark.parametrize("is_full", [False, True])
def test_writing_does_not_list_the_folder_each_time(load, folder, monkeypatch, is_full):
    (other := folder.path / f"other-{0:032x}").mkdir(parents=True)
    for number in range(200):
        (other / f"{number:032x}-rows.kv").write_bytes(bytes(50_000))
    if is_full:
        folder.limit = 200 * 50_000
    batch = Batch(load("llama", method="none"), folder=folder)
    listings, files = [], folder.files
    monkeypatch.setattr(folder, "files", lambda: listings.append(1) or files())
    for number in range(30):
        batch.ask([number, *text(number, 29)], 1)
    batch.cache.close()
    assert len(listings) <= 3 * is_full
    assert len([file for file in files() if file.path.parent != other]) >= 30
    assert sum(file.nbytes for file in files()) <= folder.limit


def test_one_limit_holds_across_servers(load, folder):
    core = load("llama", method="none")
    batches = [Batch(core, folder=CacheFolder(folder.path, 250 * TOKEN_BYTES)) for _ in range(3)]
    for seed, batch in enumerate(batches):
        batch.ask(text(seed, 100), 1)
        batch.cache.close()
    assert 100 * TOKEN_BYTES < sum(file.nbytes for file in folder.files()) <= 250 * TOKEN_BYTES


@pytest.mark.parametrize("fault", ["a file in its place", "a lock that is never released"])
def test_a_folder_that_fails_costs_only_the_cache(load, folder, monkeypatch, notices, fault):
    monkeypatch.setattr(disk, "LOCK_SECONDS", 0.1)
    lock = folder.lock()
    if fault == "a file in its place":
        folder.path.touch()
    else:
        folder.create()
        lock.acquire()
    assert filled(load("llama", method="none"), folder, [text(0, 30)] * 2) == [0, 29]
    assert notices.text.count("cannot be written") == 1


def test_prompts_that_are_not_used_expire_at_a_start_and_while_a_server_idles(load, folder, monkeypatch):
    core, prompts = load("llama", method="none"), [[1, *text(0, 30)], [2, *text(1, 30)]]
    start = time.time_ns()

    def go_to(day):
        monkeypatch.setattr(time, "time_ns", lambda: start + day * 86_400 * 10**9)
        monkeypatch.setattr(time, "time", lambda: start / 1e9 + day * 86_400)

    filled(core, folder, prompts)
    go_to(13)
    assert filled(core, folder, prompts[:1]) == [30]
    go_to(15)
    batch = Batch(core, folder=folder)
    assert [batch.cache.reusable(prompt) for prompt in prompts] == [30, 0]
    go_to(28)
    monkeypatch.setattr(prefix, "SAVE_AFTER_SECONDS", -1)
    batch.cache.step(idle=True)
    batch.cache.close()
    assert not folder.files()


def test_the_user_is_told_once_that_prompts_are_kept(load, folder, notices):
    core = load("llama", method="none")
    for _ in range(2):
        filled(core, CacheFolder(folder.path), [])
        assert notices.text.count(f"Prompts are kept on disk, in {folder.path}") == 1


def test_backups_leave_out_the_prompts_and_nothing_else(load, folder, monkeypatch):
    folder.create()
    (folder.path / "mine.txt").touch()
    filled(load("llama", method="none"), folder, [text(0, 30)])
    model = folder.files()[0].path.parent
    assert list(folder.path.rglob("CACHEDIR.TAG")) == [model / "CACHEDIR.TAG"]
    assert (model / "CACHEDIR.TAG").read_bytes()[:43] == b"Signature: 8a477f597d28d172789f06886806bc55"

    (model / "CACHEDIR.TAG").unlink()  # An earlier release wrote none.
    commands = []
    monkeypatch.setattr(backups, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command))
    folder.sweep(0, set())
    ((*_, value, marked),) = commands
    assert (plistlib.loads(bytes.fromhex(value)), marked) == ("com.apple.backupd", str(model))


def test_the_cache_command_shows_and_clears_only_our_files(load, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = CacheFolder(tmp_path / "mlxspec" / "prompts")
    filled(load("llama"), folder, [text(0, 30)])
    (entry,) = cli("cache", "--json").json()["prompt_cache"]
    assert entry["model"] == "llama" and entry["bytes"] > 29 * TOKEN_BYTES
    assert "prompts for llama" in cli("cache").out
    theirs = [folder.files()[0].path.with_name("notes.kv"), tmp_path / "mlxspec" / "head.safetensors"]
    for path in theirs:
        path.write_text("mine")
    shown = cli("cache", "clear", "--json").json()
    assert shown["prompt_cache"] == [] and all(path.exists() for path in theirs)
    assert {"name": "head.safetensors", "bytes": 4, "path": str(theirs[1])} in shown["other"]
    cli("serve", "--prompt-cache-dir", theirs[1] / "below").refused("--prompt-cache-dir")
