"""One conversation with one set of options gets one reply, from Python and through each protocol."""

import json
from itertools import chain

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.conversations import assistant, result, user
from support.servers import serving
from support.tiny import agent

import mlxspec

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
CALLED = assistant("Checking.", [("weather", {"city": "Oslo"})], "I should look.")

words = st.text("abé<|>", min_size=1, max_size=5) | st.sampled_from(["<think>", "<|im_end|>"])
tool_steps = st.just([]) | st.builds(lambda text: [CALLED, result(text)], words)
turns = st.builds(lambda asked, steps, said: [user(asked), *steps, assistant(said)], words, tool_steps, words)
conversations = st.builds(
    lambda system, earlier, asked, steps: [*system, *chain(*earlier), user(asked), *steps],
    st.lists(st.builds(lambda text: {"role": "system", "content": text}, words), max_size=1),
    st.lists(turns, max_size=2),
    words,
    tool_steps,
)
option_sets = st.fixed_dictionaries(
    {"max_tokens": st.integers(2, 24), "seed": st.integers(0, 99)},
    optional={
        "temperature": st.sampled_from([0, 1.0, 4.0]),
        "top_p": st.just(0.8),
        "top_k": st.just(5),
        "repetition_penalty": st.just(30.0),
        "repetition_context_size": st.sampled_from([-1, 2, 200]),
        "presence_penalty": st.just(-40.0),
        "frequency_penalty": st.just(3.0),
        "stop": st.sampled_from([["ck"], ["look"], ["</think>"], ["Oslo", "sunny"]]),
        "thinking": st.booleans(),
        "thinking_budget": st.integers(0, 2),
        "json_schema": st.just(CITY),
    },
)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = agent.write_agent(tmp_path_factory.mktemp("agent"), attention=0.3)
    with serving(folder, folder) as server, mlxspec.load(folder) as engine:
        yield server.http, engine


def posted(http, route, body):
    reply = http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def calls_of(message):
    return [
        (call["id"], call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]


def chat_tools(choice):
    return {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": choice} if choice else {}


def through_python(engine, messages, options, choice):
    reply = engine.generate(messages, **options, **chat_tools(choice))
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return reply.reasoning, reply.answer, calls, reply.prompt_tokens, len(reply.tokens)


def through_chat(http, messages, options, choice):
    reply = posted(http, "/v1/chat/completions", {"messages": messages} | options | chat_tools(choice))
    message = reply["choices"][0]["message"]
    calls = [(name, json.loads(arguments)) for _, name, arguments in calls_of(message)]
    counts = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
    return message.get("reasoning_content", ""), message["content"] or "", calls, *counts


def through_responses(http, messages, options, choice):
    items = []
    for message in messages:
        content = message["content"]
        if message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": content})
            continue
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]})
        items.append({"role": message["role"], "content": content})
        for identity, name, values in calls_of(message):
            items.append({"type": "function_call", "call_id": identity, "name": name, "arguments": json.dumps(values)})
    tools = {"tools": [{"type": "function", **FUNCTION}], "tool_choice": choice} if choice else {}
    reply = posted(http, "/v1/responses", {"input": items} | options | tools)

    def text(kind):
        return "".join(part["text"] for item in reply["output"] if item["type"] == kind for part in item["content"])

    calls = [(item["name"], json.loads(item["arguments"])) for item in reply["output"] if "arguments" in item]
    return text("reasoning"), text("message"), calls, reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]


def through_messages(http, messages, options, choice):
    body = {"messages": []}
    for message in messages:
        if message["role"] == "system":
            body["system"] = message["content"]
        elif message["role"] == "tool":
            block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            body["messages"].append({"role": "user", "content": [block]})
        else:
            blocks = [{"type": "text", "text": message["content"]}]
            if thought := message.get("reasoning_content"):
                blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": ""})
            for identity, name, arguments in calls_of(message):
                blocks.append({"type": "tool_use", "id": identity, "name": name, "input": arguments})
            body["messages"].append({"role": message["role"], "content": blocks})
    if choice:
        body["tools"] = [{"name": "weather", "description": FUNCTION["description"], "input_schema": CITY}]
        body["tool_choice"] = {"type": "any" if choice == "required" else choice}
    reply = posted(http, "/v1/messages", body | options)
    reasoning, answer = ("".join(block.get(kind, "") for block in reply["content"]) for kind in ("thinking", "text"))
    calls = [(block["name"], block["input"]) for block in reply["content"] if block["type"] == "tool_use"]
    usage = reply["usage"]
    return reasoning, answer, calls, usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]


@settings(max_examples=30)
@given(conversations, option_sets, st.sampled_from([None, "auto", "none", "required"]))
@example([user("Hi")], {"max_tokens": 24}, "auto")
@example([user("Hi")], {"max_tokens": 24, "presence_penalty": -40.0}, None)
def test_every_interface_gives_the_same_reasoning_answer_and_calls(both, messages, options, choice):
    http, engine = both
    expected = through_python(engine, messages, options, choice)
    for protocol in (through_chat, through_responses, through_messages):
        assert protocol(http, messages, options, choice) == expected, protocol.__name__


def test_the_model_that_they_are_compared_on_has_every_part_and_hears_its_prompt(both):
    _, engine = both
    reasoning, answer, calls, *_ = through_python(engine, [user("Hi")], {}, "auto")
    assert (reasoning, answer, calls) == ("I should look.", "Checking.", [("weather", {"city": "Oslo"})])
    first, second = (engine.generate(text, max_tokens=1, logprobs=2).logprobs for text in ("ab", "ba"))
    assert first != second
