"""The logit bias, and the penalties for tokens that have already occurred.

The repetition penalty looks back on a window, which may reach into the prompt, as in mlx-lm and llama.cpp. Presence
and frequency count the whole reply and nothing else, as at OpenAI.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from .._options import Options
from .candidates import Candidates

# These bounds change no choice of token, and keep the logits finite in float32.
GREATEST_BIAS = 1e30
LEAST_REPETITION_PENALTY = 1e-20

Paths = Sequence[Sequence[int]]  # For each row, the places in its block of the tokens that lead to it.


class Penalties:
    def __init__(self, options: Options, vocab_size: int, history: list[int], reply_start: int) -> None:
        self.repetition = options.repetition_penalty and max(options.repetition_penalty, LEAST_REPETITION_PENALTY)
        self.presence = options.presence_penalty or 0.0
        self.frequency = options.frequency_penalty or 0.0

        size = options.repetition_context_size
        self._recent = _Window(vocab_size, history, lambda end: max(0, end - size) if size > 0 else 0)
        self._reply = _Window(vocab_size, history, lambda end: min(reply_start, end))

        self._bias = None
        if bias := options.logit_bias:
            values = np.clip(list(bias.values()), -GREATEST_BIAS, GREATEST_BIAS).astype(np.float32)
            self._bias = mx.zeros(vocab_size).at[mx.array(list(bias))].add(mx.array(values))[None]

    def apply(self, candidates: Candidates, block: mx.array, paths: Paths, start: int) -> Candidates:
        """Each row follows the history up to position `start`, and then its own path through `block`."""
        x = candidates.logits
        if self._bias is not None:
            x = x + candidates.select(self._bias)
        if self.repetition and self.repetition != 1:
            counts = candidates.select(self._recent.counts(block, paths, start))
            x = mx.where(counts > 0, mx.where(x < 0, x * self.repetition, x / self.repetition), x)
        if self.presence or self.frequency:
            counts = candidates.select(self._reply.counts(block, paths, start))
            x = x - (counts > 0) * self.presence - counts * self.frequency
        return Candidates(x, candidates.ids)


class _Window:
    """Counts the tokens before each row. A round tallies only those that enter or leave, so any size costs the same."""

    def __init__(self, vocab_size: int, history: list[int], first: Callable[[int], int]) -> None:
        """`first` gives the position at which the window begins, from the one before which it ends."""
        self._history = history
        self._first = first
        self._tally = mx.zeros(vocab_size)  # This counts the history from `_begin` to before `_end`.
        self._begin = self._end = first(len(history))

    def counts(self, block: mx.array, paths: Paths, start: int) -> mx.array:
        """Return [rows, vocabulary]."""
        self._move(self._first(start), start)
        begins = [self._first(start + len(path)) for path in paths]
        leaving = np.array(self._history[self._begin : min(start, max(begins))], np.int32)
        weights = np.zeros((len(paths), len(leaving) + block.size), np.float32)
        for row, (path, begin) in enumerate(zip(paths, begins, strict=True)):
            weights[row, : min(begin, start) - self._begin] = -1
            weights[row, len(leaving) :][list(path)[max(0, begin - start) :]] = 1
        is_text = self._is_text(leaving)
        weights[:, : len(leaving)] *= is_text
        tokens = mx.concatenate([mx.array(leaving * is_text), block.astype(mx.int32)])
        rows = mx.arange(len(paths))[:, None]
        return mx.broadcast_to(self._tally, (len(paths), self._tally.size)).at[rows, tokens].add(mx.array(weights))

    def _move(self, begin: int, end: int) -> None:
        """Either edge may go either way, since a drafter's rows can start later than the target's."""
        history = self._history
        entering = history[self._end : end] + history[begin : self._begin]
        leaving = history[end : self._end] + history[self._begin : begin]
        if entering or leaving:
            tokens = np.array(entering + leaving, np.int32)
            signs = np.array([1] * len(entering) + [-1] * len(leaving), np.float32)
            is_text = self._is_text(tokens)
            self._tally = self._tally.at[mx.array(tokens * is_text)].add(mx.array(signs * is_text))
        self._begin = begin
        self._end = end

    def _is_text(self, tokens: np.ndarray) -> np.ndarray:
        """The rows of an image have ids past the vocabulary, and count as no token."""
        return tokens < self._tally.size
