"""The temperature, and the rules that drop unlikely tokens.

mlx-lm's order is top-p, min-p, XTC, top-k and then the temperature. transformers' is the temperature, top-k, top-p and
min-p, each on what the last has left.
"""

import math
from collections.abc import Collection

import mlx.core as mx

from .._backends.base import Backend
from .._options import Options
from .candidates import Candidates


class Truncation:
    def __init__(self, options: Options, vocab_size: int, xtc_spared: Collection[int], backend: Backend) -> None:
        self.backend = backend
        self.options = options
        self.top_p = options.top_p if 0 < options.top_p < 1 else None
        self.top_k = options.top_k if 0 < options.top_k < vocab_size else None
        self._removable = None  # Whether XTC may remove each token.
        if options.xtc_probability:
            spared = mx.array([token for token in xtc_spared if token < vocab_size], mx.int32)
            self._removable = (mx.zeros(vocab_size).at[spared].add(1) == 0)[None]

    def apply(self, candidates: Candidates, xtc_rows: list[bool]) -> Candidates:
        """Return what survives, with logits relative to the best token's. With top-k, that is a short list."""
        if self.options.temperature_first:
            return self._probability_rules(self._tempered(self._top_k(candidates)), xtc_rows)
        if self.top_k and self._removable is None:
            return self._tempered(self._shortlist(candidates, self.top_k))
        # XTC weighs all that top-p and min-p leave, and makes room in the top k, so it needs the whole row.
        return self._tempered(self._top_k(self._probability_rules(candidates, xtc_rows)))

    def _tempered(self, candidates: Candidates) -> Candidates:
        return Candidates(candidates.logits / self.options.temp, candidates.ids)

    def _top_k(self, candidates: Candidates) -> Candidates:
        return candidates.best(self.top_k, self.backend.top_k) if self.top_k else candidates

    def _probability_rules(self, candidates: Candidates, xtc_rows: list[bool]) -> Candidates:
        """Apply top-p, min-p and XTC."""
        x = candidates.logits - candidates.logits.max(axis=-1, keepdims=True)
        if self.top_p:
            descending = mx.sort(x, axis=-1)[:, ::-1]
            x = _drop_below(x, _top_p_floor(descending, self.top_p))
        x = self._min_p(x)
        if self._removable is not None:
            applies = candidates.select(self._removable) & mx.array(xtc_rows)[:, None]
            x = mx.where(applies & _top_choices(x, self.options.xtc_threshold), -math.inf, x)
        return Candidates(x, candidates.ids)

    def _shortlist(self, candidates: Candidates, count: int) -> Candidates:
        """Top-k can come first, since each rule keeps the likeliest tokens. Top-p needs only the whole row's mass."""
        best = candidates.best(count, self.backend.top_k)
        peak = best.logits[:, :1]
        x = best.logits - peak
        if self.top_p:
            mass = mx.exp(self.backend.logsumexp(candidates.logits) - peak)
            x = _drop_below(x, _top_p_floor(x, self.top_p, mass))
        return Candidates(self._min_p(x), best.ids)

    def _min_p(self, x: mx.array) -> mx.array:
        if not self.options.min_p:
            return x
        floor = mx.array(math.log(self.options.min_p))
        if self.options.min_tokens_to_keep > 1:
            last_kept = Candidates(x).best(self.options.min_tokens_to_keep).logits[:, -1:]
            floor = mx.minimum(floor, last_kept)
        return _drop_below(x, floor)


def _drop_below(x: mx.array, floor: mx.array) -> mx.array:
    return mx.where(x < floor, -math.inf, x)


def _top_p_floor(descending: mx.array, top_p: float, mass: mx.array | None = None) -> mx.array:
    """Return the least logit that top-p keeps. `mass` is the row's total, if `descending` is only its start."""
    weights = mx.exp(descending)
    mass_above = mx.cumsum(weights, axis=-1, inclusive=False)
    if mass is None:
        mass = mass_above[:, -1:] + weights[:, -1:]
    # The best logit is zero, and it is kept even if top-p is too small for float32.
    return mx.where(mass_above < top_p * mass, descending, 0).min(axis=-1, keepdims=True)


def _top_choices(x: mx.array, threshold: float) -> mx.array:
    """Mark the tokens whose probability is above the threshold, but for the least likely of them."""
    probabilities = mx.softmax(x, axis=-1)
    least = mx.where(probabilities > threshold, probabilities, math.inf).min(axis=-1, keepdims=True)
    return probabilities > least
