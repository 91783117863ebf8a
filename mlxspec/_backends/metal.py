"""MLX's own Metal kernels, called with the shapes that keep them on their fast paths.

The limits below are those of MLX 0.32's dispatch. They affect only speed: every shape gives the same result.
"""

from typing import Any

import mlx.core as mx

from .base import EXPERT_TILE, TILE, Backend, PrefillShape

LONG_CONTEXT = 1024  # With fewer keys than this, attention is cheap on any kernel.
VECTOR_HEAD_WIDTHS = (64, 96, 128, 256)  # The kernels for a few rows take heads this wide.
MAX_ROWS = 8  # Those kernels take at most this many rows.
# The vector kernel takes at most this many rows for each KV head, counting every query head that shares it. Above
# that, a causal block goes to the split kernel, and a block with a mask array to no fused kernel at all.
VECTOR_ROWS = 32
SLOW_VECTOR_ROWS = 4  # From this many rows, the vector kernel is slower than the split kernel.
# More calls than these cost as much as one unfused call.
MAX_CAUSAL_PIECES = 4
MAX_MASKED_PIECES = 3


class MetalBackend(Backend):
    name = "metal"
    submits_early = True
    stacks_projections = True
    fused_head_widths = (64, 80, 128)

    def prefill_tile(self, shape: PrefillShape) -> int:
        return EXPERT_TILE if shape.has_experts else TILE

    def _attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: Any, sinks: Any) -> Any:
        attend = super()._attend
        rows, length = queries.shape[2], keys.shape[2]
        pieces = self._pieces(queries, keys, values, mask) if rows > 1 and length >= LONG_CONTEXT else None
        if pieces is None:
            return attend(queries, keys, values, scale, mask, sinks)

        outputs = []
        for first, end, padding in pieces:
            own = queries[:, :, first:end]
            if padding:
                # A causal mask is aligned with the last key, so rows that are added in front change nothing.
                own = mx.pad(own, [(0, 0), (0, 0), (padding, 0), (0, 0)])
            if isinstance(mask, str):
                seen = slice(length - rows + end)
                output = attend(own, keys[:, :, seen], values[:, :, seen], scale, mask, sinks)
            else:
                output = attend(own, keys, values, scale, mask[..., first:end, :], sinks)
            outputs.append(output[:, :, padding:])
        return mx.concatenate(outputs, axis=2)

    def _pieces(
        self, queries: mx.array, keys: mx.array, values: mx.array, mask: Any
    ) -> list[tuple[int, int, int]] | None:
        """How to cut a block into calls, each as (first row, end, rows of padding). None leaves it whole."""
        _, heads, rows, width = queries.shape
        vector_rows = min(MAX_ROWS, VECTOR_ROWS * keys.shape[1] // heads)
        if mask is None or not vector_rows or width not in VECTOR_HEAD_WIDTHS or values.shape[3] != width:
            return None
        if rows > MAX_ROWS and width in self.fused_head_widths:
            return None
        causal = isinstance(mask, str)
        if not causal and (mask.ndim < 2 or mask.shape[-2] != rows):
            return None
        step = MAX_ROWS if causal else vector_rows
        if rows > step * (MAX_CAUSAL_PIECES if causal else MAX_MASKED_PIECES):
            return None

        pieces = []
        for first in range(0, rows, step):
            end = min(first + step, rows)
            split_is_faster = causal and SLOW_VECTOR_ROWS <= end - first <= vector_rows < MAX_ROWS
            pieces.append((first, end, vector_rows + 1 - (end - first) if split_is_faster else 0))
        return None if pieces == [(0, rows, 0)] else pieces
