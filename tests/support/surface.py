"""Describes the public surface of whichever mlxspec is imported: the release's in make.py, and today's in the tests."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import typer

import mlxspec
from mlxspec._cli.app import app

PROMPT = "one two three, one two three, one"
SAMPLING = {
    "greedy": {},
    "temperature": {"temp": 0.8, "seed": 1},
    "top-k": {"temp": 1.0, "top_k": 5, "seed": 2},
    "top-p": {"temp": 0.7, "top_p": 0.6, "seed": 3},
    "min-p": {"temp": 1.3, "min_p": 0.2, "seed": 4},
    "all filters": {"temp": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "seed": 2**63 + 5},
    "greedy penalties": {"repetition_penalty": 1.5, "presence_penalty": -1.0, "frequency_penalty": 0.3},
    "penalties": {"temp": 0.5, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.4, "seed": 6},
}

# Paths are relative to a copy of `files`, because the stored files name the model as it was typed.
HYBRID = ["--model", "converted", "--backend", "stock"]
LLAMA = ["--model", "llama", "--backend", "stock"]
BENCH = ["bench", *HYBRID, "--prompts", "prompts.txt", "--methods", "mtp:2,ngram", "--repeats", "1", "-m", "6"]
BENCH += ["--no-mlx-lm", "--log", "bench.jsonl", "--json"]
TRAIN = ["train", *LLAMA, "--prompts", "prompts.txt", "--output", "resumed"]
REPORTS = {
    "generate": ["generate", *HYBRID, "--prompt", PROMPT, "-m", "8", "--json"],
    "plan": ["plan", "--model", "converted", "--chip", "M2 Max", "--memory", "32", "--json"],
    "check": [
        "check",
        *HYBRID,
        "--draft-model",
        "converted",
        "--method",
        "draft-model",
        "--prompt",
        PROMPT,
        "-m",
        "8",
        "--json",
    ],
}

CHAT = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6}
LOGPROBS = {"logprobs": True, "top_logprobs": 2}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
COMPLETION = {"model": "any", "prompt": "Hello", "max_tokens": 6}
RESPONSE = {"model": "any", "input": "Hello", "max_output_tokens": 6}
REQUESTS = {
    "health": ("/health", None),
    "models": ("/v1/models", None),
    "one model": ("/v1/models/some/name", None),
    "chat": ("/v1/chat/completions", CHAT | LOGPROBS),
    "chat without v1": ("/chat/completions", CHAT),
    "chat stream": ("/v1/chat/completions", CHAT | STREAM),
    "chat error": ("/v1/chat/completions", {}),
    "completion": ("/v1/completions", COMPLETION | {"logprobs": 0}),
    "completion stream": ("/v1/completions", COMPLETION | STREAM),
    "response": ("/v1/responses", RESPONSE),
    "response stream": ("/v1/responses", RESPONSE | {"stream": True}),
    "message": ("/v1/messages", CHAT),
    "message stream": ("/v1/messages", CHAT | {"stream": True}),
    "message error": ("/v1/messages", {}),
    "count tokens": ("/v1/messages/count_tokens", CHAT),
    "unknown route": ("/v1/nothing", None),
}


def key_paths(value, path=""):
    """Every key in a JSON value, as a path such as `.choices[].message.role`."""
    found = set()
    if isinstance(value, dict):
        for key, child in value.items():
            found |= {f"{path}.{key}"} | key_paths(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            found |= key_paths(child, f"{path}[]")
    return found


def flags():
    """For each command, a line for each spelling of each flag, with its kind and its default."""
    top = typer.main.get_command(app)
    found = {}
    for name, command in {"mlxspec": top, **top.commands}.items():
        lines = []
        for flag in [parameter for parameter in command.params if parameter.param_type_name == "option"]:
            kind = "switch" if flag.is_flag else "repeatable" if flag.multiple else "value"
            default = "required" if flag.required else f"default {flag.default}"
            lines += [f"{spelling}: {kind}, {default}" for spelling in flag.opts]
            lines += [f"{spelling}: turns off {flag.opts[0]}" for spelling in flag.secondary_opts]
        found[name] = sorted(lines)
    return found


def signatures():
    functions = {"load": mlxspec.load, "generate": mlxspec.Engine.generate, "stream": mlxspec.Engine.stream}
    return {
        name: [
            {"name": each.name, "kind": each.kind.name, "default": repr(each.default)}
            for each in inspect.signature(function).parameters.values()
        ]
        for name, function in functions.items()
    }


def fields(record):
    return [field.name for field in dataclasses.fields(record)]


@contextmanager
def serving(folder):
    """Yields a client of `mlxspec serve`, which runs in `folder` and keeps its cache there."""
    log = folder / "server.log"
    command = ["env", f"XDG_CACHE_HOME={folder}", sys.executable, "-m", "mlxspec", "serve", *HYBRID, "--port", "0"]
    with log.open("w") as errors:
        process = subprocess.Popen(command, stderr=errors, cwd=folder)
    try:
        while not (found := re.search(r"Serving .* at (http://\S+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.2)
        with httpx.Client(base_url=found[1], trust_env=False, timeout=120) as client:
            yield client
    finally:
        process.terminate()
        process.wait(60)


def reply_shape(client, path, body):
    """The status, the media type, the keys of the reply, and for a stream the names of its events."""
    reply = client.get(path) if body is None else client.post(path, json=body)
    media_type = reply.headers["content-type"].partition(";")[0]
    found = {f"status {reply.status_code}", media_type}
    if media_type != "text/event-stream":
        return sorted(found | key_paths(reply.json()))
    for line in reply.text.splitlines():
        if line.startswith("event: ") or line == "data: [DONE]":
            found.add(line)
        elif line.startswith("data: "):
            event = json.loads(line.removeprefix("data: "))
            found |= key_paths(event, event.get("type", ""))
    return sorted(found)


def metrics(client):
    """Each of our series with its labels, and each metric's type."""
    lines = client.get("/metrics").text.splitlines()
    series = [line.rpartition(" ")[0] for line in lines if line.startswith("mlxspec_")]
    return sorted(series + [line for line in lines if line.startswith("# TYPE mlxspec_")])
