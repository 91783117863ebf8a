"""The decoder layers of a block head. The block's rows attend to the context's rows and to one another."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import swiglu
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.rope_utils import initialize_rope

from ..._model.context import current_parts
from ..._model.kv import PlainCache, WindowCache
from .config import FULL, BlockConfig

ContextCache = PlainCache | WindowCache


class BlockAttention(nn.Module):
    """Qwen3's attention, with the variations of Qwen3.5 (an output gate), Gemma 4 and NVIDIA's heads (sinks)."""

    def __init__(self, config: BlockConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_size
        bias = config.attention_bias
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads or heads
        self.head_dim = config.head_dim or width // heads
        keys_are_values = False
        if config.gemma_layers and config.layer_type(index) == FULL:
            self.head_dim = config.global_head_dim or self.head_dim
            keys_are_values = config.attention_k_eq_v
            if keys_are_values:
                kv_heads = config.num_global_key_value_heads or kv_heads
        self.scale = 1.0 if config.gemma_layers else self.head_dim**-0.5
        self.value_norm_eps = config.rms_norm_eps if config.gemma_layers else None
        self.gated = config.enable_qwen35_gated_q_proj

        self.q_proj = nn.Linear(width, heads * self.head_dim * (2 if self.gated else 1), bias=bias)
        self.k_proj = nn.Linear(width, kv_heads * self.head_dim, bias=bias)
        if not keys_are_values:
            self.v_proj = nn.Linear(width, kv_heads * self.head_dim, bias=bias)
        self.o_proj = nn.Linear(heads * self.head_dim, width, bias=bias)
        self.q_norm = nn.RMSNorm(self.head_dim, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(self.head_dim, config.rms_norm_eps)
        if config.attention_sink_bias:
            self.attention_sink_bias = mx.zeros(heads)

        rope = config.rope(index)
        rotated = self.head_dim
        if config.qwen3_5_layers:
            rotated = int(rotated * rope.get("partial_rotary_factor", 1.0))
        interleaved = not config.rope_is_neox_style
        self.rope = initialize_rope(rotated, rope["rope_theta"], interleaved, rope, config.max_position_embeddings)

    def keys_and_values(self, x: mx.array, position: int) -> tuple[mx.array, mx.array]:
        """[1, rows, width] to two of [1, KV heads, rows, head size]."""
        keys = mx.unflatten(self.k_proj(x), -1, (-1, self.head_dim))
        values = mx.unflatten(self.v_proj(x), -1, (-1, self.head_dim)) if "v_proj" in self else keys
        if self.value_norm_eps:
            values = mx.fast.rms_norm(values, None, self.value_norm_eps)
        return self.rope(self.k_norm(keys).swapaxes(1, 2), offset=position), values.swapaxes(1, 2)

    def __call__(self, x: mx.array, mask: Any, cache: ContextCache) -> mx.array:
        queries = mx.unflatten(self.q_proj(x), -1, (-1, self.head_dim * (2 if self.gated else 1)))
        if self.gated:
            queries, gate = mx.split(queries, 2, axis=-1)
        queries = self.rope(self.q_norm(queries).swapaxes(1, 2), offset=cache.offset)
        keys, values = cache.update_and_fetch(*self.keys_and_values(x, cache.offset))
        cache.trim(x.shape[1])  # The block only borrows the cache's spare room.
        sinks = self.get("attention_sink_bias")
        out = scaled_dot_product_attention(queries, keys, values, None, self.scale, mask, sinks).swapaxes(1, 2)
        if self.gated:
            out = out * mx.sigmoid(gate)
        return self.o_proj(out.flatten(-2))


class DynamicConvolution(nn.Module):
    """DFlash 2's pair of short causal convolutions over the block's rows: one before a sublayer, and one after.

    Each row's kernel is `base_kernel` plus a correction for each group of channels, which both convolutions
    compute from that row of the sublayer's input.
    """

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.taps = config.conv_kernel_size
        self.groups = config.hidden_size // config.conv_group_size
        self.base_kernel = mx.zeros((2, self.taps, config.hidden_size))
        self.kernel_projection = nn.Linear(config.hidden_size, 2 * self.taps * self.groups, bias=False)

    def __call__(self, sublayer: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        corrections = self.kernel_projection(x).reshape(-1, 2, self.taps, self.groups, 1)
        kernels = corrections + self.base_kernel.reshape(2, self.taps, self.groups, -1)
        before, after = mx.split(kernels.flatten(-2), 2, axis=1)  # Each is [rows, 1, taps, width].
        return self._convolve(sublayer(self._convolve(x, before)), after)

    def _convolve(self, x: mx.array, kernel: mx.array) -> mx.array:
        """Tap t multiplies the row that is t earlier. Rows before the block count as zero."""
        # A shared pass lays several blocks end to end, and training stacks them.
        blocks = x.reshape(max(len(x), len(current_parts())), -1, x.shape[-1])
        kernel = kernel.reshape(*x.shape[:-1], self.taps, -1)
        rows = blocks.shape[1]
        reach = self.taps - 1
        padded = mx.pad(blocks, [(0, 0), (reach, 0), (0, 0)])
        result = x * kernel[:, :, 0]
        for tap in range(1, self.taps):
            earlier = padded[:, reach - tap : reach - tap + rows].reshape(x.shape)
            result = result + earlier * kernel[:, :, tap]
        return result


class MLP(nn.Module):
    """SwiGLU, or in Gemma's layers GeGLU."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.uses_gelu = config.gemma_layers or config.hidden_act != "silu"
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)

    def __call__(self, x: mx.array) -> mx.array:
        gate = self.gate_proj(x)
        up = self.up_proj(x)
        return self.down_proj(nn.gelu_approx(gate) * up if self.uses_gelu else swiglu(gate, up))


class QwenLayer(nn.Module):
    def __init__(self, config: BlockConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = BlockAttention(config, index)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)
        if config.kind == "dflash2":
            self.attention_conv = DynamicConvolution(config)
            self.mlp_conv = DynamicConvolution(config)

    def attend(self, x: mx.array, mask: Any, cache: ContextCache) -> mx.array:
        if "attention_conv" in self:
            return self.attention_conv(lambda rows: self.self_attn(rows, mask, cache), x)
        return self.self_attn(x, mask, cache)

    def feed_forward(self, x: mx.array) -> mx.array:
        return self.mlp_conv(self.mlp, x) if "mlp_conv" in self else self.mlp(x)

    def __call__(self, x: mx.array, mask: Any, cache: ContextCache) -> mx.array:
        x = x + self.attend(self.input_layernorm(x), mask, cache)
        return x + self.feed_forward(self.post_attention_layernorm(x))


class GemmaLayer(QwenLayer):
    """It norms each sublayer's output as well as its input, and scales the result."""

    def __init__(self, config: BlockConfig, index: int) -> None:
        super().__init__(config, index)
        self.pre_feedforward_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layer_scalar = mx.ones(1)

    def __call__(self, x: mx.array, mask: Any, cache: ContextCache) -> mx.array:
        x = x + self.post_attention_layernorm(self.attend(self.input_layernorm(x), mask, cache))
        x = x + self.post_feedforward_layernorm(self.feed_forward(self.pre_feedforward_layernorm(x)))
        return x * self.layer_scalar
