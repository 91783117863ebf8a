"""Llama-style decoder blocks, all in one call. Apart, their operations cost a small model more than its weights.

This is the only place where a family's arithmetic is written again, so the probe compares it with mlx-lm's layers.
"""

from functools import cache
from itertools import cycle, pairwise
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama, qwen2, qwen3, smollm3
from mlx_lm.models.rope_utils import Llama3RoPE

from ..._views import origin, wrap
from ..base import FusedHost, FusedPass
from .fast import periods
from .layers import PackedLinear

TRUNKS: dict[type, ModuleType] = {llama.LlamaModel: llama, qwen2.Qwen2Model: qwen2, qwen3.Qwen3Model: qwen3}
# Each of a primitive's outputs lists all the others, so its cost in MLX grows with the square of their number.
CACHES_A_CALL = 16


class _Stacks:
    """Runs any stretch of some blocks on their caches."""

    def __init__(self, native: ModuleType, blocks: list[Any]) -> None:
        self.stack = cache(lambda first, end: native.Stack(blocks[first:end]))
        self.kv_shape = blocks[0].kv_heads, blocks[0].head_width

    def run(self, x: mx.array, first: int, end: int, layout: FusedPass, normed: mx.array | None = None) -> mx.array:
        """`x` holds the sequences' rows end to end."""
        counts = [rows for _, rows, _ in layout.sequences]
        stride = max(1, CACHES_A_CALL // len(counts))
        for start in range(first, end, stride):
            stop = min(start + stride, end)
            caches = layout.caches[start * len(counts) : stop * len(counts)]
            lent = [own.lend(rows, *self.kv_shape) for own, rows in zip(caches, cycle(counts))]
            x, *buffers = self.stack(start, stop)(x, normed, layout.sequences, lent)
            for own, rows, keys, values in zip(caches, cycle(counts), buffers[::2], buffers[1::2]):
                own.take_back(keys, values, rows)
        return x


class _FusedTrunk:
    """Answers a trunk's calls in the passes whose caches are all unquantized."""

    def __init__(self, stacks: _Stacks, trunk: nn.Module, host: FusedHost) -> None:
        self.stacks = stacks
        self.trunk = trunk
        self.host = host
        self.depth = len(trunk.layers)

    def __call__(self, unfused: Any, ids: mx.array, cache: Any = None, *rest: Any, **named: Any) -> mx.array:
        only_ids = all(value is None for value in (*rest, *named.values()))  # Input embeddings would come here.
        layout = self.host.fused_pass(cache, ids.shape[1]) if only_ids and ids.shape[0] == 1 else None
        if layout is None:
            return unfused(ids, cache, *rest, **named)
        tapped = self.host.tapped
        x = self.trunk.embed_tokens(ids)
        for first, end in pairwise(sorted({0, self.depth, *(tap for tap in tapped if tap > 0)})):
            if first in tapped:
                self.host.report(first, x)
            x = self.stacks.run(x, first, end, layout)
        if self.depth in tapped:
            self.host.report(self.depth, x)
        return self.trunk.norm(x)


class _FusedLayer:
    """Answers the calls of one layer of a draft head. The head may give it the input of its attention."""

    def __init__(self, stacks: _Stacks, layer: nn.Module, host: FusedHost, has_norm: bool) -> None:
        self.stacks = stacks
        self.layer = layer
        self.host = host
        self.has_norm = has_norm

    def __call__(self, unfused: Any, x: mx.array, mask: Any, cache: Any, *given: mx.array) -> mx.array:
        layout = self.host.fused_pass([cache], x.shape[1]) if x.shape[0] == 1 else None
        if layout is None:
            return unfused(x, mask, cache, *given)
        if self.has_norm:
            return self.stacks.run(x, 0, 1, layout)
        return self.stacks.run(x, 0, 1, layout, given[0] if given else self.layer.input_layernorm(x))


def _is_of(family: ModuleType, layer: nn.Module) -> bool:
    if origin(layer) is not family.TransformerBlock:
        return False
    return origin(layer.self_attn) is family.Attention and origin(layer.mlp) is family.MLP


def _rope(rope: nn.Module) -> tuple[mx.array, bool, float] | None:
    """Its periods, whether its pairs are adjacent, and its scale. None stands for a kind that the kernels lack."""
    if origin(rope) is nn.RoPE:
        return periods(rope.dims, float(rope.base)), bool(rope.traditional), rope.scale
    if origin(rope) is Llama3RoPE:
        return rope._freqs, bool(rope.traditional), 1
    return (mx.zeros(0), False, 1) if origin(rope) is smollm3.NoPE else None


def _block(native: ModuleType, layer: nn.Module, window: int | None, has_norm: bool = True) -> Any:
    """The kernels' description of a tuned layer in Llama's form, or None if they lack one of its parts."""
    attention = layer.self_attn
    mlp = layer.mlp
    matrices = [attention[f"{name}_proj"] for name in "qkvo"] + [mlp[f"{name}_proj"] for name in ("gate", "up", "down")]
    rope = _rope(attention.rope)
    if rope is None or not all(isinstance(matrix, PackedLinear) for matrix in matrices):
        return None
    width = attention.q_proj.height // attention.n_heads
    if width % native.LANES:
        return None
    first_norm = layer.input_layernorm if has_norm else None
    norms = [first_norm, layer.post_attention_layernorm, attention.get("q_norm"), attention.get("k_norm")]
    scales = [(norm.weight, norm.eps) if isinstance(norm, nn.RMSNorm) else None for norm in norms]
    weights = [(matrix.layout, matrix.panels, matrix.get("bias")) for matrix in matrices]
    return native.Block(weights, scales, rope, width, attention.scale, window or 0)


def install(native: ModuleType, network: nn.Module, host: FusedHost) -> bool:
    """Fuse a view's trunk, if it is an embedding, blocks of a known form, and a norm. Returns whether it is."""
    trunk = next((module for module in network.modules() if origin(module) in TRUNKS), None)
    if trunk is None or getattr(trunk, "pipeline_size", 1) > 1:
        return False
    if not all(_is_of(TRUNKS[origin(trunk)], layer) for layer in trunk.layers):
        return False
    windows = [trunk.sliding_window if getattr(layer, "use_sliding", False) else None for layer in trunk.layers]
    blocks = [_block(native, layer, window) for layer, window in zip(trunk.layers, windows, strict=True)]
    if not all(blocks):
        return False
    wrap(trunk, _FusedTrunk(_Stacks(native, blocks), trunk, host))
    return True


def install_in_head(native: ModuleType, head: nn.Module, host: FusedHost) -> bool:
    """Fuse a head's layers, if each is Llama's own or says that it has Llama's form. Returns whether they are."""
    layers = head.get("layers", [])
    if not layers or not all(_is_of(llama, layer) or getattr(layer, "has_llama_form", False) for layer in layers):
        return False
    has_norm = _is_of(llama, layers[0])
    blocks = [_block(native, layer, getattr(layer, "window", None), has_norm) for layer in layers]
    if not all(blocks):
        return False
    for layer, block in zip(layers, blocks, strict=True):
        wrap(layer, _FusedLayer(_Stacks(native, [block]), layer, host, has_norm))
    return True
