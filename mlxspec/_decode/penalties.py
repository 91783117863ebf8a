"""The logit bias, and the penalties for tokens that have already occurred."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from .._options import Options
from .candidates import Candidates

PENALTY_WINDOW = 20  # Penalties look back on this many tokens, as they do in mlx-lm.
# These bounds change no choice of token, and keep the logits finite in float32.
GREATEST_BIAS = 1e30
LEAST_REPETITION_PENALTY = 1e-20

Paths = Sequence[Sequence[int]]  # For each row, the places in its block of the tokens that lead to it.


class Penalties:
    def __init__(self, options: Options, vocab_size: int, history: list[int], reply_start: int | None) -> None:
        """With `reply_start`, presence and frequency count every token from that position on, and not a window."""
        self.vocab_size = vocab_size
        self.history = history
        self.repetition = options.repetition_penalty and max(options.repetition_penalty, LEAST_REPETITION_PENALTY)
        self.presence = options.presence_penalty or 0.0
        self.frequency = options.frequency_penalty or 0.0
        self.counts_tokens = bool(self.repetition or self.presence or self.frequency)

        self._whole_reply = reply_start is not None
        self._tally = mx.zeros(vocab_size)  # How often each token occurs in the reply before `_tallied_to`.
        self._tallied_to = reply_start or 0

        self._bias = None
        if bias := options.logit_bias:
            values = np.clip(list(bias.values()), -GREATEST_BIAS, GREATEST_BIAS).astype(np.float32)
            self._bias = mx.zeros(vocab_size).at[mx.array(list(bias))].add(mx.array(values))[None]

    def apply(self, candidates: Candidates, block: mx.array, paths: Paths, start: int) -> Candidates:
        """Each row follows the history up to position `start`, and then its own path through `block`."""
        x = candidates.logits
        if self._bias is not None:
            x = x + candidates.select(self._bias)
        if not self.counts_tokens:
            return Candidates(x, candidates.ids)

        if self.repetition or not self._whole_reply:
            counts = candidates.select(self._counts(block, paths, start, lambda end: end - PENALTY_WINDOW))
        if self.repetition:
            x = mx.where(counts > 0, mx.where(x < 0, x * self.repetition, x / self.repetition), x)
        if self.presence or self.frequency:
            if self._whole_reply:
                counts = candidates.select(self._reply_counts(block, paths, start))
            x = x - (counts > 0) * self.presence - counts * self.frequency
        return Candidates(x, candidates.ids)

    def _reply_counts(self, block: mx.array, paths: Paths, start: int) -> mx.array:
        """Each token of the reply is tallied once, so a round costs the same however long the reply is."""
        if new := self.history[self._tallied_to : start]:
            self._tally = self._tally.at[mx.array(new)].add(1)
            self._tallied_to += len(new)
        return self._tally + self._counts(block, paths, start, lambda _: self._tallied_to)

    def _counts(self, block: mx.array, paths: Paths, start: int, first: Callable[[int], int]) -> mx.array:
        """Count each token [rows, vocabulary] before each row, from position `first(the row's position)` on."""
        floor = max(0, min(first(start), start))
        earlier = np.array(self.history[floor:start], np.int32)
        is_text = earlier < self.vocab_size  # The rows of an image count as no token.
        tokens = mx.concatenate([mx.array(earlier * is_text), block.astype(mx.int32)])
        counted = np.zeros((len(paths), tokens.size), np.float32)
        for row, path in enumerate(paths):
            since = max(floor, first(start + len(path)))
            counted[row, since - floor : earlier.size] = is_text[since - floor :]
            places = list(path)[max(0, since - start) :]
            counted[row, earlier.size :][places] = 1
        rows = mx.arange(len(paths))[:, None]
        return mx.zeros((len(paths), self.vocab_size)).at[rows, tokens].add(mx.array(counted))
