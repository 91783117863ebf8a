"""Chooses the chains of a batch together, since its sequences share the drafter's passes and the rows of one pass."""

from itertools import pairwise
from typing import NamedTuple

from .choice import RoundCost
from .planner import DraftPlanner


class Offer(NamedTuple):
    """One more token for one sequence's chain."""

    reach: float  # The chance that it is accepted.
    price: float  # What it costs besides its row.
    depth: int
    planner: DraftPlanner


def share_chains(planners: list[DraftPlanner], round_cost: RoundCost) -> None:
    """Give each planner its standing choice, and add them all to a round that is plain so far.

    Draft tokens are taken the likeliest first, and as many of them as give the best rate. There are no trees and no
    stop rules, which would make the host wait for each sequence.
    """
    neurals = {planner: planner.neural for planner in planners if planner.neural}
    chains = {planner: neural.chains(round_cost, planner.max_depth()) for planner, neural in neurals.items()}
    offers = [
        Offer(longer.gain - shorter.gain, longer.extra - shorter.extra, longer.depth, planner)
        for planner, options in chains.items()
        for shorter, longer in pairwise(options)
    ]
    offers.sort(key=lambda offer: (-offer.reach, offer.depth))

    each = round_cost.prices.each
    best_rate = round_cost.pipelined_rate
    best_count = 0
    best_passes = 0.0
    gain = 0.0
    extra = 0.0
    deepest = 0
    for count, offer in enumerate(offers, 1):
        gain += offer.reach
        extra += offer.price
        deepest = max(deepest, offer.depth)
        # Each chain was priced as if it joined passes that another had paid for.
        passes = max(0.0, each.drafts - each.shared_drafts + deepest * (each.steps - each.shared_steps))
        rate = round_cost.rate(count, gain, extra + passes)
        if rate > best_rate:
            best_rate = rate
            best_count = count
            best_passes = passes

    round_cost.extra += best_passes
    depths = {offer.planner: offer.depth for offer in offers[:best_count]}
    for planner, depth in depths.items():
        planner.standing = neurals[planner].choose(chains[planner][depth])
        round_cost.add(planner.standing)
