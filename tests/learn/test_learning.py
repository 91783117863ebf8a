"""`--learn` in a server and a chat. The model speaks a synthetic language, and its own head has been spoiled."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from support import seeing, tiny
from support.oracles import PROMPT, reference
from support.servers import serving
from support.tiny import language
from support.tuning import write_pair

from mlxspec._api import load_core
from mlxspec._cli.chat_input import IdleWork, read_turns
from mlxspec._engine.batching import CacheSettings
from mlxspec._engine.conversation import Conversation, generate
from mlxspec._engine.prompt_cache.folder import CacheFolder
from mlxspec._serve.chat_request import ChatRequest
from mlxspec._serve.models import ServedModel
from mlxspec._serve.served_reply import open_reply
from mlxspec._serve.worker import ServerLimits, Worker
from mlxspec._tools.learn import learner, lesson, syllabus
from mlxspec._tools.learn.learner import start_learning
from mlxspec._tools.learn.store import LearningStore
from mlxspec._tools.train import tuner

PAIRS = [(first, second) for first in language.LETTERS for second in language.LETTERS]
OLD_PROMPTS = [language.text(*pair, 4) for pair in PAIRS[::4]]
NEW_PROMPT = language.text(*PAIRS[1], 24)
GREEDY = {"max_tokens": 24, "temp": 0}
SEEDED = {"max_tokens": 12, "temp": 4, "seed": 3}


@pytest.fixture(autouse=True)
def short_lessons(monkeypatch):
    monkeypatch.setattr(learner, "QUIET_SECONDS", 0)
    monkeypatch.setattr(learner, "POWER_SECONDS", 0)
    monkeypatch.setattr(learner, "STEP_SECONDS", 0)
    monkeypatch.setattr("psutil.sensors_battery", lambda: None)
    monkeypatch.setattr(syllabus, "HELD_OUT_TOKENS", 72)
    monkeypatch.setattr(syllabus, "LEAST_TOKENS", 200)
    monkeypatch.setattr(lesson, "STUDY_ROWS", (32,))
    monkeypatch.setattr(lesson, "BATCH_ROWS", 60)
    monkeypatch.setattr(tuner, "RATE", 0.1)
    monkeypatch.setattr(tuner, "WARM_UP_STEPS", 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tensors = {name: x.astype(np.float32) for name, x in reference("trained").items()}
    fc = tensors["mtp.fc.weight"]
    tensors["mtp.fc.weight"] = fc + np.random.default_rng(0).normal(0, 3 * fc.std(), fc.shape).astype(np.float32)
    return tiny.write("qwen3_5", tmp_path_factory.mktemp("spoiled") / "model", edit=lambda _: tensors, **language.SIZES)


def learning_core(model, **keywords):
    core = load_core(model, **{"num_draft_tokens": 2} | keywords)
    start_learning(core)
    return core


class Server:
    """A worker that the test steps."""

    def __init__(self, model, disk=None, **keywords):
        served = ServedModel.on_disk("model", lambda: learning_core(model, **keywords), model)
        self.worker = Worker([served], ServerLimits(cache=CacheSettings(100, folder=disk and CacheFolder(disk))))
        self.served = served
        self.core = served.loaded.core

    @property
    def report(self):
        return self.core.learner.report

    def ask(self, *prompts, **options):
        """Returns the last one's request."""
        for prompt in prompts:
            self.worker.acquire(self.served)
            stream = open_reply(self.core, ChatRequest(prompt, GREEDY | options))
            self.worker.submit(stream, self.served)
        self.worker.step()
        while self.worker.streams:
            self.worker.step()
        return stream.request

    def idle_until(self, words, steps=20_000):
        for _ in range(steps):
            self.worker.step()
            if words in self.report.status:
                return
        pytest.fail(self.report.status)

    def stop(self):
        self.worker.stopping = True
        self.worker.run()


