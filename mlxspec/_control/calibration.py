"""What has been learned about one machine, target and drafter, and the file that keeps it between runs."""

import hashlib
import json
import math
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from .. import _machine
from .._errors import brief, log
from .._files import write_text
from .acceptance import Counts
from .costs import FIRST_STEP_PRICE, Costs, Setup, Work

VERSION = 3
# Older versions have the same keys, and lack the prices at these places.
SHARED_PRICES = [Work._fields.index("shared_drafts"), Work._fields.index("shared_steps")]
LACKING = {1: [*SHARED_PRICES, FIRST_STEP_PRICE, FIRST_STEP_PRICE + 1], 2: SHARED_PRICES, 3: []}
MAX_BYTES = 1_000_000
SAVE_SECONDS = 10
FORGETTING_BETWEEN_RUNS = 0.02  # The prices' covariance moves this far back to the prior's.


def folder() -> Path:
    return _machine.cache_folder() / "calibration"


class Calibration:
    def __init__(self, setup: Setup, subject: object = None) -> None:
        """`subject` tells these models from others. Without one, nothing is read or written."""
        self.costs = Costs(setup)
        self.acceptance: Counts = {}
        self.credit = 0.0  # The plain steps that probes may spend.
        self._next_save = 0.0
        self.path: Path | None = None
        if subject is not None:
            key = json.dumps([_machine.chip(), _machine.cores(), version("mlx"), subject], default=str)
            name = hashlib.sha256(key.encode()).hexdigest()[:16]
            self.path = folder() / f"{name}.json"
            self._read(self.path)

    def _read(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                stored = json.loads(file.read(MAX_BYTES))
            if stored["version"] > VERSION:
                log.info(f"{path} is from a newer mlxspec. It is left alone, and this run measures afresh.")
                self.path = None
            else:
                self._restore(stored)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            log.info(f"The calibration in {path} is damaged ({brief(error, 80)}), and will be rebuilt.")

    def _restore(self, stored: dict[str, Any]) -> None:
        """Take all of a file's contents, or raise and take nothing."""
        prices = np.array(stored["prices"], float)
        covariance = np.array(stored["covariance"], float)
        acceptance = {kind: (float(hits), float(trials)) for kind, (hits, trials) in stored["odds"].items()}
        credit = float(stored["credit"])
        # A plain step's time is not kept, and what the file lacks keeps its prior.
        known = np.delete(np.arange(1, self.costs.mean.size), LACKING[stored["version"]])
        size = known.size
        if prices.shape != (size,) or covariance.shape != (size, size):
            raise ValueError("its tables have the wrong size")
        numbers = np.concatenate([prices, covariance.ravel(), np.ravel(list(acceptance.values())), [credit]])
        if not (np.abs(numbers) < 1e4).all() or any(trials < 0 for _, trials in acceptance.values()):
            raise ValueError("a number is out of range")

        pairs = np.ix_(known, known)
        symmetric = (covariance + covariance.T) / 2
        covariance = symmetric + FORGETTING_BETWEEN_RUNS * (self.costs.prior[pairs] - symmetric)
        np.linalg.cholesky(covariance)  # This raises unless it is positive definite.
        self.costs.mean[known] = prices
        self.costs.covariance[pairs] = covariance
        self.acceptance = acceptance
        self.credit = credit

    def save(self) -> None:
        if self.path is None or time.monotonic() < self._next_save:
            return
        self._next_save = time.monotonic() + SAVE_SECONDS
        stored = {
            "version": VERSION,
            "prices": self.costs.mean[1:].tolist(),
            "covariance": self.costs.covariance[1:, 1:].round(10).tolist(),
            "odds": dict(self.acceptance),
            "credit": self.credit,
        }
        try:
            write_text(self.path, json.dumps(stored))
        except OSError as error:
            log.info(f"Cannot keep the calibration ({brief(error)}). Set XDG_CACHE_HOME to a folder you can write.")
            self._next_save = math.inf
