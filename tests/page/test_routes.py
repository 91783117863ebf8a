"""The routes that the page calls, and what they keep from whom."""

import json
import re
import secrets
from types import SimpleNamespace

import pytest
from support.tiny import talker

from mlxspec._engine.learning import LearningReport
from mlxspec._serve.chat_request import Refusal
from mlxspec._serve.guard import Guard
from mlxspec._serve.pace import Pace

SHIPS = [{"role": "user", "content": "ships"}]


def events_in(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def rounds_for(server, salt, **fields):
    events = events_in(server.http.post("/page/chat", json={"messages": SHIPS, "cache_salt": salt} | fields))
    assert "".join(event.get("answer", "") for event in events) == talker.SHIPS
    return [each for event in events for each in event.get("rounds", [])]


def was_drafted(rounds):
    return any(each["accepted"] or each["rejected"] for each in rounds)


def test_drafts_come_from_the_same_browsers_replies_and_no_one_elses(server):
    tenant, ours, theirs = (secrets.token_hex(16) for _ in range(3))
    for fields in ({}, {"cache_salt": tenant}):
        assert server.http.post("/v1/chat/completions", json={"messages": SHIPS} | fields).is_success
    assert not any(was_drafted(rounds_for(server, salt)) for salt in (tenant, theirs, ours))
    assert was_drafted(rounds_for(server, ours))
    for fields in ({}, {"cache_salt": "guessable"}):
        assert (
            server.http.post("/page/chat", json={"messages": SHIPS} | fields).json()["error"]["param"] == "cache_salt"
        )


def test_every_route_with_data_needs_the_key_and_the_pages_files_do_not(server):
    def status(method, path, **headers):
        return server.http.request(method, server.keyed_url + path, headers=headers, content="{}").status_code

    files = re.findall(r'"(static/[^"]+)"', server.http.get("/").text)
    assert len(files) > 5 and {status("GET", f"/{path}") for path in ["", *files]} == {200}
    assert status("GET", "/static/..%2Fstate.py") == status("GET", "/static/state.py") == 404
    posted = ["/page/chat", "/page/markdown", "/page/requests/a/cancel"]
    assert {status("GET", "/page/state"), *(status("POST", path) for path in posted)} == {401}
    assert {status("POST", path, origin="http://localhost:3000") for path in posted} == {403}


@pytest.mark.parametrize(
    ("bound", "key", "host", "origin", "is_admitted"),
    [
        ("127.0.0.1", None, "localhost:8080", "http://localhost:8080", True),
        ("::1", None, "[::1]:8080", "http://[::1]:8080", True),
        ("127.0.0.1", None, "localhost:8080", "http://localhost:3000", False),
        ("127.0.0.1", None, "localhost:8080", "null", False),
        ("127.0.0.1", None, "site.test:8080", "http://site.test:8080", False),
        ("0.0.0.0", None, "192.0.2.7:8080", "http://192.0.2.7:8080", True),
        ("0.0.0.0", None, "studio.local:8080", "http://studio.local:8080", True),
        ("0.0.0.0", None, "site.test:8080", "http://site.test:8080", False),  # Its owner may have pointed it here.
        ("0.0.0.0", "k", "site.test", "https://site.test", True),
        ("0.0.0.0", "k", "site.test", "https://other.test", False),
    ],
)
def test_the_server_accepts_its_own_origin_and_no_other(bound, key, host, origin, is_admitted):
    request = SimpleNamespace(headers={"host": host, "origin": origin, "x-api-key": "k"}, scope={"path": "/page/chat"})
    if is_admitted:
        Guard(bound, key).admit(request)
    else:
        with pytest.raises(Refusal, match="--allowed-origins"):
            Guard(bound, key).admit(request)


@pytest.mark.parametrize("stream", [None, {}, {"include_usage": True}])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_replies_end_with_llama_cpps_timings(server, route, stream):
    asked = f"{talker.SHIPS} ships"
    body = {"messages": [{"role": "user", "content": asked}]} if "chat" in route else {"prompt": f"{asked}<|ships|>"}
    body["cache_salt"] = secrets.token_hex(16)  # Drafts from earlier replies would be left out of the timings.
    before = server.http.get("/page/state").json()["tokens"]
    response = server.http.post(route, json=body | {"stream": stream is not None, "stream_options": stream})
    *earlier, last = [response.json()] if stream is None else events_in(response)
    timings = last["timings"]
    polls = (server.http.get("/page/state").json()["tokens"] for _ in range(1000))
    after = next(tokens for tokens in polls if tokens != before)  # A request is counted after its end is sent.
    counts = {kind: after[kind] - before[kind] for kind in after}
    assert not any("timings" in chunk for chunk in earlier)
    assert (timings["predicted_n"], timings["cache_n"] + timings["prompt_n"]) == (25, counts["prompt"])
    assert (timings["draft_n"], timings["draft_n_accepted"]) == (counts["drafted"], counts["accepted"])
    assert timings["draft_n_accepted"] > 10
    assert timings["predicted_per_second"] == pytest.approx(24_000 / timings["predicted_ms"])
    assert timings["prompt_per_second"] == pytest.approx(1000 * timings["prompt_n"] / timings["prompt_ms"])


def test_markdown_has_limits_and_survives_deep_nesting(server):
    for body in ({"texts": ["a"] * 21}, {"texts": ["a" * 200_001]}, [1]):
        assert "at most 20 texts" in server.http.post("/page/markdown", json=body).json()["error"]["message"]
    deep = "*a " * 2000 + "b*" + " c*" * 1999
    assert server.http.post("/page/markdown", json={"texts": [deep]}).json()[0]["blocks"][0][-1] == deep


def test_replies_that_share_a_round_share_its_time():
    pace = Pace()
    pace.add(3, 10.0, 10.5)
    pace.add(2, 10.0, 10.5)
    pace.add(5, 20.0, 20.5)
    assert {speed for speed in pace.speeds() if speed} == {10.0}


def test_under_learning_the_pages_chats_teach_but_guesses_from_others_text_are_withheld(server, monkeypatch):
    other = {"model": "fixed", "prompt": "<|ships|> Alfa Bravo secret", "max_tokens": 1}
    assert server.http.post("/v1/completions", json=other).is_success
    salts = []
    learner = SimpleNamespace(
        report=LearningReport("It waits.", conversations=3),
        nbytes=0,
        record=lambda request: salts.append(request.options.cache_salt),
        step=lambda spare: False,
        give_way=lambda spare: None,
    )
    monkeypatch.setattr(server.stepper.models[2].loaded.core, "learner", learner)
    rounds = rounds_for(server, secrets.token_hex(16), model="fixed")
    assert (rounds[1]["accepted"], rounds[1]["rejected"], salts) == (1, [None] * 3, [""])
    assert server.http.get("/page/state").json()["models"][2]["loaded"]["learning"]["conversations"] == 3
