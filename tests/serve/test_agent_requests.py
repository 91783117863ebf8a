"""What coding agents send, against a server. With `--requests FOLDER`, so are bodies that were recorded from them."""

import json
import re
from pathlib import Path

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from support.servers import serving
from support.tiny import coder
from support.tiny.checkpoint import write_json

CONTEXT = 40_000
ASK = {"role": "user", "content": "Prove it."}
# Each of these characters takes three tokens.
TOO_LONG = [{"role": "user", "content": "\u9f98" * (CONTEXT // 3 + 1)}]
BASH = {"name": "Bash", "input_schema": {"type": "object", "properties": {"command": {"type": "string"}}}}
EVENTS = {
    "/v1/chat/completions": openai.types.chat.ChatCompletionChunk,
    "/v1/messages": anthropic.types.RawMessageStreamEvent,
    "/v1/responses": ResponseStreamEvent,
}
ROUTES = {"aider": "/v1/chat/completions", "opencode": "/v1/chat/completions", "claude": "/v1/messages"}
ROUTES |= {"codex": "/v1/responses"}


@pytest.fixture(scope="module")
def recorded(request):
    folder = request.config.getoption("--requests")
    return {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.json"))} if folder else {}


@pytest.fixture(scope="module")
def server(tmp_path_factory, recorded):
    """Its template comes from a file, in place of one that knows nothing of tools."""
    corpus = [json.dumps(json.loads(text)).replace("\\n", "\n") for text in recorded.values()]
    folder = coder.write_coder(tmp_path_factory.mktemp("coder"), corpus, "Bash", {"command": coder.COMMAND})
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "other.jinja").write_text(settings["chat_template"], encoding="utf-16")
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": "{{ messages[0].content }}"})
    write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 100})
    flags = ["--max-context", CONTEXT, "--chat-template", folder / "other.jinja", "--prompt-cache-bytes", "1GiB"]
    with serving(folder, folder, "--backend", "stock", "--method", "none", "--sampling", "greedy", *flags) as running:
        yield running


def streamed(server, route, body):
    """The messages of a stream, each checked against the SDK's types."""
    reply = server.http.post(route, json=body | {"stream": True})
    assert reply.status_code == 200, reply.text
    messages = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    messages = [message for message in messages if message.get("type") != "ping"]
    TypeAdapter(list[EVENTS[route]]).validate_python(messages)
    return messages


def cached_share(messages):
    usage = messages[-2]["usage"]
    return usage["cache_read_input_tokens"] / (usage["cache_read_input_tokens"] + usage["input_tokens"])


def test_every_recorded_request_is_answered(server, recorded):
    if not recorded:
        pytest.skip("needs --requests")
    for name, text in recorded.items():
        route = ROUTES[name.partition("-")[0]]
        messages = streamed(server, route, json.loads(text))
        if route == "/v1/messages":
            assert messages[-2]["delta"]["stop_reason"] in ("end_turn", "tool_use"), name
        elif route == "/v1/responses":
            assert messages[-1]["response"]["status"] == "completed" and messages[-1]["response"]["output"], name
        else:
            reasons = [choice["finish_reason"] for message in messages for choice in message["choices"]]
            assert reasons[-1] == "stop", name


def test_a_recorded_new_conversation_starts_from_the_first_ones_cache(server, recorded):
    if not recorded:
        pytest.skip("needs --requests")
    bodies = [json.loads(recorded[name]) for name in ("claude-code-1-first", "claude-code-4-new-conversation")]
    for body in bodies:
        body["tools"][0]["name"] = "Uncached"  # Another test may have sent the same prompts.
    assert cached_share(streamed(server, "/v1/messages", bodies[0])) < 0.1
    assert cached_share(streamed(server, "/v1/messages", bodies[1])) >= 0.75


def test_the_cache_survives_a_billing_line_a_reminder_a_picture_and_a_loaded_tool(server):
    def send(number, messages, tools):
        system = [f"x-anthropic-billing-header: cch={number};", "Keep each change small. " * 100]
        body = {"system": [{"type": "text", "text": text} for text in system], "messages": messages, "tools": tools}
        return streamed(server, "/v1/messages", body)

    first = send(1, [ASK], [BASH])
    (call,) = [each["content_block"] for each in first if each.get("content_block", {}).get("type") == "tool_use"]
    picture = {"type": "image", "source": {"type": "base64", "data": "A" * 3_000_000}}
    found = [{"type": "text", "text": coder.PROOF}, picture, {"type": "tool_reference", "tool_name": "Later"}]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": found}
    reminder = {"type": "text", "text": "<system-reminder>Go on.</system-reminder>"}
    messages = [ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result, reminder]}]
    second = send(2, messages, [{"name": "Later", "defer_loading": True}, BASH])
    note, answer = "".join(each.get("delta", {}).get("text", "") for each in second).split("\n\n", 1)
    assert "written without the image" in note and answer == coder.SUCCESS
    assert cached_share(second) > 0.8


