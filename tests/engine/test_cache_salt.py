"""Requests with different salts learn nothing of each other's text."""

import pytest
from support.batching import Batch
from support.oracles import END

import mlxspec
from mlxspec._api import load_core
from mlxspec._drafters import lookup
from mlxspec._engine.prompt_cache.folder import CacheFolder

PROMPT = [97 + number * number % 23 for number in range(60)]
SALTS = ["", "first", "second"]


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_each_salt_has_its_own_prompts_in_memory_and_on_the_disk(checkpoint, tmp_path, name):
    core = load_core(checkpoint(name), backend="stock", method="none")

    def cached(batch, salts):
        requests = [batch.ask(PROMPT, checkpoints=[50], cache_salt=salt) for salt in salts]
        assert len({tuple(request.reply.tokens) for request in requests}) == 1
        return [request.cached_tokens >= 50 or request.cached_tokens for request in requests]

    batch = Batch(core, folder=CacheFolder(tmp_path, 10**9))
    assert cached(batch, SALTS * 2) == [0, 0, 0, True, True, True]
    batch.cache.close()
    restarted = Batch(core, folder=CacheFolder(tmp_path, 10**9))
    assert cached(restarted, ["third", *SALTS]) == [0, True, True, True]
    restarted.cache.close()
    assert not any(b"first" in path.read_bytes() for path in tmp_path.rglob("*.kv"))


@pytest.mark.parametrize("method", ["auto", "suffix"])
def test_lookup_drafts_only_from_replies_with_the_same_salt(checkpoint, method):
    settings = {"num_draft_tokens": 4, "max_tokens": 20, "logit_bias": {END: -100}, "temp": 1, "seed": 0}
    with mlxspec.load(checkpoint("llama"), backend="stock", method=method, **settings) as engine:
        results = [engine.generate(PROMPT, cache_salt=salt) for salt in SALTS * 2]
    alone = results[0].accepted
    assert [result.accepted for result in results[:3]] == [alone] * 3
    assert all(result.accepted > alone + 5 for result in results[3:])
    assert [result.cached_tokens > 0 for result in results] == [False] * 3 + [True] * 3


def test_the_counts_that_a_client_gets_leave_out_drafts_from_earlier_replies(checkpoint):
    settings = {"num_draft_tokens": 4, "max_tokens": 20, "logit_bias": {END: -100}, "temp": 1, "seed": 0}
    with mlxspec.load(checkpoint("llama"), backend="stock", method="suffix", **settings) as engine:
        first, second = [list(engine.stream(PROMPT))[-1] for _ in range(2)]
    assert second.result.accepted > first.result.accepted + 5
    assert second.events[-1].timings.accepted == first.events[-1].timings.accepted == first.result.accepted
    assert second.events[-1].timings.drafted <= first.events[-1].timings.drafted


def test_the_replies_of_all_salts_share_one_capacity(monkeypatch):
    monkeypatch.setattr(lookup, "CAPACITY", 200)
    replies = lookup.Replies()
    for length in (1, 30):
        for salt in range(100):
            replies.add([7] * length, str(salt))
            assert len(replies.by_salt) <= lookup.MAX_SALTS and sum(map(len, replies.by_salt.values())) <= 200
    assert len(replies.index("99")) >= 30
