"""A model that overflows our own cast to float16. The oracle is the same model, loaded in bfloat16 from the start."""

import json
import shutil

import mlx.core as mx
import pytest
from support import macs, tiny
from support.batching import Batch

import mlxspec
from mlxspec._api import load_core
from mlxspec._engine import overflow
from mlxspec._engine.conversation import Conversation, generate
from mlxspec._engine.prompt_cache.folder import CacheFolder

RARE = ord("z")
CALM = [ord(letter) for letter in "a calm prompt, " * 4]
REPLY = {"max_tokens": 6, "num_draft_tokens": 2}


@pytest.fixture(autouse=True)
def on_an_m2(monkeypatch, tmp_path):
    macs.pretend(monkeypatch, tmp_path, "M2 Max")


def with_huge_embedding(name, folder, token):
    """This token's activations are past float16's greatest number, 65,504."""

    def edit(weights):
        [key] = [key for key in weights if key.endswith("embed_tokens.weight") and "mtp" not in key]
        weights[key][token, 0] = 1e5
        return weights

    return tiny.write(name, folder, dtype="bfloat16", edit=edit)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return with_huge_embedding("qwen3_5", tmp_path_factory.mktemp("overflow"), RARE)


def published(folder, prompt, **options):
    return generate(load_core(folder, backend="stock", dtype="bfloat16"), prompt, **REPLY | options).tokens


def test_an_overflow_at_load_is_said_once_and_remembered(cli, tmp_path):
    folder = with_huge_embedding("llama", tmp_path / "model", 0)
    command = ["generate", "--model", folder, "-m", 6, "--backend", "stock", "--json"]
    first, second = cli(*command), cli(*command)
    assert first.json()["tokens"] == second.json()["tokens"] == cli(*command, "--dtype", "bfloat16").json()["tokens"]
    assert "reloaded as published" in first.err and "float16" not in second.err
    [note] = overflow.folder().iterdir()
    assert json.loads(note.read_text()) == {"version": 1, "model": str(folder.resolve()), "adapter": None}


def test_a_reply_that_overflows_halfway_goes_on_and_keeps_its_head(hybrid, notices):
    options = {"logit_bias": {RARE: 100}, "presence_penalty": 200}  # The first token is the rare one, and no other.
    engine = mlxspec.load(hybrid, backend="stock")
    assert engine._core.target.dtype == mx.float16
    result = engine.generate(CALM, **REPLY | options)
    assert result.tokens == published(hybrid, CALM, **options) and result.tokens.count(RARE) == 1
    assert result.method == "mtp" and notices.text.count("reloaded as published") == 1
    assert engine._core.methods[0].network.norm.weight.dtype == mx.bfloat16
    assert load_core(hybrid, backend="stock").target.dtype == mx.bfloat16


def test_everything_that_shares_the_model_starts_over(hybrid, tmp_path):
    core = load_core(hybrid, backend="stock", num_draft_tokens=2)
    talk = Conversation(core, max_tokens=6)
    list(talk.stream(CALM))
    batch = Batch(core, folder=CacheFolder(tmp_path / "prompts", 10**9))
    batch.ask(CALM)
    old_key = batch.scheduler.cache.store.disk.key
    prompts = [CALM[:40], [RARE, *CALM], [*CALM, RARE]]
    requests = [batch.send(prompt, 12) for prompt in prompts]
    batch.finish(*requests)
    assert [len(request.reply.tokens) for request in requests] == [12] * 3
    assert requests[1].reply.tokens[:6] == published(hybrid, prompts[1], logit_bias=requests[1].options.logit_bias)
    assert batch.memory.caches == [batch.scheduler.cache] and batch.scheduler.cache.store.disk.key != old_key
    *_, last = talk.stream(CALM)
    assert (last.result.cached_tokens, last.result.tokens) == (0, published(hybrid, CALM))
    batch.scheduler.close()


def test_check_and_bench_go_on_too(hybrid, cli, tmp_path):
    checked = cli("check", "--model", hybrid, "-p", "zz top", "-m", 8, "--backend", "stock", "--json")
    findings = {finding["name"]: finding["status"] for finding in json.loads(checked.out)["findings"]}
    assert findings["output"] == "ok" and "reloaded as published" in checked.err
    shutil.rmtree(overflow.folder())
    (tmp_path / "prompts.txt").write_text("zz top")
    flags = ["--prompts", tmp_path / "prompts.txt", "-m", 4, "--repeats", 1, "--methods", "mtp:2", "--no-mlx-lm"]
    timed = cli("bench", "--model", hybrid, *flags, "--backend", "stock", "--json")
    assert timed.json()["complete"] and "reloaded as published" in timed.err


def test_a_cast_that_the_user_asked_for_is_kept(hybrid, cli):
    outcome = cli("generate", "--model", hybrid, "-p", "z", "--backend", "stock", "--dtype", "float16")
    outcome.refused("overflow float16", "--dtype bfloat16")
    assert not overflow.folder().exists()


def test_damaged_weights_are_an_error_after_one_reload(tmp_path):
    def damage(weights):
        weights["model.embed_tokens.weight"][RARE] = float("nan")
        return weights

    engine = mlxspec.load(tiny.write("llama", tmp_path / "model", dtype="bfloat16", edit=damage), backend="stock")
    with pytest.raises(mlxspec.MlxspecError, match="probably damaged"):
        engine.generate([RARE, RARE], max_tokens=2)


@pytest.mark.parametrize("command", ["run", "generate", "chat", "serve", "launch", "check", "bench", "train"])
def test_every_command_that_loads_a_model_takes_a_float_type(cli, command):
    assert "--dtype" in cli(command, "--help").out
