"""Acceptance. The target picks a token after each row of the block; a guess stands if it equals its parent's pick."""

import mlx.core as mx

from .draft import Draft
from .sampling import Sampler


def pick(draft: Draft, logits: mx.array, sampler: Sampler, start: int) -> mx.array:
    """The target's token after each token of a block at position `start`, with the target's distribution.

    Only the picks that follow a path of standing guesses mean anything.
    """
    scores = sampler.scores(logits, draft.tokens, start, draft.tree)
    positions = [start + 1 + depth for depth in (draft.tree.depths if draft.tree else range(draft.tokens.size))]
    if draft.scores is None or sampler.greedy or sampler.coupled:
        # For a guess made with certainty, drawing and comparing is the ratio test.
        return sampler.draw(scores, positions)

    # Speculative sampling: keep guess x with probability p(x) / q(x). At the first that falls, draw from
    # max(p - q, 0); if none does, from the last row's p.
    p, q = sampler.backend.softmax(scores), sampler.backend.softmax(draft.scores)
    guesses, rows = draft.tokens[1:], mx.arange(draft.guesses)
    chance = mx.random.uniform(shape=guesses.shape, key=sampler.fresh_key())
    stood = mx.cumprod((chance * q[rows, guesses] < p[rows, guesses]).astype(mx.int32)).sum(keepdims=True)
    left = mx.maximum(p[stood] - q[mx.minimum(stood, draft.guesses - 1)] * (stood < draft.guesses), 0)
    left += p[stood] * (left.sum() == 0)  # p equals q up to rounding
    drawn = sampler.draw(mx.log(left), positions[:1])
    return mx.concatenate([mx.where(rows < stood, guesses, drawn), drawn])


def walk(parents: list[int], guesses: list[int], picks: list[int]) -> list[int]:
    """The rows that stand, from the root down. Row r > 0 holds guesses[r - 1]."""
    path = [0]
    for row, guess in enumerate(guesses, 1):
        if parents[row] == path[-1] and guess == picks[path[-1]]:
            path.append(row)
    return path
