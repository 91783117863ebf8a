"""Attention with gradients, and stand-ins for a head's KV cache, with which it drafts from every position at once."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask


def bias(visible: np.ndarray) -> mx.array:
    return mx.array(np.where(visible, 0, -np.inf).astype(np.float32))


class Unrolled:
    """The cache of a head that feeds on its own output. Its first `prompt_rows` rows are only attended to.

    In step s after those, row i is the draft token that is s tokens after position `prompt_rows` + i.
    """

    def __init__(self, prompt_rows: int) -> None:
        self.prompt_rows = prompt_rows
        self.offset = 0
        self.keys: list[mx.array] = []
        self.values: list[mx.array] = []
        self.attention: list[mx.array] = []  # Each pass's weights are [batch, heads, rows, keys].

    def make_mask(self, rows: int, window_size: int | None = None, **_: Any) -> mx.array:
        """As when drafting, a row sees the true rows up to its own (step 0), and then its own earlier steps."""
        step = max(0, self.offset - self.prompt_rows)
        true_rows = min(self.offset, self.prompt_rows) + rows
        window = window_size or true_rows + step
        age = np.arange(true_rows - rows, true_rows)[:, None] - np.arange(true_rows)
        own = [np.eye(rows, dtype=bool) & (back < window) for back in reversed(range(step))]
        visible: Any = np.concatenate([(age >= 0) & (age + step < window), *own], axis=1)
        return mx.array(visible)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.keys.append(keys)
        self.values.append(values)
        self.offset = max(self.offset + 1, self.prompt_rows)
        return mx.concatenate(self.keys, axis=2), mx.concatenate(self.values, axis=2)


def attend(
    ops: Any,
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    cache: Any,
    scale: float,
    mask: mx.array | str | None,
    sinks: mx.array | None = None,
) -> mx.array:
    """It stands in for mlx-lm's `scaled_dot_product_attention`."""
    batch, heads, rows, width = q.shape
    _, groups, columns, _ = keys.shape
    scores = ops.dot_rows((q * scale).reshape(batch, groups, -1, width), keys).reshape(batch, heads, rows, columns)
    if isinstance(mask, str):
        mask = create_causal_mask(rows, columns - rows)
    if isinstance(mask, mx.array):
        scores = scores + (mx.where(mask, 0.0, -mx.inf) if mask.dtype == mx.bool_ else mask)
    if sinks is None:
        weights = ops.softmax(scores)
    else:
        sinks = mx.broadcast_to(sinks[:, None, None], (batch, heads, rows, 1))
        weights = ops.softmax(mx.concatenate([scores, sinks], axis=-1))[..., :-1]
    if isinstance(cache, Unrolled):
        cache.attention.append(weights)
    out = ops.dot_rows(weights.reshape(batch, groups, -1, columns), values.swapaxes(-1, -2))
    return out.reshape(batch, heads, rows, -1)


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
        return bias(visible)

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


def attend_in_blocks(ops: Any, q: mx.array, keys: mx.array, *rest: Any) -> mx.array:
    out = attend(ops, _end_to_end(q, len(keys)), keys, *rest)
    return mx.unflatten(out, 2, (-1, q.shape[2])).swapaxes(1, 2).flatten(0, 1)
