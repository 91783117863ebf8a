"""What a drafter's confidence in a token says about its acceptance."""

import bisect

from .acceptance import AcceptanceRates

FLOORS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 0.98)  # Acceptance is counted from each of these to the next.
TELLING_VARIANCE = 0.04  # Confidences are fully worth reading when the chances that they give vary this much.
PRIOR_WEIGHT = 4  # They are taken to, with the weight of this many that were read.
DECAY = 0.997  # Those that were read shrink by this factor each round, so that they are read again in the end.


class Confidences:
    def __init__(self, acceptance: AcceptanceRates, prefix: str) -> None:
        self.acceptance = acceptance
        self.kinds = [f"{prefix} confidence {floor}" for floor in FLOORS]
        self.chances = [0.2 + 0.78 * floor for floor in FLOORS]
        self.priors = list(self.chances)
        self.seen = [0.0] * len(FLOORS)  # How many tokens of each kind this reply has reached.
        self.round = 0
        self.telling = 1.0  # From 0, if all confidences mean the same, to 1.

    def refresh(self, mean: float) -> None:
        """Estimate the chances, so that they average the drafter's `mean` acceptance.

        A token that is dropped is never verified, so an estimate by itself could stay too low for good.
        """
        left = DECAY ** (self.acceptance.round - self.round)
        self.round = self.acceptance.round
        self.seen = [left * count for count in self.seen]
        total = sum(self.seen)
        chances = list(map(self.acceptance.chance, self.kinds, self.priors))
        if total < 1:
            self.telling = 1.0
            self.chances = chances
            return
        weighted = list(zip(self.seen, chances, strict=True))
        own_mean = sum(count * chance for count, chance in weighted) / total
        variation = sum(count * (chance - own_mean) ** 2 for count, chance in weighted)
        self.telling = min(1.0, (variation / TELLING_VARIANCE + PRIOR_WEIGHT) / (total + PRIOR_WEIGHT))
        self.chances = [min(max(chance + mean - own_mean, 0.0), 0.99) for chance in chances]

    def chance(self, confidence: float) -> float:
        return self.chances[bisect.bisect(FLOORS, confidence) - 1]

    def count(self, confidence: float, hit: bool | None) -> None:
        """`hit` is None for a token that was dropped unverified."""
        index = bisect.bisect(FLOORS, confidence) - 1
        self.seen[index] += 1
        if hit is not None:
            self.acceptance.count(self.kinds[index], hit)
