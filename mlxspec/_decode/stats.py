"""What drafting did for one reply."""

from collections import Counter
from dataclasses import dataclass, field

from .trace import Trace


@dataclass
class DraftStats:
    rounds: int = 0  # Target passes after the one that gave the first token.
    drafted: int = 0
    accepted: int = 0  # Draft tokens that were delivered.
    # Of those two counts, these came from earlier replies, which may be another client's.
    recalled: int = 0
    recalled_accepted: int = 0
    # A depth counts as drafted only in rounds that accepted every token before it.
    drafted_by_depth: Counter[int] = field(default_factory=Counter)
    accepted_by_depth: Counter[int] = field(default_factory=Counter)
    methods: set[str] = field(default_factory=set)
    trace: Trace | None = None  # A caller that wants one sets it before the request is scheduled.

    def add_round(self, drafted: int, depth: int, accepted: int, delivered: int) -> None:
        """The reply may end inside the `accepted` draft tokens, so that fewer are `delivered`."""
        self.rounds += 1
        self.drafted += drafted
        self.accepted += delivered
        for level in range(min(depth, accepted + 1)):
            self.drafted_by_depth[level] += 1
        for level in range(accepted):
            self.accepted_by_depth[level] += 1
