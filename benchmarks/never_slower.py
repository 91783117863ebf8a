"""The default settings against plain decoding, a useless drafter and the best fixed setting. See docs/benchmarks.md.

One greedy sweep picks each category's best fixed setting. Fresh paired runs then time it, so that it is not
credited with the luck that got it picked. Finished runs are kept in --log, and an interrupted run goes on.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from speedups import Prefills, progress, with_random_weights

from mlxspec._bench import arms, bench, page, runs, suite, tables
from mlxspec._bench.summary import summarise
from mlxspec._engine.core import EngineCore
from mlxspec._files import write_text

FIXED = ["ngram:3", "ngram:7", "ngram:15", "draft-model:1", "draft-model:2", "draft-model:3"]
PAIRS, TEMPERATURE = 7, 0.8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model", type=Path, required=True, help="a folder")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--report", type=Path, help="an HTML file to write")
    args = parser.parse_args()

    settings = {"model": args.model, "draft_model": str(args.draft_model), "max_tokens": args.max_tokens}
    with tempfile.TemporaryDirectory() as scratch:
        good, useless = bench.engines(
            settings, [with_random_weights(args.draft_model, Path(scratch, "random"))]
        ).values()
    # Each starts with nothing learned.
    good = good.variant(good.methods)
    useless = useless.variant(useless.methods)
    tasks, log = suite.tasks(good, suite.read(None, []), [0]), runs.Log(args.log, settings)

    prefills = Prefills()

    def arm(core: EngineCore, setting: str, name: str = "") -> arms.Arm:
        return replace(arms.arm(core, setting, prepare=prefills), name=name or setting)

    def timed(planned: list) -> list[arms.Run]:
        runs.measure(planned, log, progress)
        return [log.rows[key] for key, _, _ in planned]

    sweep = timed(runs.schedule([arm(good, setting) for setting in FIXED], tasks, [0.0], 1))
    rows = sorted(summarise(sweep, FIXED, False)[0], key=lambda row: row["tokens_per_second"]["median"])
    best = {row["category"]: row["arm"] for row in rows}

    common = [arm(good, "none", arms.PLAIN), arm(good, "none", arms.CONTROL), arm(good, "auto")]
    common += [arm(useless, "auto", "auto, useless drafter")]
    planned, sizes = [], Counter(task.category for task in tasks)
    for task in tasks:
        greedy = [arm(good, best[task.category], "best fixed")]
        repeats = -(-PAIRS // sizes[task.category])
        for temp, chosen in ((0.0, common + greedy), (TEMPERATURE, common)):
            planned += runs.schedule(chosen, [task], [temp], repeats)
    finished = timed(sorted(planned, key=lambda entry: entry[0][-1]))  # by repeat

    names = [arms.PLAIN, arms.CONTROL, "auto", "best fixed", "auto, useless drafter"]
    notes = ["The best fixed settings: " + ", ".join(f"{category} {name}" for category, name in best.items())]
    notes += ["The target had read each prompt beforehand, so the times to the first token leave that out."]
    about = settings | {"draft_models": [settings["draft_model"]], "repeats": PAIRS}
    report = bench.report(good, about, tasks, finished, names, notes)
    print(tables.markdown(report))
    if args.report:
        write_text(args.report, page.render(report))


if __name__ == "__main__":
    main()
