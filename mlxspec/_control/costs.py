"""What a round costs, in plain steps, learned from the times of whole rounds.

Timing a round's parts would stall the device, so an extended Kalman filter shares each round's time among them.

    state        x = (log of a plain step's seconds, prices)
    measurement  z = log(seconds) = x[0] + log(1 + amounts . prices) + noise

The amounts are a round's `Work` and its rows. A plain step's time drifts quickly, with the context and the machine's
load, and prices drift slowly. Plans use Thompson sampling: they are made at prices drawn from the posterior, so a
choice that may be the best is tried, and one that cannot be is not.

The constants were tuned on the simulated machines in tests/support/simulated.py, whose cost curves come from others'
reports and from MLX's choice of kernels. None was measured on a Mac.
"""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._backends import tiles

# The cost of a pass is piecewise linear in its rows, with a price per row between each two knots.
KNOTS = np.array([1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 4096])
# It also has a step after each of these. A tile of Metal's ends at one of them, and its kernel changes after the last.
STEPS = np.array([tiles.TILE_ROWS, tiles.TENSOR_TILE_ROWS])

MEASUREMENT_NOISE = 0.07  # The standard deviation of a timing, relative to it.
STEP_TIME_DRIFT = 0.015  # The standard deviation of the change in a plain step's time in one round, relative to it.
FORGETTING = 1 / 2000  # Each round, the prices' covariance moves this far back to the prior's.
OUTLIER = 2.0  # An innovation of more standard deviations than this is discounted, as in Huber's estimator.
RESET_ON_OUTLIER = 0.15  # When the machine seems to have changed, the covariance moves this far back to the prior's.
SHARED_NOISE = 0.2  # This share of its variance does not average out over the rounds of a stretch.
THOMPSON_SCALE = 0.55  # Draws are narrower than the posterior by this factor, because replies are short.
FAR_PRICE_FLOOR = 0.6  # Trying many rows in vain is dear, so their prices are drawn no lower than this of the mean.
LEAST_ROW_PRICE = 0.004  # No row is free.
KNOWN_WITHIN = 0.15  # A plain step's time is known once its standard deviation, relative to it, is below this.


class Work(NamedTuple):
    """How much a round has of each thing that it pays for besides its rows. As prices, the cost of one of each."""

    waits: float = 0  # The sequences in the pass, unless it was queued while the one before ran.
    others: float = 0  # The sequences after the first.
    sampled: float = 0  # The draft tokens that are verified at a temperature.
    drafts: float = 0  # The calls of a drafter with weights. This pays for a block drafter's pass.
    steps: float = 0  # The tokens that it drew for the longest chain.
    watches: float = 0  # The chains whose confidences were read on the host, which leaves the device idle.
    trees: float = 0
    levels: float = 0  # The depths of those trees.
    behind: float = 0  # The positions that it had to catch up on.
    shared_drafts: float = 0  # In a batch, the chains after the first. They join its call.
    shared_steps: float = 0  # Their tokens, which join its steps.


# Prices are in this order: those of `Work`, those of rows between the knots, and those of the steps.
FIRST_ROW_PRICE = len(Work._fields)
FIRST_STEP_PRICE = FIRST_ROW_PRICE + len(KNOTS) - 1
FAR_PRICES = slice(FIRST_ROW_PRICE + 4, FIRST_STEP_PRICE)  # These are for the sixth row and beyond.


class Prices(NamedTuple):
    rows: list[float]  # The cost of a pass, by its number of rows.
    each: Work


@dataclass(frozen=True)
class Setup:
    """What is known of the costs before anything has been timed."""

    relative_cost: float  # The weights that one pass of the drafter reads, as a share of the target's.
    one_pass: bool = False  # Whether the drafter makes a whole draft in one pass, and not a token in each.
    tile_rows: int | None = None  # The device works on tiles of this many rows, if it has any.


