"""A reply round by round, for a reader who wants to see the drafting. Only a request that asks has a trace."""

from dataclasses import dataclass
from typing import NamedTuple

from .reply import TokenOrigin

LEAST_TOKENS = 16  # Over fewer, one lucky round would decide the gain.


class BackOff(NamedTuple):
    """Why a round drafted nothing."""

    kind: str
    sentence: str


class Gain(NamedTuple):
    seconds: float  # The rounds after the first token took this long,
    plain_seconds: float  # and plain decoding is estimated to take this long for their tokens.


@dataclass
class TracedRound:
    written: int  # The tokens that it added to the reply.
    accepted: int
    rejected: list[tuple[int, TokenOrigin]]  # How the draft went on from where the target left it.
    back_off: BackOff | None = None


class Trace:
    def __init__(self) -> None:
        self.rounds: list[TracedRound] = []
        self._seconds = 0.0
        self._plain_seconds = 0.0
        self._priced = 0  # These tokens are in `_plain_seconds`,
        self._unpriced = 0  # and these wait for a plain step's time to be known.

    def time_round(self, seconds: float, plain_step: float | None, back_off: BackOff | None) -> None:
        """Hear what the controller knows of the latest round. `plain_step` is in seconds too."""
        latest = self.rounds[-1]
        latest.back_off = back_off
        self._seconds += seconds
        self._unpriced += latest.written
        if plain_step is not None:
            self._plain_seconds += self._unpriced * plain_step
            self._priced += self._unpriced
            self._unpriced = 0

    @property
    def gain(self) -> Gain | None:
        """There is none at first, and none at all under a policy that times nothing."""
        if self._priced < LEAST_TOKENS:
            return None
        return Gain(self._seconds, self._plain_seconds * (1 + self._unpriced / self._priced))
