"""Batching, the prompt cache and constraints, with the scheduler stepped by hand."""

import json

import mlx.core as mx
import numpy as np
import pytest
from support.oracles import PROMPT, Scripted, chi_squared_fits, plain, script, stock_model
from support.tiny import agent

import mlxspec
from mlxspec._api import load_core
from mlxspec._chat.events import End, Reasoning, Text
from mlxspec._decode.draft import Draft
from mlxspec._decode.reply import Reply
from mlxspec._engine.batching import CacheSettings
from mlxspec._model.model import FINAL, Block
from mlxspec._model.tree import Tree
from mlxspec._serve.chat_request import ChatRequest, Refusal
from mlxspec._serve.models import ServedModel
from mlxspec._serve.served_reply import open_reply
from mlxspec._serve.worker import ServerLimits, Worker

PAIRS = [("llama", "llama_tied"), ("llama_sliding", "llama_sliding"), ("qwen3_5", None), ("gemma4", "gemma4_assistant")]
SYSTEM = {"role": "system", "content": "Be brief, and be right, and never say the same thing twice."}
FAMILIES = ["llama_sliding", "qwen2", "qwen3_moe", "gemma3", "gemma4", "gemma4_moe", "gpt_oss", "deepseek_v3"]
FAMILIES += ["glm4_moe", "mimo", "qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt2"]


class Harness:
    def __init__(self, engine, **limits):
        self.engine = engine
        self.model = ServedModel("tiny", lambda: engine._core)
        self.worker = Worker([self.model], ServerLimits(**limits))
        self.scheduler = self.model.loaded.scheduler

    def send(self, prompt, max_tokens=16, options=None, **fields):
        answer = open_reply(
            self.engine._core, ChatRequest(prompt, {"max_tokens": max_tokens, **(options or {}), **fields})
        )
        answer.events = []
        answer.deliver, answer.tokens = answer.events.append, answer.request.reply.tokens
        self.worker.acquire(self.model)
        self.worker.submit(answer, self.model)
        return answer

    def finish(self, *answers):
        for _ in range(2000):
            if all(t.events and isinstance(t.events[-1], End | Exception) for t in answers):
                return answers[0]
            self.worker.step()
        pytest.fail("a request is stuck")

    def ask(self, *arguments, **fields):
        return self.finish(self.send(*arguments, **fields))


def said(answer, kind=Text):
    return "".join(event.text for event in answer.events if isinstance(event, kind))


def user(text):
    return {"role": "user", "content": text}


