"""Ternary Bonsai 2: Qwen3.8 with 2-bit matrices, each of which is stored after a Hadamard rotation of its rows.

Each layer rotates its own input, so the hidden states are in Qwen3.8's basis, and that model's heads can read them.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import prism_hadamard_qwen35 as stock

from .._backends.base import read_weights
from .config import Config

KEPT_IN_FLOAT32 = ("A_log", "signs")


def is_pack(config: Config) -> bool:
    return config.get("model_type") == "prism_hadamard_qwen35"


def as_qwen(config: Config) -> Config:
    """Returns the config of a plain model of the same size, whose layers can be measured as any other's."""
    return config | {"model_type": "qwen3_5"} if is_pack(config) else config


def is_rotated(layer: Any) -> bool:
    return isinstance(layer, stock.HadamardQuantizedLinear)


def rows(layer: nn.Module, ids: mx.array) -> mx.array:
    """Rows of a layer's matrix, unquantized and rotated back."""
    stored = mx.dequantize(layer.weight[ids], layer.scales[ids], layer.biases[ids], layer.group_size, layer.bits)
    return stock.hadamard_rotate(stored, layer.block, layer.signs, inverse=True) if layer.block else stored


def compute_in_float16(network: nn.Module) -> None:
    """A pack declares float16, but stores its norms in float32, which would widen every state and the KV cache."""
    tensors = dict(tree_flatten(network.parameters()))
    wide = {name: x for name, x in tensors.items() if x.dtype == mx.float32 and not name.endswith(KEPT_IN_FLOAT32)}
    read_weights(list(wide.values()))
    network.load_weights([(name, x.astype(mx.float16)) for name, x in wide.items()], strict=False)
