"""How fast the server has lately written. The worker's thread adds to it, and any thread may read it."""

import time

PERIOD_SECONDS = 5
PERIODS = 60


class Pace:
    def __init__(self) -> None:
        self._periods: dict[int, tuple[int, float]] = {}  # Each has its tokens, and the seconds that they took.
        self._counted_until = 0.0

    def add(self, tokens: int, began: float, ended: float) -> None:
        """The replies of a batch share their time, so it is counted once."""
        period = _period()
        if period not in self._periods:
            self._periods = {key: sums for key, sums in self._periods.items() if key > period - PERIODS}
        new_seconds = max(0.0, ended - max(began, self._counted_until))
        self._counted_until = max(ended, self._counted_until)
        tokens_before, seconds_before = self._periods.get(period, (0, 0.0))
        self._periods[period] = (tokens_before + tokens, seconds_before + new_seconds)

    def speeds(self) -> list[float]:
        """The tokens a second of all replies together while any was written, in each period up to the present one."""
        now = _period()
        sums = [self._periods.get(period, (0, 0.0)) for period in range(now - PERIODS + 1, now + 1)]
        return [tokens / seconds if seconds else 0.0 for tokens, seconds in sums]


def _period() -> int:
    return int(time.monotonic() // PERIOD_SECONDS)
