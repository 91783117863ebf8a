"""Plain decoding, prefill, verify cost and memory, beside stock mlx-lm and llama.cpp. It prints Markdown tables.

Finished runs are kept in --log, so an interrupted benchmark goes on where it stopped. See docs/benchmarks.md.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import generate_step

import mlxspec
from mlxspec import _machine

WORKLOADS = [json.loads(line) for line in Path(__file__).with_name("workloads.jsonl").read_text().splitlines()]
TOKENS, PROMPT = 128, list(range(1000, 1128))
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


def reply(engine: mlxspec.Engine, prompt: Any, **options: Any) -> dict[str, Any]:
    return vars(engine.generate(prompt, max_tokens=TOKENS, **options))


def ours(engine: mlxspec.Engine) -> list[float]:
    prefill = engine.generate(PROMPT, max_tokens=1, method="none").prompt_tps
    return [reply(engine, WORKLOADS[0]["prompt"], method="none")["generation_tps"], prefill]


def llama_cpp(program: Path, gguf: Path) -> list[float]:
    threads = _machine.cores() if sys.platform == "linux" else os.cpu_count()
    command = [program, "-m", gguf, "-t", threads, "-p", len(PROMPT), "-n", TOKENS, "-r", 1, "-o", "json"]
    prefill, decoding = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return [decoding["avg_ts"], prefill["avg_ts"]]


@cache
def stock_model(path: str) -> Any:
    model, _ = mlx_lm.load(path)
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # its fastest type there
    return model


def stock(path: str) -> list[float]:
    """On a CPU it takes seconds a token, so it gets few."""
    count = 4 if mx.default_device() == mx.cpu else TOKENS
    model, marks = stock_model(path), []

    def mark(*_: int) -> None:
        marks.append(time.perf_counter())

    for _ in generate_step(mx.array(PROMPT[: count + 1]), model, max_tokens=count, prompt_progress_callback=mark):
        pass
    mx.synchronize()
    # After the first two marks, which enclose the prefill, it runs a pass for each token and one ahead.
    return [(count + 1) / (time.perf_counter() - marks[1]), count / (marks[1] - marks[0])]


def verify_cost(engine: mlxspec.Engine) -> dict[str, float]:
    target = engine._target
    state, seconds = target.make_cache(), defaultdict(list)
    mx.eval(target.forward(mx.array(PROMPT), state).logits)
    for rows in [1, 2, 4, 8, 16] * 15:
        start = time.perf_counter()
        mx.eval(target.forward(mx.array(PROMPT[:rows]), state, undo=rows).logits)
        seconds[rows].append(time.perf_counter() - start)
        state.rewind(len(PROMPT))
    return {str(rows): statistics.median(times) / statistics.median(seconds[1]) for rows, times in seconds.items()}


MEMORY_PROBE = """
import json, re, resource, sys, pathlib, mlxspec
from mlxspec._engine import Conversation
talk = Conversation(mlxspec.load(sys.argv[1], draft_model=sys.argv[2]), max_tokens=32, num_draft_tokens=3)
list(talk.stream(list(range(1000, 1000 + int(sys.argv[3])))))
state = talk.sequence
drafter = state.team.drafters["draft-model"]
weights = state.target.weight_bytes + drafter.model.weight_bytes
caches = sum(x.nbytes for x in state.cache.arrays() + drafter.cache.arrays())
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
if sys.platform == "linux":  # where that figure starts from the parent's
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


def report_engines(log: Log, engine: mlxspec.Engine, args: argparse.Namespace) -> None:
    engines = {"mlxspec": partial(ours, engine), "mlx-lm": partial(stock, args.model)}
    if args.llama_bench:
        engines["llama.cpp"] = partial(llama_cpp, args.llama_bench, args.gguf)
    runs = [{name: log.run(f"{name} {turn}", run) for name, run in engines.items()} for turn in range(args.repeats)]

    def cell(name: str, column: int) -> str:
        values = [run[name][column] for run in runs]
        return f"{statistics.median(values):.1f} ({min(values):.1f}-{max(values):.1f})"

    table(["Tokens/s, median (range)", "Plain decoding", "Prefill"], *([n, cell(n, 0), cell(n, 1)] for n in engines))
    costs = log.run("verify", partial(verify_cost, engine))
    table(["Tokens verified", *costs], ["Cost in plain steps", *(f"{cost:.2f}" for cost in costs.values())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", required=True)
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's llama-bench program, built for this CPU")
    parser.add_argument("--gguf", type=Path, help="the same model for llama.cpp")
    parser.add_argument("--repeats", type=int, default=3, help="of the comparison between engines")
    parser.add_argument("--log", type=Path, required=True, help="a file for this run's raw results")
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")

    log, engine = Log(args.log), mlxspec.load(args.model, draft_model=args.draft_model)
    engine.generate(PROMPT, max_tokens=8)  # warm up
    print(f"{_machine.chip()}, mlxspec {mlxspec.__version__}, MLX {mx.__version__}\n")
    report_engines(log, engine, args)
    sizes = {n: log.run(f"memory {n}", partial(memory, args.model, args.draft_model, n)) for n in (128, MEMORY_PROMPT)}
    rows = [
        [n, *(round(x / 1e6) for x in (peak, weights, caches, peak - weights - caches))]
        for n, (peak, weights, caches) in sizes.items()
    ]
    table(["Prompt tokens", "Peak resident, MB", "Weights", "Caches", "The rest"], *rows)


if __name__ == "__main__":
    main()
