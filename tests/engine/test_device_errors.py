"""Metal reports a failed command buffer late, once, and to whoever waits next. It must end only what it touched."""

import os
import signal

import mlx.core as mx
import pytest
from support.oracles import PROMPT, plain

import mlxspec
from mlxspec import _machine
from mlxspec._api import load_core
from mlxspec._cli import app
from mlxspec._decode.round import Round
from mlxspec._decode.sequence import Sequence
from mlxspec._engine.admission import Limits
from mlxspec._engine.batching import CacheSettings, make_scheduler
from mlxspec._engine.conversation import Conversation
from mlxspec._engine.memory import MemoryBudget
from mlxspec._serve.chat_request import Refusal

OTHER_PROMPT = list(b"one two three")
FAILED = "[METAL] Command buffer execution failed:"
TIMEOUTS = [
    f"{FAILED} Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity).",
    f"{FAILED} Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout).",
]
WATCHDOG = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"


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
    return load_core(checkpoint("llama"), backend="stock", method="none", max_tokens=6)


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
def chunks(monkeypatch):
    """The most tokens that each prefill chunk was allowed."""
    sizes, prefill_chunk = [], Sequence.prefill_chunk

    def noted(sequence, prompt, size, *rest):
        sizes.append(size)
        prefill_chunk(sequence, prompt, size, *rest)

    monkeypatch.setattr(Sequence, "prefill_chunk", noted)
    return sizes


@pytest.mark.parametrize("words", TIMEOUTS)
def test_a_prompt_that_times_out_is_read_again_in_smaller_chunks(checkpoint, core, pending, chunks, notices, words):
    pending.append(RuntimeError(words))
    *_, last = Conversation(core, prefill_step_size=20).stream(PROMPT)
    assert last.result.tokens == plain(checkpoint("llama"), count=6)[0]
    assert chunks == [20, 10, 10] and "macOS stopped" in notices.text


@pytest.mark.parametrize("method", ["none", "draft-model"])
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_reply_that_times_out_goes_on_from_where_it_was(checkpoint, pending, notices, name, method):
    drafting = {"draft_model": checkpoint("llama", bits=4), "num_draft_tokens": 2} if method != "none" else {}
    engine = mlxspec.load(checkpoint(name), backend="stock", method=method, max_tokens=12, **drafting)
    streamed = []
    for chunk in engine.stream(PROMPT):
        streamed.append(chunk.token)
        if len(streamed) == 3:
            pending.append(RuntimeError(TIMEOUTS[0]))
    assert streamed == [*plain(checkpoint(name), count=12)[0], None]
    assert notices.text.count("macOS stopped") == 1


def test_a_time_out_in_the_middle_of_keeping_a_round_loses_no_token_silently(core, monkeypatch):
    failures = [RuntimeError(TIMEOUTS[0])]
    commit = Sequence.commit

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        commit(*arguments)

    monkeypatch.setattr(Sequence, "commit", fail_once)
    with pytest.raises(mlxspec.MlxspecError, match="macOS stopped"):
        list(Conversation(core).stream(PROMPT))


def test_every_request_of_a_batch_outlives_a_time_out(checkpoint, core, pending):
    scheduler = make_scheduler(core, core.defaults, Limits(), CacheSettings(), MemoryBudget())
    requests = [submit(core, scheduler, prompt) for prompt in (PROMPT, OTHER_PROMPT)]
    while not all(request.reply.tokens for request in requests):
        scheduler.step()
    pending.append(RuntimeError(TIMEOUTS[0]))
    run(scheduler)
    for request in requests:
        assert request.is_retried and request.reply.tokens == plain(checkpoint("llama"), request.prompt.tokens, 6)[0]


def time_out(*_):
    raise RuntimeError(TIMEOUTS[0])


def test_after_a_second_time_out_the_server_says_to_try_again(core, chunks, monkeypatch):
    monkeypatch.setattr(Round, "read", time_out)
    scheduler = Conversation(core).scheduler
    request = submit(core, scheduler, PROMPT)
    run(scheduler)
    refusal = Refusal.of(request.error)
    assert refusal.status == 503 and "--prefill-step-size" in str(refusal)
    assert chunks == [2048, 128]


def test_after_a_second_time_out_a_chat_goes_on(checkpoint, cli, monkeypatch):
    def turns(*_):
        with monkeypatch.context() as patch:
            patch.setattr(Round, "read", time_out)
            yield "one"
        yield "two"

    monkeypatch.setattr("mlxspec._cli.chat_session.read_turns", turns)
    flags = ["--model", checkpoint("llama"), "--backend", "stock", "-m", 4]
    outcome = cli("chat", *flags)
    assert outcome.status == 0 and "error: macOS stopped" in outcome.err
    assert outcome.out.strip() == cli("generate", *flags, "-p", "two").out.strip() != ""


def test_a_time_out_outside_a_reply_is_explained(checkpoint, cli, tmp_path, monkeypatch):
    source = checkpoint("llama")
    monkeypatch.setattr(mx, "eval", time_out)
    cli("convert", "--hf-path", source, "--mlx-path", tmp_path / "out", "-q").refused("macOS stopped")


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({WATCHDOG: "0"}, "0")])
def test_the_command_relaxes_the_watchdog_unless_the_user_has_chosen(monkeypatch, given, expected):
    seen = []
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(app, "run", lambda _: seen.append(os.environ[WATCHDOG]))
    app.main()
    assert seen == [expected]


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
    monkeypatch.setattr("mlxspec._cli.chat_session.read_turns", lambda *_: iter(["one", "two"]))
    outcome = cli("chat", "--model", checkpoint("llama"), "--backend", "stock", "-m", 2)
    assert outcome.status == 0 and outcome.out.count("\n") >= 2
    assert wired_limits == [0, 2**40, 0]
