"""The server's prompt cache and batching, against a server that does not draft. See docs/benchmarks.md."""

import argparse
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from compare import WORKLOADS, table
from openai import OpenAI

CLIENTS, TOKENS, PREFIX = (1, 4, 8), 64, 4000


@contextmanager
def serving(*flags: str) -> Iterator[OpenAI]:
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "mlxspec", "serve", "--port", "0", "--prompt-cache-size", "20", *flags]
        process = subprocess.Popen(command, stderr=log)
        try:
            while not (found := re.search(r"at (http://\S+)\n", said := Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(said)
                time.sleep(0.2)
            yield OpenAI(base_url=f"{found[1]}/v1", api_key="none")
        finally:
            process.terminate()
            process.wait()


def written(client: OpenAI, limit: int, prompt: str) -> int:
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="", messages=messages, max_tokens=limit).usage.completion_tokens


def throughput(client: OpenAI, clients: int, requests: int, turn: int) -> float:
    """A client that has its reply takes the next prompt, until there have been `requests` for each client."""
    prompts = [WORKLOADS[(2 * turn + 5 * index) % len(WORKLOADS)]["prompt"] for index in range(clients * requests)]
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(partial(written, client, TOKENS), prompts)) / (time.perf_counter() - started)


def two_turns(client: OpenAI) -> list[list[object]]:
    words = re.findall(r"\b[a-z]{2,5}\b", " ".join(work["prompt"] for work in WORKLOADS))
    messages = [{"role": "system", "content": " ".join(random.Random(0).choices(words, k=PREFIX))}]
    rows: list[list[object]] = []
    for name, question in (("Cold", "Name three of those words."), ("Second turn", "Name three more.")):
        messages.append({"role": "user", "content": question})
        started, times, text = time.perf_counter(), [], ""
        settings = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 16}
        for chunk in client.chat.completions.create(model="", messages=messages, **settings):
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                times.append(time.perf_counter() - started)
                text += piece
        messages.append({"role": "assistant", "content": text})
        rows.append(
            [name, chunk.usage.prompt_tokens, chunk.usage.prompt_tokens_details.cached_tokens, f"{times[0]:.2f}"]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True)
    parser.add_argument("--method", default="mtp", help="the drafter's kind")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--requests", type=int, default=3, help="for each client; with 1, the slowest reply counts")
    args = parser.parse_args()
    model = ["--model", args.model]
    # The prompts come round again, so on defaults lookup would draft each reply from the one before.
    drafter = ["--draft-model", args.draft_model, "--method", args.method]
    with serving(*model, "--method", "none") as plain, serving(*model, *drafter) as drafting:
        for client in (plain, drafting):  # the prompts are read beforehand, so that only writing is timed
            for work in WORKLOADS:
                written(client, 8, work["prompt"])
        speeds: dict[int, list[list[float]]] = {clients: [] for clients in CLIENTS}
        for turn in range(args.repeats):
            order = 1 if turn % 2 else -1
            for clients in CLIENTS:
                speeds[clients].append(
                    [throughput(each, clients, args.requests, turn) for each in (plain, drafting)[::order]][::order]
                )
        rows = []
        for clients, pairs in speeds.items():
            ratios = [ours / theirs for theirs, ours in pairs]
            medians = [f"{statistics.median(column):.0f}" for column in zip(*pairs, strict=True)]
            rows.append([clients, *medians, f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"])
        table(["Clients", "Plain, total tokens/s", "Drafting", "Drafting against plain"], *rows)
        table(["Request", "Prompt tokens", "Cached", "First token, s"], *two_turns(drafting))


if __name__ == "__main__":
    main()
