"""Quantizing a draft head as it loads. A head only proposes tokens, so its precision cannot change the text."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from ..._backends.base import read_weights
from ..._model.parts import weight_bytes

DEFAULT_BITS = 4
GROUP_SIZE = 64
# A draft reads only a few rows of these, so they cost memory and no time.
LOOKUP_TABLES = ("_codebook", "markov_w1")
# Routers decide which experts or clusters run, and the last is one row. Quantizing them would save nothing.
KEPT = (*LOOKUP_TABLES, "mlp.gate", "shared_expert_gate", "centroids", "confidence_head.proj")


def _matrices(head: nn.Module) -> dict[str, nn.Module]:
    return {
        path: layer
        for path, layer in head.named_modules()
        if hasattr(layer, "to_quantized") and not path.endswith(KEPT) and layer.weight.shape[-1] % GROUP_SIZE == 0
    }


def stored_bits(head: nn.Module) -> set[int]:
    """The widths of the layers that are quantized already."""
    return {layer.bits for layer in head.modules() if "scales" in layer}


def is_16_bit(head: nn.Module) -> bool:
    """Whether it has matrices to quantize, all of them in 16 bits, and none that is quantized already."""
    types = {layer.weight.dtype for layer in _matrices(head).values()}
    return bool(types) and types <= {mx.float16, mx.bfloat16} and not stored_bits(head)


def quantize(head: nn.Module, bits: int) -> None:
    """This is lazy, and so gives the quantized head's shapes without reading a weight."""
    matrices = _matrices(head)
    nn.quantize(head, GROUP_SIZE, bits, class_predicate=lambda path, _: path in matrices)


def read_quantized(head: nn.Module, bits: int) -> None:
    """Reads and quantizes one matrix at a time, so that the 16-bit weights are never in memory together."""
    matrices = _matrices(head)
    while matrices:
        path, layer = matrices.popitem()
        read_weights(layer)
        quantized = layer.to_quantized(group_size=GROUP_SIZE, bits=bits)
        read_weights(quantized)
        head.update_modules(tree_unflatten([(path, quantized)]))


def bytes_read(head: nn.Module) -> int:
    """The weights that one pass reads."""
    tables = [layer for path, layer in head.named_modules() if path.endswith(LOOKUP_TABLES) or path == "embed_tokens"]
    return weight_bytes(head) - sum(map(weight_bytes, tables))
