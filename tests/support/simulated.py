"""A machine on paper, for running the controller over many seeds. It has no MLX work, so a reply takes milliseconds.

The cost curves are estimates for Qwen's 27B and 35B-A3B from MLX 0.32.5's choice of kernels and from others'
timings. They are in plain steps, by the rows of a pass.
"""

import math
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from mlxspec._control.calibration import Calibration
from mlxspec._control.controller import Controller
from mlxspec._control.costs import Setup
from mlxspec._decode.draft import Budget, DrafterSpec
from mlxspec._decode.round import Plan

STEPPED_CURVES = {
    # Two rows take the vector kernel twice, and cost more than three.
    "M2 Max, 4 bits": {1: 1, 2: 1.76, 3: 1.47, 8: 1.53, 9: 2.8, 16: 2.95, 17: 4.5, 64: 9},
    "M2 Max, 4 bits, pessimistic": {1: 1, 2: 1.76, 3: 1.77, 8: 1.83, 9: 3.4, 16: 3.55, 17: 5.5, 64: 11},
    "M2 Max, 8 bits": {1: 1, 2: 1.21, 3: 1.13, 8: 1.17, 9: 2.1, 16: 2.2, 17: 3.2, 64: 6},
    "M4 Pro, 4 bits": {1: 1, 2: 1.03, 3: 1.15, 4: 1.48, 8: 1.56, 9: 2.9, 16: 3.05, 17: 4.5, 64: 9},
    # Attention has a hump at 4 and 5 rows.
    "M4 Pro, 4 bits, 32k": {1: 1, 2: 1.1, 3: 1.28, 4: 1.65, 5: 1.78, 6: 1.6, 8: 1.65, 9: 3.3, 16: 3.5, 64: 9},
    "M2 Max, experts": {1: 1, 2: 1.34, 3: 1.47, 8: 2.3, 9: 2.7, 16: 3.9, 64: 10},
}
FREE_ROWS = {1: 1, 4: 1.2, 8: 1.29, 16: 1.42, 17: 2.2, 64: 4}  # This is reported for another engine on an M5.
NOISE = 0.04
HOST_READ = 0.02
SECOND_CHOICE = 0.45  # Where the drafter's first choice is wrong, each next one is right with this chance.


@dataclass(frozen=True)
class Head:
    relative_cost: float
    first: float  # The cost of being asked at all.
    step: float  # The cost of each draft token.
    max_depth: int = 7

    @property
    def one_pass(self):
        return self.first > self.step


MTP = Head(0.05, first=0.0, step=0.05)
BLOCK = Head(0.12, first=0.17, step=0.002)
LONG_BLOCK = Head(0.12, first=0.2, step=0.002, max_depth=15)


Verified = namedtuple("Verified", "request plan num_draft_tokens num_proposed confidences")


class Request:
    def __init__(self, method, length, trees):
        self.sampler = SimpleNamespace(greedy=True)
        drafters = SimpleNamespace(methods=[method], behind=lambda _: 0)
        target = SimpleNamespace(capabilities=SimpleNamespace(trees=trees))
        self.sequence = SimpleNamespace(drafters=drafters, target=target)
        self.reply = SimpleNamespace(tokens=[], room=length)
        self.stats = SimpleNamespace(rounds=0, trace=None)
        self.constraint = None

    def max_depth(self):
        return self.reply.room - 1

    def add(self, count):
        self.stats.rounds += bool(self.reply.tokens)
        self.reply.tokens += [0] * count
        self.reply.room -= count


def seconds(cost, random):
    return 0.05 * cost * math.exp(NOISE * random.standard_normal())


