"""mlxspec's CPU kernels beside llama.cpp and the memory's bandwidth, on Linux. It prints Markdown tables.

Finished runs are kept in --log, so an interrupted benchmark goes on where it stopped. See docs/benchmarks.md.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import mlx.core as mx

import mlxspec
from mlxspec import _machine
from mlxspec._engine.conversation import Conversation
from mlxspec._tools.bench import suite

WORKLOADS = [json.loads(line) for line in Path(__file__).with_name("workloads.jsonl").read_text().splitlines()]
TOKENS, PROMPT = 96, list(range(1000, 1128))
CONTEXTS, CONTEXT_TOKENS = {128: 7, 4096: 1}, 48  # with the number of runs
PEER = ["plain", "lookup:3", "lookup:7", "draft:3", "draft:7:0.6"]  # then the depth, and the least confidence
PLAIN, DEFAULT = "mlxspec, plain", "mlxspec, default"
MEMORY_PROMPT = 2000


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}

    def run(self, name: str, measure: Callable[[], Any]) -> Any:
        if name not in self.rows:
            print(name, file=sys.stderr)
            self.rows[name] = measure()
            with self.path.open("a") as file:
                print(json.dumps([name, self.rows[name]]), file=file)
        return self.rows[name]


def ours(engine: mlxspec.Engine, method: str, prompt: list[int], limit: int) -> dict[str, Any]:
    engine._core.forget_replies()
    busy = engine._core.target.backend.native.busy_seconds
    chunks = Conversation(engine._core, method=method, max_tokens=limit).stream(prompt)  # It starts with no cache.
    marks = [(time.perf_counter(), busy(), chunk) for chunk in chunks]
    (started, before, _), (ended, after, last) = marks[0], marks[-1]
    outside = 1 - (after - before) / (ended - started)
    result = last.result
    return {"tps": result.generation_tps, "prefill": result.prompt_tps, "tokens": result.tokens, "outside": outside}


def llama_cpp(args: argparse.Namespace, setting: str, text: str, limit: int, *more: str) -> dict[str, float]:
    """Plain decoding is its lookup with no draft tokens. Its first token is free, so that is not counted."""
    method, depth, confidence, *_ = [*setting.split(":"), 0, 0]
    threads = _machine.cores()
    command = ["-m", args.gguf, "-t", threads, "-c", 4608, "-b", 4608, "-n", limit, "--temp", 0, "--no-escape", *more]
    command += ["--spec-draft-n-max", depth, "-p", text]
    if method == "draft":
        command += ["--spec-type", "draft-simple", "-md", args.draft_gguf, "-td", threads]
        command += ["--spec-draft-p-min", confidence]
    program = args.llama_cpp.absolute() / ("llama-speculative-simple" if method == "draft" else "llama-lookup")
    said = subprocess.run(list(map(str, [program, *command])), capture_output=True, check=True).stderr
    (read, reading), (wrote, writing) = re.findall(rb"(?:en|de)coded +(\d+) tokens in +([\d.]+)", said)
    return {"tps": (int(wrote) - (method != "draft")) / float(writing), "prefill": int(read) / float(reading)}


def bandwidth(program: Path) -> float:
    return float(subprocess.run([program, str(_machine.cores())], capture_output=True, check=True).stdout)


def verify_cost(engine: mlxspec.Engine) -> dict[str, float]:
    target = engine._core.target
    state, seconds = target.make_cache(), defaultdict(list)
    mx.eval(target.forward(mx.array(PROMPT), state).logits)
    for rows in [1, 2, 3, 4, 6, 8, 16] * 15:
        start = time.perf_counter()
        mx.eval(target.forward(mx.array(PROMPT[:rows]), state, undo=rows).logits)
        seconds[rows].append(time.perf_counter() - start)
        state.rewind(len(PROMPT))
    return {str(rows): median(times) / median(seconds[1]) for rows, times in seconds.items()}


MEMORY_PROBE = """
import json, re, sys, pathlib, mlxspec
from mlxspec._engine.conversation import Conversation
from mlxspec._api import load_core
talk = Conversation(load_core(sys.argv[1], draft_model=sys.argv[2]), max_tokens=32, num_draft_tokens=3)
list(talk.stream(list(range(1000, 1000 + int(sys.argv[3])))))
weights = talk.core.weight_bytes
caches = talk.scheduler.cache.nbytes
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
print(json.dumps([peak, weights, caches]))
"""


def memory(model: str, draft_model: str, length: int) -> list[int]:
    command = [sys.executable, "-c", MEMORY_PROBE, model, draft_model, str(length)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def table(*rows: list[Any]) -> None:
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def report_suite(log: Log, engine: mlxspec.Engine, args: argparse.Namespace, flash: str) -> None:
    runs: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))  # by category and setting
    for task in suite.tasks(engine._core, suite.read(None, []), [0]):
        text = engine._core.tokenizer.decode(task.tokens)
        arms = {f"llama.cpp, {name}": partial(llama_cpp, args, name, text, TOKENS, "-fa", flash) for name in PEER}
        arms |= {
            name: partial(ours, engine, how, task.tokens, TOKENS) for name, how in ((PLAIN, "none"), (DEFAULT, "auto"))
        }
        for name in random.Random(task.number).sample(list(arms), len(arms)):
            runs[task.category][name].append(log.run(f"{name}, prompt {task.number}", arms[name]))
    assert all(
        a["tokens"] == b["tokens"] for own in runs.values() for a, b in zip(own[PLAIN], own[DEFAULT], strict=True)
    )
    speeds = {
        category: {name: geometric_mean(run["tps"] for run in own[name]) for name in arms}
        for category, own in runs.items()
    }
    for row in speeds.values():
        row["llama.cpp, best"] = max(row[f"llama.cpp, {name}"] for name in PEER)
    speeds["Geometric mean"] = {name: geometric_mean(each[name] for each in speeds.values()) for name in row}
    rows = [
        [
            name,
            *(f"{x:.1f}" for x in row.values()),
            *(f"{row[DEFAULT] / row[x]:.2f}" for x in ("llama.cpp, best", PLAIN)),
        ]
        for name, row in speeds.items()
    ]
    table(["Tokens/s", *row, "Against llama.cpp's best", "Against our plain"], *rows)
    outside = [median(run["outside"] for own in runs.values() for run in own[name]) for name in (PLAIN, DEFAULT)]
    table(["", PLAIN, DEFAULT], ["Time outside the kernels", *(f"{share:.1%}" for share in outside)])


def report_contexts(log: Log, engine: mlxspec.Engine, args: argparse.Namespace, probe: Path) -> str:
    """Returns whether llama.cpp decodes faster with flash attention "on" or "off", at the suite's lengths."""
    rows, story = [], suite.read(None, ["creative"])[:1]
    for length, repeats in CONTEXTS.items():
        (task,) = suite.tasks(engine._core, story, [length])
        peer = partial(
            llama_cpp, args, "plain", engine._core.tokenizer.decode(task.tokens), CONTEXT_TOKENS, "--ignore-eos"
        )
        arms = {
            "flash on": partial(peer, "-fa", "on"),
            "flash off": partial(peer, "-fa", "off"),
            "mlxspec": partial(ours, engine, "none", task.tokens, CONTEXT_TOKENS),
            "bandwidth": partial(bandwidth, probe),
        }
        runs = [
            {name: log.run(f"{name} {length} {turn}", run) for name, run in arms.items()} for turn in range(repeats)
        ]
        for key, title in (("tps", "Plain decoding"), ("prefill", "Prefill")):
            own, *theirs = ([run[name][key] for run in runs] for name in ("mlxspec", "flash on", "flash off"))
            ratio = median(a / b for a, b in zip(own, max(theirs, key=median), strict=True))
            rows.append([f"{title}, {length:,} tokens", *(f"{median(x):.1f}" for x in (own, *theirs)), f"{ratio:.2f}"])
        if length == len(PROMPT):
            flash = max(("on", "off"), key=lambda how: median(run[f"flash {how}"]["tps"] for run in runs))
            cache = engine._core.target.make_cache()
            engine._core.target.forward(mx.array(PROMPT), cache)
            cached = sum(x.nbytes for layer in cache.layers for x in layer.keys_and_values())
            step = (engine._core.target.weight_bytes + cached * (1 + CONTEXT_TOKENS / 2 / length)) / 1e9
            pairs = [(step * run["mlxspec"]["tps"], run["bandwidth"]) for run in runs]
    table(["Tokens/s", "mlxspec", "llama.cpp, flash attention", "Without", "Against its better"], *rows)
    shares = sorted(read / most for read, most in pairs)
    medians = [f"{median(column):.1f}" for column in zip(*pairs, strict=True)]
    share = f"{median(shares):.0%} ({shares[0]:.0%}-{shares[-1]:.0%})"
    table(["Plain decoding reads, GB/s", "Memory gives", "Share"], [*medians, share])
    return flash


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs, built for this CPU")
    parser.add_argument("--gguf", type=Path, required=True, help="the same model for llama.cpp")
    parser.add_argument("--draft-gguf", type=Path, required=True, help="and the same draft model")
    parser.add_argument("--log", type=Path, required=True, help="a file for this run's raw results")
    args = parser.parse_args()

    log, engine = Log(args.log), mlxspec.load(args.model, draft_model=args.draft_model)
    engine.generate("Tell me about whales.", max_tokens=32)  # warm up
    print(f"{_machine.chip()}, mlxspec {mlxspec.__version__}, MLX {mx.__version__}\n")
    with tempfile.TemporaryDirectory() as scratch:
        source, probe = Path(__file__).with_name("bandwidth.cpp"), Path(scratch, "bandwidth")
        subprocess.run(["g++", "-std=c++20", "-O2", "-pthread", source, "-o", probe], check=True)
        flash = report_contexts(log, engine, args, probe)
    report_suite(log, engine, args, flash)
    costs = log.run("verify", partial(verify_cost, engine))
    table(["Tokens verified", *costs], ["Cost in plain steps", *(f"{cost:.2f}" for cost in costs.values())])
    sizes = {n: log.run(f"memory {n}", partial(memory, args.model, args.draft_model, n)) for n in (128, MEMORY_PROMPT)}
    rows = [
        [n, *(round(x / 1e6) for x in (peak, weights, caches, peak - weights - caches))]
        for n, (peak, weights, caches) in sizes.items()
    ]
    table(["Prompt tokens", "Peak resident, MB", "Weights", "Caches", "The rest"], *rows)


if __name__ == "__main__":
    main()
