"""Readies a drafter's own forward code for training on whole sequences."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.activations import swiglu

from ..._backends.base import Backend
from ..._drafters.difference import is_affine
from ..._drafters.heads.head import Tensors
from ..._model import parts
from ..._views import Bindings, wrap


class StockOps:
    """The operations that training needs, as MLX provides them."""

    swiglu = staticmethod(swiglu)

    def __getattr__(self, name: str) -> Any:
        return getattr(mx.fast, name)

    def dot_quantized(
        self, x: mx.array, words: mx.array, scales: mx.array, biases: mx.array, group_size: int, bits: int
    ) -> mx.array:
        return mx.quantized_matmul(x, words, scales, biases, group_size=group_size, bits=bits)

    def dot_rows(self, a: mx.array, b: mx.array) -> mx.array:
        return a @ b.swapaxes(-1, -2)

    def softmax(self, x: mx.array) -> mx.array:
        return mx.softmax(x, axis=-1)


def ops_for(backend: Backend) -> Any:
    return backend.training_ops() or StockOps()


def trainable(network: nn.Module) -> Tensors:
    return dict(tree_flatten(network.trainable_parameters()))


def product(ops: Any, layer: nn.Module, x: mx.array, rows: mx.array | None = None) -> mx.array:
    """Applies a layer's matrix, or only some `rows` of it, in float32 and with gradients."""

    def chosen(name: str) -> mx.array:
        return layer[name] if rows is None else layer[name][rows]

    flat = x.reshape(-1, x.shape[-1]).astype(mx.float32)
    if is_affine(layer):
        scales, biases = (chosen(name).astype(mx.float32) for name in ("scales", "biases"))
        y = ops.dot_quantized(flat, chosen("weight"), scales, biases, layer.group_size, layer.bits)
    elif "weight" in layer and "scales" not in layer:
        y = ops.dot_rows(flat, chosen("weight").astype(mx.float32))
    else:
        y = ops.dot_rows(flat, parts.rows(layer, mx.arange(len(layer.weight)) if rows is None else rows))
    y = y.reshape(*x.shape[:-1], -1)
    return y + chosen("bias") if "bias" in layer else y


def prepare(network: nn.Module, ops: Any, attend: Callable[..., mx.array]) -> None:
    """Makes a view compute with `ops`, and attend with `attend(ops, ...)`."""
    names = {"mx": SimpleNamespace(**{**vars(mx), "fast": ops}), "swiglu": ops.swiglu}
    names["scaled_dot_product_attention"] = partial(attend, ops)
    Bindings({name: partial(lambda new, _: new, value) for name, value in names.items()}).apply(network)
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.QuantizedLinear):
            wrap(module, lambda call, x: product(ops, call.__self__, x))
