"""Scores a reply with mlx-lm's own forward code and caches, and measures how far rounding alone moves its logits.

That differs widely between models and float types, so no fixed margin can tell it from a fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from ..._engine.core import EngineCore
from ..._model import parts, probe

CHUNK = 256
RIVALS = 8  # Noise is how far this many of the best logits move against each other.
FLOAT32_NUDGE = 2**-10  # This is a step of TF32, in which an M5 multiplies float32 matrices.
NOISE_FACTOR = 2  # On sound 4-bit conversions of SmolLM2, no token was behind by more than 1.1 times its noise.
MIN_MARGIN = 1e-3
RARE_FACTOR = 3  # Now and then, rounding meets an outlier and moves a logit by this many margins,
EXPERT_MARGIN = 3.0  # or sends a token to another expert and moves it this far.


@dataclass(frozen=True)
class Score:
    gap: float  # The token is this many logits behind the best.
    margin: float  # Rounding explains a gap up to this,
    rare_margin: float  # and once in a while up to this.


def _logits(network: nn.Module, prompt: list[int], reply: list[int]) -> Iterator[np.ndarray]:
    """Yields the row from which each token of the reply is picked."""
    caches = make_prompt_cache(network)
    for start in range(0, len(prompt) - 1, CHUNK):
        network(mx.array([prompt[:-1][start : start + CHUNK]]), cache=caches)
        mx.eval([cache.state for cache in caches])
    inputs = prompt[-1:] + reply[:-1]
    for start in range(0, len(reply), CHUNK):
        yield from np.array(network(mx.array([inputs[start : start + CHUNK]]), cache=caches)[0].astype(mx.float32))


def scores(core: EngineCore, prompt: list[int], reply: list[int]) -> list[Score]:
    """Uses the network as it was loaded, which none of our wiring touches, so a fault of ours widens no margin."""
    network = core.source.network
    is_rounded = core.target.rounded
    nudged = probe.nudged(network, probe.NUDGE if is_rounded else FLOAT32_NUDGE, seed=0)
    gaps = []
    noises = []
    for token, row, moved in zip(reply, _logits(network, prompt, reply), _logits(nudged, prompt, reply), strict=True):
        rivals = np.argpartition(row, -RIVALS)[-RIVALS:]
        gaps.append(float(row.max() - row[token]))
        noises.append(float(np.ptp(moved[rivals] - row[rivals])))
    # One sample of a position's noise may come out low, so none counts as less than is usual in this reply.
    margins = [max(NOISE_FACTOR * max(noise, float(np.median(noises))), MIN_MARGIN) for noise in noises]
    rare_factor = RARE_FACTOR if is_rounded else 1
    swapped = EXPERT_MARGIN if is_rounded and parts.has_experts(network) else 0.0
    return [Score(gap, margin, max(rare_factor * margin, swapped)) for gap, margin in zip(gaps, margins, strict=True)]