def _work_prior(setup: Setup) -> tuple[Work, Work]:
    """The means and the standard deviations. A small network reaches about two thirds of the target's bandwidth."""
    draft_pass = 1.5 * setup.relative_cost + 0.01
    spread = draft_pass / 2 + 0.02
    mean = Work(waits=0.03, others=0.05, sampled=0.01, behind=setup.relative_cost / 8)
    deviation = Work(waits=0.03, others=0.03, sampled=0.02, behind=setup.relative_cost / 12 + 1e-4)
    if setup.one_pass:
        mean = mean._replace(shared_drafts=0.6 * draft_pass, shared_steps=0.003)
        deviation = deviation._replace(shared_drafts=spread, shared_steps=0.005)
        return (
            mean._replace(drafts=draft_pass, steps=0.003, watches=0.02, trees=0.03, levels=0.003),
            deviation._replace(drafts=spread, steps=0.005, watches=0.03, trees=0.05, levels=0.005),
        )
    mean = mean._replace(shared_drafts=0.005, shared_steps=draft_pass / 4 + 0.005)
    deviation = deviation._replace(shared_drafts=0.02, shared_steps=spread / 2)
    return (
        mean._replace(drafts=0.01, steps=draft_pass, watches=0.04, trees=0.15, levels=1.5 * draft_pass + 0.02),
        deviation._replace(drafts=spread, steps=spread - 0.01, watches=0.05, trees=0.08, levels=spread),
    )


