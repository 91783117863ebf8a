"""How well a drafter does on held-out answers, when it is shown their own tokens before each draft token."""

from dataclasses import dataclass

import numpy as np

CLEAR_GAIN = 1.01  # A clear gain is at least this factor in tokens a round, and this many standard errors.
CLEAR_ERRORS = 2.0


@dataclass(frozen=True)
class HeldOutScore:
    right: np.ndarray  # [drafts, depth], true where the draft token is the target's first choice
    counted: np.ndarray  # [drafts, depth], false where the answer has ended

    @property
    def acceptance(self) -> list[float]:
        """The share of right tokens at each depth."""
        return (self.right.sum(0) / np.maximum(self.counted.sum(0), 1)).tolist()

    @property
    def _accepted(self) -> np.ndarray:
        return self.right.cumprod(axis=1).sum(axis=1)

    @property
    def tokens_per_round(self) -> float:
        """What a round yields on average, if it verifies a whole draft and starts at any position."""
        return 1 + float(self._accepted.sum() / max(len(self.right), 1))

    def clearly_beats(self, other: "HeldOutScore") -> bool:
        """Both must be of the same answers. Neighbouring drafts share tokens, so only every `depth` counts as new."""
        if self.tokens_per_round < CLEAR_GAIN * other.tokens_per_round:
            return False
        gains = self._accepted - other._accepted
        independent = len(gains) / self.right.shape[1]
        return bool(gains.mean() * independent**0.5 > CLEAR_ERRORS * gains.std())
