"""Prices the drafts of a head or a draft model for one reply: chains, trees, early stops and probes.

The constants were tuned on the simulated machines in tests/support/simulated.py. None was measured on a Mac.
"""

import math
import operator
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from .._backends import tiles
from .._decode.draft import Budget, DrafterSpec
from .._decode.request import Request
from .._decode.round import Plan, Round
from .acceptance import AcceptanceRates
from .calibration import Calibration
from .choice import PLAIN, Choice, RoundCost
from .confidence import Confidences

COUNTED_DEPTHS = 3  # Deeper tokens are counted together with those of this depth.
FIRST_CHANCE = 0.75  # The prior for the first token of a drafter that has never been tried.
LEAST_REACH = 0.05  # A chain is not priced beyond a token that is less likely than this to be accepted.

# A tree's siblings rescue some of a chain's rejections. Each shape has a prior for that share, as a multiple of the
# first token's acceptance. A one-pass drafter's trees cost no more for being deep, and fill a tile of either size.
STEPWISE_TREES = {Budget(2, 5): 0.3, Budget(3, 7): 0.3, Budget(4, 11): 0.3, Budget(5, 15): 0.3}
SMALL_TILE, LARGE_TILE = map(tiles.max_chain, (tiles.TILE_ROWS, tiles.TENSOR_TILE_ROWS))
ONE_PASS_TREES = {Budget(SMALL_TILE, SMALL_TILE): 0.05, Budget(SMALL_TILE, LARGE_TILE): 0.3}

WATCHING_SAVES = 0.25  # Stopping a doubtful chain and extending a confident one saves this share of one token's cost.
LEAST_WATCHING_PRICE = 0.015  # Reading a chain's confidences costs at least this much.
HORIZON = 64  # A reply is expected to run on for at least this many tokens.
PROBE_SHARE = 0.007  # Probes may take this share of all time.
LEAST_PROBE_LOSS = 0.05  # A chain that probes is charged its expected loss, and at least this share of its cost.
POOR_CHANCE = 0.65  # If a probe with a lower chance than this is accepted, another follows at once.
PROBE_MOST = 0.05  # One probe may take this share of the horizon.


class Chain(NamedTuple):
    depth: int
    gain: float
    extra: float


