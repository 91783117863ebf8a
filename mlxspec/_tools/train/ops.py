"""Readies a head's own forward code for training on whole sequences, several steps deep."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.activations import swiglu

from ..._backends.base import Backend
from ..._drafters.heads.head import Tensors
from ..._views import Bindings


class StockOps:
    """The operations that training needs, as MLX provides them."""

    rms_norm = staticmethod(mx.fast.rms_norm)
    rope = staticmethod(mx.fast.rope)
    swiglu = staticmethod(swiglu)

    def dot_rows(self, a: mx.array, b: mx.array) -> mx.array:
        return a @ b.swapaxes(-1, -2)

    def softmax(self, x: mx.array) -> mx.array:
        return mx.softmax(x, axis=-1)


def ops_for(backend: Backend) -> Any:
    return backend.training_ops() or StockOps()


def trainable(network: nn.Module) -> Tensors:
    return dict(tree_flatten(network.trainable_parameters()))


def prepare(network: nn.Module, ops: Any, attend: Callable[..., mx.array]) -> None:
    """Makes the head compute with `ops`, and attend with `attend(ops, ...)`."""

    class Linear(nn.Linear):
        def __call__(self, x: mx.array) -> mx.array:
            y = ops.dot_rows(x.reshape(-1, x.shape[-1]), self.weight).reshape(*x.shape[:-1], -1)
            return y + self.bias if "bias" in self else y

    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
    names = {"mx": SimpleNamespace(**{**vars(mx), "fast": ops}), "swiglu": ops.swiglu}
    names["scaled_dot_product_attention"] = partial(attend, ops)
    Bindings({name: partial(lambda new, _: new, value) for name, value in names.items()}).apply(network)
