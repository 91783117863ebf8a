"""What `check` says of the target itself: what the probe allows it, and whether its replies are mlx-lm's."""

from ..._engine.conversation import generate
from ..._engine.core import EngineCore
from ..._model import parts
from ..._model.model import Model
from . import rounding
from .findings import Finding

CAPABILITY_NAMES = {
    "rollback": "rollback",
    "replay": "rollback within the pass",
    "trees": "trees",
    "batching": "shared passes",
}
# Rounding takes at most this share of the tokens past their margins. It swaps an expert more often than that.
RARE_SHARE = 0.01
EXPERT_SHARE = 0.05


def limits(target: Model) -> list[str]:
    """A sentence for each thing that the probe took away."""
    found = {name: getattr(target.capabilities, field) for field, name in CAPABILITY_NAMES.items()}
    if not found["rollback"]:
        return [f"Nothing can draft for this model: {found['rollback'].reason}."]
    sentences = [f"No {name}: {capability.reason}." for name, capability in found.items() if not capability]
    return sentences + [f"The probe turned off {path}, which disagreed with mlx-lm." for path in target.turned_off]


def capabilities(target: Model) -> Finding:
    if not target.capabilities.rollback:
        return Finding("capabilities", "FAILED", " ".join(limits(target)))
    able = [name for field, name in CAPABILITY_NAMES.items() if getattr(target.capabilities, field)]
    detail = " ".join([f"It has {', '.join(able)}.", *limits(target)])
    return Finding("capabilities", "warning" if target.turned_off else "ok", detail)


def same_as_mlx_lm(core: EngineCore, replies: list[tuple[list[int], list[int]]]) -> Finding:
    """Each of `replies` is a prompt and our greedy reply to it."""
    if core.defaults.kv_bits:  # A quantized cache changes the text, and is not what is being checked.
        replies = [(prompt, generate(core, prompt, kv_bits=None).tokens) for prompt, _ in replies]
    scores = [score for prompt, reply in replies for score in rounding.scores(core, prompt, reply)]
    beyond = [score for score in scores if not score.gap <= score.margin]  # A NaN is beyond it too.
    if not beyond:
        ties = sum(score.gap > 0 for score in scores)
        tied = f", {ties} of them up to a rounding tie" if ties else ""
        return Finding("mlx-lm", "ok", f"Its own code picks the same {len(scores)} tokens{tied}.", bool(ties))
    worst = max(beyond, key=lambda score: score.gap)
    detail = f"Its own code prefers another token at {len(beyond)} of {len(scores)}, by up to {worst.gap:.3g} logits."
    share = EXPERT_SHARE if parts.has_experts(core.source.network) else RARE_SHARE
    is_rare = len(beyond) <= max(1, share * len(scores))
    if is_rare and all(score.gap <= score.rare_margin for score in beyond):
        return Finding("mlx-lm", "warning", f"{detail} Rounding can do that now and then, above all with experts.")
    detail += f" Rounding, as measured on this model, explains {worst.margin:.2g}, so this is a bug. Please report it."
    return Finding("mlx-lm", "FAILED", detail)
