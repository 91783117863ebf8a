"""What a check reports, and the finding that both kinds make: whether drafting changed the output."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ..._decode.vocabulary import common_prefix_length
from ..._engine.core import EngineCore
from ..._model import parts
from . import rounding


@dataclass(frozen=True)
class Finding:
    name: str
    status: str  # It is "ok", "warning" or "FAILED".
    detail: str
    rounding_tie: bool = False


def same_output(name: str, core: EngineCore, runs: list[tuple[list[int], list[int], list[int]]]) -> Finding:
    """Each run is a prompt, plain decoding's greedy reply, and the reply with drafting."""
    ties = []
    doubts: list[str] = []
    for number, (prompt, plain, drafted) in enumerate(runs, 1):
        if plain == drafted:
            continue
        at = common_prefix_length(plain, drafted)
        picks = [plain[at : at + 1], drafted[at : at + 1]]
        margin = _margin(core, prompt + plain[:at], picks)
        allowed, seldom_allowed = _allowed(core, prompt, plain, at)
        expected, found = (repr(core.tokenizer.decode(pick)) if pick else "the end" for pick in picks)
        where = f"reply {number} has {found} for {expected} at position {at}, at a logit margin of {margin:.3g}"
        if margin <= allowed:
            ties.append(where)
        elif margin <= seldom_allowed and (not doubts or parts.has_experts(core.source.network)):
            doubts.append(where)
        else:
            detail = f"{where}. Rounding explains at most {allowed:.2g}, so this is a bug. Please report it."
            return Finding(name, "FAILED", detail)
    if doubts:
        detail = f"{'; '.join(doubts)}. Rounding can do that now and then. Report it if most replies do."
        return Finding(name, "warning", detail)
    if ties:
        return Finding(name, "ok", f"{'; '.join(ties)}. That is a rounding tie, not a bug.", rounding_tie=True)
    return Finding(name, "ok", f"{sum(len(plain) for _, plain, _ in runs)} tokens equal plain decoding's.")


def _allowed(core: EngineCore, prompt: list[int], reply: list[int], at: int) -> tuple[float, float]:
    """The margin that rounding may flip at this position of a reply, and the one that it seldom may."""
    if core.target.backend.batch_invariant:
        return 0.0, 0.0
    score = rounding.scores(core, prompt, [*reply, 0])[at]  # The added token stands for the reply's end.
    return score.margin, score.rare_margin


def _margin(core: EngineCore, tokens: list[int], picks: list[list[int]]) -> float:
    """The gap between the logits of two picks after `tokens`."""
    target = core.target
    sequence = core.sequences(core.defaults.updated({"method": "none"}))()
    sequence.prefill(tokens, core.defaults.prefill_step_size)
    logits = np.array(target.forward(mx.array(tokens[-1:]), sequence.cache).logits[0].astype(mx.float32))
    # An empty pick means that the reply ended there.
    expected, found = (float(logits[pick or list(core.tokenizer.eos_token_ids)].max()) for pick in picks)
    return abs(expected - found)