class NeuralPlanner:
    def __init__(
        self,
        method: DrafterSpec,
        request: Request,
        calibration: Calibration,
        acceptance: AcceptanceRates,
        mode: str,
        cap: int,
    ) -> None:
        self.method = method
        self.request = request
        self.calibration = calibration
        self.acceptance = acceptance
        self.prefix = f"{method.name} {mode}"  # The kinds that it counts start with this.
        self.trees: dict[Budget, float] = {}
        # Trees need noise that the drafter shares with the target.
        if mode != "sampled" and method.supports_trees and request.sequence.target.capabilities.trees:
            for tree, rescue in (ONE_PASS_TREES if method.one_pass else STEPWISE_TREES).items():
                if tree.nodes <= cap:
                    self.trees[replace(tree, depth=min(tree.depth, method.max_depth))] = rescue
        self.depth_kinds = [f"{self.prefix} depth {depth}" for depth in range(1, COUNTED_DEPTHS + 1)]
        self.confidences = Confidences(acceptance, self.prefix)
        self.chances: list[float] = []  # By depth, as they were when chains were last priced.
        self.losing = PLAIN  # The best draft, if plain steps beat it.
        self.planned_probe: Choice | None = None
        self.next_probe_is_free = False  # This follows a probe that was accepted against the odds.
        self.probe_cost = 0.0

    def behind(self) -> int:
        return self.request.sequence.drafters.behind(self.method)

    def chains(self, round_cost: RoundCost, max_depth: int) -> list[Chain]:
        """Price a chain of each depth from 0 on. In a batch, it joins passes that another has paid for."""
        each = round_cost.prices.each
        is_alone = round_cost.sequences == 1
        call = each.drafts if is_alone else each.shared_drafts
        per_token = (each.steps if is_alone else each.shared_steps) + self._sampling_price(round_cost)
        catch_up = self._catch_up_price(round_cost)
        self.chances = self._chances(min(max_depth, self.method.max_depth))
        options = [Chain(0, 0.0, 0.0)]
        reach = 1.0  # The chance that every token so far is accepted.
        gain = 0.0
        for depth, chance in enumerate(self.chances, 1):
            reach *= chance
            gain += reach
            options.append(Chain(depth, gain, call + depth * per_token + catch_up * (1 + gain)))
            if reach < LEAST_REACH:
                break
        self.losing = PLAIN
        self.planned_probe = None
        return options

    def choose(self, chain: Chain) -> Choice:
        return Choice(Plan(self.method, Budget(chain.depth)), *chain)

    def best(self, round_cost: RoundCost, max_depth: int) -> Choice:
        """Choose a chain, a watched chain or a tree, or none if plain steps are quicker."""
        if not max_depth:
            return PLAIN
        each = round_cost.prices.each
        best = self.choose(max(self.chains(round_cost, max_depth)[1:], key=lambda chain: round_cost.rate(*chain)))
        # Trees cost the most to try, and teach nothing about chains. So a new drafter must be right once first.
        may_branch = round_cost.sequences == 1 and self.acceptance.was_ever_accepted(self.depth_kinds[0])
        for tree in self.trees:
            if may_branch and tree.depth <= len(self.chances):
                gain = self._tree_gain(tree, self.chances)
                extra = each.drafts + each.trees + tree.depth * each.levels
                extra += tree.nodes * self._sampling_price(round_cost) + self._catch_up_price(round_cost) * (1 + gain)
                if round_cost.rate(tree.nodes, gain, extra) > round_cost.rate_with(best):
                    best = Choice(Plan(self.method, tree), tree.nodes, gain, extra)

        rate = round_cost.rate_with(best)
        if rate <= round_cost.pipelined_rate:
            self.losing = best
            return PLAIN
        if best.plan.budget.nodes or round_cost.sequences > 1:
            return best
        self.confidences.refresh(statistics.fmean(self.chances[: best.num_draft_tokens]))
        if self._watching_saves(best, round_cost) <= max(each.watches, LEAST_WATCHING_PRICE):
            return best
        stop_rule = partial(self._stop_rule, round_cost.copy(), rate, self.chances)
        return best._replace(plan=Plan(self.method, Budget(len(self.chances), stop_rule=stop_rule)))

    def reaches(self, count: int, confidences: Sequence[float]) -> list[float]:
        """Return the chance that each token of a chain is accepted, together with all those before it."""
        chances = list(map(self.confidences.chance, confidences))
        return list(accumulate((chances or self.chances)[:count], operator.mul))

    def _catch_up_price(self, round_cost: RoundCost) -> float:
        """Catching up is paid once, and is spread over the tokens that the reply still has to give."""
        return round_cost.prices.each.behind * self.behind() / self._horizon()

    def _sampling_price(self, round_cost: RoundCost) -> float:
        return 0.0 if self.request.sampler.greedy else round_cost.prices.each.sampled

    def _horizon(self) -> int:
        reply = self.request.reply
        return min(reply.room, max(HORIZON, len(reply.tokens)))

    def _chances(self, depth: int) -> list[float]:
        """The chance of acceptance at each depth."""
        chances = self.acceptance.related_chances(self.depth_kinds, FIRST_CHANCE)
        return [chances[min(level, COUNTED_DEPTHS - 1)] for level in range(depth)]

    def _tree_gain(self, tree: Budget, chances: list[float]) -> float:
        # Trees teach nothing about `chances`. If those go stale, a negative share is what brings chains back.
        rescue = self.acceptance.chance(self._tree_kind(tree), self.trees[tree] * chances[0], least=-1.0)
        reach = 1.0
        gain = 0.0
        for chance in chances[: tree.depth]:
            reach *= max(0.0, chance + (1 - chance) * rescue)
            gain += reach
        return gain

    def _watching_saves(self, chain: Choice, round_cost: RoundCost) -> float:
        """What a stop rule is expected to save."""
        count = chain.num_draft_tokens
        share = WATCHING_SAVES * self.confidences.telling
        if not self.method.one_pass:
            return share * (round_cost.cost(count, chain.extra) - round_cost.cost()) / count
        # The pass is paid whatever the rule says, so it can only save rows. Within a tile, that is nothing.
        return share * (round_cost.cost(count) - round_cost.cost(count // 2))

    def _stop_rule(
        self, round_cost: RoundCost, rate: float, chances: list[float], confidences: Sequence[float]
    ) -> tuple[bool, bool]:
        """Whether the newest draft token is worth its row, and whether more are likely to be worth theirs.

        A profit is in tokens: those that are expected, less those that the time would give at `rate`.
        """
        count = len(confidences)
        reach = math.prod(map(self.confidences.chance, confidences))
        sampling = self._sampling_price(round_cost)
        step = 0.0 if self.method.one_pass else round_cost.prices.each.steps
        without = round_cost.cost(count - 1)

        gain = reach
        stopping_here = gain - rate * (round_cost.cost(count, sampling) - without)
        going_on = float("-inf")  # It weighs every longer chain, since rows may be cheap again after a dear one.
        for more, chance in enumerate(chances[count:], 1):
            reach *= chance
            gain += reach
            extra = sampling + more * (sampling + step)
            going_on = max(going_on, gain - rate * (round_cost.cost(count + more, extra) - without))
        keep = max(stopping_here, going_on) > 0
        return keep, keep and going_on > stopping_here

    def probe(self, round_cost: RoundCost, max_depth: int) -> Choice:
        """A draft to learn whether a drafter that does not pay has come to, if there is credit for one."""
        if not round_cost.may_probe:
            return PLAIN
        round_cost.may_probe = False
        if self.planned_probe is None or self.planned_probe.num_draft_tokens > max_depth:
            self.planned_probe = self._plan_probe(round_cost, max_depth)
        calibration = self.calibration
        calibration.credit = min(calibration.credit + PROBE_SHARE, PROBE_MOST * HORIZON)
        is_affordable = self.probe_cost <= calibration.credit and self.probe_cost <= PROBE_MOST * self._horizon()
        is_free = self.next_probe_is_free and round_cost.sequences == 1  # In a batch, every reply would wait for it.
        return self.planned_probe if is_affordable or is_free else PLAIN

    def _plan_probe(self, round_cost: RoundCost, max_depth: int) -> Choice:
        """It is one token, or the best chain if that is expected to lose less. So a near miss is probed often."""
        each = round_cost.prices.each
        budget = Budget(1, stop_rule=lambda _: (True, False))  # The rule is there so that the confidence is read.
        loss = round_cost.cost(1, each.drafts + each.steps + each.watches) - round_cost.cost()
        losing = self.losing
        if 0 < losing.num_draft_tokens <= max_depth and not losing.plan.budget.nodes:
            outlay = round_cost.cost(losing.num_draft_tokens, losing.extra) - round_cost.cost()
            chain_loss = max(outlay - losing.gain / round_cost.pipelined_rate, LEAST_PROBE_LOSS * outlay)
            if chain_loss < loss:
                budget = losing.plan.budget
                loss = chain_loss
        # It breaks the pipeline, so this round and the next both wait.
        self.probe_cost = loss + 2 * round_cost.wait + each.behind * self.behind()
        return Choice(Plan(self.method, budget, probe=True), budget.depth)

    def learn(self, verified: Round, accepted: int) -> None:
        """`accepted` counts only the drafter's own tokens."""
        plan = verified.plan
        if plan.probe:
            self.calibration.credit = max(0.0, self.calibration.credit - self.probe_cost)
            self.planned_probe = None
        self.next_probe_is_free = plan.probe and accepted > 0 and self._chances(1)[0] < POOR_CHANCE
        if not verified.num_proposed and not verified.confidences:  # The drafter could not start.
            return
        if plan.budget.nodes:
            self._learn_tree(plan.budget, accepted)
        else:
            self._learn_chain(verified, accepted)

    def _learn_tree(self, tree: Budget, accepted: int) -> None:
        """At each depth, what the tree gained over a chain counts as a share of what the chain would have lost."""
        for level, chance in enumerate(self._chances(min(accepted + 1, tree.depth))):
            self.acceptance.count(self._tree_kind(tree), (level < accepted) - chance, 1 - chance)

    def _learn_chain(self, verified: Round, accepted: int) -> None:
        confidences = verified.confidences
        drafted = len(confidences) or verified.plan.budget.depth
        for level in range(min(accepted + 1, drafted)):
            hit = level < accepted
            was_dropped = bool(confidences) and level >= verified.num_proposed
            if confidences:
                self.confidences.count(confidences[level], None if was_dropped else hit)
            # For a token that was dropped unverified, its expected value stands in.
            value = self.confidences.chance(confidences[level]) if was_dropped else hit
            self.acceptance.count(self._depth_kind(level), value)

    def _depth_kind(self, level: int) -> str:
        return self.depth_kinds[min(level, COUNTED_DEPTHS - 1)]

    def _tree_kind(self, tree: Budget) -> str:
        return f"{self.prefix} tree {tree.nodes}"
