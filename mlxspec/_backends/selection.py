"""How to find the best tokens of a row with MLX's own operations, without sorting all of it."""

import math

import mlx.core as mx

SORT_WHOLE = 2048  # Metal sorts a row of up to this many values in one dispatch.


def top_k(logits: mx.array, count: int) -> mx.array:
    """Return the columns of each row's `count` greatest values, the greatest first. The lower column wins a tie.

    On Metal, `argpartition` sorts the whole row. The greatest values lie in the `count` blocks that have the
    greatest maxima, so only the maxima and those blocks are sorted.
    """
    rows, size = logits.shape
    if size <= max(SORT_WHOLE, 4 * count):
        return _descending(logits, count)
    block = 2 ** math.ceil(math.log2(size / count) / 2)
    if size % block:
        logits = mx.pad(logits, [(0, 0), (0, -size % block)], constant_values=-math.inf)
    maxima = logits.reshape(rows, -1, block).max(axis=-1)
    blocks = mx.sort(_descending(maxima, count), axis=-1)  # They go back into order, which decides the ties.
    columns = (blocks[:, :, None] * block + mx.arange(block)).reshape(rows, -1)
    best = _descending(mx.take_along_axis(logits, columns, axis=-1), count)
    chosen = mx.take_along_axis(columns, best, axis=-1)
    # Only a row with NaN in it can choose the padding.
    return mx.minimum(chosen, size - 1) if size % block else chosen


def _descending(values: mx.array, count: int) -> mx.array:
    """MLX's sort is stable."""
    return mx.argsort(-values, axis=-1)[:, :count].astype(mx.int32)
