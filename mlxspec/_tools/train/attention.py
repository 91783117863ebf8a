"""Stand-ins for a head's KV cache and attention, with which it drafts from every position of a text at once."""

from typing import Any

import mlx.core as mx
import numpy as np


def _bias(visible: np.ndarray) -> mx.array:
    return mx.array(np.where(visible, 0, -np.inf).astype(np.float32))


class Unrolled:
    """The cache of a head that feeds on its own output. Its first `prompt_rows` rows are only attended to.

    In step s after those, row i is the draft token that is s tokens after position `prompt_rows` + i.
    """

    attention: mx.array  # These are step 0's attention weights, as [batch, heads, rows, prompt rows + rows].

    def __init__(self, prompt_rows: int) -> None:
        self.prompt_rows = prompt_rows
        self.offset = 0
        self.keys: list[mx.array] = []
        self.values: list[mx.array] = []

    def make_mask(self, *_: Any, window_size: int | None = None, **__: Any) -> int | None:
        """`attend_unrolled` makes the mask, and needs only the window for it."""
        return window_size

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[list[mx.array], list[mx.array]]:
        if self.keys and self.offset == self.prompt_rows:
            keys = mx.concatenate([self.keys.pop(), keys], axis=2)
            values = mx.concatenate([self.values.pop(), values], axis=2)
        self.keys.append(keys)
        self.values.append(values)
        self.offset = max(self.offset + 1, self.prompt_rows)
        return self.keys, self.values


def attend_unrolled(
    ops: Any,
    q: mx.array,
    keys: list[mx.array],
    values: list[mx.array],
    cache: Unrolled,
    scale: float,
    mask: int | None,
) -> mx.array:
    """As when drafting, a row sees the true rows up to its own (step 0), then its own earlier steps."""
    batch, heads, rows, width = q.shape
    _, groups, columns, _ = keys[0].shape
    step = len(keys) - 1
    window = mask or columns + step
    age = np.arange(columns - rows, columns)[:, None] - np.arange(columns)
    q = (q * scale).reshape(batch, groups, -1, rows, width)
    scores = ops.dot_rows(q.reshape(batch, groups, -1, width), keys[0]).reshape(*q.shape[:-1], columns)
    scores = scores + _bias((age >= 0) & (age + step < window))
    draft_scores = [(q * k[:, :, None]).sum(-1, keepdims=True) for k in keys[1:][-window:]]
    if draft_scores:
        all_weights = ops.softmax(mx.concatenate([scores, *draft_scores], -1))
        weights, *draft_weights = mx.split(all_weights, list(range(columns, columns + len(draft_scores))), -1)
    else:
        weights = ops.softmax(scores)
        draft_weights = []
        cache.attention = weights.flatten(1, 2)
    out = ops.dot_rows(weights.reshape(batch, groups, -1, columns), values[0].swapaxes(-1, -2)).reshape(q.shape)
    for weight, v in zip(draft_weights, values[1:][-window:], strict=True):
        out = out + weight * v[:, :, None]
    return out.reshape(batch, heads, rows, width)


class Blocks:
    """The cache of a block head, whose input is [examples * blocks, block size, width].

    Every example has a block at each of `starts`. Its blocks' keys are laid end to end after its context's.
    """

    def __init__(self, keys: mx.array, values: mx.array, starts: np.ndarray) -> None:
        self.keys = keys
        self.values = values
        self.starts = starts
        self.offset = mx.array(np.tile(starts, len(keys)).astype(np.int32))

    def mask(self, size: int, window: int | None, causal: bool) -> mx.array:
        """A row sees the context before its block, and its own block."""
        context = np.arange(self.keys.shape[2])
        start = np.repeat(self.starts, size)
        position = start + np.tile(np.arange(size), len(self.starts))
        visible = np.concatenate([context < start[:, None], start == start[:, None]], axis=1)
        age = position[:, None] - np.concatenate([context, position])
        if causal:
            visible &= age >= 0
        if window:
            visible &= age < window
        return _bias(visible)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        examples = len(self.keys)
        return (
            mx.concatenate([self.keys, _end_to_end(keys, examples)], axis=2),
            mx.concatenate([self.values, _end_to_end(values, examples)], axis=2),
        )

    def trim(self, rows: int) -> None:
        """The blocks' rows were never stored."""


def _end_to_end(x: mx.array, examples: int) -> mx.array:
    """Turns [examples * blocks, heads, size, width] into [examples, heads, blocks * size, width]."""
    return mx.unflatten(x, 0, (examples, -1)).swapaxes(1, 2).flatten(2, 3)


def attend_in_blocks(
    ops: Any, q: mx.array, keys: mx.array, values: mx.array, cache: None, scale: float, mask: mx.array, sinks: None
) -> mx.array:
    _, heads, size, width = q.shape
    examples, groups, columns, _ = keys.shape
    grouped = _end_to_end(q * scale, examples).reshape(examples, groups, -1, width)
    scores = ops.dot_rows(grouped, keys).reshape(examples, heads, -1, columns) + mask
    out = ops.dot_rows(ops.softmax(scores).reshape(examples, groups, -1, columns), values.swapaxes(-1, -2))
    return out.reshape(examples, heads, -1, size, width).swapaxes(1, 2).flatten(0, 1)
