"""SmolLM3-3B on real weights calls a tool unprompted and uses its result, through each protocol."""

import json

import anthropic
import openai
import pytest
from support.servers import serving

pytestmark = [pytest.mark.real, pytest.mark.parametrize("thinking", [False, True], ids=["off", "on"])]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Gives the current weather in a city.", "parameters": CITY}
# With no system prompt, the template adds the instructions that the model was taught to reason under.
SYSTEM = {False: "You are a helpful assistant.", True: ""}
QUESTION = {"role": "user", "content": "What is the weather in Oslo right now?"}
RESULT = '{"temperature_celsius": 23, "sky": "sunny"}'


@pytest.fixture(scope="module")
def url(request, tmp_path_factory):
    folder = request.config.getoption("--smollm3") or pytest.skip("needs --smollm3")
    with serving(folder, tmp_path_factory.mktemp("server"), "--max-tokens", 400, "--thinking-budget", 48) as server:
        yield server.url


def check(thinking, reasoning, name, arguments, answer):
    print(f"\nreasoning: {reasoning!r}\ncall: {name} {arguments}\nanswer: {answer!r}")
    if thinking:
        assert "weather in Oslo" in reasoning
    else:
        assert not reasoning
    assert (name, arguments) == ("get_weather", {"city": "Oslo"})
    assert "23" in answer and "<" not in answer


def test_chat_completions(url, thinking):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600)
    settings = {"model": "any", "tools": [{"type": "function", "function": FUNCTION}]}
    settings["reasoning_effort"] = "medium" if thinking else "none"
    messages = [{"role": "system", "content": SYSTEM[thinking]}, QUESTION]
    first = client.chat.completions.create(messages=messages, **settings).choices[0].message
    (call,) = first.tool_calls
    messages += [first.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = client.chat.completions.create(messages=messages, **settings).choices[0].message.content
    reasoning = first.to_dict().get("reasoning_content")
    check(thinking, reasoning, call.function.name, json.loads(call.function.arguments), answer)


def test_responses(url, thinking):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600)
    settings = {"model": "any", "instructions": SYSTEM[thinking], "tools": [{"type": "function", **FUNCTION}]}
    settings["reasoning"] = {"effort": "medium" if thinking else "none"}
    with client.responses.stream(input=[QUESTION], **settings) as events:
        output = events.get_final_response().output
    (call,) = [item for item in output if item.type == "function_call"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = client.responses.create(input=[QUESTION, *(item.to_dict() for item in output), result], **settings)
    reasoning = "".join(item.content[0].text for item in output if item.type == "reasoning")
    check(thinking, reasoning, call.name, json.loads(call.arguments), answer.output_text)


def test_messages(url, thinking):
    client = anthropic.Anthropic(base_url=url, api_key="none", timeout=3600)
    tool = {"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": CITY}
    settings = {"model": "any", "system": SYSTEM[thinking], "tools": [tool], "max_tokens": 400}
    settings["thinking"] = {"type": "enabled", "budget_tokens": 48} if thinking else {"type": "disabled"}
    with client.messages.stream(messages=[QUESTION], **settings) as events:
        blocks = events.get_final_message().content
    (call,) = [block for block in blocks if block.type == "tool_use"]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    answer = client.messages.create(messages=[QUESTION, {"role": "assistant", "content": blocks}, result], **settings)
    reasoning = "".join(block.thinking for block in blocks if block.type == "thinking")
    check(thinking, reasoning, call.name, call.input, answer.content[-1].text)
