"""Turns a benchmark's runs into the rows of its report."""

import statistics
from collections import Counter
from typing import Any

from .arms import CONTROL, PLAIN, Run

Row = dict[str, Any]


def _median_and_range(values: list[float]) -> dict[str, float] | None:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)} if values else None


def _acceptance(runs: list[Run]) -> list[float]:
    """Returns the acceptance rate at each depth, among the draft tokens whose predecessors were all accepted."""
    accepted: Counter[int] = Counter()
    tried: Counter[int] = Counter()
    for run in runs:
        for depth, (accepted_here, tried_here) in enumerate(run.get("levels", [])):
            accepted[depth] += accepted_here
            tried[depth] += tried_here
    return [accepted[depth] / tried[depth] for depth in tried]


def _row(runs: list[Run], plain: dict[tuple[Any, ...], Run], seeded: bool) -> Row:
    pairs = [(run, plain[key]) for run in runs if (key := _pair_key(run)) in plain]
    rounds = sum(run.get("rounds", 0) for run in runs)
    accepted = sum(level[0] for run in runs for level in run.get("levels", []))
    can_draft = "levels" in runs[0] and runs[0]["arm"] not in (PLAIN, CONTROL)
    # Without a seed, sampled replies differ by design. Other engines use their own random numbers.
    comparable = "tokens" in runs[0] and (runs[0]["temp"] == 0 or (seeded and "rounds" in runs[0]))
    return {
        "runs": len(runs),
        "tokens_per_second": _median_and_range([run["tps"] for run in runs if run["tps"]]),
        "speedup": _median_and_range([run["tps"] / base["tps"] for run, base in pairs if run["tps"] and base["tps"]]),
        "first_token_seconds": statistics.median(run["ttft"] for run in runs),
        "tokens_per_round": 1 + accepted / rounds if rounds else None,
        "drafted": any(run["levels"] for run in runs) if can_draft else None,
        "acceptance_by_depth": _acceptance(runs),
        "memory_gb": max(run["memory"] for run in runs) if "memory" in runs[0] else None,
        "identical": all(run["tokens"] == base["tokens"] for run, base in pairs) if comparable and pairs else None,
    }


def _pair_key(run: Run) -> tuple[Any, ...]:
    """Runs with one key were made back to back, and differ only in their arm."""
    return run["prompt"], run["context"], run["temp"], run["repeat"]


def paired_speedups(runs: list[Run], arm: str) -> list[tuple[Run, float]]:
    """Returns each of an arm's runs with its speed over that of the plain run beside it."""
    plain = {_pair_key(run): run["tps"] for run in runs if run["arm"] == PLAIN}
    timed = [run for run in runs if run["arm"] == arm and run["tps"]]
    return [(run, run["tps"] / plain[_pair_key(run)]) for run in timed if plain.get(_pair_key(run))]


def _mean_speedup(rows: list[Row]) -> dict[str, float] | None:
    """Returns the geometric mean of the categories' speedups, with the worst and the best category."""
    medians = [row["speedup"]["median"] for row in rows if row["speedup"]]
    if not medians:
        return None
    return {"median": statistics.geometric_mean(medians), "least": min(medians), "most": max(medians)}


def summarise(runs: list[Run], arms: list[str], seeded: bool) -> tuple[list[Row], list[Row]]:
    """Returns a row for each category and arm, and a total for each arm, at each temperature and context length."""
    plain = {_pair_key(run): run for run in runs if run["arm"] == PLAIN}
    categories = list(dict.fromkeys(run["category"] for run in sorted(runs, key=lambda run: run["prompt"])))
    rows: list[Row] = []
    totals: list[Row] = []
    for temp, context in sorted({(run["temp"], run["context"]) for run in runs}):
        section = {"temp": temp, "context": context}
        section_runs = [run for run in runs if (run["temp"], run["context"]) == (temp, context)]
        by_arm = {arm: [run for run in section_runs if run["arm"] == arm] for arm in arms}
        section_rows = []
        for category in categories:
            for arm in arms:
                if found := [run for run in by_arm[arm] if run["category"] == category]:
                    section_rows.append(section | {"category": category, "arm": arm} | _row(found, plain, seeded))
        rows += section_rows
        for arm in arms:
            if by_arm[arm]:
                total = section | {"category": None, "arm": arm} | _row(by_arm[arm], plain, seeded)
                total["speedup"] = _mean_speedup([row for row in section_rows if row["arm"] == arm])
                totals.append(total)
    return rows, totals
