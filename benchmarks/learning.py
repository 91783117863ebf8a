"""What `serve --learn` gains on one job with no restart, and what a first token pays for it. See docs/benchmarks.md.

The server answers the job's prompts for a part of the time, and is left to learn for the rest. Tokens a round are
counted before and after, at a fixed depth and without lookup, on requests with a salt, which it does not keep.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import one_job
from compare import WORKLOADS, table
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families
from server import serving

from mlxspec import _machine
from mlxspec._tools.learn.learner import QUIET_SECONDS

CLIENTS = 8
AT_WORK = ("Starting", "Reading", "Tuning")  # A lesson's status begins with one of these.


def answer(client: OpenAI, limit: int, prompt: str, **fields: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(
        model="", messages=messages, max_tokens=limit, temperature=0, extra_body=fields
    )
    return reply.choices[0].message.content or ""


def page(client: OpenAI, path: str) -> httpx.Response:
    return httpx.get(str(client.base_url.join(path)), trust_env=False, timeout=60).raise_for_status()


def report(client: OpenAI) -> dict:
    return page(client, "/page/state").json()["models"][0]["loaded"]["learning"]


def counters(client: OpenAI) -> tuple[float, float]:
    """The tokens that the server has written, and its rounds."""
    families = text_string_to_metric_families(page(client, "/metrics").text)
    values = {(sample.name, sample.labels.get("kind")): sample.value for each in families for sample in each.samples}
    return values.get(("mlxspec_tokens_total", "written"), 0), values["mlxspec_rounds_total", None]


def measured(client: OpenAI, limit: int, prompts: list[str]) -> tuple[float, list[str]]:
    """Returns the tokens a round, and the replies."""
    tokens_before, rounds_before = counters(client)
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(pool.map(partial(answer, client, limit, cache_salt=uuid.uuid4().hex), prompts))
    tokens, rounds = counters(client)
    return (tokens - tokens_before) / (rounds - rounds_before), replies


def first_token_seconds(client: OpenAI) -> float:
    started = time.perf_counter()
    answer(client, 1, "Say hello.", cache_salt=uuid.uuid4().hex)
    return time.perf_counter() - started


def work(client: OpenAI, limit: int, until: float) -> None:
    prompts = iter(one_job.prompts(2000, are_new=False))

    def one_client(_: int) -> None:
        while time.monotonic() < until and (prompt := next(prompts, None)):
            answer(client, limit, prompt)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(one_client, range(CLIENTS)))


def waits(client: OpenAI, gap: float, until: float) -> list[tuple[float, float]]:
    """Each pair is a request at a random moment of a lesson, and the same a second later, while that still pauses."""
    pairs = []
    rng = random.Random(0)
    while time.monotonic() + QUIET_SECONDS + gap < until:
        time.sleep(QUIET_SECONDS + rng.uniform(0.5, 1) * gap)
        if report(client)["status"].startswith(AT_WORK):
            time.sleep(rng.random())  # The state's answer may have waited for a piece to end.
            learning = first_token_seconds(client)
            time.sleep(1)
            pairs.append((learning, first_token_seconds(client)))
    time.sleep(max(0, until - time.monotonic()))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True)
    parser.add_argument("--minutes", type=float, default=15, help="for answering and learning together")
    parser.add_argument("--answering", type=float, default=0.25, help="the share of those that goes to answering")
    parser.add_argument("--gap", type=float, default=20, help="the most seconds of learning between timed requests")
    parser.add_argument("--max-tokens", type=int, default=160)
    args = parser.parse_args()
    sets = {"The job's new prompts": one_job.prompts(32, True), "Other prompts": [row["prompt"] for row in WORKLOADS]}

    with tempfile.TemporaryDirectory() as scratch:
        # The user's own conversations stay out of it, and its conversations out of theirs.
        Path(scratch, "mlxspec").mkdir()
        for kernels in _machine.cache_folder().glob("kernels-*"):
            Path(scratch, "mlxspec", kernels.name).symlink_to(kernels)
        os.environ["XDG_CACHE_HOME"] = scratch
        flags = ["--model", args.model, "--draft-model", args.draft_model, "--num-draft-tokens", "3", "--learn"]
        with serving(*flags) as client:
            before = {name: measured(client, args.max_tokens, prompts) for name, prompts in sets.items()}
            started = time.monotonic()
            work(client, args.max_tokens, started + 60 * args.minutes * args.answering)
            pairs = waits(client, args.gap, started + 60 * args.minutes)
            print(report(client), end="\n\n")
            after = {name: measured(client, args.max_tokens, prompts) for name, prompts in sets.items()}

    rows = []
    for name, (old, old_replies) in before.items():
        new, new_replies = after[name]
        same = sum(first == second for first, second in zip(old_replies, new_replies, strict=True))
        rows.append([name, f"{old:.2f}", f"{new:.2f}", f"{new / old:.3f}", f"{same} of {len(new_replies)}"])
    table(["Tokens a round on", "Before", "After", "Ratio", "Same replies"], *rows)
    if not pairs:
        raise SystemExit("No lesson ran, so no wait was timed. Give more --minutes, and plug the machine in.")
    more = [learning - paused for learning, paused in pairs]
    figures = [*map(statistics.median, zip(*pairs, strict=True)), statistics.median(more), max(more)]
    header = ["Requests", "First token while learning, s", "Not learning", "More, median", "More, at most"]
    table(header, [len(pairs), *(f"{figure:.2f}" for figure in figures)])


if __name__ == "__main__":
    main()
