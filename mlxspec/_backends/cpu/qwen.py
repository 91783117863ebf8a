"""Qwen's linear-attention layer and its sparse block, each in a few primitives.

As mlx-lm writes them, they take about thirty each, which costs a model with small experts a third of its time. Their
arithmetic is written again here, so the probe compares it with mlx-lm's.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3_5, qwen3_moe, qwen3_next
from mlx_lm.models.switch_layers import SwiGLU

from ..._views import modules, origin, wrap
from .layers import PackedLinear, PackedSwitchLinear

SPARSE_BLOCKS = (qwen3_next.Qwen3NextSparseMoeBlock, qwen3_moe.Qwen3MoeSparseMoeBlock)
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
Parents = Sequence[int] | None


class _RecurrentKernel(ABC):
    """A kernel on one layer's weights. It returns its outputs and the new state, or for a tree only the outputs."""

    per_row: tuple[str, ...]

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> list[mx.array]: ...

    def outputs(self, parents: Sequence[int], arguments: dict[str, Any]) -> mx.array:
        return self(**arguments, parents=parents)[0]


class _ShortConvolution(_RecurrentKernel):
    per_row = ("qkv",)

    def __init__(self, native: ModuleType, layer: qwen3_5.GatedDeltaNet) -> None:
        self._kernel = native.short_convolution
        self._weight = mx.contiguous(layer.conv1d.weight.squeeze(-1).T)
        mx.eval(self._weight)

    def __call__(self, qkv: mx.array, state: mx.array | None, parents: Parents = None) -> list[mx.array]:
        if state is None:
            taps, channels = self._weight.shape
            state = mx.zeros((qkv.shape[0], taps - 1, channels))
        return self._kernel(qkv, self._weight, state, parents)


class _NormedDelta(_RecurrentKernel):
    per_row = ("qkv", "z", "a", "b")

    def __init__(self, native: ModuleType, layer: qwen3_5.GatedDeltaNet) -> None:
        self._kernel = native.normed_delta
        self._gates = layer.A_log, layer.dt_bias
        self._norm = layer.norm
        self._key_heads = layer.num_k_heads
        self._state_shape = layer.num_v_heads, layer.head_v_dim, layer.head_k_dim

    def __call__(
        self, qkv: mx.array, z: mx.array, a: mx.array, b: mx.array, state: mx.array | None, parents: Parents = None
    ) -> list[mx.array]:
        if state is None:
            state = mx.zeros((qkv.shape[0], *self._state_shape))
        inputs = [qkv, z, self._norm.weight, a, b, *self._gates, state]
        return self._kernel(inputs, self._key_heads, self._norm.eps, parents)


class _DeltaNet(qwen3_5.GatedDeltaNet):
    """Its projections stay modules, which adapters and shared passes may wrap."""

    def __call__(self, inputs: mx.array, mask: mx.array | None = None, cache: Any = None) -> mx.array:
        if mask is not None:  # Only a padded batch has one, and the engine pads nothing.
            return super().__call__(inputs, mask, cache)
        slots = [None, None] if cache is None else cache
        qkv, slots[0] = self.convolve(self.in_proj_qkv(inputs), slots[0])
        gates = self.in_proj_z(inputs), self.in_proj_a(inputs), self.in_proj_b(inputs)
        mixed, slots[1] = self.recur(qkv, *gates, slots[1])
        if cache is not None:
            cache.advance(inputs.shape[1])
        return self.out_proj(mixed)


def _fuse_delta_net(native: ModuleType, layer: qwen3_5.GatedDeltaNet) -> None:
    if layer.head_k_dim % native.LANES == 0 and layer.head_v_dim % native.LANES == 0:
        layer.convolve = _ShortConvolution(native, layer)
        layer.recur = _NormedDelta(native, layer)
        layer.__class__ = _DeltaNet


def _fuse_sparse_block(native: ModuleType, block: nn.Module) -> None:
    matrices = [block.gate, *(block.switch_mlp[name] for name in PROJECTIONS)]
    if "shared_expert" in block:
        matrices += [block.shared_expert_gate, *(block.shared_expert[name] for name in PROJECTIONS)]
    is_plain = all(isinstance(each, PackedLinear | PackedSwitchLinear) and "bias" not in each for each in matrices)
    if is_plain and origin(block.switch_mlp.activation) is SwiGLU:
        panels = [matrix.panels for matrix in matrices]
        layouts = [matrix.layout for matrix in matrices]
        routing = block.top_k, bool(block.norm_topk_prob)
        wrap(block, lambda _, x: native.mixture(x, panels, layouts, *routing))


def install(native: ModuleType, network: nn.Module) -> None:
    """Fuse those of a loaded view's layers that have exactly the known form."""
    for module in modules(network):
        if getattr(module, "sharding_group", None) is not None:
            continue
        if origin(module) is qwen3_5.GatedDeltaNet:
            _fuse_delta_net(native, module)
        elif origin(module) in SPARSE_BLOCKS:
            _fuse_sparse_block(native, module)
