"""The price of a round, and of one sequence's possible part in it. Costs are in plain steps."""

from dataclasses import dataclass
from typing import NamedTuple

from .._decode.round import Plan
from .costs import Prices


class Choice(NamedTuple):
    plan: Plan
    num_draft_tokens: int = 0
    gain: float = 0.0  # How many of them are expected to be accepted.
    extra: float = 0.0  # What they cost besides their rows.


PLAIN = Choice(Plan())


@dataclass(slots=True)
class RoundCost:
    """The round as planned so far. Sequences that have no plan yet count as plain steps."""

    prices: Prices
    sequences: int
    rows: int
    tokens: float  # The tokens that it is expected to give.
    extra: float  # All costs but the rows'.
    may_probe: bool = True  # Only one sequence of a round may.

    @classmethod
    def plain(cls, prices: Prices, sequences: int) -> "RoundCost":
        extra = sequences * prices.each.waits + (sequences - 1) * prices.each.others
        return cls(prices, sequences, sequences, sequences, extra)

    def copy(self) -> "RoundCost":
        return RoundCost(self.prices, self.sequences, self.rows, self.tokens, self.extra)

    @property
    def wait(self) -> float:
        """What pipelining would save. It is zero once a sequence drafts."""
        return self.sequences * self.prices.each.waits if self.rows == self.sequences else 0.0

    def cost(self, num_draft_tokens: int = 0, extra: float = 0.0) -> float:
        return self.prices.rows[self.rows + num_draft_tokens] + self.extra + extra

    def rate(self, num_draft_tokens: int = 0, gain: float = 0.0, extra: float = 0.0) -> float:
        """The whole round's expected tokens over its cost, with one more draft."""
        return (self.tokens + gain) / (self.prices.rows[self.rows + num_draft_tokens] + self.extra + extra)

    def rate_with(self, choice: Choice) -> float:
        return self.rate(choice.num_draft_tokens, choice.gain, choice.extra)

    @property
    def pipelined_rate(self) -> float:
        """The rate if no further sequence drafts, and passes are queued ahead where they can be."""
        return self.rate(extra=-self.wait)

    def add(self, choice: Choice) -> None:
        self.rows += choice.num_draft_tokens
        self.tokens += choice.gain
        self.extra += choice.extra

    def remove(self, choice: Choice) -> None:
        self.rows -= choice.num_draft_tokens
        self.tokens -= choice.gain
        self.extra -= choice.extra
