"""A whole Llama-style decoder block as one call. Run one by one, its thirty operations cost a small model more
than its weights do."""

from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import llama, qwen2, qwen3
from mlx_lm.models.rope_utils import Llama3RoPE

from .fast import periods
from .layers import PackedLinear

FORMS = [(family.TransformerBlock, family.Attention, family.MLP) for family in (llama, qwen2, qwen3)]


class Block:
    def __init__(self, run: Any, heads: int, width: int) -> None:
        self.run, self.empty = run, (1, heads, 0, width)

    def __call__(self, x: mx.array, caches: list[Any], counts: list[int]) -> mx.array:
        """`x` holds each sequence's count of rows, end to end. They attend causally, and join its plain cache."""
        parts = []
        for cache, rows in zip(caches, counts, strict=True):
            if cache.keys is None:
                cache.keys = cache.values = mx.zeros(self.empty, cache.dtype or mx.float32)
            capacity = cache.keys.shape[2]
            if cache.offset + rows > capacity:
                capacity = cache.offset + -(-rows // cache.step) * cache.step
            parts.append((cache.keys, cache.values, cache.offset, rows, capacity))
        y, *buffers = self.run(x, parts)
        for index, (cache, rows) in enumerate(zip(caches, counts, strict=True)):
            cache.keys, cache.values = buffers[2 * index : 2 * index + 2]
            cache.offset += rows
        return y


def _origin(module: Any) -> type:
    """The class that a module had before it was part of a view."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("mlxspec."))


def fuse(native: ModuleType, layer: nn.Module) -> Block | None:
    """None unless this tuned layer is exactly of a known form."""
    attention, mlp = layer.get("self_attn"), layer.get("mlp")
    if (_origin(layer), _origin(attention), _origin(mlp)) not in FORMS:
        return None
    matrices = [attention[f"{name}_proj"] for name in "qkvo"] + [mlp[f"{name}_proj"] for name in ("gate", "up", "down")]
    norms = [layer.input_layernorm, layer.post_attention_layernorm]
    norms += [attention[name] for name in ("q_norm", "k_norm") if name in attention]
    rope = attention.rope
    if _origin(rope) not in (nn.RoPE, Llama3RoPE) or not all(isinstance(matrix, PackedLinear) for matrix in matrices):
        return None
    width = attention.q_proj.height // attention.n_heads
    if width % native.LANES:
        return None
    turning = (periods(rope.dims, float(rope.base)), rope.scale) if _origin(rope) is nn.RoPE else (rope._freqs, 1.0)
    run = native.Block(
        [(matrix.layout, matrix.panels, matrix.get("bias")) for matrix in matrices],
        [(norm.weight, norm.eps) for norm in norms],
        turning[0],
        bool(rope.traditional),
        turning[1],
        width,
        attention.scale,
    )
    return Block(run, attention.n_kv_heads, width)
