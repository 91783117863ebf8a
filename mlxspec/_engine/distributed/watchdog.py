"""Ends a rank whose peers have gone. A collective operation waits for them for ever, and no signal interrupts it."""

import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable

from ..._errors import log

SILENT_SECONDS = 120  # No prefill chunk or round takes this long.
SIGNALLED_SECONDS = 5  # The launcher signals every rank when one of them dies.


class Watchdog:
    def __init__(self) -> None:
        self._beat_at: float | None = None
        self._signalled_at = math.inf

    def beat(self) -> None:
        self._beat_at = time.monotonic()

    def stop(self) -> None:
        """What is left to do needs no other rank, and may take any time."""
        self._beat_at = None

    @property
    def signal_is_overdue(self) -> bool:
        return time.monotonic() > self._signalled_at + SIGNALLED_SECONDS

    def start(self, last_words: Callable[[], None] = lambda: None) -> None:
        """Call this on the main thread. `last_words` runs on another, just before the process exits."""
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        threading.Thread(target=self._watch, args=(signals, last_words), name="watchdog", daemon=True).start()

    def _watch(self, signals: int, last_words: Callable[[], None]) -> None:
        patience = SILENT_SECONDS
        while (beat_at := self._beat_at) is None or time.monotonic() - beat_at < patience:
            if select.select([signals], [], [], 0.5)[0]:
                os.read(signals, 64)
                patience = SIGNALLED_SECONDS
                self._signalled_at = min(self._signalled_at, time.monotonic())
        log.error("Another rank has stopped answering, so this one exits. See that rank's log, and start again.")
        try:
            last_words()
        finally:
            os._exit(1)
