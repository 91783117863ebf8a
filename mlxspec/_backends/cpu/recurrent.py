"""The kernels of linear-attention layers, behind the signatures of mlx-lm's and MLX's functions."""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.gated_delta import gated_delta_update


class DeltaRule:
    """mlx-lm's `gated_delta_update` as one kernel, gates included."""

    per_row = ("q", "k", "v", "a", "b")

    def __init__(self, native: ModuleType) -> None:
        self._native = native

    def __call__(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        a: mx.array,
        b: mx.array,
        A_log: mx.array,
        dt_bias: mx.array,
        state: mx.array | None = None,
        mask: mx.array | None = None,
        *,
        use_kernel: bool = True,
        lower_bound: float | None = None,
        allow_neg_eigval: bool = False,
        parents: Sequence[int] | None = None,
    ) -> tuple[mx.array, ...]:
        """Return the outputs and the new state. With `parents`, the rows are a tree, and there are only outputs."""
        if mask is not None:  # Only a padded batch has one, and the engine pads nothing.
            gates: dict[str, Any] = {"lower_bound": lower_bound, "allow_neg_eigval": allow_neg_eigval}
            return gated_delta_update(q, k, v, a, b, A_log, dt_bias, state, mask, **gates)
        batch, _, heads, height = v.shape
        width = k.shape[-1]
        if state is None:
            state = mx.zeros((batch, heads, height, width))
        is_ragged = height % self._native.LANES or width % self._native.LANES
        if is_ragged:
            q, k, v = map(self._padded, (q, k, v))
            state = self._padded(state, axes=2)
            if a.ndim == 4:
                a, dt_bias = map(self._padded, (a, dt_bias))
        max_strength = 2.0 if allow_neg_eigval else 1.0
        y, *states = self._native.gated_delta(
            [q, k, v, a, b, A_log, dt_bias, state], lower_bound, max_strength, parents
        )
        if is_ragged:
            return y[..., :height], *(new[..., :height, :width] for new in states)
        return y, *states

    def outputs(self, parents: Sequence[int], arguments: dict[str, Any]) -> mx.array:
        return self(**arguments, parents=parents)[0]

    def _padded(self, x: mx.array, axes: int = 1) -> mx.array:
        """Fill the last axes with zeros, up to whole vectors."""
        ends = [(0, -size % self._native.LANES) for size in x.shape[-axes:]]
        return mx.pad(x, [(0, 0)] * (x.ndim - axes) + ends)


def conv1d(
    native: ModuleType,
    x: mx.array,
    weight: mx.array,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> mx.array:
    if (stride, padding, dilation) == (1, 0, 1) and groups == x.shape[-1] == weight.shape[0]:
        return native.convolve(x, weight.squeeze(-1).T)
    return mx.conv1d(x, weight, stride, padding, dilation, groups)


@lru_cache(maxsize=16)
def _constant(width: int, value: float) -> mx.array:
    return mx.array(np.full(width, value, np.float32))


def normalize_qk(
    native: ModuleType, q: mx.array, k: mx.array, *, inv_scale: float, eps: float
) -> tuple[mx.array, mx.array]:
    """Each scale is the weight of a norm, and so costs no operation of its own."""
    mean_eps = eps * inv_scale**2
    width = k.shape[-1]
    q = native.rms_norm(q, _constant(width, inv_scale**2), mean_eps)
    return q, native.rms_norm(k, _constant(width, inv_scale), mean_eps)
