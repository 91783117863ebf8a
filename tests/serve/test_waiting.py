"""Requests over HTTP that name a model, wait for it or leave. The test's own thread steps the worker."""

import json
import socket
import time
from functools import partial

import pytest
from support.servers import in_process, stepping
from support.tiny import agent

from mlxspec._api import load_core
from mlxspec._serve import streaming
from mlxspec._serve.chat_request import Refusal
from mlxspec._serve.models import ServedModel
from mlxspec._serve.names import ModelNames
from mlxspec._serve.worker import ServerLimits, Worker

ASK = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": ASK, "max_tokens": 2},
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return partial(load_core, agent.write_agent(tmp_path_factory.mktemp("agent")), backend="stock", method="none")


@pytest.fixture
def server(load, tmp_path):
    """It serves the folders `small` and `large`. The first is loaded."""
    for name in ("small", "large"):
        (tmp_path / name).mkdir()
    worker = Worker([ServedModel(str(tmp_path / name), load) for name in ("small", "large")], ServerLimits())
    with in_process(worker) as served:
        yield served


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it did not happen")


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_that_waits_for_its_model_gets_events_and_then_its_reply(server, monkeypatch, path):
    assert streaming.KEEP_ALIVE_SECONDS < 10
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.02)
    with server.http.stream("POST", path, json=BODIES[path] | {"model": "large", "stream": True}) as response:
        events = (line for line in response.iter_lines() if line.startswith("data:"))
        early = [next(events) for _ in range(4)]
        assert server.worker.pool.waiting == 1 and '"model": "large"' in early[0]
        rest = "".join(stepping(server, lambda: list(events)))
    assert '"length"' in rest or '"max_tokens"' in rest or "response.incomplete" in rest


def test_a_refusal_has_its_status_unless_the_stream_had_to_begin(server, monkeypatch, notices):
    body = {"prompt": "Hi", "stream": True, "stop": list(map(str, range(99)))}
    assert server.http.post("/v1/completions", json=body).status_code == 400
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.02)
    with server.http.stream("POST", "/v1/completions", json=body | {"model": "large"}) as response:
        assert response.status_code == 200
        assert "stop strings" in stepping(server, response.read).decode()
    assert notices.text.count("refused POST") == 2 and [model.users for model in server.worker.pool.models] == [0, 0]


@pytest.mark.parametrize(
    ("path", "stream"), [("/v1/messages", False), ("/v1/messages", True), ("/v1/messages/count_tokens", False)]
)
def test_a_client_that_left_causes_no_load_and_holds_up_nobody(server, path, stream):
    pool = server.worker.pool
    body = json.dumps(BODIES["/v1/messages"] | {"model": "large", "stream": stream})
    with socket.create_connection(server.address) as link:
        link.sendall(f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: pool.waiting)
        behind = server.worker.acquire(pool.models[0])
        assert not behind.done()
    assert behind.result(30) is pool.models[0].loaded
    server.worker.step()
    assert pool.models[1].loaded is None


@pytest.mark.parametrize("path", BODIES)
def test_a_reply_names_the_model_that_wrote_it(server, tmp_path, path):
    def ask(name, **headers):
        return stepping(server, lambda: server.http.post(path, json=BODIES[path] | {"model": name}, headers=headers))

    assert [ask(name).json()["model"] for name in (None, str(tmp_path / "large"), "LARGE")] == ["small", *2 * ["large"]]
    mistyped = ask("large-4bit")
    assert mistyped.status_code == 404 and "small, large" in mistyped.json()["error"]["message"]
    fallback = {"x-mlxspec-fallback-model": "%6Carge"}
    assert [ask(name, **fallback).json()["model"] for name in ("a-vendors-model", "small")] == ["large", "small"]


def test_the_list_of_models_gives_a_folder_by_its_name(server, tmp_path):
    entries = server.http.get("/v1/models").json()["data"]
    assert [(entry["id"], entry["root"]) for entry in entries] == [(n, str(tmp_path / n)) for n in ("small", "large")]
    assert server.http.get(f"/v1/models/{tmp_path}/large").json() == entries[1]
    unknown = server.http.get("/v1/models/nope")
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")


def test_models_with_one_name_are_told_apart(tmp_path, monkeypatch):
    for owner in ("a", "b"):
        (tmp_path / owner / "tuned").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a")
    names = ModelNames(["tuned/", "../b/tuned", ".", "ada/Base", "bob/Base"])
    assert names.ids == [str(tmp_path / "a/tuned"), str(tmp_path / "b/tuned"), "a", "ada/Base", "bob/Base"]
    assert [names.find(name) for name in (*names.ids, "../b/tuned", "default_model")] == [0, 1, 2, 3, 4, 1, 0]
    for unclear in ("tuned", "Base"):
        with pytest.raises(Refusal, match="ada/Base, bob/Base"):
            names.find(unclear)
    assert ModelNames(["ada/Base"]).find("anything") == 0


def test_a_refused_page_is_told_which_origin_to_allow(server, notices):
    refusal = server.http.get("/v1/models", headers={"origin": "app://notes.test"})
    for said in (refusal.json()["error"]["message"], notices.text):
        assert "add 'app://notes.test' to --allowed-origins" in said
