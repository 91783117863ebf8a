"""Bodies under the size limit that are costly to read in some way. Each is made only when it is asked for."""

import json

from mlxspec._serve.anthropic import MessagesBody
from mlxspec._serve.openai_chat import ChatBody, CompletionBody
from mlxspec._serve.openai_responses import ResponsesBody

ASK = {"role": "user", "content": "Go."}
MB = 1_000_000


def repeated(start, item, count, end="]}"):
    return (start + ",".join([item] * count) + end).encode()


def chat(**fields):
    return {"messages": [ASK]} | fields


def function(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def keyed(count, value):
    return {f"k{number}": value for number in range(count)}


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def repeated_definition():
    tool = {"name": "f", "description": "x" * MB, "defer_loading": True}
    references = [{"type": "tool_reference", "tool_name": "f"}] * 50_000
    return {"tools": [tool, {"name": "g"}], "messages": [{"role": "user", "content": references}]}


def nested_namespaces():
    tool = {"type": "function", "name": "f", "description": "x" * 10 * MB}
    for _ in range(60):
        tool = {"type": "namespace", "name": "n", "description": "x", "tools": [tool]}
    return {"input": "Go.", "tools": [tool]}


# Each has the kind of body that it is, and a function that gives its bytes or its fields.
BODIES = {
    "floats as a prompt": (CompletionBody, lambda: {"prompt": [1.5] * 100_000}),
    "millions of ids": (CompletionBody, lambda: repeated('{"prompt":[', "100", 3_900_000)),
    "many ids": (CompletionBody, lambda: {"prompt": [300] * 590_000}),
    "lists of floats": (CompletionBody, lambda: {"prompt": [[1.5] * 9] * 50_000}),
    "a million empty messages": (ChatBody, lambda: repeated('{"messages":[', "{}", MB)),
    "many empty messages": (ChatBody, lambda: {"messages": [{}] * 59_000}),
    "many empty turns": (MessagesBody, lambda: {"messages": [{}] * 59_000}),
    "numbers as items": (ResponsesBody, lambda: {"input": [1] * 500_000}),
    "numbers as parts": (ChatBody, lambda: {"messages": [{"role": "user", "content": [1] * 500_000}]}),
    "numbers as tools": (MessagesBody, lambda: chat(tools=[1] * 500_000)),
    "numbers as stops": (ChatBody, lambda: chat(stop=[1] * 500_000)),
    "many stops": (ChatBody, lambda: chat(stop=["x"] * 230_000)),
    "words as biases": (ChatBody, lambda: chat(logit_bias=keyed(110_000, "x"))),
    "lists as settings": (ChatBody, lambda: chat(chat_template_kwargs=keyed(50_000, []))),
    "unknown fields": (ChatBody, lambda: chat(**keyed(230_000, 1))),
    "many system messages": (ChatBody, lambda: {"messages": [{"role": "system", "content": "x" * 200}] * 59_000}),
    "many reasoning items": (ResponsesBody, lambda: {"input": [{"type": "reasoning", "content": "x" * 200}] * 59_000}),
    "many reply items": (ResponsesBody, lambda: {"input": [{"role": "assistant", "content": "x" * 200}] * 59_000}),
    "lists inside arguments": (ChatBody, lambda: {"messages": [call('{"a":[' + "[]," * 4 * MB + "1]}")]}),
    "lists inside many arguments": (ChatBody, lambda: {"messages": [call('{"a":[' + "[]," * 40_000 + "1]}")] * 100}),
    "many tools": (ChatBody, lambda: chat(tools=[function(f"f{number}") for number in range(25_000)])),
    "a repeated definition": (MessagesBody, repeated_definition),
    "nested namespaces": (ResponsesBody, nested_namespaces),
    "a long namespace": (
        ResponsesBody,
        lambda: {"input": "Go.", "tools": [{"type": "namespace", "name": "n" * 8 * MB, "tools": []}]},
    ),
    "wide text": (ChatBody, lambda: {"messages": [{"role": "user", "content": "\U0001f600" + "x" * 15 * MB}]}),
    "escapes": (ChatBody, lambda: {"messages": [{"role": "user", "content": '\\"' * 3_900_000}]}),
    "half characters": (ChatBody, lambda: {"messages": [{"role": "user", "content": "\ud800" * 2_600_000}]}),
    "deep lists": (ChatBody, lambda: b"[" * 15 * MB),
    "quotes": (ChatBody, lambda: b'"' * 15 * MB),
    "long numbers": (ChatBody, lambda: repeated('{"seed":[', "9" * 4000, 3900)),
}


def made(name):
    kind, make = BODIES[name]
    body = make()
    return kind, body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
