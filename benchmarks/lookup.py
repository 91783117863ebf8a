"""Lookup on default settings against plain decoding: an agent's transcript, and edits given as a prediction.

It also prints lookup's own time for a token as the context grows. See docs/benchmarks.md.
"""

import argparse
import re
import statistics
import time
from collections import Counter
from typing import Any

from compare import WORKLOADS, table

import mlxspec
from mlxspec._drafters import lookup

FILE = WORKLOADS[6]["prompt"].partition("\n\n")[2]
# Each task starts a fresh conversation, and the tasks come round three times.
TASKS = [
    "Write a Python function `get_user(db, user_id)` with a docstring and logging.",
    "Write a Python function `delete_user(db, user_id)` with a docstring and logging.",
    f"Add a docstring to each function.\n\n{FILE}",
]
TASK_TOKENS = 96
EDITS = [work["prompt"] for work in WORKLOADS if work["category"] == "code"]
EDIT_TOKENS = 160
CONTEXTS = (2_000, 10_000, 100_000)
TIMED_TOKENS = 500

Pair = tuple[mlxspec.Result, mlxspec.Result]  # A plain reply, and the same on default settings.


def old_version(text: str) -> str:
    """Undo three edits: a name that occurs about three times is changed, two lines are added, and one is removed."""
    names = Counter(re.findall(r"\b[a-z_]{4,}\b", text))
    name = min(names, key=lambda name: abs(names[name] - 3))
    lines = re.sub(rf"\b{name}\b", "old_value", text).splitlines(keepends=True)
    del lines[2 * len(lines) // 3]
    lines.insert(len(lines) // 3, "    # TODO: remove this check.\n    assert ready()\n")
    return "".join(lines)


def pair(engine: mlxspec.Engine, prompt: str, limit: int, **options: Any) -> Pair:
    plain = engine.generate(prompt, max_tokens=limit, method="none")
    drafted = engine.generate(prompt, max_tokens=limit, **options)
    if drafted.tokens != plain.tokens:
        raise SystemExit(f"The reply to {prompt[:40]!r} differs from plain decoding's.")
    return plain, drafted


def row(name: str, pairs: list[Pair]) -> list[str]:
    tokens = sum(len(drafted.tokens) - 1 for _, drafted in pairs)
    rounds = sum(drafted.rounds for _, drafted in pairs)
    rows = rounds + sum(drafted.drafted for _, drafted in pairs)
    speedup = statistics.geometric_mean(drafted.generation_tps / plain.generation_tps for plain, drafted in pairs)
    return [name, f"{tokens / rounds:.2f}", f"{rows / tokens:.2f}", f"{speedup:.2f}"]


def microseconds(text: list[int], context: int) -> float:
    """The processor time to take in one token and look up what follows, on `text` repeated to fill the context."""
    tokens = (text * (2 + context // len(text)))[: context + TIMED_TOKENS]
    drafter = lookup.Lookup(lookup.Replies(), False, tokens[:context], None)
    drafter.look_up(31)
    start = time.process_time()
    for token in tokens[context:]:
        drafter.tokens.append(token)
        drafter.look_up(31)
    return (time.process_time() - start) / TIMED_TOKENS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    core = mlxspec.load(args.model, draft_model=args.draft_model)._core
    core = core.variant(core.methods)  # The controller starts with nothing learned.
    engine = mlxspec.Engine(core)
    predictions = [old_version(engine.generate(edit, max_tokens=EDIT_TOKENS, method="none").text) for edit in EDITS]

    transcript = []
    predicted = []
    unpredicted = []
    for _ in range(args.repeats):
        core.forget_replies()
        transcript += [pair(engine, task, TASK_TOKENS) for task in TASKS * 3]
        for edit, prediction in zip(EDITS, predictions, strict=True):
            core.forget_replies()
            predicted.append(pair(engine, edit, EDIT_TOKENS, prediction=prediction))
    for edit in EDITS:
        core.forget_replies()
        unpredicted.append(pair(engine, edit, EDIT_TOKENS))
    table(
        ["Workload", "Tokens per round", "Rows per token", "Speedup"],
        row("The repeated agent transcript", transcript),
        row("An edit, with its old text as the prediction", predicted),
        row("The same without the prediction", unpredicted),
    )

    text = core.tokenizer.encode("\n".join(work["prompt"] for work in WORKLOADS))
    costs = [statistics.median(microseconds(text, context) for _ in range(3)) for context in CONTEXTS]
    table(["Context, tokens", *CONTEXTS], ["Microseconds a token", *map(round, costs)])


if __name__ == "__main__":
    main()
