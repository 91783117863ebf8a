"""Constrained decoding: a rule, such as a grammar, that says which tokens may come next."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from .candidates import Candidates
from .penalties import Paths
from .sampling import Sampler


class Constraint(Protocol):
    @property
    def problem(self) -> str | None:
        """Why the rule can no longer be followed, if it cannot."""

    def is_idle(self, tokens: int) -> bool:
        """Whether every token is sure to be allowed for this many more, so that they need no mask."""

    def allowed(self, path: Sequence[int]) -> np.ndarray:
        """Return a mask of the tokens that may come next if the reply went on by this path. It must not be changed."""

    def advance(self, tokens: list[int]) -> None:
        """Take the tokens that a round has added to the reply."""


class ConstrainedSampler(Sampler):
    """It keeps in each row what is legal after that row's own draft tokens, for the drafter and the target alike."""

    def __init__(self, constraint: Constraint, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.constraint = constraint

    def _scores(self, candidates: Candidates, block: mx.array, paths: Paths, start: int) -> Candidates:
        if not self.constraint.is_idle(max(map(len, paths))):
            tokens: list[int] = block.tolist()  # type: ignore[assignment]
            masks = [self.constraint.allowed([tokens[place] for place in path[1:]]) for path in paths]
            candidates = _legal(candidates, masks)
        return super()._scores(candidates, block, paths, start)


def _legal(candidates: Candidates, masks: list[np.ndarray]) -> Candidates:
    """A row with one legal token gets that token, even from a drafter that has not scored it."""
    logits = candidates.logits
    ids = candidates.ids
    is_legal = candidates.select(mx.array(np.stack(masks)))
    forced = [bool(np.count_nonzero(mask) == 1) for mask in masks]
    if any(forced):
        is_forced = mx.array(forced)[:, None]
        logits = mx.where(is_forced, 0.0, logits)
        if ids is not None:
            ids = mx.where(is_forced, mx.array([int(mask.argmax()) for mask in masks])[:, None], ids)
            is_legal = mx.where(is_forced, mx.arange(logits.shape[1]) == 0, is_legal)
    return Candidates(mx.where(is_legal, logits, -math.inf), ids)


def forced_tokens(constraint: Constraint, after: Sequence[int], most: int, end_tokens: Collection[int]) -> list[int]:
    """Return the tokens that are each the only legal one, if the reply went on by `after`."""
    path = list(after)
    while len(path) < len(after) + most and not constraint.is_idle(len(path) + 1):
        mask = constraint.allowed(path)
        if np.count_nonzero(mask) != 1 or (token := int(mask.argmax())) in end_tokens:
            break
        path.append(token)
    return path[len(after) :]
