"""Metal reports a failed command buffer late, once, and to whoever waits next. It must end only what it touched."""

import mlx.core as mx
import pytest
from support.oracles import PROMPT, plain

import mlxspec
from mlxspec import _machine
from mlxspec._decode.round import Round
from mlxspec._engine.conversation import Conversation

OTHER_PROMPT = list(b"one two three")


@pytest.fixture
def pending(monkeypatch):
    """A test puts errors in this list. A wait raises the first, and a synchronize also outlasts the others."""
    errors = []

    def reporting(wait, drains=False):
        def waited(*arguments):
            result = wait(*arguments)
            if errors:
                error = errors.pop(0)
                if drains:
                    errors.clear()
                raise error
            return result

        return waited

    monkeypatch.setattr(mx, "eval", reporting(mx.eval))
    monkeypatch.setattr(mx, "synchronize", reporting(mx.synchronize, drains=True))
    monkeypatch.setattr(Round, "read", reporting(Round.read))
    return errors


@pytest.fixture(scope="module")
def core(checkpoint):
    return mlxspec.load(checkpoint("llama"), backend="stock", method="none", max_tokens=6)._core


def failure():
    return RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")


def submit(core, scheduler, prompt):
    request = core.request(core.encode(prompt, core.defaults), core.defaults)
    scheduler.add(request)
    return request


def with_a_pass_queued_ahead(core):
    scheduler = Conversation(core).scheduler
    request = submit(core, scheduler, PROMPT)
    while not scheduler.decoder.in_flight:
        scheduler.step()
    return scheduler, request


def run(scheduler):
    while scheduler.busy:
        scheduler.step()


def test_a_failed_pass_ends_its_own_request_and_not_the_one_that_prefills_next(checkpoint, core, pending):
    scheduler, touched = with_a_pass_queued_ahead(core)
    pending.append(failure())
    other = submit(core, scheduler, OTHER_PROMPT)
    run(scheduler)
    assert "METAL" in str(touched.error)
    assert other.error is None and other.reply.tokens == plain(checkpoint("llama"), OTHER_PROMPT, 6)[0]


def test_a_second_failure_of_the_same_round_does_not_reach_the_next_request(core, pending):
    scheduler, touched = with_a_pass_queued_ahead(core)
    pending += [failure(), failure()]
    run(scheduler)
    other = submit(core, scheduler, OTHER_PROMPT)
    run(scheduler)
    assert touched.finish_reason == "failed" and other.finish_reason == "length"


def test_a_failed_pass_that_nobody_reads_ends_no_request_and_its_cache_is_not_reused(core, pending):
    scheduler, cancelled = with_a_pass_queued_ahead(core)
    scheduler.abort(cancelled)
    pending.append(failure())
    again = submit(core, scheduler, PROMPT)
    run(scheduler)
    assert (again.finish_reason, again.cached_tokens) == ("length", 0)


@pytest.fixture
def wired_limits(monkeypatch):
    limits = [0]

    def set_wired_limit(limit):
        limits.append(limit)
        return limits[-2]

    monkeypatch.setattr(_machine, "gpu_memory", lambda: 2**40)
    monkeypatch.setattr(mx, "set_wired_limit", set_wired_limit)
    return limits


def test_a_failure_while_unwiring_still_restores_the_limit(pending, wired_limits):
    with pytest.raises(RuntimeError, match="METAL"), _machine.wired_memory():
        pending.append(failure())
    assert wired_limits == [0, 2**40, 0] and _machine.wired_memory.users == 0


def test_chat_stays_wired_between_turns(checkpoint, cli, wired_limits, monkeypatch):
    monkeypatch.setattr("mlxspec._cli.chat_session.read_turns", lambda commands: iter(["one", "two"]))
    outcome = cli("chat", "--model", checkpoint("llama"), "--backend", "stock", "-m", 2)
    assert outcome.status == 0 and outcome.out.count("\n") >= 2
    assert wired_limits == [0, 2**40, 0]
