"""A server with several models, and one model on several ranks."""

import gc
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import httpx
import mlx.core as mx
import pytest
from support.oracles import PROMPT, plain
from support.servers import serving, two_free_ports

from mlxspec._api import load_core
from mlxspec._chat.events import End
from mlxspec._engine.conversation import generate
from mlxspec._errors import MlxspecError
from mlxspec._serve.chat_request import ChatRequest, Refusal
from mlxspec._serve.models import ServedModel
from mlxspec._serve.served_reply import open_reply
from mlxspec._serve.worker import ServerLimits, Worker

NAMES = ["llama", "deepseek_v3"]


class Clients:
    """Does for each request what the HTTP thread does, between the worker's steps."""

    def __init__(self, worker):
        self.worker, self.asking, self.ends = worker, [], []

    def ask(self, name, max_tokens=2):
        model = self.worker.pool.find(name)
        self.asking.append((model, self.worker.acquire(model), max_tokens))

    def step(self):
        for entry in [entry for entry in self.asking if entry[1].done()]:
            self.asking.remove(entry)
            self._submit(*entry)
        entry = None
        self.worker.step()

    def _submit(self, model, future, max_tokens):
        stream = open_reply(future.result().core, ChatRequest(PROMPT, {"max_tokens": max_tokens}))
        tokens = stream.request.reply.tokens
        stream.deliver = lambda event: isinstance(event, End | Exception) and self.ends.append((model.name, tokens))
        self.worker.submit(stream, model)

    def finish(self):
        for _ in range(500):
            if not self.asking and not self.worker.streams:
                return
            self.step()
        pytest.fail("a request is stuck")


@pytest.fixture
def models(checkpoint):
    def served(name):
        folder = checkpoint(name)
        return ServedModel.on_disk(name, partial(load_core, folder, backend="stock", method="none"), folder)

    return [served(name) for name in NAMES]


def loaded(models):
    return [model.name for model in models if model.loaded]


def active_bytes():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


def test_fifty_swaps_with_requests_in_flight_lose_none_and_leave_memory_flat(models, notices):
    expected = {model.name: generate(model.load(), PROMPT, max_tokens=2).tokens for model in models}
    worker = Worker(models, ServerLimits())
    worker.memory.claims["the rest of the machine"] = worker.memory.capacity - 1.5 * models[0].nbytes
    clients, held = Clients(worker), []
    for _ in range(25):
        for name in (NAMES[0], NAMES[0], NAMES[1], NAMES[0]):
            clients.ask(name)
            clients.step()
            assert len(loaded(models)) <= 1
        clients.finish()
        held.append(active_bytes())
    assert notices.text.count("Unloading") == 50
    assert len(clients.ends) == 100 and all(tokens == expected[name] for name, tokens in clients.ends)
    assert max(held[1:]) - min(held[1:]) < 20_000


def test_waiting_requests_are_grouped_by_model_and_none_starves(models, notices):
    worker = Worker(models, ServerLimits())
    worker.memory.claims["the rest of the machine"] = worker.memory.capacity - 1.5 * models[0].nbytes
    clients = Clients(worker)
    for name in 3 * NAMES[::-1]:
        clients.ask(name)
    clients.finish()
    assert [name for name, _ in clients.ends] == 3 * NAMES[1:] + 3 * NAMES[:1]
    assert notices.text.count("Unloading") == 2

    clients.ends.clear()
    clients.ask(NAMES[0], 6)
    clients.ask(NAMES[1])
    for _ in range(14):  # The loaded model gets a new request at every step.
        clients.ask(NAMES[0], 6)
        clients.step()
    assert [name for name, _ in clients.ends[:2]] == NAMES
    clients.finish()


def test_a_request_that_is_withdrawn_as_it_is_granted_does_not_hold_its_model(models):
    worker = Worker(models, ServerLimits(idle_seconds=0))
    worker.pool.withdraw(worker.acquire(models[0]), models[0])
    worker.step()
    assert loaded(models) == []


def test_a_client_that_leaves_during_the_unloading_causes_no_load(models):
    worker = Worker(models, ServerLimits())
    worker.memory.claims["the rest of the machine"] = worker.memory.capacity - 1.5 * models[0].nbytes
    future = worker.acquire(models[1])
    models[0].loaded.scheduler.cache.close = partial(worker.pool.withdraw, future, models[1])
    worker.step()
    assert loaded(models) == []


