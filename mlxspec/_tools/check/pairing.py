"""Checks a target and its drafter on real prompts."""

import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import mlx.core as mx

from ... import _machine
from ..._checkpoint import files
from ..._config import LoadConfig
from ..._decode.draft import DrafterSpec
from ..._drafters.loading import LARGEST_SHARE, LocalDrafter
from ..._engine.conversation import generate
from ..._engine.core import EngineCore
from ..._engine.opening import open_core, with_drafter
from ..._errors import MlxspecError, NormShiftError, TokenizerMismatchError, WrongTargetError, as_flag
from ..._resolve import advice, catalogue
from ..._resolve.route import resolve
from ..bench import suite
from ..prompt_sets.entry import Entry
from . import alignment, faults, row_costs, target
from .findings import Finding, same_output

CATEGORIES = ("chat", "code", "math", "json")
DEPTH = 3
LOW = 0.5  # Below this acceptance of first draft tokens, faults are looked for.
VERY_LOW = 0.25  # Below this, a drafter fails.
SHORT_MINUTES = 30  # A head that `train` made in less time has seen too little to be judged by its own test.
RESTORED = 0.3  # Undoing a fault must add this much.
REFUSALS: dict[type, str] = {
    TokenizerMismatchError: "tokenizers",
    NormShiftError: "norm shift",
    WrongTargetError: "wrong base model",
}


def check(config: LoadConfig, given: list[str]) -> Iterator[Finding]:
    """A target that cannot be loaded is an error; a drafter is a finding."""
    resolved = resolve(config)
    drafter = next(iter(resolved.drafters), None)
    core = open_core(replace(resolved, config=config.without_drafter().updated(tree_nodes=0), drafters=()))
    entries = [Entry(prompt, where=f"Prompt {number}") for number, prompt in enumerate(given, 1)]
    entries = entries or [suite.read(None, [category])[0] for category in CATEGORIES]
    tokens = [task.tokens for task in suite.tasks(core, entries, [0])]
    yield target.capabilities(core.target)
    if not core.target.capabilities.rollback:
        return
    try:
        core = with_drafter(core, drafter, config)
    except MlxspecError as error:
        yield Finding(REFUSALS.get(type(error), "drafter"), "FAILED", error.spelled(as_flag))
        return
    if not (drafters := core.active_methods(core.defaults)):
        raise MlxspecError("--method none leaves nothing to check. Leave it out.")
    method = drafters[0]
    yield from _sizes(core, method, config)

    measured = _measure(core, tokens, config.options.tree_nodes)
    yield _memory()
    yield same_output("output", core, measured.runs)
    yield target.same_as_mlx_lm(core, [(prompt, drafted) for prompt, _, drafted in measured.runs])
    if mx.default_device() == mx.gpu:
        yield row_costs.of_model(core.target, tokens[0])
    yield from _acceptance(core, method, measured, drafter)


@dataclass
class _Measured:
    runs: list[tuple[list[int], list[int], list[int]]] = field(default_factory=list)  # As `same_output` takes them.
    costs: list[float] = field(default_factory=list)  # Each is a round with one draft token, in plain steps.
    accepted: int = 0
    drafted: int = 0


def _measure(core: EngineCore, prompts: list[list[int]], nodes: int) -> _Measured:
    generate(core, prompts[0], max_tokens=4, num_draft_tokens=DEPTH)  # This warms up.
    measured = _Measured()
    for prompt in prompts:
        plain = generate(core, prompt, method="none")
        deep = generate(core, prompt, num_draft_tokens=DEPTH, tree_nodes=nodes)
        one = generate(core, prompt, num_draft_tokens=1)
        measured.runs.append((prompt, plain.tokens, deep.tokens if deep.tokens != plain.tokens else one.tokens))
        measured.accepted += one.accepted
        measured.drafted += one.drafted
        if one.rounds and one.generation_tps and plain.generation_tps:
            tokens_per_round = (len(one.tokens) - 1) / one.rounds
            measured.costs.append(plain.generation_tps / one.generation_tps * tokens_per_round)
    return measured


