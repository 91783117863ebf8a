"""`mlxspec serve` as a process of its own, called by the official clients."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anthropic
import jsonschema
import openai
import pytest
from support.servers import serving, two_free_ports
from support.tiny import agent

KEY = "a key"
ORIGIN = "http://localhost:3000"
ASK = [{"role": "user", "content": "Weather in Oslo?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
CLAUDE_TOOLS = [{"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = agent.write_agent(tmp_path_factory.mktemp("agent"))
    flags = ["-md", folder, "--num-draft-tokens", 3, "--api-key", KEY, "--allowed-origins", ORIGIN, "-m", 200]
    with serving(folder, folder, *flags) as running:
        running.http.headers["x-api-key"] = KEY
        yield running


@pytest.fixture
def gpt(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def metrics(server):
    lines = (line.rpartition(" ") for line in server.http.get("/metrics").text.splitlines() if line[0] != "#")
    return {name: float(value) for name, _, value in lines}


@pytest.mark.parametrize("stream", [False, True])
def test_chat_reasons_calls_a_tool_and_answers(gpt, stream):
    def create(messages):
        settings = {"model": "any", "messages": messages, "tools": TOOLS, "store": False, "metadata": {"a": "b"}}
        if not stream:
            return gpt.chat.completions.create(**settings)
        with gpt.chat.completions.stream(**settings, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    first = create(ASK)
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (message.reasoning_content, message.content) == ("I should look.", "Checking.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    assert first.choices[0].finish_reason == "tool_calls" and first.usage.completion_tokens == 6
    details = first.usage.completion_tokens_details  # A draft model wrote most of it, but there was no prediction.
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (0, 0)

    second = create([*ASK, message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "sun"}])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("It is sunny.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 3


def test_usage_counts_the_tokens_of_a_prediction_that_the_reply_has(gpt):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        *ASK,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "sun"},
    ]

    def counts(content):
        prediction = {"type": "content", "content": content}
        reply = gpt.chat.completions.create(model="any", messages=messages, tools=TOOLS, prediction=prediction)
        assert reply.choices[0].message.content == "It is sunny."
        details = reply.usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    accepted, rejected = counts("It is sunny.")
    assert accepted > 0 and rejected == 0
    assert counts([{"type": "text", "text": text} for text in ("It is ", "sunny.", "###")]) == (accepted, 3)
    with pytest.raises(openai.BadRequestError, match="prediction should be text"):
        counts([{"type": "image_url"}])


@pytest.mark.parametrize("stream", [False, True])
def test_messages_reasons_calls_a_tool_and_answers(claude, stream):
    def create(messages):
        settings = {"model": "claude-any", "messages": messages, "tools": CLAUDE_TOOLS}
        settings["system"] = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        counted = claude.messages.count_tokens(**settings).input_tokens
        if stream:
            with claude.messages.stream(**settings, max_tokens=50) as events:
                reply = events.get_final_message()
        else:
            reply = claude.messages.create(**settings, max_tokens=50, metadata={"user_id": "x"})
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        return reply

    first = create(ASK)
    thought, text, call = first.content
    assert (thought.thinking, text.text) == ("I should look.", "Checking.")
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "sun"}]}
    second = create([*ASK, {"role": "assistant", "content": first.content}, result])
    assert (first.stop_reason, second.stop_reason, second.content[0].text) == ("tool_use", "end_turn", "It is sunny.")


@pytest.mark.parametrize("stream", [False, True])
def test_responses_reasons_calls_a_tool_and_answers(gpt, stream):
    common = {"model": "any", "tools": [{"type": "function", **FUNCTION}], "instructions": "Be brief."}

    def create(items):
        settings = common | {"input": items}
        if not stream:
            return gpt.responses.create(**settings, store=False, include=["reasoning.encrypted_content"])
        with gpt.responses.stream(**settings) as events:
            written = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert written == events.get_final_response().output_text
            return events.get_final_response()

    first = create(ASK)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("I should look.", "Checking.")
    assert json.loads(call.arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    second = create([*ASK, *(item.to_dict() for item in first.output), result])
    assert (second.output_text, second.status) == ("It is sunny.", "completed")
    assert gpt.responses.input_tokens.count(input=ASK, **common).input_tokens == first.usage.input_tokens
    cut = gpt.responses.create(model="x", input="hi", max_output_tokens=1)
    assert cut.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_schema_output_in_every_protocol(gpt, claude, temperature):
    shape = {"type": "json_schema", "schema": CITY}
    common = {"model": "x", "extra_body": {"temperature": temperature}}
    chat = gpt.chat.completions.create(
        messages=ASK, response_format={"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}, **common
    )
    response = gpt.responses.create(input="hi", text={"format": shape | {"name": "c"}}, **common)
    message = claude.messages.create(messages=ASK, max_tokens=99, output_config={"format": shape}, **common)
    assert chat.choices[0].message.reasoning_content == message.content[0].thinking == "I should look."
    for text in (chat.choices[0].message.content, response.output_text, message.content[1].text):
        jsonschema.validate(json.loads(text), CITY)


def test_a_forced_or_strict_call_fits_its_schema(gpt, claude):
    rome = CITY | {"properties": {"city": {"$ref": "#/$defs/only"}}, "$defs": {"only": {"const": "Rome"}}}
    strict = [{"type": "function", "function": FUNCTION | {"parameters": rome, "strict": True}}]
    other = {"type": "function", "function": {"name": "clock"}}
    either = {"response_format": {"type": "json_object"}, "logit_bias": {agent.IDS["<tool_call>"]: 20}}
    for settings, name, arguments in [
        ({"tools": strict}, "weather", {"city": "Rome"}),
        ({"tools": strict, **either}, "weather", {"city": "Rome"}),
        ({"tools": [*TOOLS, other], "tool_choice": other}, "clock", {}),
        ({"tools": TOOLS, "parallel_tool_calls": False}, "weather", {"city": "Oslo"}),
    ]:
        (choice,) = gpt.chat.completions.create(model="x", messages=ASK, **settings).choices
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (name, arguments)
        assert choice.finish_reason == "tool_calls"
    (choice,) = gpt.chat.completions.create(model="x", messages=ASK, tools=TOOLS, tool_choice="none").choices
    assert not choice.message.tool_calls
    settings = {"tools": CLAUDE_TOOLS, "tool_choice": {"type": "any"}, "thinking": {"type": "disabled"}}
    (call,) = claude.messages.create(model="x", messages=ASK, max_tokens=99, **settings).content
    jsonschema.validate(call.input, CITY)


def test_logprobs_belong_to_the_answers_tokens(server, gpt):
    settings = {"model": "x", "messages": ASK, "reasoning_effort": "none", "logprobs": True, "top_logprobs": 3}
    scored = gpt.chat.completions.create(**settings).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in gpt.chat.completions.create(**settings, stream=True)]
    streamed = [entry for chunk in chunks if chunk for entry in chunk.content]
    assert [entry.token for entry in scored] == [entry.token for entry in streamed] == ["It is ", "sunny."]
    for entry in scored:
        assert entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[2].logprob
        assert bytes(entry.bytes).decode() == entry.token

    (choice,) = server.http.post("/v1/completions", json={"prompt": "<|answer|>", "logprobs": 2}).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("It is sunny.", [0, 6])
    assert len(choice["logprobs"]["top_logprobs"][1]) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_seed_fixes_a_completion(gpt):
    def text(seed):
        return gpt.completions.create(model="x", prompt=[1], temperature=2, seed=seed, max_tokens=9).choices[0].text

    assert text(-2) == text(-2) != text(2)
    assert len({text(-1) for _ in range(6)}) > 1


def test_a_last_message_of_the_assistants_is_continued_to_a_stop_string(claude):
    messages = [*ASK, {"role": "assistant", "content": "<|answer|>"}]
    reply = claude.messages.create(model="x", messages=messages, max_tokens=9, stop_sequences=["unn", "x"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("It is s", "stop_sequence", "unn")


def test_both_clients_read_the_model_list(gpt, claude):
    (ours,) = gpt.models.list().data
    (theirs,) = claude.models.list().data
    assert (ours.id, ours.max_model_len) == (theirs.id, theirs.max_input_tokens)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"n": 99}, "'n'"),
        ({"adapters": "/some/path"}, "'adapters'"),
        ({"draft_model": "owner/name"}, "'draft_model'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"999": 1}}, "999"),
        ({"stop": ["a"] * 33}, "32 stop"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "cannot see images"),
        ({"messages": [{"role": "user", "content": "x" * 9000}]}, "context holds 8192"),
        (schema_format(nested(50)), "40 deep"),
        (schema_format({"type": "colour"}), "is not valid: its type"),
    ],
)
def test_a_refusal_names_its_field_to_the_client_and_in_the_log(server, gpt, extra, words):
    (field,) = extra
    before = len(server.log.read_text())
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        gpt.chat.completions.create(model="x", messages=ASK, stream=True, extra_body=extra)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", field)
    (line,) = [line for line in server.log.read_text()[before:].splitlines() if "refused" in line]
    assert f"POST /v1/chat/completions with 400 for '{field}'" in line and words in line


def test_errors_have_each_protocols_shape(server, gpt, claude):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.create(model="x", max_tokens=5, messages=ASK)
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        gpt.responses.create(model="x", input="hi", previous_response_id="resp_1")
    with pytest.raises(openai.NotFoundError):
        gpt.embeddings.create(model="x", input="hi")
    assert "GET /v1/models with 401" in server.log.read_text()


def test_a_body_past_the_limit_is_refused_in_each_protocols_shape(server):
    stated = server.http.post("/v1/messages", content=b" " * 64_000_001)
    assert (stated.status_code, stated.json()["error"]["type"]) == (413, "request_too_large")
    chunked = server.http.post("/v1/completions", content=iter([b" " * 1_000_000] * 65))
    assert (chunked.status_code, chunked.json()["error"]["type"]) == (413, "invalid_request_error")


def test_only_allowed_pages_may_call(server):
    def call_from(origin):
        return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers={"origin": origin})

    assert call_from("http://else.test").status_code == 403
    allowed = call_from(ORIGIN)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, ORIGIN)


def test_only_health_needs_no_key(server):
    assert server.http.get("/health", headers={"x-api-key": ""}).status_code == 200
    assert server.http.get("/metrics", headers={"x-api-key": ""}).status_code == 401


def test_each_request_logs_its_speed_and_acceptance(server):
    before = len(server.log.read_text())
    for limit in (1, 8, 1):  # A request is logged before the next one starts.
        body = {"prompt": "a", "max_tokens": limit, "logit_bias": {"97": 100}}
        assert server.http.post("/v1/completions", json=body).status_code == 200
    said = server.log.read_text()[before:]
    assert re.search(r"1 tokens at [\d.]+ tokens/s; no draft tokens", said)
    assert re.search(r"8 tokens at [\d.]+ tokens/s; draft-model acceptance 100%", said)


MALFORMED = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 50_000, b'{"temperature": NaN}']
ODD = [None, True, -1, 10**30, 1e308, "", "x", [], [[]], [None], [{}], {}]
ODD += [{"type": "x"}, {"0": "a"}, {"0": 1e308}, [{"role": "tool"}]]
KEYS = ["messages", "prompt", "input", "system", "tools", "tool_choice", "stop", "seed", "top_k", "top_p", "model"]
KEYS += ["temperature", "logit_bias", "logprobs", "response_format", "text", "thinking", "thinking_budget"]
KEYS += ["repetition_penalty", "stop_sequences", "stream_options"]


def mixed_request(server, number):
    rng = random.Random(number)
    messages = [{"role": "user", "content": "Start " + "ab" * rng.randrange(8) + str(rng.randrange(30))}]
    path, body = rng.choice(
        [
            ("/v1/chat/completions", {"messages": messages, "max_tokens": 5, "logprobs": True, "top_logprobs": 2}),
            (
                "/v1/chat/completions",
                {"messages": messages, "max_tokens": 5, "response_format": {"type": "json_object"}},
            ),
            ("/v1/completions", {"prompt": messages[0]["content"], "max_tokens": 5, "temperature": 1}),
            ("/v1/responses", {"input": messages, "max_output_tokens": 5}),
            ("/v1/messages", {"messages": messages, "max_tokens": 5}),
        ]
    )
    body["stream"] = rng.random() < 0.5
    kind = rng.random()
    if kind < 0.15:  # This client leaves: in its body, while it waits, or in mid-reply.
        data = json.dumps({"prompt": "a", "logit_bias": {255: -100}, "stream": body["stream"]}).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        with socket.create_connection(("127.0.0.1", server.http.base_url.port), 0.03) as link, suppress(TimeoutError):
            link.sendall(head + data[: rng.choice([5, None, None])])
            link.recv(1)
        return "left"
    if kind < 0.25:
        assert server.http.post(path, content=rng.choice(MALFORMED)).status_code == 400
        return 400
    odd = {rng.choice(KEYS): rng.choice(ODD)} if kind < 0.55 else {}
    reply = server.http.post(path, json=body | odd)
    assert reply.status_code in ((200, 400) if odd else (200,)), (path, odd, reply.text)
    assert reply.status_code == 400 or not re.search(r'"error": [{"]', reply.text), (path, odd, reply.text)
    return reply.status_code


def test_a_thousand_mixed_requests_then_a_clean_shutdown(checkpoint, tmp_path):
    with serving(checkpoint("qwen3_5"), tmp_path, "--prompt-cache-size", 3) as server, ThreadPoolExecutor(6) as pool:
        outcomes = []
        samples = []
        for start in range(0, 1000, 250):
            outcomes += pool.map(lambda number: mixed_request(server, number), range(start, start + 250))
            for _ in range(100):
                time.sleep(0.1)
                if not (found := metrics(server))["mlxspec_running_requests"] + found["mlxspec_waiting_requests"]:
                    break
            else:
                pytest.fail("a request is stuck")
            samples.append((found["mlxspec_mlx_memory_bytes"], found.get("process_resident_memory_bytes", 0)))
        assert min(map(outcomes.count, (200, 400, "left"))) > 100 and found['mlxspec_tokens_total{kind="drafted"}'] > 0
        assert found['mlxspec_requests_total{outcome="cancelled"}'] > 20
        assert max(mlx for mlx, _ in samples) - min(mlx for mlx, _ in samples) < 3e6
        assert samples[-1][1] - samples[1][1] < 30e6, samples

        assert server.http.get("/health", headers={"host": "rebound.test"}).status_code == 403
        assert server.http.get("/health", headers={"origin": "null"}).status_code == 403
        endless = {"prompt": "a", "logit_bias": {255: -100}, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=endless) as reply:
            next(lines := reply.iter_lines())
            server.process.send_signal(signal.SIGINT)
            assert "shutting down" in "".join(lines)
        assert server.process.wait(20) == 0


def test_bad_flags_are_refused_before_the_model_loads(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("serve", "--model", "./none", "--port", taken.getsockname()[1]).refused("--port")
    cli("serve", "--prompt-cache-bytes", "lots").refused("8GB")
    cli("serve", "--api-key", "").refused("empty")
    cli("serve", "--chat-template", "no/such/template.jinja").refused("--chat-template", "path")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", ["--num-draft-tokens", 3, "--tree-nodes", 5]),
        pytest.param("qwen3_5", ["--temp", 0.8, "--seed", 3, "--num-draft-tokens", 2], marks=pytest.mark.slow),
        pytest.param("qwen3", [], marks=pytest.mark.slow),
    ],
)
def test_two_ranks_give_one_ranks_tokens(checkpoint, cli, tmp_path, name, flags):
    model = checkpoint(name, num_key_value_heads=2)
    command = ["generate", "--model", model, "-m", 30, "--backend", "stock", "--json", "--prefill-step-size", 8, *flags]
    if name == "llama":
        command += ["-md", model]
    done = on_two_ranks(*command)
    assert done.stdout.count('"tokens"') == 1, done.stderr
    sharded = json.loads(done.stdout)
    assert sharded["tokens"] == cli(*command).json()["tokens"] and (sharded["drafted"] > 0 or not flags)


def test_two_ranks_refuse_an_empty_prompt_with_one_message(checkpoint):
    model = checkpoint("qwen3", num_key_value_heads=2)
    done = on_two_ranks("generate", "--model", model, "--backend", "stock", "--ignore-chat-template", "--prompt=")
    assert done.stderr.count("The prompt is empty") == 1 and "Traceback" not in done.stderr, done.stderr


def on_two_ranks(*command):
    launcher = os.path.join(os.path.dirname(sys.executable), "mlx.launch")
    launch = [launcher, "-n", 2, "--backend", "ring", "--starting-port", two_free_ports()]
    launch += ["--python", sys.executable, "--", "-m", "mlxspec", *command]
    return subprocess.run(list(map(str, launch)), capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL)
