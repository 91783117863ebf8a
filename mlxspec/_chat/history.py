"""Ways to reshape a conversation for a template. Each takes and returns messages whose content is text."""

import json
from itertools import groupby
from typing import Any

from .tools import Json

NO_RESULT = "[This call has no result.]"


def last_question(messages: list[Json]) -> int:
    """The index of the last user message, or -1."""
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


def usual_form(message: Json) -> Json:
    """The message with text for its content, and with its calls as most templates take them, if it has any."""
    usual = {key: value for key, value in message.items() if key != "tool_calls"}
    usual["content"] = message.get("content") or ""
    if message.get("tool_calls"):
        usual["tool_calls"] = [_usual_call(call) for call in message["tool_calls"]]
    return usual


def _usual_call(call: Json) -> Json:
    function = call.get("function", call)
    arguments: Any = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def paired(messages: list[Json]) -> list[Json]:
    """Each message's calls are followed by one result each, in their order, since most templates match by place.

    Clients drop either half when they trim a history. A result with no call is then shown as the user's text.
    """
    result: list[Json] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if message["role"] == "tool":
            result.append({"role": "user", "content": f"Result of a tool call:\n{message['content']}"})
        elif "tool_calls" in message and index < len(messages):
            first = index
            while index < len(messages) and messages[index]["role"] == "tool":
                index += 1
            result += _with_results(message, messages[first:index])
        else:
            result.append(message)
    return result


def _with_results(message: Json, results: list[Json]) -> list[Json]:
    named: dict[Any, list[Json]] = {}
    for result in results:
        named.setdefault(result.get("tool_call_id"), []).append(result)
    found = [named[call["id"]].pop(0) if named.get(call["id"]) else None for call in message["tool_calls"]]
    spare = [result for group in named.values() for result in group]
    calls = []
    answers = []
    seen = set()
    for number, (call, match) in enumerate(zip(message["tool_calls"], found, strict=True)):
        answer = match or (spare.pop(0) if spare else {"role": "tool", "content": NO_RESULT})
        identity = call["id"] if call["id"] and call["id"] not in seen else f"call_{number}"
        seen.add(identity)
        calls.append(call | {"id": identity})
        answers.append(answer | {"tool_call_id": identity, "name": call["function"]["name"]})
    answers[-1]["content"] = paragraphs(answers[-1]["content"], *(result["content"] for result in spare))
    return [message | {"tool_calls": calls}, *answers]


def one_call_each(messages: list[Json]) -> list[Json]:
    """Parallel calls become a series of calls, each followed by its result."""
    result: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if "tool_calls" in message:
            first, *waiting = message["tool_calls"]
            result.append(message | {"tool_calls": [first]})
        else:
            result.append(message)
            if waiting:
                result.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
    return result


def text_as_reasoning(message: Json) -> Json:
    """For templates that have no place for the text before a call."""
    if "tool_calls" not in message or not message["content"]:
        return message
    reasoning = paragraphs(message.get("reasoning_content"), message["content"])
    return message | {"content": "", "reasoning_content": reasoning}


def results_from_user(messages: list[Json]) -> list[Json]:
    """For templates that have no role for a tool."""
    result: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            responses = (f"<tool_response>{message['content']}</tool_response>" for message in group)
            result.append({"role": "user", "content": "\n".join(responses)})
        else:
            result += group
    return result


def joined(messages: list[Json], role: str) -> list[Json]:
    """Neighbouring messages of one role become one."""
    groups: list[list[Json]] = []
    for message in messages:
        if groups and groups[-1][-1]["role"] == message["role"] == role and "tool_calls" not in groups[-1][-1]:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [group[0] | group[-1] | {"content": paragraphs(*(part["content"] for part in group))} for group in groups]


def alternating(messages: list[Json]) -> list[Json]:
    """For templates that want the user and the assistant to take turns, not counting calls and their results."""
    result: list[Json] = []
    speaker = "assistant"
    for message in joined(joined(messages, "user"), "assistant"):
        if message["role"] in ("user", "assistant") and "tool_calls" not in message:
            if message["role"] == speaker:
                result.append({"role": "assistant" if speaker == "user" else "user", "content": ""})
            speaker = message["role"]
        result.append(message)
    return result


def system_in_user_message(messages: list[Json], index: int) -> list[Json]:
    """The system prompt opens the user message at `index`."""
    if messages[0]["role"] != "system" or not 0 < index < len(messages) or messages[index]["role"] != "user":
        return messages
    question = messages[index] | {"content": paragraphs(messages[0]["content"], messages[index]["content"])}
    return [*messages[1:index], question, *messages[index + 1 :]]