def test_a_json_answer_about_an_unseen_picture_is_refused(server):
    question = {"role": "user", "content": [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}]}
    body = {"messages": [question], "tools": [BASH], "output_format": {"type": "json_object"}}
    reply = server.http.post("/v1/messages", json=body)
    assert reply.status_code == 400 and "cannot see images" in reply.text


def test_max_tokens_of_zero_only_warms_the_cache(server):
    body = {"system": "Name each file that you touch. " * 50, "messages": [ASK], "tools": [BASH]}
    warmed = anthropic.types.Message(**server.http.post("/v1/messages", json=body | {"max_tokens": 0}).json())
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert cached_share(streamed(server, "/v1/messages", body)) > 0.95


def test_a_call_that_breaks_its_schema_is_an_error_in_every_protocol(server):
    schema = {"properties": {"command": {"const": "ls"}}, "not": {"required": ["command"]}, "required": ["command"]}
    function = {"name": "Bash", "parameters": schema, "strict": True}
    for route, body in {
        "/v1/messages": {"messages": [ASK], "tools": [BASH | {"input_schema": schema, "strict": True}]},
        "/v1/chat/completions": {"messages": [ASK], "tools": [{"function": function}]},
        "/v1/responses": {"input": [ASK], "tools": [{"type": "function", **function}]},
    }.items():
        body |= {"max_tokens": 60}
        whole = server.http.post(route, json=body)
        assert whole.status_code == 422 and "breaks the keyword not" in whole.text
        stream = server.http.post(route, json=body | {"stream": True}).text
        assert "breaks the keyword not" in stream
        assert not re.search(r'message_stop|response\.completed|"finish_reason": ?"', stream)


def test_a_full_context_is_reported_as_each_agent_expects(server):
    assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == CONTEXT
    tokens = server.http.post("/v1/messages/count_tokens", json={"messages": TOO_LONG}).json()["input_tokens"]

    claude = server.http.post("/v1/messages", json={"messages": TOO_LONG, "stream": True})
    assert claude.status_code == 400
    assert claude.json()["error"]["message"].startswith(f"prompt is too long: {tokens} tokens > {CONTEXT} maximum")

    chat = server.http.post("/v1/chat/completions", json={"messages": TOO_LONG, "stream": True})
    whole = server.http.post("/v1/responses", json={"input": TOO_LONG})
    for reply in (chat, whole):
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert f"This model's maximum context length is {CONTEXT} tokens" in reply.json()["error"]["message"]

    # That code is what the API sends, although its SDK's list of codes lacks it.
    codex = server.http.post("/v1/responses", json={"input": TOO_LONG, "stream": True})
    last = json.loads(codex.text.rpartition("data: ")[2])
    assert (codex.status_code, last["type"]) == (200, "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert len(re.findall("refused POST /v1/responses with 400 for 'input'", server.log.read_text())) == 2


def test_an_unknown_field_is_logged_once(server):
    for _ in range(2):
        assert server.http.post("/v1/messages", json={"messages": [ASK], "next\nyear": 1}).status_code == 200
    assert server.log.read_text().count("The field 'next\\nyear' is not known") == 1


def test_a_header_gives_a_greedy_server_the_models_own_sampling(server):
    def answer(sampling, **fields):
        body = {"messages": [ASK], "max_tokens": 4, "seed": 1, **fields}
        return server.http.post("/v1/chat/completions", json=body, headers={"X-Mlxspec-Sampling": sampling}).json()

    def text(sampling, **fields):
        return answer(sampling, **fields)["choices"][0]["message"]["content"]

    assert text("model") == text("greedy", temperature=100) != coder.FILE_EDIT
    assert text("greedy") == text("model", temperature=0) == coder.FILE_EDIT
    assert answer("wild")["error"]["param"] == "X-Mlxspec-Sampling"
