"""Finding the parts of an mlx-lm network, whatever its family calls them."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from .._backends.base import read_weights
from .._errors import MlxspecError
from . import ternary

EMBEDDINGS = ("embed_tokens", "wte", "tok_embeddings", "word_embeddings", "embed_in", "embeddings")
OUTPUTS = ("lm_head", "embed_out", "output")


def weight_bytes(network: nn.Module) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(network.parameters())).values())


def is_16_bit(network: nn.Module) -> bool:
    return any(array.dtype in (mx.float16, mx.bfloat16) for array in dict(tree_flatten(network.parameters())).values())


def is_quantized(network: nn.Module) -> bool:
    return any("scales" in module for module in network.modules())


def has_experts(network: nn.Module) -> bool:
    return any("SwitchLinear" in type(module).__name__ for module in network.modules())


def is_sharded(network: nn.Module) -> bool:
    """Whether this is one rank's part of a model, whose passes exchange arrays with the other ranks."""
    held = (value for module in network.modules() for value in vars(module).values())
    return any(isinstance(value, mx.distributed.Group) for value in held)


def signature(network: nn.Module) -> str:
    """A cheap name for a set of weights, from their size and a sample of the smallest tensors.

    Stored calibrations are named by it. It may not tell two adapters apart, so cached values use `Model.fingerprint`.
    """
    tensors = sorted(dict(tree_flatten(network.parameters())).values(), key=lambda array: array.size)[:8]
    read_weights(tensors)
    sample = [array.flatten()[:64].tolist() for array in tensors]
    return hashlib.sha256(repr([weight_bytes(network), sample]).encode()).hexdigest()[:16]


def find_trunk(network: nn.Module) -> nn.Module:
    """The module that runs the layers and the final norm."""
    first = network.layers[0]
    return next(
        module
        for module in network.modules()
        if any(isinstance(child, list) and any(x is first for x in child) for child in module.values())
    )


def final_norm(network: nn.Module) -> mx.array | None:
    """The weight of the norm before the output matrix, in the families that call it `norm`."""
    return find_trunk(network).get("norm", {}).get("weight")


def cast(parameters: Any, dtype: mx.Dtype, allowed: Callable[[str], bool] | None = None) -> Any:
    """Floats to `dtype`, but for those that a model's own rule, or DeepSeek's and GLM's, keeps as they are."""

    def convert(name: str, x: mx.array) -> mx.array:
        wanted = allowed(name) if allowed else not name.endswith("e_score_correction_bias")
        return x.astype(dtype) if wanted and mx.issubdtype(x.dtype, mx.floating) else x

    return tree_map_with_path(convert, parameters)


def recast(network: nn.Module, dtype: mx.Dtype) -> None:
    """Gives a network's 16-bit floats, the scales of quantized weights among them, this 16-bit type.

    It reads the weights, so quick checks should come first.
    """
    read_weights(network)
    network.apply(lambda x: x.astype(dtype) if x.dtype in (mx.float16, mx.bfloat16) else x)


def _outside_the_layers(network: nn.Module, names: tuple[str, ...]) -> Any:
    outer = [module for path, module in network.named_modules() if not re.search(r"\.\d+(\.|$)", path)]
    return next((module[name] for name in names for module in outer if name in module), None)


def embedding(network: nn.Module) -> nn.Module:
    if (found := _outside_the_layers(network, EMBEDDINGS)) is None:
        raise MlxspecError("Cannot find this model's embedding, which a draft head needs. Use a draft model instead.")
    return found


def output_inside_trunk(network: nn.Module) -> nn.Module | None:
    """The output matrix, in a family such as GPT-NeoX, whose trunk ends with it."""
    trunk = find_trunk(network)
    return next((trunk[name] for name in OUTPUTS if name in trunk), None)


def output_layer(network: nn.Module) -> nn.Module:
    """The embedding, where the two are tied."""
    return _outside_the_layers(network, OUTPUTS) or embedding(network)


def rows(layer: nn.Module, ids: mx.array) -> mx.array:
    """Rows of a layer's matrix, unquantized."""
    if "weight" not in layer:  # It has been repacked for our kernels.
        return layer.rows(ids)
    if "scales" not in layer:
        return layer.weight[ids]
    if ternary.is_rotated(layer):
        return ternary.rows(layer, ids)
    biases = layer.biases[ids] if layer.get("biases") is not None else None
    return mx.dequantize(layer.weight[ids], layer.scales[ids], biases, layer.group_size, layer.bits, layer.mode)
