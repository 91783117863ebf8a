"""The things that are timed. Each answers a prompt and says how that went."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..._drafters.registry import LOOKUPS
from ..._engine.conversation import Conversation
from ..._engine.core import EngineCore
from ..._errors import MlxspecError

PLAIN = "plain"
CONTROL = "plain again"
SETTING = re.compile(r"([a-z][a-z0-9-]*)(?::(\d+)(?::(\d+))?)?")
# A method without weights has no use for these keywords of `load`.
NO_DRAFTER = dict.fromkeys(["draft_model", "draft_vocab", "any_tokenizer", "head_bits"])

# A run has "tps" and "ttft". Where they are known, it has "tokens" and the other keys that `_reply` gives.
Run = dict[str, Any]
Prepare = Callable[[Conversation, list[int]], None] | None  # This is called with each prompt before the clock starts.


@dataclass(frozen=True)
class Arm:
    name: str
    run: Callable[[list[int], float], Run]  # This takes the prompt and the temperature.
    settings: dict[str, Any] = field(default_factory=dict)  # These keywords of `load` select the arm, if it is ours.

    @property
    def drafts(self) -> bool:
        return self.settings.get("method", "none") != "none"


def _reply(core: EngineCore, options: dict[str, Any], prepare: Prepare, prompt: list[int], temp: float) -> Run:
    core.forget_replies()
    conversation = Conversation(core, temp=temp, **options)
    if prepare:
        prepare(conversation, prompt)
    mx.synchronize()
    mx.reset_peak_memory()
    memory_before = mx.get_active_memory()
    started = time.perf_counter()
    *_, last = conversation.stream(prompt)
    result = last.result
    stats = conversation.request.stats
    assert result is not None
    weights = core.target.weight_bytes + sum(method.size for method in core.active_methods(conversation.options))
    return {
        "tps": result.generation_tps,
        "ttft": conversation.request.reply.first_at - started,
        "tokens": result.tokens,
        "text": result.text,
        "rounds": result.rounds,
        "levels": [
            [stats.accepted_by_depth[level], stats.drafted_by_depth[level]] for level in sorted(stats.drafted_by_depth)
        ],
        # This is the peak as if no other drafter were loaded.
        "memory": (weights + mx.get_peak_memory() - memory_before) / 1e9,
    }


def arm(core: EngineCore, setting: str, label: str = "", prepare: Prepare = None) -> Arm:
    """`setting` is METHOD, METHOD:DEPTH, or METHOD:DEPTH:NODES for a tree."""
    if not (match := SETTING.fullmatch(setting)):
        raise MlxspecError(f"{setting!r} is not a setting. Write METHOD, METHOD:DEPTH or METHOD:DEPTH:NODES.")
    method, depth, nodes = match.groups()
    options = {"method": method, "num_draft_tokens": depth and int(depth), "tree_nodes": int(nodes or 0)}
    Conversation(core, **options)  # This refuses a setting that cannot run.
    settings = NO_DRAFTER | options if method in ("none", *LOOKUPS) else options
    return Arm(f"{setting} ({label})" if label else setting, partial(_reply, core, options, prepare), settings)


def plain(core: EngineCore, name: str = PLAIN) -> Arm:
    return replace(arm(core, "none"), name=name)


def ours(cores: dict[str | None, EngineCore], settings: list[str], depths: list[int]) -> list[Arm]:
    """Returns an arm for each setting, or by default for every method.

    `cores` share one target. Each is under the name of its draft model, or under None if it has the target's own.
    """
    labels = _labels(list(cores))
    arms: dict[str, Arm] = {}
    unused = set(settings)
    for number, (drafter, core) in enumerate(cores.items()):
        own = [method.name for method in core.methods if not method.is_lookup]
        # Lookups are the same for every core, so they are timed with the first only.
        lookups = [method.name for method in core.methods if method.is_lookup and number == 0]
        available = ["auto", *own, *lookups] if core.methods else []
        for setting in settings or available:
            method = setting.partition(":")[0]
            if method not in available:
                continue
            unused.discard(setting)
            label = labels[drafter] if len(cores) > 1 and method not in lookups else ""
            fixed = [f"{method}:{depth}" for depth in depths] if setting == method != "auto" else []
            for each in [setting, *fixed]:
                made = arm(core, each, label)
                arms[made.name] = replace(made, settings={"draft_model": drafter} | made.settings)
    if unused:
        known = dict.fromkeys(method.name for core in cores.values() for method in core.methods)
        raise MlxspecError(f"--methods has {min(unused)!r}. These models can use: {', '.join(['auto', *known])}.")
    return list(arms.values())


def _labels(drafters: list[str | None]) -> dict[str | None, str]:
    """A drafter is labelled by the last part of its name, unless an earlier one has that label."""
    labels: dict[str | None, str] = {}
    for drafter in drafters:
        short = Path(drafter or "own").name
        labels[drafter] = str(drafter) if short in labels.values() else short
    return labels
