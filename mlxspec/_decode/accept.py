"""Rejection sampling. The target samples a token after each row, and a draft token that equals it is accepted."""

import mlx.core as mx

from .candidates import Candidates
from .draft import Draft
from .sampling import Sampler


def rejection_sample(draft: Draft, logits: mx.array, sampler: Sampler, start: int) -> mx.array:
    """Return the target's token after each token of a block at position `start`, with the target's distribution."""
    scores = sampler.scores(logits, draft.tokens, start, draft.tree)
    depths = draft.tree.depths if draft.tree else range(draft.tokens.size)
    positions = [start + 1 + depth for depth in depths]
    if draft.scores is None or sampler.greedy or sampler.coupled:
        # For a draft token that was made with certainty, drawing and comparing is the ratio test.
        return sampler.draw(scores, positions)

    # A draft token x is accepted with probability p(x) / q(x). Otherwise a token is drawn from max(p - q, 0).
    # Both need q only where p is not zero, so the columns of p and q are the target's candidates.
    sampled = draft.scores.logits.shape[0]
    target = scores.first(sampled)
    p = sampler.backend.softmax(target.logits)
    q = _draft_probabilities(draft.scores, target, sampler)
    draft_tokens = draft.tokens[1 : 1 + sampled]
    p_of_token = _of_tokens(p, target, draft_tokens)
    q_of_token = _of_tokens(q, target, draft_tokens)
    chance = mx.random.uniform(shape=draft_tokens.shape, key=sampler.fresh_key())
    accepted = (q_of_token > 0) & (chance * q_of_token < p_of_token)

    residual = mx.maximum(p - q, 0)
    residual = mx.where(residual.sum(axis=-1, keepdims=True) > 0, residual, p)  # Else p equals q up to rounding.
    with_later_rows = mx.concatenate([mx.log(residual), scores.logits[sampled:]])
    drawn = sampler.draw(Candidates(with_later_rows, scores.ids), positions)
    return mx.concatenate([mx.where(accepted, draft_tokens, drawn[:sampled]), drawn[sampled:]])


def _draft_probabilities(drafted: Candidates, target: Candidates, sampler: Sampler) -> mx.array:
    """Return the drafter's probability for each of the target's candidates."""
    # A drafter that overflowed gives NaN. Its token is then rejected, and the residual is all of p.
    is_finite = mx.isfinite(drafted.logits.max(axis=-1, keepdims=True))
    q = mx.where(is_finite, sampler.backend.softmax(drafted.logits), 0)
    if drafted.ids is None:
        return target.select(q)
    if target.ids is not None and target.ids.shape[1] * q.shape[1] <= sampler.vocab_size:
        same_token = target.ids[:, :, None] == drafted.ids[:, None, :]
        return (same_token * q[:, None, :]).sum(axis=-1)
    rows = q.shape[0]
    by_token = mx.zeros((rows, sampler.vocab_size)).at[mx.arange(rows)[:, None], drafted.ids].add(q)
    return target.select(by_token)


def _of_tokens(probabilities: mx.array, candidates: Candidates, tokens: mx.array) -> mx.array:
    """Return the probability of one token in each row, which is zero if it is not a candidate."""
    if candidates.ids is None:
        return mx.take_along_axis(probabilities, tokens[:, None], axis=-1).flatten()
    return mx.where(candidates.ids == tokens[:, None], probabilities, 0).sum(axis=-1)


def accepted_path(parents: list[int], draft_tokens: list[int], sampled: list[int]) -> list[int]:
    """Return the accepted rows, from the root down. Row r > 0 holds draft_tokens[r - 1]."""
    path = [0]
    for row, draft_token in enumerate(draft_tokens, 1):
        if parents[row] == path[-1] and draft_token == sampled[path[-1]]:
            path.append(row)
    return path
