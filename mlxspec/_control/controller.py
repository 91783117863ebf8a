"""The policy behind `auto`. It has a planner for each reply, and times the rounds that they share.

After a pass has emptied the CPU's caches, Python and NumPy run several times slower than in a loop. So the work on
prices and on neural drafts is done once for a stretch of rounds, and a round itself only weighs what lookup finds.
"""

import time
from collections import defaultdict
from collections.abc import Callable

from .._decode.policy import Policy
from .._decode.request import Request
from .._decode.round import Plan, Round
from .._decode.trace import BackOff
from . import back_off
from .batch import share_chains
from .calibration import Calibration
from .choice import PLAIN, RoundCost
from .costs import Prices, Work
from .planner import PIPELINED, DraftPlanner

DEFAULT_CAP = 31  # The most tokens in a draft.
# A stretch has one round, and one more for this many that have been timed since the machine last changed,
STRETCH_GROWTH = 20
LONGEST_STRETCH = 12  # up to this many.
# Prices are relative to a plain step, so one is timed now and then. It may lose this share of the time,
PLAIN_STEP_SHARE = 0.003
PLAIN_STEP_EVERY = (20, 128)  # but comes after no fewer rounds than the first of these, and no more than the second.
LONGEST_PAUSE = 0.1  # A pause between rounds of more than this share of a round's time is spent on other work.