def test_an_idle_model_is_unloaded_whole_and_comes_back(models):
    before = active_bytes()
    worker = Worker(models, ServerLimits(idle_seconds=1000))
    clients = Clients(worker)
    for name in NAMES:
        clients.ask(name)
    clients.finish()
    assert loaded(models) == NAMES
    for model in models:
        model.used_at -= 1001
    worker.step()
    assert loaded(models) == [] and worker.memory.claims == {}
    assert active_bytes() - before < 2000
    clients.ask("")
    clients.finish()
    assert loaded(models) == NAMES[:1] and len(clients.ends) == 3


def test_a_model_that_fails_to_load_refuses_only_its_own_requests(models):
    def broken():
        raise MlxspecError("its file is damaged")

    models[1].load = broken
    worker = Worker(models, ServerLimits())
    futures = [worker.acquire(model) for model in reversed(models)]
    worker.step()
    with pytest.raises(Refusal, match="file is damaged"):
        futures[0].result(0)
    assert futures[1].result(0) is models[0].loaded


def complete(http, prompt=PROMPT, **fields):
    reply = http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 12} | fields).json()
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_server_picks_models_by_name_and_keeps_their_prompts_over_a_restart(checkpoint, tmp_path, cli):
    first, second = checkpoint("llama"), checkpoint("qwen3_5")
    cli("serve", "--port", 0, "--model", first, "--model", tmp_path / "missing").refused("missing")
    flags = ["--model", second, "-md", first, "--backend", "stock", "--prompt-cache-dir", tmp_path / "prompts"]
    runs = []
    for _ in range(2):
        with serving(first, tmp_path, *flags) as server:
            assert [entry["id"] for entry in server.http.get("/v1/models").json()["data"]] == [first.name, second.name]
            runs.append([complete(server.http, model=name) for name in (str(second), first.name)])
    decode = load_core(first, backend="stock").tokenizer.decode
    texts = [decode(plain(folder, count=12)[0]) for folder in (second, first)]
    assert runs == [[(text, cached) for text in texts] for cached in (0, len(PROMPT) - 1)]


@contextmanager
def two_ranks(model, folder, *flags):
    """Starts the ranks as `mlx.launch` does, so that a test can end one of them."""
    port = two_free_ports()
    (folder / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{port + rank}"] for rank in range(2)]))
    command = [sys.executable, "-m", "mlxspec", "serve", "--model", model, "--port", 0, "--backend", "stock", *flags]
    log = folder / "ranks.log"
    with log.open("w") as errors:
        ranks = [
            subprocess.Popen(
                list(map(str, command)),
                env=os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(folder / "hosts.json")},
                stderr=errors,
            )
            for rank in range(2)
        ]
    try:
        while not (found := re.search(r"Serving .* at (http://\S+)\n", log.read_text())):
            assert [rank.poll() for rank in ranks] == [None, None], log.read_text()
            time.sleep(0.1)
        with httpx.Client(base_url=found[1], trust_env=False, timeout=60) as http:
            yield http, ranks
        assert "Traceback" not in log.read_text(), log.read_text()
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def test_two_ranks_give_one_ranks_tokens_and_end_when_one_dies(checkpoint, tmp_path):
    folder = checkpoint("qwen3_5", num_key_value_heads=2)
    prompts = [PROMPT, PROMPT[:9], [*PROMPT, 7, 8]]
    decode = load_core(folder, backend="stock").tokenizer.decode
    expected = [decode(plain(folder, prompt, 12)[0]) for prompt in prompts]
    with two_ranks(folder, tmp_path, "--num-draft-tokens", 2, "--prefill-step-size", 8) as (http, ranks):
        with ThreadPoolExecutor(3) as clients:
            assert [text for text, _ in clients.map(partial(complete, http), prompts)] == expected
        assert complete(http) == (expected[0], len(PROMPT) - 1)

        body = {"prompt": PROMPT, "stream": True, "max_tokens": 3000, "logit_bias": {"255": -100}}
        with http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            ranks[1].kill()
            ranks[0].send_signal(signal.SIGTERM)  # The launcher does this when a rank dies.
            assert any('"error"' in line for line in lines)
        assert ranks[0].wait(60) == 1