def test_a_drafter_gains_in_a_running_server_and_no_reply_changes(model, tmp_path):
    plain = load_core(model, method="none")
    expected = [generate(plain, NEW_PROMPT, **options).tokens for options in (GREEDY, SEEDED)]
    assert expected[0] == language.text(*PAIRS[1], 48)[24:] and expected[1] != expected[0][:12]
    original = {path: path.read_bytes() for path in model.iterdir()}
    server = Server(model, disk=tmp_path / "prompts")

    def probe(server, salt="probe"):
        requests = [server.ask(NEW_PROMPT, cache_salt=salt, **options) for options in (GREEDY, SEEDED)]
        assert [request.reply.tokens for request in requests] == expected
        return SimpleNamespace(rounds=requests[0].stats.rounds, cached=requests[0].cached_tokens)

    before = probe(server)
    server.ask(*OLD_PROMPTS)
    for stage in ("Reading", "pass 1"):
        server.idle_until(stage)
        assert probe(server).rounds == before.rounds
    first = server.core.methods[0]
    while not server.report.updates:
        server.worker.step()
    assert server.core.methods[0] is first and probe(server).cached  # It is on disk, and is about to be swapped in.
    server.idle_until("The next lesson")
    after = probe(server)
    assert after.cached == len(NEW_PROMPT) - 1 and after.rounds < 0.8 * before.rounds
    assert server.report.conversations == len(OLD_PROMPTS) and server.report.after > 1.2 * server.report.before

    fresh = probe(server, "another").rounds
    server.stop()
    restarted = Server(model, disk=tmp_path / "prompts")
    assert probe(restarted).cached == after.cached and probe(restarted, "a third").rounds == fresh
    restarted.idle_until("The next lesson", steps=5)
    assert restarted.report == server.report
    assert {path: path.read_bytes() for path in model.iterdir()} == original

    LearningStore().clear()
    restarted.ask(NEW_PROMPT)
    restarted.idle_until("The next lesson")
    restarted.worker.step()
    assert probe(restarted, "a fourth").rounds == before.rounds and restarted.report.updates == 0
    restarted.stop()


def test_a_drafter_that_has_not_gained_is_not_swapped_in_and_a_killed_lesson_is_given_again(model, monkeypatch):
    monkeypatch.setattr(tuner, "RATE", 0)
    monkeypatch.setattr(lesson, "EPOCHS", 1)
    killed = Server(model)
    killed.ask(*OLD_PROMPTS)
    killed.idle_until("Reading")
    server = Server(model)
    first = server.core.methods[0]
    server.idle_until("pass 1")
    server.idle_until("The next lesson")
    assert server.core.methods[0] is first and not list(LearningStore().path.glob("*.safetensors"))
    assert server.report.updates == 0 and server.report.after == server.report.before > 1


def test_a_lesson_waits_for_quiet_and_for_mains_and_gives_up_its_memory(model, monkeypatch, notices):
    server = Server(model)
    worker = server.worker
    server.ask(*OLD_PROMPTS)
    server.idle_until("Reading")
    passes = []
    forward = server.core.target.forward
    monkeypatch.setattr(server.core.target, "forward", lambda *arguments: passes.append(0) or forward(*arguments))

    def works():
        passes.clear()
        worker.step()
        worker.step()
        return bool(passes)

    assert works()
    worker.acquire(server.served)
    assert not works()
    worker.pool.release(server.served)
    with monkeypatch.context() as patch:
        patch.setattr(learner, "QUIET_SECONDS", 3600)
        assert not works()
    with monkeypatch.context() as patch:
        patch.setattr("psutil.sensors_battery", lambda: SimpleNamespace(power_plugged=False))
        assert not works() and "mains" in server.report.status
    assert works() and server.core.learner.nbytes

    def leave(nbytes):
        worker.memory.claims["others"] = 0
        worker.memory.claims["others"] = worker.memory.free - worker.memory.cached - nbytes
        worker.step()

    half = server.core.learner.nbytes / 2
    leave(half)
    assert 0 < server.core.learner.nbytes <= half  # It has started again with shorter examples.
    leave(10_000)
    assert not works() and not server.core.learner.nbytes and "spare memory" in server.report.status
    assert notices.text.count("--memory-limit") == 1
    del worker.memory.claims["others"]
    server.idle_until("Reading")


def test_a_lesson_that_fails_costs_no_reply(model, monkeypatch, notices):
    monkeypatch.setattr(tuner.Tuner, "study", lambda *_: 1 / 0)
    server = Server(model)
    server.ask(*OLD_PROMPTS)
    server.idle_until("failed")
    assert "A lesson failed" in notices.text
    (LearningStore().path / "conversations.sqlite").write_bytes(b"damaged" * 100)
    assert server.ask(NEW_PROMPT).reply.tokens == language.text(*PAIRS[1], 48)[24:]
    assert "cannot be kept" in notices.text