class Controller(Policy):
    def __init__(
        self, calibration: Calibration, cap: int | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.calibration = calibration
        self.cap = DEFAULT_CAP if cap is None else cap
        self.clock = clock
        self.planners: dict[Request, DraftPlanner] = {}
        self.requests: list[Request] = []  # These are the last round's.
        self.prices: Prices | None = None  # These are for the next stretch, if they have been drawn early.
        self.standing: RoundCost | None = None  # The stretch's round, with the planners' standing choices.
        self.rounds_left = 0  # In the stretch.
        # The filter has not seen these seconds yet. They are by the rounds' rows and work.
        self.timings: dict[tuple[int, Work], list[float]] = defaultdict(list)
        self.plain_step_every: float = PLAIN_STEP_EVERY[0]
        self.times_queued_passes = False  # Whether the last round was queued ahead, and could be timed all the same.
        self.times_plain_step = False  # Whether the last plans were only for that.
        self.began = 0.0
        self.ended = 0.0

    def plan(self, requests: list[Request]) -> list[Plan]:
        self.began = self.clock()
        if requests != self.requests:
            self._start_batch(requests)
        self.times_plain_step = self._plain_step_is_due
        if self.times_plain_step:
            return [PIPELINED if self.times_queued_passes else PLAIN.plan] * len(requests)
        if self.standing is None or self.rounds_left <= 0:
            self.standing = self._start_stretch()
        self.rounds_left -= 1
        round_cost = self.standing.copy()
        return [planner.plan(round_cost) for planner in self.planners.values()]

    @property
    def _plain_step_is_due(self) -> bool:
        return self.calibration.costs.rounds_since_plain >= self.plain_step_every

    def _start_batch(self, requests: list[Request]) -> None:
        self.requests = list(requests)
        self.planners = {
            request: self.planners.get(request) or DraftPlanner(request, self.calibration, self.cap)
            for request in requests
        }
        self._update()
        self.calibration.costs.start_batch(len(requests))
        self.prices = None
        self.rounds_left = 0

    def _start_stretch(self) -> RoundCost:
        planners = list(self.planners.values())
        round_cost = RoundCost.plain(self.prices or self._draw(), len(planners))
        self.prices = None
        plain = round_cost.copy()
        for planner in planners:
            planner.standing = PLAIN
        if len(planners) > 1:
            share_chains(planners, round_cost)
        elif neural := planners[0].neural:
            planners[0].standing = neural.best(round_cost, planners[0].max_depth())
            round_cost.add(planners[0].standing)
        self.rounds_left = self._stretch_length(round_cost.rows)
        loss = (plain.cost() - plain.tokens / round_cost.rate()) / round_cost.cost()  # A plain step's, in rounds.
        self.plain_step_every = min(max(loss / PLAIN_STEP_SHARE, PLAIN_STEP_EVERY[0]), PLAIN_STEP_EVERY[1])
        return round_cost

    def _stretch_length(self, rows: int) -> int:
        """A round of a size that has seldom been timed may be far dearer than it was drawn, so it is not repeated."""
        if not all(request.reply.tokens for request in self.requests):  # That reply can draft from the next round.
            return 1
        costs = self.calibration.costs
        return min(1 + costs.steady_rounds // STRETCH_GROWTH, 1 + costs.rounds_by_rows[rows] // 2, LONGEST_STRETCH)

    def prepare(self) -> None:
        if self.rounds_left <= 0 and self.prices is None:
            self.prices = self._draw()

    def _draw(self) -> Prices:
        self._update()
        return self.calibration.costs.draw(len(self.planners) * (1 + max(self.cap, 1)))

    def learn(self, rounds: list[Round], tokens: list[list[int]], was_queued: bool, next_is_queued: bool) -> None:
        paused = self.began - self.ended
        self.ended = self.clock()
        seconds = self.ended - self.began
        # A round's time is its own only if no pass ran into it or out of it. A queued pass runs while the reader
        # has the last tokens, and a reply's first round waits for its prompt.
        is_steady = was_queued == next_is_queued and (not was_queued or paused < LONGEST_PAUSE * seconds)
        for verified, new_tokens in zip(rounds, tokens, strict=True):
            stats = verified.request.stats
            if stats.trace and stats.rounds:
                own_seconds = seconds + min(paused, LONGEST_PAUSE * seconds)
                plain_step = self.calibration.costs.plain_seconds(len(rounds))
                stats.trace.time_round(own_seconds, plain_step, self._back_off(verified))
            self.planners[verified.request].learn(verified, new_tokens)
            is_steady = is_steady and stats.rounds > 0
            if verified.plan.probe and len(new_tokens) > 1:  # The drafter may have come to pay.
                self.rounds_left = 0
        if was_queued and not next_is_queued:  # The plans only stopped the queue, and have yet to be carried out.
            self.rounds_left += 1
        self.times_queued_passes = is_steady and was_queued
        if is_steady:
            self.timings[_amounts(rounds, was_queued)].append(seconds + paused if was_queued else seconds)
        if self._plain_step_is_due:
            self._update()
            self.rounds_left = 0

    def _back_off(self, verified: Round) -> BackOff | None:
        if verified.num_draft_tokens:
            return None
        if verified.plan.method:
            return back_off.UNSURE
        if self.times_plain_step or self.standing is None:
            return back_off.TIMING
        return back_off.explain(self.planners[verified.request], self.standing)

    def release(self, request: Request) -> None:
        if self.planners.pop(request, None):
            self.requests = []
            self._update()
            self.calibration.save()

    def _update(self) -> None:
        for (rows, work), times in self.timings.items():
            self.calibration.costs.observe(rows, work, *times)
        self.timings.clear()


def _amounts(rounds: list[Round], was_queued: bool) -> tuple[int, Work]:
    """Count a round's rows and its work. The sequences of a batch share the drafter's call and its steps."""
    rows = len(rounds)
    sampled = 0
    watches = 0
    behind = 0
    chains = []  # The steps of each.
    trees = []  # The levels of each.
    for verified in rounds:
        plan = verified.plan
        rows += verified.num_draft_tokens
        if not verified.request.sampler.greedy:
            sampled += verified.num_draft_tokens
        if plan.method is None or plan.method.is_lookup:
            continue
        behind += plan.behind
        if plan.budget.nodes:
            trees.append(plan.budget.depth)
            continue
        # A one-pass drafter draws its whole chain before the stop rule cuts it.
        chains.append(plan.budget.depth if plan.method.one_pass else len(verified.confidences) or verified.num_proposed)
        watches += bool(verified.confidences or plan.extend)
    steps = max(chains, default=0)
    return rows, Work(
        waits=0 if was_queued else len(rounds),
        others=len(rounds) - 1,
        sampled=sampled,
        drafts=bool(chains) + len(trees),
        steps=steps,
        watches=watches,
        trees=len(trees),
        levels=sum(trees),
        behind=behind,
        shared_drafts=len(chains[1:]),
        shared_steps=sum(chains) - steps,
    )
