"""The kernels with gradients, for training. MLX's own float32 matmul is a hundred times slower here."""

from types import ModuleType
from typing import Any

import mlx.core as mx

from .fast import Fast

KERNEL_BITS = (4, 8)


def _differentiable(forward: Any, backward: Any) -> Any:
    """`backward(*inputs, gradient, output)` gives the inputs' gradients."""
    function = mx.custom_function(lambda *inputs: forward(*map(mx.stop_gradient, inputs)))
    function.vjp(lambda inputs, *rest: backward(*(inputs if isinstance(inputs, tuple) else (inputs,)), *rest))
    return function


def _flip(x: mx.array) -> mx.array:
    return x.swapaxes(-1, -2)


class Gradients:
    """Has the members of `_tools.train.ops.StockOps`."""

    def __init__(self, native: ModuleType) -> None:
        self._native = native
        self._fast = Fast(native)
        gemm = native.gemm

        self.dot_rows = _differentiable(gemm, lambda a, b, dy, _: (gemm(dy, _flip(b)), gemm(_flip(dy), _flip(a))))
        self.softmax = _differentiable(native.softmax, lambda _, dy, p: native.softmax_gradient(p, dy))
        self.swiglu = _differentiable(
            native.swiglu, lambda gate, x, dy, _: (native.gate_gradient(gate, x, dy), native.swiglu(gate, dy))
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(mx.fast, name)

    def dot_quantized(
        self, x: mx.array, words: mx.array, scales: mx.array, biases: mx.array, group_size: int, bits: int
    ) -> mx.array:
        """The matrix is dequantized again for the gradient, so that only one is in memory at a time."""
        native = self._native
        if bits not in KERNEL_BITS:
            return mx.quantized_matmul(x, words, scales, biases, group_size=group_size, bits=bits)
        words = mx.stop_gradient(words)

        def forward(x: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
            return native.gemm(x, native.dequantize(words, scales, biases, group_size, bits))

        def backward(x: mx.array, scales: mx.array, biases: mx.array, dy: mx.array, _: mx.array) -> Any:
            matrix = native.dequantize(words, mx.depends(scales, dy), biases, group_size, bits)
            pairs = native.group_gradients(words, native.gemm(_flip(dy), _flip(x)), group_size, bits)
            return native.gemm(dy, _flip(matrix)), pairs[..., 0], pairs[..., 1]

        return _differentiable(forward, backward)(x, scales, biases)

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