def paired(checkpoint, name, drafter, **options):
    return mlxspec.load(checkpoint(name), draft_model=drafter and checkpoint(drafter), **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_shared_pass_gives_each_sequence_its_own_logits(checkpoint, name):
    target, rng = load_core(checkpoint(name), method="none", backend="stock").target, np.random.default_rng(0)
    target.tap(FINAL)
    assert bool(target.capabilities.batching) == (name != "gpt2")
    shapes = [(13, 1, None), (2, 4, Tree([-1, 0, 0, 1]) if target.capabilities.trees else None), (9, 3, None)]
    texts = [
        (mx.array(rng.integers(248, size=past)), mx.array(rng.integers(248, size=rows))) for past, rows, _ in shapes
    ]

    def outputs(together):
        blocks = [Block(block, target.make_cache(), tree) for (_, block), (*_, tree) in zip(texts, shapes, strict=True)]
        for (past, _), block in zip(texts, blocks, strict=True):
            target.forward(past, block.cache)
        found = []
        for _ in range(2):  # the second pass follows a rollback
            passes = target.verify(blocks) if together else [target.verify([block])[0] for block in blocks]
            found += [np.array(x) for output in passes for x in (output.logits, output.hidden[FINAL])]
            for block in blocks:
                block.cache.commit([0, 2] if block.tree else [0])
        return found

    for alone, shared in zip(outputs(False), outputs(True), strict=True):
        np.testing.assert_allclose(shared, alone, atol=1e-3)


def test_a_shared_pass_multiplies_by_each_matrix_once(checkpoint, tmp_path):
    target = load_core(checkpoint("qwen3_5", bits=4), method="none", backend="stock").target

    def products(count):
        outputs = target.verify([Block(mx.array([1, 2]), target.make_cache()) for _ in range(count)])
        mx.export_to_dot(str(tmp_path / "graph"), *(output.logits for output in outputs))
        return (tmp_path / "graph").read_text().count("QuantizedMatmul")

    assert products(1) == products(5) > 20


@pytest.mark.parametrize(("name", "drafter"), PAIRS)
@pytest.mark.parametrize("depth", [None, 3])
@pytest.mark.matrix
def test_eight_seeded_requests_each_get_the_text_they_get_alone(checkpoint, name, drafter, depth, backend):
    engine = paired(checkpoint, name, drafter, backend=backend, num_draft_tokens=depth)
    harness, answers = Harness(engine), []
    asked = [([SYSTEM, user("ab" * n)], 10 + 2 * n, {"temp": 0.9, "seed": n}) for n in range(8)]
    for request in asked:
        answers.append(harness.send(*request))
        harness.worker.step()
    assert len(harness.scheduler.running) >= 4
    harness.finish(*answers)
    for answer, (messages, limit, options) in zip(answers, asked, strict=True):
        assert answer.tokens == engine.generate(messages, max_tokens=limit, method="none", **options).tokens
    assert depth is None or all(answer.request.stats.drafted for answer in answers if answer.tokens)
    assert all(
        answer.request.cached_tokens > len(SYSTEM["content"]) for answer in answers[2:]
    )  # copied from those still running


@pytest.mark.parametrize(("name", "drafter"), [*PAIRS, ("mamba", None)])
@pytest.mark.parametrize("kv_bits", [None, 8])
@pytest.mark.matrix
def test_a_warm_cache_gives_the_cold_reply(checkpoint, name, drafter, backend, kv_bits, monkeypatch):
    monkeypatch.setattr("mlxspec._model.kv.WindowCache.step", 8)
    cache = {"kv_bits": kv_bits, "quantized_kv_start": 0} if name != "mamba" else {}
    engine = paired(checkpoint, name, drafter, backend=backend, num_draft_tokens=3, **cache)
    # In `auto`, the cold reply would be drafted from the warm one.
    engine._core.defaults = engine._core.defaults.updated({"method": engine._core.methods[0].name})
    a, b = [SYSTEM, user("one")], [SYSTEM, user("two")]
    turn = [*a, {"role": "assistant", "content": "Not what it said."}, user("three")]
    harness, shared = Harness(engine), len(SYSTEM["content"]) + 8
    for messages, least in [(a, 0), (b, shared), (a, shared + 10), (turn, shared + 10), (b, shared + 10), (a, shared)]:
        warm, cold = harness.ask(messages), engine.generate(messages, max_tokens=16)
        assert (warm.tokens, warm.request.stats.accepted) == (cold.tokens, cold.accepted)
        assert warm.request.cached_tokens >= least


def test_a_server_can_do_without_a_prompt_cache(checkpoint):
    harness = Harness(mlxspec.load(checkpoint("llama")), cache=CacheSettings(conversations=0))
    assert [harness.ask([1] * 20, 2).request.cached_tokens for _ in range(2)] == [0, 0]


def test_a_long_prompt_stalls_no_stream_and_a_hang_up_frees_its_place_in_a_round(checkpoint):
    harness = Harness(mlxspec.load(checkpoint("llama"), prefill_step_size=32), running=3, waiting=1)
    scheduler, stream = harness.scheduler, harness.send(PROMPT, 4000, logit_bias={255: -100})
    harness.worker.step()
    long, short, queued = (
        harness.send([5] * 3000),
        harness.send([6, 7], 4000, logit_bias={255: -100}),
        harness.send([8], 1),
    )
    with pytest.raises(Refusal, match="max-queue"):
        harness.send([9])
    for _ in range(10):
        before = len(stream.tokens)
        harness.worker.step()
        assert len(stream.tokens) > before
    assert short.tokens and not long.tokens and not queued.events
    long.cancelled = True
    harness.worker.step()
    assert scheduler.running[:2] == [stream.request, short.request] and long.request not in scheduler.running
    assert not scheduler.waiting and harness.finish(queued).tokens


def test_a_failure_ends_only_the_requests_that_it_touches(checkpoint):
    harness = Harness(mlxspec.load(checkpoint("llama")))
    good, bad = harness.send(PROMPT), harness.send(PROMPT[:5])
    bad.stream.transcript._parser.add = lambda text: 1 / 0
    harness.finish(good, bad)
    assert good.tokens == plain(checkpoint("llama"), count=16)[0] and bad.events[-1].status == 500


@pytest.mark.parametrize("nodes", [0, 5])
def test_logprobs_are_plain_decodings(checkpoint, nodes):
    tokens, expected = plain(checkpoint("llama"), count=16)
    engine = paired(checkpoint, "llama", "llama", backend="stock", num_draft_tokens=3, tree_nodes=nodes)
    answer = Harness(engine).ask(PROMPT, logprobs=3)
    found = [entry for event in answer.events if isinstance(event, Text) for entry in event.logprobs]
    assert [entry.token for entry in found] == tokens and answer.request.stats.accepted > 7
    for entry, row in zip(found, expected, strict=True):
        assert [token for token, _ in entry.top_logprobs] == np.argsort(-row)[:3].tolist()
        assert [entry.logprob, entry.top_logprobs[2][1]] == pytest.approx(np.sort(row)[[-1, -3]], abs=1e-3)


def test_bias_and_penalties_over_the_whole_reply(checkpoint):
    model, tokens = stock_model(checkpoint("llama"))[0], []
    for _ in range(60):
        logits, counts = np.array(model(mx.array([PROMPT + tokens]))[0, -1]), np.bincount([*tokens, 256])[:256]
        logits[[7, 255]] += [9, -100]
        tokens.append(int((logits - 0.7 * counts - 1.5 * (counts > 0)).argmax()))
    engine = paired(checkpoint, "llama", "llama", backend="stock", num_draft_tokens=4)
    answer = Harness(engine).ask(
        PROMPT, 60, {"frequency_penalty": 0.7, "presence_penalty": 1.5}, logit_bias={7: 9, 255: -100}
    )
    assert answer.tokens == tokens and answer.request.stats.accepted == answer.request.stats.drafted


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def agent_folder(tmp_path_factory):
    return agent.write_agent(tmp_path_factory.mktemp("agent"))


@pytest.mark.parametrize("key", ["no", "ok"])
def test_a_grammar_starts_inside_a_block(agent_folder, monkeypatch, key):
    engine, bias = mlxspec.load(agent_folder), {ord("{"): 20.0, ord("n"): 15.0}
    expected = Harness(mlxspec.load(agent_folder, method="none")).ask(
        [user("hi")], 40, json_schema=SCHEMA, logit_bias=bias
    )
    draft_tokens = [agent.IDS["</think>"], *f'{{"{key}"'.encode()]
    monkeypatch.setattr(Scripted, "propose", lambda self, *_: Draft.after(self.tokens, draft_tokens))
    rounds = []
    add_round = Reply.add_round
    monkeypatch.setattr(Reply, "add_round", lambda *given: rounds.append(given[1]) or add_round(*given))
    answer = Harness(script(engine, [])).ask([user("hi")], 40, json_schema=SCHEMA, logit_bias=bias)
    assert answer.tokens == expected.tokens and said(answer, Reasoning) == "I should look."
    assert list(json.loads(said(answer))) == ["ok"]
    # The forced key takes the place of an illegal one, up to the depth of 4.
    assert [agent.IDS["</think>"], *(b'{"ok":' if key == "ok" else b'{"ok')] in rounds


def test_sampling_under_a_grammar_has_the_targets_distribution(checkpoint):
    harness = Harness(paired(checkpoint, "llama", "llama_tied", num_draft_tokens=2), running=20)
    logits = np.array(stock_model(checkpoint("llama"))[0](mx.array([[*PROMPT, ord('"')]]))[0, -1])[list(b"abcd")] / 3
    answers = []
    for _ in range(15):
        answers += [harness.send(PROMPT, 3, {"temp": 3.0}, json_schema={"enum": list("abcd")}) for _ in range(20)]
        harness.finish(*answers)
    counts = [sum(json.loads(said(answer)) == letter for answer in answers) for letter in "abcd"]
    shares = np.exp(logits) / np.exp(logits).sum()
    assert chi_squared_fits(counts, shares) and not chi_squared_fits(counts, np.roll(shares, 2))
