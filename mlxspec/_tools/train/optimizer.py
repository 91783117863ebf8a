"""Muon for matrices and Adam for vectors. Muon needs far fewer tokens than Adam alone, and tokens are what we lack.

`mlx.optimizers.Muon` does the same with MLX's own matmul, which on a Linux CPU would take minutes a step.
"""

from typing import Any

import mlx.core as mx

from ..._drafters.heads.head import Tensors

MOMENTUM = 0.9
ADAM_BETA2 = 0.99
WEIGHT_DECAY = 0.1
BAND = 256  # This many rows are orthogonalized together. Whole matrices would cost as much as the gradient does.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # These are Keller Jordan's coefficients.
NEWTON_SCHULZ_STEPS = 5


class Optimizer:
    def __init__(self, ops: Any, state: Tensors) -> None:
        self.ops = ops
        self.state = state

    def _average(self, name: str, value: mx.array, beta: float) -> mx.array:
        self.state[name] = beta * self.state[name] + (1 - beta) * value if name in self.state else value
        return self.state[name]

    def _orthogonal(self, x: mx.array) -> mx.array:
        """Returns x with the singular values of each band of its shorter side moved close to 1."""
        a, b, c = NEWTON_SCHULZ
        dot_rows = self.ops.dot_rows
        tall = x.shape[0] > x.shape[1]
        x = x.T if tall else x
        shape = x.shape
        band = next(rows for rows in range(BAND, 0, -1) if shape[0] % rows == 0)
        x = x.reshape(-1, band, shape[1])
        x = x / (mx.linalg.norm(x, axis=[1, 2], keepdims=True) + 1e-12)
        identity = mx.eye(x.shape[1])
        for _ in range(NEWTON_SCHULZ_STEPS):
            # This computes (a + b G + c G^2) x for the Gram matrix G. The mean of G's diagonal is taken out first,
            # because it would swamp the other entries in an 8-bit matmul.
            gram = dot_rows(x, x)
            diagonal = mx.diagonal(gram, 0, 1, 2).mean(axis=1)[:, None, None]
            rest = gram - diagonal * identity
            rest = (b + 2 * c * diagonal) * rest + c * dot_rows(rest, rest)
            x = (a + b * diagonal + c * diagonal**2) * x + dot_rows(rest, x.swapaxes(1, 2))
        return x.reshape(shape).T if tall else x.reshape(shape)

    def step(self, weights: Tensors, gradients: Tensors, rate: float) -> Tensors:
        stepped = {}
        for name, gradient in gradients.items():
            mean = self._average(f"mean.{name}", gradient, MOMENTUM)
            if gradient.ndim == 2:
                # This scale gives the step the size of one of Adam's, so that both take one rate.
                size = 0.2 * max(gradient.shape) ** 0.5
                stepped[name] = weights[name] * (1 - rate * WEIGHT_DECAY) - rate * size * self._orthogonal(mean)
            else:
                rms = self._average(f"square.{name}", gradient.square(), ADAM_BETA2).sqrt()
                stepped[name] = weights[name] - 2 * rate * mean / (rms + 1e-12)
        return stepped
