"""Drafts from a function that stands in for a drafter's network."""

from mlxspec._decode import unroll as unrolling


def unroll(tokens, budget, sampler, logits, step):
    """`logits` follow the root, and `step(tokens, fork)` gives those after each further front."""
    growth = unrolling.grow(tokens, budget, sampler, logits)
    return unrolling.unroll({0: growth}, lambda fronts: [step(fronts[0].tokens, fronts[0].fork)])[0]
