"""Short lists of tokens with their logits."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from .._backends import selection


@dataclass(frozen=True)
class Candidates:
    """The tokens that some rows may hold, with their logits. Any other token has probability zero."""

    logits: mx.array  # [rows, candidates]
    ids: mx.array | None = None  # The same shape, or one row for all. None means the whole vocabulary, in order.

    @classmethod
    def concatenate(cls, parts: "list[Candidates]") -> "Candidates":
        """Join rows. The parts must all be short lists of one length, or all be the whole vocabulary."""
        logits = mx.concatenate([part.logits for part in parts])
        ids = [mx.broadcast_to(part.ids, part.logits.shape) for part in parts if part.ids is not None]
        return cls(logits, mx.concatenate(ids) if ids else None)

    def row(self, index: int) -> "Candidates":
        return self._rows(slice(index, index + 1))

    def first(self, count: int) -> "Candidates":
        """Return the first `count` rows."""
        return self._rows(slice(count))

    def _rows(self, rows: slice) -> "Candidates":
        if self.ids is None or self.ids.shape[0] == 1:
            return Candidates(self.logits[rows], self.ids)
        return Candidates(self.logits[rows], self.ids[rows])

    def tokens_at(self, columns: mx.array) -> mx.array:
        return columns if self.ids is None else mx.take_along_axis(self.ids, columns, axis=-1)

    def select(self, by_token: mx.array) -> mx.array:
        """Pick each candidate's entry out of an array [rows or 1, vocabulary]."""
        return by_token if self.ids is None else mx.take_along_axis(by_token, self.ids, axis=-1)

    def best(self, count: int, top_k: Callable[[mx.array, int], mx.array] = selection.top_k) -> "Candidates":
        """Return each row's `count` likeliest candidates, the likeliest first."""
        columns = top_k(self.logits, count)
        return Candidates(mx.take_along_axis(self.logits, columns, axis=-1), self.tokens_at(columns))