def test_a_chat_learns_between_its_turns_and_keeps_its_cache(model):
    chat = Conversation(learning_core(model), **GREEDY)

    def answer(prompt):
        return list(chat.stream(prompt, goes_on=True))[-1].result

    for prompt in OLD_PROMPTS:
        answer(prompt)
    before = answer(NEW_PROMPT)
    while chat.learn():
        pass
    after = answer(language.text(*PAIRS[1], 50))
    assert after.tokens == language.text(*PAIRS[1], 74)[50:] and chat.request.cached_tokens >= len(NEW_PROMPT) - 1
    assert after.accepted > before.accepted + 2


@pytest.mark.parametrize("name", ["llama model", "dflash2", "gemma4_assistant", "eagle3_sliding"])
def test_other_kinds_of_drafter_are_swapped_within_a_conversation(name, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("mlxspec._tools.train.score.HeldOutScore.clearly_beats", lambda *_: True)
    monkeypatch.setattr(syllabus, "HELD_OUT_TOKENS", 9)
    monkeypatch.setattr(syllabus, "LEAST_TOKENS", 5)
    monkeypatch.setattr(lesson, "EPOCHS", 1)
    core = learning_core(**write_pair(name, checkpoint, tmp_path / "base"))
    chat = Conversation(core, max_tokens=6, temp=0)
    for prompt in (PROMPT[1:], PROMPT[2:], PROMPT[3:], PROMPT):
        reply = list(chat.stream(prompt, goes_on=True))[-1].result.tokens
    while chat.learn():
        pass
    prompt = [*PROMPT, *reply, 98]
    result = list(chat.stream(prompt, goes_on=True))[-1].result
    assert core.learner.report.updates == 1 and chat.scheduler.cache.sequence.methods[0] is core.methods[0]
    assert result.tokens == generate(core, prompt, method="none", max_tokens=6, temp=0).tokens
    assert result.drafted and chat.request.cached_tokens >= len(PROMPT) - 1


def test_the_prompt_of_a_chat_does_idle_work_until_a_key_is_pressed(monkeypatch):
    events = []

    def step():
        events.append("step")
        if events.count("step") == 3:
            keyboard.send_text("hi\r")
        return True

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        assert next(read_turns(idle=IdleWork(step, lambda: events.append("pause")))) == "hi"
    assert events[:4] == ["pause", "step", "step", "step"] and "pause" in events[4:]


@seeing.needs_the_extra
def test_a_prompt_with_a_picture_is_answered_and_not_kept(tmp_path_factory):
    from PIL import Image

    core = learning_core(seeing.checkpoints(tmp_path_factory)("qwen3_5"), num_draft_tokens=None)
    for parts in ([Image.new("RGB", (64, 64)), "What is it?"], ["What is it?"]):
        assert generate(core, [seeing.user(*parts)], max_tokens=3, temp=0).tokens
    assert [model.conversations for model in LearningStore().models()] == [1]


def test_run_says_what_it_keeps_and_by_default_keeps_nothing(checkpoint, model, cli):
    run = ["run", checkpoint("llama"), "Hello", "-m", 3]
    assert cli(*run).status == 0
    assert "keeps nothing, since no drafter" in cli(*run, "--learn", "--method", "none").err
    assert not LearningStore().path.exists()
    said = cli(*run, "--learn").err
    assert "only keeps earlier replies for lookup" in said and str(LearningStore().path) in said
    assert [model.conversations for model in LearningStore().models()] == [1]


def test_a_server_keeps_replies_for_lookup_but_none_with_a_salt(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kept, salted = PROMPT, PROMPT[::-1]
    with serving(checkpoint("llama"), tmp_path, "--learn", "--backend", "stock") as server:
        for more in ({"prompt": kept}, {"prompt": salted, "cache_salt": "private"}):
            body = json.dumps({"max_tokens": 32, "temperature": 0} | more)
            assert server.http.post("/v1/completions", content=body).status_code == 200
        # It is still running, so nothing waits for a clean stop to be written.
        core = learning_core(checkpoint("llama"), backend="stock", method="suffix", num_draft_tokens=4)
    assert core.learner.report.conversations == 1
    recalled, unknown = (generate(core, prompt, max_tokens=32, temp=0).accepted for prompt in (kept, salted))
    assert recalled >= 24 > 2 * unknown
