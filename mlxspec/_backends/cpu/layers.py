"""Linear, embedding and expert layers on weights repacked for the matmul kernel (layout: csrc/matmul.h)."""

import math
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

DENSE = (nn.Linear, nn.Embedding, SwitchLinear)
QUANTIZED = (nn.QuantizedLinear, nn.QuantizedEmbedding, QuantizedSwitchLinear)
LATENT = (MultiLinear, QuantizedMultiLinear)
SHARDED = (nn.AllToShardedLinear, nn.ShardedToAllLinear, nn.QuantizedAllToShardedLinear, nn.QuantizedShardedToAllLinear)
REALS = (mx.float32, mx.float16, mx.bfloat16)  # in the order of the kernels' `Real`
MAX_GROUP = 64


class Form(NamedTuple):
    """What the kernels' `Layout` takes besides a matrix's height."""

    width: int
    bits: int  # It is 0 for unquantized weights.
    group: int
    real: int  # This is an index into REALS.


def packable(layer: nn.Module) -> bool:
    if type(layer) in QUANTIZED:
        return layer.mode == "affine" and layer.bits in (4, 8)
    if type(layer) not in DENSE or layer.weight.dtype not in REALS:
        return False
    # The narrowest gain nothing, and Gemma 3n rewrites its own as it runs.
    return layer.weight.shape[-1] % 2 == 0 and layer.weight.shape[-1] >= 16


def uncovered(layer: nn.Module) -> str | None:
    """Name a layer that cannot be packed, if its matrix is left to MLX's own slow code."""
    if type(layer) in QUANTIZED:
        return f"{layer.bits}-bit {layer.mode} layers (use 4- or 8-bit affine weights)"
    if isinstance(layer, LATENT):
        return "latent attention's per-head projections"
    if isinstance(layer, SHARDED):
        return "sharded layers (run without mlx.launch if the model fits one machine)"
    return None


def _unpack(native: ModuleType, panels: mx.array, layout: Any, rows: int) -> mx.array:
    """A float32 copy of a matrix. It is made in the model's first pass, at load, and every view shares it."""
    matrix = native.lookup(mx.arange(rows), panels, layout)
    mx.eval(matrix)
    return matrix


def _interleaved(native: ModuleType, layer: nn.Module) -> tuple[mx.array, Form]:
    """Return a layer's panels and their form. Each expert starts a new panel."""
    *stacked, rows, width = layer.weight.shape
    if type(layer) in QUANTIZED:
        bits = layer.bits
        group = min(layer.group_size, MAX_GROUP)
        real = layer.scales.dtype
        width = width * 32 // bits
        affine = mx.stack([layer.scales, layer.biases.astype(real)], axis=-1).view(mx.uint32)
        affine = mx.repeat(affine, layer.group_size // group, axis=-2)
        records = mx.concatenate([mx.unflatten(layer.weight, -1, (width // group, -1)), affine], axis=-1).flatten(-2)
    else:
        bits = group = 0
        real = layer.weight.dtype
        records = layer.weight.view(mx.uint32)
    if stacked and rows % native.PANEL:
        records = mx.pad(records, [(0, 0), (0, -rows % native.PANEL), (0, 0)])
    return native.interleave(records.flatten(0, -2)), Form(width, bits, group, REALS.index(real))


class Packed(nn.Module):
    """A weight matrix as interleaved records."""

    def __init__(self, native: ModuleType, panels: mx.array, rows: int, form: Form) -> None:
        super().__init__()
        self.panels = panels
        self.layout = native.Layout(rows, *form)
        self.height = rows
        self.bits = form.bits
        self.matmul = native.matmul
        self.lookup = native.lookup
        self.unpacked = cache(partial(_unpack, native, self.panels, self.layout, rows))
        self.first_rows = partial(_first_rows, native, panels, form)

    def __getattr__(self, name: str) -> Any:
        # A few families read the matrix itself.
        return self.unpacked() if name == "weight" else super().__getattr__(name)

    def as_linear(self, x: mx.array) -> mx.array:
        y = self.matmul(x, self["panels"], self.layout)
        return y + self["bias"] if "bias" in self else y

    def rows(self, ids: mx.array) -> mx.array:
        return self.lookup(ids, self["panels"], self.layout)


class PackedLinear(Packed):
    __call__ = Packed.as_linear


class PackedEmbedding(Packed):
    __call__ = Packed.rows


class PackedSwitchLinear(nn.Module):
    """One matrix for each expert, as interleaved records."""

    def __init__(self, native: ModuleType, panels: mx.array, rows: int, form: Form) -> None:
        super().__init__()
        self.panels = panels
        self.layout = native.Layout(rows, *form)
        self.matmul = native.expert_matmul

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        y = self.matmul(x, indices, self["panels"], self.layout)
        return y + self["bias"][indices][..., None, :] if "bias" in self else y


def _first_rows(native: ModuleType, panels: mx.array, form: Form, rows: int) -> PackedLinear:
    """Return a view of a matrix's first rows, which takes no memory."""
    return PackedLinear(native, panels[: math.ceil(rows / native.PANEL)], rows, form)


def pack(native: ModuleType, layer: nn.Module) -> nn.Module:
    kind: type[Packed | PackedSwitchLinear] = PackedLinear
    if isinstance(layer, nn.Embedding | nn.QuantizedEmbedding):
        kind = PackedEmbedding
    elif isinstance(layer, SwitchLinear | QuantizedSwitchLinear):
        kind = PackedSwitchLinear
    panels, form = _interleaved(native, layer)
    packed = kind(native, panels, layer.weight.shape[-2], form)
    if "bias" in layer:
        packed.bias = layer.bias.astype(mx.float32)
    return packed
