"""How often each kind of draft token is accepted, given that those before it were.

Each rate is the mean of a Beta posterior, in two stages: the long run is the prior for the present reply. The
constants were tuned on the simulated machines in tests/support/simulated.py.
"""

import math
import statistics

Counts = dict[str, tuple[float, float]]  # The hits and the trials, by kind of draft token.

LONG_RUN_MEMORY = 300  # The long-run counts remember about this many trials of a kind.
REPLY_DECAY = 0.985  # A reply's own counts shrink by this factor each round.
UCB_BONUS = 0.45  # This many standard errors are added, so that a few early misses do not rule a kind out for good.
PRIOR_WEIGHT = 6  # A prior counts as this many trials in the long run.
LONG_RUN_WEIGHT = 14  # The long run counts as this many trials in a reply.
RELATED_WEIGHT = 60  # Related kinds count as this many trials of each in the long run,
SHIFT_WEIGHT = 35  # and the long run as this many of them all in a reply.
# This share of replies are unlike the long run, such as those in a language that the drafter does not know. Any rate
# is as likely as another for them, so a few misses in a row are enough to stop drafting.
UNUSUAL_SHARE = 0.25


def _long_run_mean(hits: float, trials: float, prior: float, bonus: float = UCB_BONUS) -> float:
    mean = (hits + PRIOR_WEIGHT * prior) / (trials + PRIOR_WEIGHT)
    return mean + bonus * math.sqrt(max(mean * (1 - mean), 0) / (trials + PRIOR_WEIGHT))


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def _reply_mean(hits: float, trials: float, usual: float, unusual_share: float) -> float:
    """The posterior mean under a mixture of two Beta priors: one around the `usual` rate, and a flat one."""
    usual = min(max(usual, 0.01), 0.99)
    priors = {(SHIFT_WEIGHT * usual, SHIFT_WEIGHT * (1 - usual)): 1 - unusual_share, (1.0, 1.0): unusual_share}
    total = 0.0
    mean = 0.0
    for (a, b), share in priors.items():
        evidence = share * math.exp(_log_beta(a + hits, b + trials - hits) - _log_beta(a, b))
        total += evidence
        mean += evidence * (a + hits) / (a + b + trials)
    return mean / total


class AcceptanceRates:
    """One reply's estimates. They start from the long run, and follow the text."""

    def __init__(self, long_run: Counts) -> None:
        self.long_run = long_run
        self.recent: dict[str, tuple[float, float, int]] = {}  # The last number is the round of the last trial.
        self.round = 0
        self.unusual_share = UNUSUAL_SHARE if long_run else 0.0  # The very first reply is itself the long run.

    def _recent(self, kind: str) -> tuple[float, float]:
        hits, trials, when = self.recent.get(kind, (0.0, 0.0, 0))
        left = REPLY_DECAY ** (self.round - when)
        return hits * left, trials * left

    def chance(self, kind: str, prior: float, least: float = 0.0, bonus: float = UCB_BONUS) -> float:
        """A kind that is counted whether or not it is tried needs no `bonus`."""
        hits, trials = self.long_run.get(kind, (0.0, 0.0))
        usual = _long_run_mean(hits, trials, prior, bonus)
        hits, trials = self._recent(kind)
        chance = (hits + LONG_RUN_WEIGHT * usual) / (trials + LONG_RUN_WEIGHT)
        return min(max(chance, least), 0.99)

    def related_chances(self, kinds: list[str], prior: float) -> list[float]:
        """Estimate kinds that are much alike, such as a drafter's depths.

        Their trials together are the prior for each, and a reply that is easy or hard moves them all at once.
        """
        counts = [self.long_run.get(kind, (0.0, 0.0)) for kind in kinds]
        together = _long_run_mean(sum(hits for hits, _ in counts), sum(trials for _, trials in counts), prior)
        usual = [(hits + RELATED_WEIGHT * together) / (trials + RELATED_WEIGHT) for hits, trials in counts]
        hits, trials = zip(*map(self._recent, kinds), strict=True)
        shift = 0.0
        if sum(trials) > 0:
            expected = statistics.fmean(usual, trials)
            shift = _reply_mean(sum(hits), sum(trials), expected, self.unusual_share) - expected
        return [min(max(chance + shift, 0.0), 0.99) for chance in usual]

    def was_ever_accepted(self, kind: str) -> bool:
        hits, _ = self.long_run.get(kind, (0.0, 0.0))
        return hits >= 1  # A token that was dropped unverified counts as a part of one.

    def count(self, kind: str, hit: float, weight: float = 1.0) -> None:
        hits, trials = self._recent(kind)
        self.recent[kind] = hits + hit, trials + weight, self.round
        hits, trials = self.long_run.get(kind, (0.0, 0.0))
        left = 1 - weight / LONG_RUN_MEMORY
        self.long_run[kind] = hits * left + hit, trials * left + weight
