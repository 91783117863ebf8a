"""Pieces that the separately published heads share: their config, layers and reduced vocabularies."""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import llama
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.rope_utils import initialize_rope

from ..._errors import WrongTargetError
from ..._model.config import Config, flat_config
from . import window
from .head import OTHER_MODEL, HeadCheckpoint, Tensors, misfit, wrong_target


@dataclass(frozen=True)
class TargetShape:
    width: int
    depth: int
    vocab_size: int


def layer_args(config: Config) -> llama.ModelArgs:
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    theta = config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta", 10000)
    defaults = {"model_type": "llama", "rms_norm_eps": 1e-6, "num_hidden_layers": 1}
    return llama.ModelArgs.from_dict(defaults | config | {"rope_theta": theta, "rope_scaling": rope})


def layer_windows(config: Config, args: llama.ModelArgs) -> list[int | None]:
    kinds = args.layer_types or ["full_attention"] * args.num_hidden_layers
    slides = [kind == "sliding_attention" for kind in kinds]
    others = window.choose(config, None if any(slides) else window.stated_length(config))
    return [args.sliding_window if slides[index] else others for index in range(args.num_hidden_layers)]


def checked_taps(taps: list[int], target: TargetShape, where: str) -> list[int]:
    if not all(isinstance(tap, int) and 0 <= tap <= target.depth for tap in taps):
        raise WrongTargetError(
            f"The draft head in {where} reads layers {taps}, and the target has {target.depth}. {OTHER_MODEL}"
        )
    return taps


class Attention(nn.Module):
    """Llama's attention, or with `qk_norm` Qwen3's, on an input of any width."""

    def __init__(self, args: llama.ModelArgs, inputs: int, qk_norm: bool, qkv_bias: bool = False) -> None:
        super().__init__()
        self.width = args.head_dim or args.hidden_size // args.num_attention_heads
        self.n_heads = args.num_attention_heads
        self.scale = self.width**-0.5
        queries = self.n_heads * self.width
        keys = (args.num_key_value_heads or 0) * self.width
        self.q_proj = nn.Linear(inputs, queries, bias=qkv_bias or args.attention_bias)
        self.k_proj = nn.Linear(inputs, keys, bias=qkv_bias or args.attention_bias)
        self.v_proj = nn.Linear(inputs, keys, bias=qkv_bias or args.attention_bias)
        self.o_proj = nn.Linear(queries, args.hidden_size, bias=args.attention_bias)
        self.q_norm = nn.RMSNorm(self.width, args.rms_norm_eps) if qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(self.width, args.rms_norm_eps) if qk_norm else nn.Identity()
        self.rope = initialize_rope(self.width, args.rope_theta, False, args.rope_scaling, args.max_position_embeddings)

    def _heads(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (-1, self.width))

    def remember(self, x: mx.array, cache: Any) -> Any:
        """Append x's keys and values to the cache, and return all that it shows."""
        keys = self.rope(self.k_norm(self._heads(self.k_proj(x))).swapaxes(1, 2), offset=cache.offset)
        return cache.update_and_fetch(keys, self._heads(self.v_proj(x)).swapaxes(1, 2))

    def __call__(self, x: mx.array, mask: Any, cache: Any) -> mx.array:
        queries = self.rope(self.q_norm(self._heads(self.q_proj(x))).swapaxes(1, 2), offset=cache.offset)
        keys, values = self.remember(x, cache)
        out = scaled_dot_product_attention(queries, keys, values, cache=cache, scale=self.scale, mask=mask)
        return self.o_proj(out.swapaxes(1, 2).flatten(-2))


class Layer(nn.Module):
    has_llama_form = True  # A back end may then run it as one of Llama's blocks.

    def __init__(self, args: llama.ModelArgs, attention: Attention, window_size: int | None) -> None:
        super().__init__()
        self.window = window_size
        self.input_layernorm: nn.Module = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.mlp = llama.MLP(args)

    def __call__(self, x: mx.array, mask: Any, cache: Any, normed: mx.array | None = None) -> mx.array:
        """`normed` is the input of its attention, if that is not its own norm of `x`."""
        x = x + self.self_attn(self.input_layernorm(x) if normed is None else normed, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class VocabMap(nn.Module):
    """Puts logits over a reduced vocabulary in their places in the whole one. The rest get probability zero."""

    def __init__(self, ids: mx.array, size: int) -> None:
        super().__init__()
        self._ids = ids
        self.size = size

    def __call__(self, logits: mx.array) -> mx.array:
        whole = mx.full((logits.shape[0], self.size), -math.inf, logits.dtype)
        return mx.put_along_axis(whole, self._ids[None], logits, axis=-1)


def draft_vocabulary(
    tensors: Tensors, name: str, rows: int, vocab_size: int, stored: HeadCheckpoint
) -> mx.array | None:
    """The target's id for each of the `rows` of a head's output matrix, or None if they are the same.

    The map `name` is taken out of `tensors`. `d2t` holds offsets, and any other holds ids.
    """
    tensors.pop("t2d", None)  # Only training reads it.
    if name not in tensors:
        if rows < flat_config(stored.config).get("vocab_size", rows):
            raise misfit(stored.where, name, "is missing")
        return None
    ids = np.array(tensors.pop(name).astype(mx.int64, stream=mx.cpu))
    if ids.shape != (rows,):
        raise misfit(stored.where, name, f"has shape {ids.shape}, and {(rows,)} is needed")
    if name == "d2t":
        ids += np.arange(rows)
    if not 0 <= ids.min() <= ids.max() < vocab_size:
        raise wrong_target(stored.where, name, f"names tokens outside the target's {vocab_size}")
    return mx.array(ids.astype(np.int32))


def reduced_vocabulary(
    tensors: Tensors, name: str, rows: int, target: TargetShape, stored: HeadCheckpoint
) -> nn.Module:
    """The same map, as a layer that spreads the head's logits over the target's vocabulary."""
    ids = draft_vocabulary(tensors, name, rows, target.vocab_size, stored)
    return nn.Identity() if ids is None else VocabMap(ids, target.vocab_size)
