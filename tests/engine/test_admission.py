"""Who runs when: memory, fairness and preemption, counted in steps and bytes."""

import gc
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from support.batching import Batch
from support.oracles import END

from mlxspec._api import load_core
from mlxspec._decode.request import Status
from mlxspec._engine import admission
from mlxspec._engine.admission import Limits
from mlxspec._engine.batching import fit_context
from mlxspec._engine.conversation import generate
from mlxspec._errors import ContextLengthError, MlxspecError


@pytest.fixture
def core(checkpoint):
    folder = checkpoint("llama", max_position_embeddings=200_000)
    return load_core(folder, backend="stock", method="none", prefill_step_size=100)


def text(seed, length):
    return np.random.default_rng(seed).integers(97, 123, length).tolist()


def test_prompts_that_do_not_fit_yet_wait_and_cached_ones_give_way(core):
    gc.collect()
    baseline, held, running = mx.get_active_memory(), [], []
    batch = Batch(core, room=lambda footprint: 2 * footprint(700) + footprint(800))
    batch.ask(old := text(9, 700))

    def measure():
        mx.synchronize()
        held.append(mx.get_active_memory() - baseline)
        running.append(len(batch.scheduler.running))

    batch.finish(*[batch.send(text(seed, 600 + 10 * seed)) for seed in range(6)], each_step=measure)
    assert max(running) == 2
    assert 0.6 * batch.room < max(held) <= batch.room
    assert batch.cache.reusable(old) == 0


def test_a_prompt_that_can_never_fit_is_refused_with_the_context_that_would(core):
    batch = Batch(core)
    batch.memory.capacity = core.resolved.memory.total(1000) - batch.memory.pass_bytes
    fit_context(core, batch.scheduler, limit_was_given=True)
    with pytest.raises(ContextLengthError, match="1000") as refused:
        core.encode(text(0, 1000), core.defaults)
    assert refused.value.limit == 1000 and "--memory-limit" in core.context_note
    assert len(batch.ask(text(0, 995), None).reply.tokens) == 5

    batch.memory.capacity = core.weight_bytes - batch.memory.pass_bytes
    with pytest.raises(MlxspecError, match="memory_limit"):
        fit_context(core, batch.scheduler, limit_was_given=True)


def test_the_default_limit_never_refuses_an_ordinary_prompt(core, notices):
    batch = Batch(core)
    batch.memory.capacity = core.weight_bytes - batch.memory.pass_bytes
    fit_context(core, batch.scheduler, limit_was_given=False)
    assert core.context_length == 8192 and "little memory" in notices.text


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_growing_replies_take_turns_and_keep_their_text(checkpoint, monkeypatch, notices, name):
    monkeypatch.setattr(admission, "REPLY_TOKENS", 10)
    monkeypatch.setattr(admission, "ROUND_TOKENS", 4)
    core = load_core(checkpoint(name), backend="stock", num_draft_tokens=2)
    batch = Batch(core, room=lambda footprint: 3 * footprint(25))
    options = {"max_tokens": 30, "temp": 0.8, "seed": 3, "logit_bias": {END: -100}}
    requests = [batch.send(text(seed, 10), **options) for seed in range(3)]
    lowest = []
    batch.finish(*requests, each_step=lambda: lowest.append(batch.memory.free))
    assert "Memory is full" in notices.text and min(lowest) >= 0
    assert [request.reply.tokens for request in requests] == [
        generate(core, request.prompt.tokens, **options).tokens for request in requests
    ]


def test_a_long_prompt_is_not_starved_by_a_stream_of_shorter_ones(core):
    batch = Batch(core)
    long, others = batch.send(text(0, 600), 1), []
    for step in range(3 * 6 + 3):
        others = [request for request in others if request.status is not Status.FINISHED]
        others += [batch.send(text(10 * step + number, 300), 1) for number in range(3 - len(others))]
        batch.scheduler.step()
    assert long.finish_reason == "length"


@pytest.mark.parametrize("length", [5, 400])
@pytest.mark.parametrize("limits", [Limits(), Limits(running=4)])
def test_no_number_of_long_prompts_blocks_a_short_one(core, limits, length):
    batch = Batch(core, limits)
    for first in range(40):
        batch.send([first] * (20_000 if first < 9 else 2000))
    batch.scheduler.step()
    short = batch.send(text(0, length), 1)
    for _ in range(2 + length // 66):
        batch.scheduler.step()
    assert short.finish_reason == "length"


def test_short_prompts_cannot_keep_a_large_one_from_its_memory(core):
    batch = Batch(core, room=lambda footprint: footprint(1000))
    batch.send(text(0, 5), 8)
    large = batch.send(text(1, 900), 1)
    overtakers = []
    for step in range(30):
        overtakers.append(batch.send([step, 1], 4))
        batch.scheduler.step()
    assert overtakers[0].reply.first_at < large.started_at


def test_notices_stop_quietly_when_their_reader_has_gone():
    code = "from mlxspec._cli import terminal; input(); terminal.say('a', 'note', 'cyan'); print('alive')"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stderr.close()
        process.stdin.write(b"\n")
        process.stdin.close()
        assert (process.stdout.read(), process.wait()) == (b"alive\n", 0)
