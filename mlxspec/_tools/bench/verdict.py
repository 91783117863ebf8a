"""What a benchmark shows: the fastest setting and its command, or that its runs cannot tell."""

import json
import math
import shlex
import statistics
from collections import Counter, defaultdict
from typing import Any

from .arms import CONTROL, PLAIN, Arm, Run
from .runs import changed_settings
from .summary import Row, paired_speedups

FASTER = "faster"
NO_GAIN = "no gain"
TOO_FEW = "too few runs"
TOO_NOISY = "too noisy"
MIN_DEGREES_OF_FREEDOM = 2
NEGLIGIBLE = math.log(1.05)  # A speedup that is surely less than this counts as none.
MEDIAN_ERROR = math.sqrt(math.pi / 2)  # A median's standard error is this many times a mean's.
# These settings only shape the benchmark's replies, so they are not part of the advice.
NOT_ADVISED = ("max_tokens", "seed")

Verdict = dict[str, Any]


def _student_t(freedom: int) -> float:
    """Returns the two-sided 95% quantile of Student's t, by its series in 1 / freedom. It is 3% low at 2."""
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = [(z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384]
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def _margin(runs: list[Run], arm: str) -> float | None:
    """Returns the 95% margin of an arm's log speedup, from how the repeats of each prompt differ."""
    by_prompt = defaultdict(list)
    category_sizes: Counter[str] = Counter()
    for run, speedup in paired_speedups(runs, arm):
        by_prompt[run["prompt"]].append(math.log(speedup))
        category_sizes[run["category"]] += 1
    freedom = sum(len(values) - 1 for values in by_prompt.values())
    if freedom < MIN_DEGREES_OF_FREEDOM:
        return None
    variance = sum(len(values) * statistics.pvariance(values) for values in by_prompt.values()) / freedom
    # The speedup is a mean over the categories' medians.
    error = math.sqrt(variance * sum(1 / size for size in category_sizes.values())) / len(category_sizes)
    return _student_t(freedom) * MEDIAN_ERROR * error


def command(settings: dict[str, Any]) -> str:
    """Returns the command that generates with `load`'s keywords."""
    words = ["mlxspec", "generate"]
    for name, value in changed_settings(settings).items():
        if name in NOT_ADVISED:
            continue
        words.append("--" + name.replace("_", "-"))
        if value is not True:
            words.append(json.dumps(value) if isinstance(value, dict) else str(value))
    return shlex.join(words)


def _judge(runs: list[Run], totals: list[Row], drafting: list[str]) -> tuple[str, str | None, str]:
    """Returns the outcome, the fastest arm that drafted if one did, and a sentence that says so."""
    timed = {row["arm"]: row for row in totals if row["speedup"]}
    speedups = {name: row["speedup"]["median"] for name, row in timed.items()}
    if not any(name in timed for name in drafting):
        return TOO_FEW, None, "No verdict: no way of drafting has been timed against plain decoding."
    candidates = [name for name in drafting if name in timed and timed[name]["drafted"]]
    if not candidates:
        return NO_GAIN, None, "Fastest: plain decoding. No method drafted anything on these prompts."
    best = max(candidates, key=speedups.__getitem__)
    figure = f"the best method, {best}, gave {speedups[best]:.2f}x plain decoding's speed"

    margins = {name: margin for name in candidates if (margin := _margin(runs, name)) is not None}
    if best not in margins:
        return TOO_FEW, best, f"Too few runs to tell: {figure}, which may be noise. Use --repeats 3 or more."
    # An arm that drafted nothing did plain decoding's work, so its distance from 1x is noise as well.
    idle = [name for name, row in timed.items() if name == CONTROL or row["drafted"] is False]
    floor = max((abs(math.log(speedups[name])) for name in idle), default=0.0)
    lows = {name: math.log(speedups[name]) - max(margin, floor) for name, margin in margins.items()}
    highs = {name: math.log(speedups[name]) + max(margin, floor) for name, margin in margins.items()}
    interval = f"{math.exp(lows[best]):.2f}x to {math.exp(highs[best]):.2f}x"
    if lows[best] > 0:
        sentence = f"Fastest: {best}, at {speedups[best]:.2f}x plain decoding's speed (likely {interval})."
        if close := [name for name in margins if name != best and highs[name] >= lows[best] and speedups[name] > 1]:
            sentence += f" Too close to it to tell: {', '.join(close)}."
        return FASTER, best, sentence
    if max(highs.values()) < NEGLIGIBLE:
        return NO_GAIN, best, f"Fastest: plain decoding. The best method, {best}, gave {speedups[best]:.2f}x."
    remedy = "Close other programs, or raise --repeats."
    return TOO_NOISY, best, f"Too noisy to tell: {figure}, which could be anywhere from {interval}. {remedy}"


def verdicts(runs: list[Run], totals: list[Row], arms: list[Arm]) -> list[Verdict]:
    """Returns a verdict for each temperature and context length.

    Its `arm` is the one to use, or None if the runs cannot tell. Other engines are timed but never advised.
    """
    drafting = [arm.name for arm in arms if arm.drafts]
    found = []
    for temp, context in dict.fromkeys((row["temp"], row["context"]) for row in totals):
        section_runs = [run for run in runs if (run["temp"], run["context"]) == (temp, context)]
        section_totals = [row for row in totals if (row["temp"], row["context"]) == (temp, context)]
        outcome, best, text = _judge(section_runs, section_totals, drafting)
        advised = {FASTER: best, NO_GAIN: PLAIN}.get(outcome)
        found.append({"temp": temp, "context": context, "outcome": outcome, "best": best, "arm": advised, "text": text})
    return found
