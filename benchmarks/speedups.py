"""Some settings against plain decoding on the built-in suite, by category. See docs/benchmarks.md.

A prompt's settings run back to back in a changing order. Greedy and seeded replies must equal plain decoding's.
"""

import argparse
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import mlx.core as mx
from compare import table

from mlxspec import _machine
from mlxspec._config import LoadConfig
from mlxspec._engine.conversation import Conversation
from mlxspec._engine.core import EngineCore
from mlxspec._files import write_text
from mlxspec._model.state import Snapshot
from mlxspec._tools.bench import arms, bench, plots, runs, suite

SAMPLED = {"top_k": 20, "top_p": 0.95}  # With temperature 0.7, this is what Qwen recommends.


def with_random_weights(model: Path, folder: Path) -> str:
    """Copy a drafter and shuffle its weights, so that it costs what it did and predicts nothing."""
    shutil.copytree(model, folder)
    mx.random.seed(0)
    for path in folder.glob("model*.safetensors"):
        tensors = {name: mx.random.permutation(x.flatten()).reshape(x.shape) for name, x in mx.load(str(path)).items()}
        mx.eval(tensors)
        mx.save_safetensors(str(path), tensors, {"format": "mlx"})
    return str(folder)


class Prefills:
    """The target and its head read each prompt once, and every run gets a copy. A draft model reads it timed."""

    def __init__(self) -> None:
        self.caches: dict[tuple[EngineCore, tuple[int, ...]], Snapshot] = {}

    def __call__(self, conversation: Conversation, prompt: list[int]) -> None:
        core = conversation.core
        key = core, tuple(prompt)
        if key not in self.caches:
            first = core.sequences(core.defaults)()
            first.prefill(prompt, len(prompt))
            self.caches[key] = first.snapshot(len(prompt) - 1)
        sequence = core.sequences(conversation.options)()
        sequence.restore(prompt, self.caches[key])
        conversation.scheduler.cache.sequence = sequence


def progress(done: int, total: int) -> None:
    print(f"\r{done} of {total} runs", end="\n" if done == total else "", file=sys.stderr, flush=True)


def report(finished: list[arms.Run], names: list[str], must_equal: bool) -> None:
    plain = {(run["prompt"], run["repeat"]): run for run in finished if run["arm"] == arms.PLAIN}
    ratios: dict[str, dict[str, dict[int, list[float]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for run in finished:
        base = plain[run["prompt"], run["repeat"]]
        assert not must_equal or run["tokens"] == base["tokens"], f"{run['arm']} changed reply {run['prompt']}"
        ratios[run["category"]][run["arm"]][run["prompt"]].append(run["tps"] / base["tps"])
    cells = {
        category: [geometric_mean(map(median, own[name].values())) for name in names]
        for category, own in ratios.items()
    }
    columns = list(zip(*cells.values(), strict=True))
    cells["Geometric mean"] = [geometric_mean(column) for column in columns]
    cells["Worst category"] = [min(column) for column in columns]
    cells["Tokens per round"] = [
        sum(len(run["tokens"]) - 1 for run in own) / sum(run["rounds"] for run in own)
        for own in ([run for run in finished if run["arm"] == name] for name in names)
    ]
    table(["Against plain", *names], *([name, *(f"{x:.2f}" for x in row)] for name, row in cells.items()))
    print(f"Plain decoding ran at {median(run['tps'] for run in plain.values()):.1f} tokens/s on {_machine.chip()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", type=Path, help="a folder")
    parser.add_argument("--settings", default="auto", help="METHOD, METHOD:DEPTH or METHOD:DEPTH:NODES, with commas")
    parser.add_argument("--useless", action="store_true", help="also run defaults with the drafter's weights shuffled")
    parser.add_argument("--temp", type=float, default=0.0, help="above 0, top-k is 20 and top-p is 0.95")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--log", type=Path, required=True, help="finished runs are kept here, so a run can be resumed")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    args = parser.parse_args()

    settings = {"model": args.model, "draft_model": args.draft_model and str(args.draft_model), "seed": args.seed}
    settings |= {"max_tokens": args.max_tokens} | (SAMPLED if args.temp else {})
    config = LoadConfig().updated(**settings)
    with tempfile.TemporaryDirectory() as scratch:
        others = [with_random_weights(args.draft_model, Path(scratch, "random"))] if args.useless else []
        # A variant starts with nothing learned.
        core, *useless = (each.variant(each.methods) for each in bench.engines(config, others).values())

    prefills = Prefills()
    chosen = [arms.arm(core, setting, prepare=prefills) for setting in args.settings.split(",")]
    chosen += [replace(arms.arm(each, "auto", prepare=prefills), name="useless drafter") for each in useless]
    plain = replace(arms.arm(core, "none", prepare=prefills), name=arms.PLAIN)
    tasks = suite.tasks(core, suite.read(None, []), [0])
    planned = runs.schedule([plain, *chosen], tasks, [args.temp], args.repeats)
    log = runs.Log(args.log, settings)
    runs.measure(planned, log, progress)
    finished = [log.rows[key] for key, _, _ in planned]
    names = [arm.name for arm in chosen]
    report(finished, names, must_equal=not args.temp or args.seed is not None)
    if args.plot:
        whole = bench.report(core, settings, tasks, finished, [arms.PLAIN, *names], [])
        write_text(args.plot, plots.plots(whole)[0])


if __name__ == "__main__":
    main()
