"""Plans one reply's drafts: the drafter and the size that give the most expected tokens for their cost.

The constants were tuned on the simulated machines in tests/support/simulated.py. None was measured on a Mac.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .._decode.draft import Continuation
from .._decode.request import Request
from .._decode.round import Plan, Round
from .acceptance import AcceptanceRates
from .calibration import Calibration
from .choice import PLAIN, Choice, RoundCost
from .lookup import LookupPlanner
from .neural import NeuralPlanner

SMOOTHING = 0.05  # The weight of one round in the moving averages of what waiting and extending gain.
EXTENSION_EVERY = 16  # While extensions do not pay, one is looked for after one chain in this many.
LEAST_EXTENSION_PRICE = 0.005  # Looking for one costs this much even where the chain is read anyway.
PIPELINED = Plan(can_pipeline=True)


class DraftPlanner:
    def __init__(self, request: Request, calibration: Calibration, cap: int) -> None:
        self.request = request
        self.cap = cap
        self.acceptance = AcceptanceRates(calibration.acceptance)
        sampler = request.sampler
        mode = "greedy" if sampler.greedy else "coupled" if sampler.coupled else "sampled"
        methods = request.sequence.drafters.methods
        lookup = next((method for method in methods if method.is_lookup), None)
        neural = next((method for method in methods if not method.is_lookup), None)
        self.lookup = LookupPlanner(lookup, request, self.acceptance, mode) if lookup or request.constraint else None
        self.neural = NeuralPlanner(neural, request, calibration, self.acceptance, mode, cap) if neural else None
        self.standing = PLAIN  # The neural drafter's choice. It holds until prices are drawn again.
        # Lookup needs the last token on the host. This is what rounds have lately gained by waiting for it.
        self.waiting_pays = 0.0
        # An extension needs the chain on the host. This is what rounds have lately gained by one, in plain steps.
        self.extending_pays = 0.0
        self.chains_until_extension = 0

    def max_depth(self) -> int:
        """No drafting delays the first token."""
        return min(self.cap, self.request.max_depth()) if self.request.reply.tokens else 0

    def plan(self, round_cost: RoundCost) -> Plan:
        """Choose this reply's draft, which takes the place of its standing choice in `round_cost`."""
        round_cost.remove(self.standing)
        max_depth = self.max_depth()
        if not max_depth:
            return Plan(can_pipeline=round_cost.sequences > 1)
        self.acceptance.round += 1
        best = self.standing
        if self.neural and best.plan.budget.depth > max_depth:  # The reply is about to reach its limit.
            best = self.neural.best(round_cost, max_depth)
        if self.lookup:
            best = self._with_lookup(self.lookup, best, round_cost, max_depth)
        if self.neural and best is PLAIN:
            best = self.neural.probe(round_cost, max_depth)
        if best is PLAIN:
            return PIPELINED if self.waiting_pays <= 0 else PLAIN.plan
        round_cost.add(best)
        plan = best.plan
        if self.neural and not plan.found:
            if behind := self.neural.behind():
                plan = replace(plan, behind=behind)
            if self.lookup and self._should_extend(plan, round_cost):
                plan = replace(plan, extend=partial(self._extend, best, round_cost, max_depth))
        return plan

    def _with_lookup(self, lookup: LookupPlanner, neural: Choice, round_cost: RoundCost, max_depth: int) -> Choice:
        found = lookup.best(round_cost, max_depth)
        rate = round_cost.rate_with(found)
        advantage = min(rate / round_cost.pipelined_rate - 1, 0.5)
        self.waiting_pays += SMOOTHING * (advantage - self.waiting_pays)
        if found is PLAIN or (self.waiting_pays <= 0 and advantage < 0):
            return neural
        return neural if round_cost.rate_with(neural) > rate else found

    def _should_extend(self, plan: Plan, round_cost: RoundCost) -> bool:
        if plan.budget.nodes:
            return False
        if self.request.constraint and not self.request.constraint.is_idle(plan.budget.depth):
            return True  # The chain is read anyway.
        price = 0.0 if plan.budget.stop_rule else round_cost.prices.each.watches
        self.chains_until_extension -= 1
        return self.chains_until_extension < 0 or self.extending_pays > max(price, LEAST_EXTENSION_PRICE)

    def _extend(
        self, planned: Choice, round_cost: RoundCost, max_depth: int, chain: list[int], confidences: Sequence[float]
    ) -> Continuation | None:
        assert self.lookup and self.neural
        if len(chain) >= max_depth:
            return None
        reaches = self.neural.reaches(len(chain), confidences)
        round_cost.remove(planned)
        round_cost.add(planned._replace(num_draft_tokens=len(chain), gain=sum(reaches)))
        more = self.lookup.extension(round_cost, max_depth - len(chain), chain, reaches[-1] if reaches else 1.0)
        saved = round_cost.cost() * (round_cost.rate_with(more) / round_cost.rate() - 1)
        round_cost.add(more)
        # An occasional try stands for the rounds that had none.
        weight = 1 - (1 - SMOOTHING) ** (EXTENSION_EVERY - self.chains_until_extension)
        self.extending_pays += min(weight, 0.5) * (saved - self.extending_pays)
        self.chains_until_extension = EXTENSION_EVERY
        return more.plan.found

    def learn(self, verified: Round, tokens: list[int]) -> None:
        """`tokens` are the round's: the accepted draft tokens and the bonus token."""
        if self.lookup:
            self.lookup.learn(tokens)
        if self.neural and verified.plan.method is self.neural.method:
            self.neural.learn(verified, accepted=min(len(tokens) - 1, verified.num_proposed))