def _rows_prior(tile_rows: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of the prices of rows and of steps."""
    spans = len(KNOTS) - 1
    index = np.arange(spans)
    # Rows' prices rise and fall together, the more so the nearer they are.
    together = 1 + np.exp(-np.abs(index[:, None] - index) / 2)
    mean = np.zeros(spans + len(STEPS))
    alone = np.zeros_like(mean)  # How far each price may stray by itself.
    if tile_rows:
        # Rows 2 to 4 may each change the kernel. The rest of a tile is nearly free, unless it wakes more experts.
        mean[:spans] = 0.04
        mean[:3] = 0.15, 0.12, 0.1
        alone[:3] = 0.3, 0.2, 0.2
        # Inside a tile, only attention changes its kernel.
        mean[spans:] = np.where(tile_rows > STEPS, 0.05, 0.5)
        alone[spans:] = np.where(tile_rows > STEPS, 0.2, 0.5)
        shared = 0.06
    else:
        mean[:spans] = 0.12
        alone[0] = 0.25  # A second row may change the kernel.
        alone[spans:] = 0.05
        shared = 0.1
    covariance = np.diag(alone**2)
    covariance[:spans, :spans] += shared**2 * together
    return mean, covariance


@lru_cache(maxsize=64)
def _row_amounts(most: int) -> np.ndarray:
    """For each number of rows up to `most`: how many lie in each span, and whether they pass each step."""
    rows = np.arange(most + 1.0)[:, None]
    return np.hstack([np.clip(rows - KNOTS[:-1], 0, np.diff(KNOTS)), rows > STEPS])


class Costs:
    """`mean` and `covariance` are the filter's x and P."""

    def __init__(self, setup: Setup) -> None:
        work_mean, work_deviation = _work_prior(setup)
        rows_mean, rows_covariance = _rows_prior(setup.tile_rows)
        self.mean = np.array([0.0, *work_mean, *rows_mean])
        self.prior = np.diag(np.square([0.0, *work_deviation, *np.zeros_like(rows_mean)]))
        self.prior[1 + FIRST_ROW_PRICE :, 1 + FIRST_ROW_PRICE :] = rows_covariance
        self.covariance = self.prior.copy()
        self.rounds_since_plain = math.inf  # Only a plain step that took the expected time counts.
        self.steady_rounds = 0  # Those that were timed since the start, or since the machine seemed to change.
        self.rounds_by_rows: Counter[int] = Counter()  # Those that were timed in this run.
        self._last_excess = 0.0
        self._random = np.random.default_rng(0)
        self._batch_sizes: set[int] = set()  # Those that have run.
        self.covariance[0, 0] = 10.0  # A plain step may take any time.

    def start_batch(self, sequences: int) -> None:
        """Other replies have other contexts, so a plain step may take another time from now on."""
        self.covariance[0, 0] += 0.1
        if sequences not in self._batch_sizes:
            self._batch_sizes.add(sequences)
            self.rounds_since_plain = math.inf

    def observe(self, rows: int, work: Work, *times: float) -> None:
        """Take the seconds of one round or more that had these rows and this work."""
        count = len(times)
        seconds = statistics.median(times)
        self.steady_rounds += count
        self.rounds_by_rows[rows] += count

        # Predict: P = P + Q. The state itself is a random walk.
        covariance = self.covariance + count * FORGETTING * (self.prior - self.covariance)
        covariance[0, 0] += count * STEP_TIME_DRIFT**2

        # Linearize: H is the measurement's gradient at the present state.
        steps, jacobian = self._linearize(rows, work)

        # The innovation is y = z - h(x), and its variance is S = H P H' + R.
        innovation = math.log(max(seconds, 1e-9)) - (float(self.mean[0]) + math.log(steps))
        cross_covariance = covariance @ jacobian
        variance = float(jacobian @ cross_covariance) + MEASUREMENT_NOISE**2 * (
            SHARED_NOISE + (1 - SHARED_NOISE) / count
        )
        excess = innovation / (OUTLIER * math.sqrt(variance))  # An outlier's is beyond 1 or -1.
        variance *= max(1.0, abs(excess))

        # Update: K = P H' / S, then x = x + K y and P = P - K H P.
        gain = cross_covariance / variance
        self.mean = self.mean + gain * innovation
        self.covariance = covariance - gain[:, None] * cross_covariance

        # One slow round may be a hiccup. Two in a row, or one very fast one, mean that the machine has changed.
        if excess < -1.5 or min(excess, self._last_excess) > 1:
            self.covariance = (1 - RESET_ON_OUTLIER) * self.covariance + RESET_ON_OUTLIER * self.prior
            self.covariance[0, 0] += 0.01
            self.steady_rounds = 0
            self.rounds_since_plain = math.inf
        self._last_excess = excess
        self._keep_positive()
        is_plain = rows == work.others + 1 and not work.drafts
        self.rounds_since_plain = 0 if is_plain and abs(excess) < 1 else self.rounds_since_plain + count

    def _linearize(self, rows: int, work: Work) -> tuple[float, np.ndarray]:
        """A round's expected cost in plain steps, and the gradient of its measurement."""
        amounts = np.array([0.0, *work, *_row_amounts(rows)[rows].tolist()])
        steps = max(1 + float(amounts @ self.mean), 0.5)
        jacobian = amounts / steps
        jacobian[0] = 1
        return steps, jacobian

    def plain_seconds(self, sequences: int) -> float | None:
        """What a round of plain decoding takes for so many sequences, if that is known."""
        steps, jacobian = self._linearize(sequences, Work(others=sequences - 1))
        is_known = jacobian @ self.covariance @ jacobian < KNOWN_WITHIN**2
        return math.exp(self.mean[0]) * steps if is_known else None

    def _keep_positive(self) -> None:
        """Project the most negative price onto zero. The prices that it made up for come down."""
        index = 1 + int(self.mean[1:].argmin())
        if self.mean[index] < 0:
            self.mean = self.mean - self.covariance[index] * (self.mean[index] / self.covariance[index, index])

    def draw(self, rows: int) -> Prices:
        """A sample of the prices, for passes of up to this many rows."""
        mean = self.mean[1:]
        root = np.linalg.cholesky(self.covariance[1:, 1:] + 1e-9 * np.eye(mean.size))
        drawn = mean + THOMPSON_SCALE * (root @ self._random.standard_normal(mean.size))
        drawn[FAR_PRICES] = np.maximum(drawn[FAR_PRICES], FAR_PRICE_FLOOR * mean[FAR_PRICES])
        drawn[FIRST_STEP_PRICE:] = np.maximum(drawn[FIRST_STEP_PRICE:], 0)
        least = LEAST_ROW_PRICE * np.maximum(np.arange(rows + 1) - 1, 0)
        curve = 1 + least + np.maximum.accumulate(_row_amounts(rows) @ drawn[FIRST_ROW_PRICE:] - least)
        return Prices(curve.tolist(), Work(*np.maximum(drawn[:FIRST_ROW_PRICE], 0).tolist()))
