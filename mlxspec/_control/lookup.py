"""Prices what lookup finds and what a grammar forces for one reply, as a draft or as the extension of one."""

import bisect
from collections.abc import Sequence
from functools import cache

from .._decode.continuation import find
from .._decode.draft import Budget, Continuation, DrafterSpec, Source
from .._decode.request import Request
from .._decode.round import Plan
from .._decode.vocabulary import common_prefix_length
from .acceptance import AcceptanceRates
from .choice import PLAIN, Choice, RoundCost

MATCH_LENGTHS = (0, 1, 2, 3, 4, 6, 9, 14, 22, 32)  # Acceptance is counted from each of these to the next.
# The prior for a token's acceptance is a half after a match of this length.
EVEN_ODDS = {Source.SEQUENCE: 3.0, Source.REPLIES: 3.5, Source.PREDICTION: 1.5}
RESUMED_LENGTH = 4  # Up to this length, a match that resumes a passage is counted apart from others.
RESUMED_PRIOR = 1.5  # Its prior is that of a match that is this much longer.
CONTESTED_PRIOR = 0.6  # Where other matches differ, the prior is multiplied by this.
LEAST_REACH = 0.1  # A token that is less likely than this to be accepted is not priced.


@cache
def _kind(mode: str, source: Source, length: int, resumes: bool, is_contested: bool) -> tuple[str, float]:
    """The kind of a token that follows such a match, and the prior for its acceptance."""
    floor = MATCH_LENGTHS[bisect.bisect(MATCH_LENGTHS, length) - 1]
    name = f"{source} {mode} match {floor}"
    evidence = float(floor)
    if resumes and length < RESUMED_LENGTH:
        name += " resumed"
        evidence += RESUMED_PRIOR
    prior = evidence / (evidence + EVEN_ODDS[source])
    return (f"{name} contested", CONTESTED_PRIOR * prior) if is_contested else (name, prior)


class LookupPlanner:
    def __init__(self, method: DrafterSpec | None, request: Request, acceptance: AcceptanceRates, mode: str) -> None:
        """With no method, it has only the grammar."""
        self.method = method
        self.drafter = request.sequence.drafters.by_name[method.name] if method else None
        self.request = request
        self.acceptance = acceptance
        self.mode = mode
        self.found: Continuation | None = None  # This round's, whether or not it is verified.

    def best(self, round_cost: RoundCost, max_depth: int) -> Choice:
        """Finding a continuation costs next to nothing, so the choice is how much of it to verify."""
        self.found = find(self.request, self.drafter, max_depth)
        if self.found is None:
            return PLAIN
        return self._best_start(self.found, round_cost, 1.0)

    def extension(self, round_cost: RoundCost, max_depth: int, after: Sequence[int], reach: float) -> Choice:
        """Choose what to add to a chain that is in `round_cost`, and is all accepted with the chance `reach`."""
        found = find(self.request, self.drafter, max_depth, after)
        return self._best_start(found, round_cost, reach) if found else PLAIN

    def _best_start(self, found: Continuation, round_cost: RoundCost, reach: float) -> Choice:
        sampling_price = 0.0 if self.request.sampler.greedy else round_cost.prices.each.sampled
        best_rate = round_cost.rate()
        best_count = 0
        best_gain = 0.0
        gain = 0.0
        last_kind = None
        chance = 1.0
        for level in range(len(found.tokens)):
            if level >= found.forced and (kind := self._kind(found, level)) != last_kind:
                chance = self.acceptance.chance(*kind, bonus=0.0)
                last_kind = kind
            reach *= chance
            if reach < LEAST_REACH:
                break
            gain += reach
            rate = round_cost.rate(level + 1, gain, (level + 1) * sampling_price)
            if rate > best_rate:
                best_rate = rate
                best_count = level + 1
                best_gain = gain
        if not best_count:
            return PLAIN
        plan = Plan(self.method, Budget(best_count), found.first(best_count))
        return Choice(plan, best_count, best_gain, best_count * sampling_price)

    def _kind(self, found: Continuation, level: int) -> tuple[str, float]:
        level -= found.forced
        length = min(found.length + level, MATCH_LENGTHS[-1])
        return _kind(self.mode, found.source, length, found.resumes, level in found.forks)

    def learn(self, tokens: list[int]) -> None:
        """Whatever was verified, the round's tokens show how far the lookup was right."""
        found = self.found
        if found is None:
            return
        self.found = None
        right = common_prefix_length(found.tokens, tokens)
        for level in range(found.forced, min(right + 1, len(tokens), len(found.tokens))):
            kind, _ = self._kind(found, level)
            self.acceptance.count(kind, level < right)