class Reply:
    """One text, and the rank that the drafter gives each of its tokens."""

    def __init__(self, curve, head, chance, seed, length=400, informative=False):
        self.random = np.random.default_rng(seed)
        self.costs = np.interp(np.arange(65), list(curve), list(curve.values())).tolist()
        self.head = head
        self.length = length
        size = length + 64
        self.chances = np.full(size, chance)
        if informative:  # The mean is the same, but the drafter can tell its good tokens from its bad ones.
            self.chances = np.where(self.random.random(size) < (chance - 0.1) / 0.87, 0.97, 0.1)
        right = self.random.random(size) < self.chances
        self.ranks = np.where(right, 0, self.random.geometric(SECOND_CHOICE, size)).tolist()
        self.plans = []

    def _tree(self, at, budget):
        """The likeliest paths of ranks."""
        paths = []
        frontier = {(): 1.0}
        while len(paths) <= budget.nodes:
            path = max(frontier, key=frontier.get)
            reach = frontier.pop(path)
            paths.append(path)
            if len(path) < budget.depth:
                first = self.chances[at + len(path)]
                frontier[(*path, 0)] = reach * first
                for rank in range(1, 16):
                    frontier[(*path, rank)] = reach * (1 - first) * SECOND_CHOICE * (1 - SECOND_CHOICE) ** (rank - 1)
        return paths

    def _round(self, at, budget):
        """Returns the draft tokens, the accepted ones, the confidences that were read, and the cost."""
        if not budget.depth:
            return 0, 0, [], 1.0
        drafting = self.head.first + budget.depth * self.head.step
        if budget.nodes:
            accepted = max(len(path) for path in self._tree(at, budget) if list(path) == self.ranks[at:][: len(path)])
            reads = 1 if self.head.one_pass else budget.depth
            return budget.nodes, accepted, [], self.costs[1 + budget.nodes] + drafting + reads * HOST_READ
        count = budget.depth
        confidences = []
        while budget.stop_rule and len(confidences) < budget.depth:
            confidences.append(self.chances[at + len(confidences)])
            keep, more = budget.stop_rule(confidences)
            count = len(confidences) - (not keep)
            if not more:
                break
        if confidences:
            steps = budget.depth if self.head.one_pass else len(confidences)
            drafting = self.head.first + steps * self.head.step + HOST_READ
        accepted = next((level for level in range(count) if self.ranks[at + level]), count)
        return count, accepted, confidences, self.costs[1 + count] + drafting

    def fixed(self, depth):
        """The cost of the reply at one depth."""
        at = 1
        total = 1.0
        while at < self.length:
            count = min(depth, self.length - at - 1)
            total += self.costs[1 + count] + (self.head.first + count * self.head.step if count else 0)
            end = at + count
            while at < end and not self.ranks[at]:
                at += 1
            at += 1
        return total

    def best_fixed(self):
        return min(map(self.fixed, range(self.head.max_depth + 1)))

    def calibration(self):
        return Calibration(Setup(self.head.relative_cost, self.head.one_pass, tile_rows=8))

    def controlled(self, calibration=None, trees=False):
        """The cost of the reply under the controller, whose clock is noisy. `plans` gets each round's."""
        head = self.head
        method = DrafterSpec("head", 3, None, max_depth=head.max_depth, one_pass=head.one_pass)
        request = Request(method, self.length, trees)
        now = 0.0
        total = 0.0
        controller = Controller(calibration or self.calibration(), clock=lambda: now)
        self.plans = []
        while request.reply.room:
            (plan,) = controller.plan([request])
            count, accepted, confidences, cost = self._round(len(request.reply.tokens), plan.budget)
            total += cost
            now += seconds(cost, self.random)
            request.add(1 + accepted)
            verified = Verified(request, plan, count, count, confidences)
            controller.learn([verified], [[0] * (1 + accepted)], False, False)
            self.plans.append((plan, count))
        controller.release(request)
        return total


class Batch:
    """Replies that start together. A sequence that joins a step of the drafter pays the share `joining` of it."""

    def __init__(self, curve, head, chance, seed, clients, joining, length=150):
        self.replies = [Reply(curve, head, chance, [seed, client], length) for client in range(clients)]
        self.joining = joining

    def _run(self, plan, learn):
        """The cost of a token, until the first reply ends. A server would then admit another."""
        first = self.replies[0]
        method = DrafterSpec("head", 3, None)
        running = {Request(method, reply.length, trees=False): reply for reply in self.replies}
        total = 0.0
        self.rows = []
        while all(request.reply.room for request in running):
            rounds = []
            tokens = []
            for (request, reply), own in zip(running.items(), plan(list(running)), strict=True):
                count, accepted, confidences, _ = reply._round(len(request.reply.tokens), own.budget)
                request.add(1 + accepted)
                rounds.append(Verified(request, own, count, count, confidences))
                tokens.append([0] * (1 + accepted))
            counts = [verified.num_draft_tokens for verified in rounds]
            steps = max(counts) + self.joining * (sum(counts) - max(counts))
            cost = first.costs[len(counts) + sum(counts)] + first.head.step * steps
            total += cost
            learn(rounds, tokens, cost)
            self.rows.append(len(counts) + sum(counts))
        return total / sum(len(request.reply.tokens) for request in running)

    def fixed(self, depth):
        def plan(requests):
            return [
                Plan(budget=Budget(min(depth, request.max_depth()) if request.reply.tokens else 0))
                for request in requests
            ]

        return self._run(plan, lambda *_: None)

    def controlled(self, calibration):
        now = 0.0
        controller = Controller(calibration, clock=lambda: now)

        def learn(rounds, tokens, cost):
            nonlocal now
            now += seconds(cost, self.replies[0].random)
            controller.learn(rounds, tokens, False, False)

        return self._run(controller.plan, learn)