def _acceptance(
    core: EngineCore, method: DrafterSpec, measured: _Measured, drafter: LocalDrafter | None
) -> Iterator[Finding]:
    if method.is_lookup or not measured.drafted:
        detail = f"{measured.accepted} of {measured.drafted} first draft tokens were accepted."
        yield Finding("acceptance", "ok" if method.is_lookup else "warning", detail)
        return
    acceptance = measured.accepted / measured.drafted
    detail = f"{acceptance:.0%} of {measured.drafted} first draft tokens were accepted"
    aligned = alignment.check(core, method, [run[:2] for run in measured.runs]) if method.taps else None
    fault = aligned if aligned and aligned.status == "FAILED" else None
    if acceptance < LOW and method.name != "draft-model":
        fault = fault or _fault(core, method, [prompt for prompt, _, _ in measured.runs[:2]])
    if acceptance < (LOW if fault else VERY_LOW):
        yield Finding("acceptance", "FAILED", f"{detail}, which is too few for a healthy drafter.")
        yield fault or _short_training(drafter) or _wrong_base(method, drafter.name if drafter else "")
        return
    yield Finding("acceptance", "ok", f"{detail}.")
    if aligned:
        yield aligned
    if measured.costs and not method.one_pass:  # One token says little about a drafter that pays for a whole block.
        yield _break_even(acceptance, max(statistics.median(measured.costs), 1.0))


def _break_even(acceptance: float, cost: float) -> Finding:
    detail = f"A round with one draft token takes {cost:.2f} plain steps, so it pays above {cost - 1:.0%} acceptance."
    if acceptance > cost - 1:
        return Finding("break-even", "ok", detail)
    advice = "On these prompts the engine will mostly back off. Try a smaller drafter."
    return Finding("break-even", "warning", f"{detail} {advice}")


def _sizes(core: EngineCore, method: DrafterSpec, config: LoadConfig) -> Iterator[Finding]:
    if method.is_lookup:
        source = core.source
        lost = config.method == "auto" and advice.lost_head(source.name, source.folder, source.config)
        yield Finding("drafter", "warning" if lost else "ok", lost or f"{method.name}, which needs no weights.")
        return
    if method.name != "draft-model":
        yield Finding("tokenizers", "ok", f"This {method.name} head uses the target's.")
    else:
        detail = "They agree." if method.supports_trees else "They differ, so drafts go through text."
        yield Finding("tokenizers", "ok", detail)
    unit = "whole draft" if method.one_pass else "draft step"
    detail = f"A {unit} reads {method.relative_cost:.0%} as many bytes as a step of the target."
    if method.relative_cost <= LARGEST_SHARE:
        yield Finding("size ratio", "ok", detail)
    else:
        yield Finding("size ratio", "warning", f"{detail} A tenth is good.")


def _memory() -> Finding:
    peak = mx.get_peak_memory()
    limit = _machine.gpu_memory() or _machine.memory()
    detail = f"The peak was {peak / 1e9:.2f} GB, of {limit / 1e9:.1f} GB."
    if peak < 0.9 * limit:
        return Finding("memory", "ok", detail)
    return Finding("memory", "warning", f"{detail} Longer prompts will not fit: see `mlxspec plan`.")


def _fault(core: EngineCore, method: DrafterSpec, prompts: list[list[int]]) -> Finding | None:
    def acceptance(tried: DrafterSpec) -> float:
        variant = core.variant([tried])
        results = [generate(variant, prompt, num_draft_tokens=1) for prompt in prompts]
        return sum(result.accepted for result in results) / max(1, sum(result.drafted for result in results))

    before = acceptance(method)
    trials = ((acceptance(trial.method), trial) for trial in faults.trials(method, core.target))
    after, best = max(trials, key=lambda pair: pair[0])
    detail = f"Acceptance goes from {before:.0%} to {after:.0%} on {best.change}. {best.remedy}"
    return Finding(best.cause, "FAILED", detail) if after > before + RESTORED else None


def _short_training(drafter: LocalDrafter | None) -> Finding | None:
    """Goes by the record that `train` leaves in a head's config. Loading has compared the head with its target."""
    if drafter is None or not isinstance(drafter.source, Path):
        return None
    with suppress(MlxspecError, LookupError, TypeError, AttributeError):
        record = files.read_config(drafter.source, drafter.name)["training"]
        minutes = sum(record["minutes"].values())
        reached = record["held_out_acceptance"][0]
        if minutes < SHORT_MINUTES or reached < LOW:
            detail = (
                f"It was trained for {minutes:.3g} minutes, and reached {reached:.0%} on its own prompts. Train "
                f"it for longer: give `mlxspec train` --draft-model {drafter.name}, more --minutes and a new --output."
            )
            return Finding("short training", "FAILED", detail)
    return None


def _wrong_base(method: DrafterSpec, name: str) -> Finding:
    owners = [entry["id"] for entry in catalogue.entries() if any(d["id"] == name for d in entry["drafters"])]
    detail = "No change to its wiring restores acceptance, so it" if method.name != "draft-model" else "It"
    detail += " was probably made for another model, or for the base of this fine-tune"
    detail += f" (it is listed for {', '.join(owners)})" if owners else ""
    return Finding("wrong base model", "FAILED", f"{detail}. Use this target's own drafter, or `mlxspec train` one.")
