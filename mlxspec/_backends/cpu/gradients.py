"""The kernels with gradients, for training heads. MLX's own float32 matmul is a hundred times slower here."""

from types import ModuleType
from typing import Any

import mlx.core as mx

from .fast import Fast


def _differentiable(forward: Any, backward: Any) -> Any:
    """`backward(*inputs, gradient, output)` gives the inputs' gradients."""
    function = mx.custom_function(lambda *inputs: forward(*map(mx.stop_gradient, inputs)))
    function.vjp(lambda inputs, *rest: backward(*(inputs if isinstance(inputs, tuple) else (inputs,)), *rest))
    return function


class Gradients:
    """Has the members of `_train.ops.StockOps`."""

    def __init__(self, native: ModuleType) -> None:
        self._native = native
        self._fast = Fast(native)
        gemm = native.gemm

        def flip(x: mx.array) -> mx.array:
            return x.swapaxes(-1, -2)

        self.dot_rows = _differentiable(gemm, lambda a, b, dy, _: (gemm(dy, flip(b)), gemm(flip(dy), flip(a))))
        self.softmax = _differentiable(native.softmax, lambda _, dy, p: native.softmax_gradient(p, dy))
        self.swiglu = _differentiable(
            native.swiglu, lambda gate, x, dy, _: (native.gate_gradient(gate, x, dy), native.swiglu(gate, dy))
        )

    def rms_norm(self, x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
        native = self._native
        unit = _differentiable(
            lambda x: native.rms_norm(x, None, eps), lambda x, dy, _: native.norm_gradient(x, dy, eps)
        )
        return unit(x) if weight is None else unit(x) * weight

    def rope(self, x: mx.array, dims: int, *, scale: float, **rest: Any) -> mx.array:
        def turn(x: mx.array, direction: int = 1) -> mx.array:
            return self._fast.rope(x, dims, scale=direction * scale, **rest)

        return _differentiable(turn, lambda _, dy, __: turn(dy, -1))(x)
