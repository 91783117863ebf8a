"""A sequence as a draft model reads it: without its image rows, for which that model has no embeddings."""

from bisect import bisect_left

import mlx.core as mx
import numpy as np

from .._model.images import FIRST_IMAGE_ID


class TextOnly:
    """It follows a sequence's own list of tokens. A `length` counts that list's positions."""

    def __init__(self, tokens: list[int]) -> None:
        self._sequence = tokens
        self._text: list[int] = []
        self._image_rows: list[int] = []  # These are their positions in the sequence.

    def _follow(self) -> None:
        known = len(self._text) + len(self._image_rows)
        for position, token in enumerate(self._sequence[known:], known):
            if token < FIRST_IMAGE_ID:
                self._text.append(token)
            else:
                self._image_rows.append(position)

    @property
    def tokens(self) -> list[int]:
        self._follow()
        return self._text

    def count(self, length: int) -> int:
        """How many text tokens are among the first `length` positions."""
        self._follow()
        return length - bisect_left(self._image_rows, length)

    def rewind(self, length: int) -> None:
        """Hear that the tokens from position `length` on are about to change."""
        del self._text[self.count(length) :]
        del self._image_rows[bisect_left(self._image_rows, length) :]

    def _is_text(self, length: int) -> np.ndarray:
        return np.array(self._sequence[:length]) < FIRST_IMAGE_ID

    def spread(self, rows: mx.array, length: int) -> mx.array:
        """From a row for each text token to a row for each position, as a snapshot has. Image rows get a copy."""
        if self.count(length) == length:
            return rows
        sources = np.maximum(np.cumsum(self._is_text(length)) - 1, 0)
        return mx.take(rows, mx.array(sources[sources < rows.shape[-2]]), axis=-2)

    def gathered(self, rows: mx.array) -> mx.array:
        """Undo `spread`."""
        length = rows.shape[-2]
        if self.count(length) == length:
            return rows
        return mx.take(rows, mx.array(np.flatnonzero(self._is_text(length))), axis=-2)
