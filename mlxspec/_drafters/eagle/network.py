"""EAGLE heads. Each takes (embedded tokens, features, caches), and gives (its state, the next features)."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..._model.config import Config, flat_config
from ..heads.head import HeadCheckpoint, fill
from ..heads.layers import (
    Attention,
    Layer,
    TargetShape,
    checked_taps,
    layer_args,
    layer_windows,
    reduced_vocabulary,
)


def _masks(layers: list[Layer], rows: int, caches: list[Any]) -> list[Any]:
    pairs = zip(layers, caches, strict=True)
    return [cache.make_mask(rows, return_array=False, window_size=layer.window) for layer, cache in pairs]


class EagleHead(nn.Module):
    """EAGLE-1 and EAGLE-2, which share their weights."""

    def __init__(self, config: Config, target: TargetShape, names: set[str]) -> None:
        super().__init__()
        self.args = args = layer_args(config | {"hidden_size": target.width})
        if "embed_tokens.weight" in names:
            self.embed_tokens = nn.Embedding(args.vocab_size, target.width)
        self.fc = nn.Linear(2 * target.width, target.width, bias=config.get("bias", "fc.bias" in names))
        biased = "layers.0.self_attn.q_proj.bias" in names
        windows = layer_windows(config, args)
        self.layers = [Layer(args, Attention(args, target.width, False, biased), window) for window in windows]
        self.layers[0].input_layernorm = nn.Identity()

    def fuse(self, taps: list[mx.array]) -> mx.array:
        return taps[0]

    def __call__(self, embedded: mx.array, features: mx.array, caches: list[Any]) -> tuple[mx.array, mx.array]:
        x = self.fc(mx.concatenate([embedded, features], axis=-1))
        for layer, mask, cache in zip(self.layers, _masks(self.layers, x.shape[1], caches), caches, strict=True):
            x = layer(x, mask, cache)
        return x, x


class Eagle3Head(nn.Module):
    """EAGLE-3. With a `mask_hidden` tensor it is P-EAGLE."""

    def __init__(self, config: Config, target: TargetShape, names: set[str]) -> None:
        super().__init__()
        self.args = args = layer_args(config)
        width = args.hidden_size
        eps = args.rms_norm_eps
        tap_count = len(eagle3_taps(config, target))
        # Where a speculators config leaves it out, vLLM takes it to be true.
        self.normed_residual = config.get("norm_before_residual", "speculators_model_type" in config)
        self.feeds_normed = config.get("norm_output", False)
        if "embed_tokens.weight" in names or width != target.width:
            self.embed_tokens = nn.Embedding(args.vocab_size, width)
        self.input_norm = nn.RMSNorm(tap_count * target.width, eps) if config.get("norm_before_fc") else nn.Identity()
        self.fc_norm = [nn.RMSNorm(target.width, eps) for _ in range(tap_count)] if config.get("fc_norm") else []
        self.fc = nn.Linear(tap_count * target.width, width, bias=False)
        widths = [2 * width] + [width] * (args.num_hidden_layers - 1)
        qk_norm = args.model_type == "qwen3"
        shapes = zip(widths, layer_windows(config, args), strict=True)
        self.layers = [Layer(args, Attention(args, inputs, qk_norm), window) for inputs, window in shapes]
        self.layers[0].hidden_norm = nn.RMSNorm(width, eps)
        self.norm = nn.RMSNorm(width, eps)
        self.lm_head = nn.Linear(width, config.get("draft_vocab_size") or args.vocab_size, bias=False)

    def fuse(self, taps: list[mx.array]) -> mx.array:
        if self.fc_norm:
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        return self.fc(self.input_norm(mx.concatenate(taps, axis=-1)))

    def __call__(self, embedded: mx.array, features: mx.array, caches: list[Any]) -> tuple[mx.array, mx.array]:
        first = self.layers[0]
        masks = _masks(self.layers, features.shape[1], caches)
        normed = first.hidden_norm(features)
        joined = mx.concatenate([first.input_layernorm(embedded), normed], axis=-1)
        x = first(normed if self.normed_residual else features, masks[0], caches[0], joined)
        for layer, mask, cache in zip(self.layers[1:], masks[1:], caches[1:], strict=True):
            x = layer(x, mask, cache)
        state = self.norm(x)
        return state, state if self.feeds_normed else x


def eagle3_taps(config: Config, target: TargetShape) -> list[int]:
    """Returns the target's layers whose inputs the head reads."""
    key = "eagle_aux_hidden_state_layer_ids"
    if config.get(key):
        return list(config[key])
    if outputs := (config.get("eagle_config") or {}).get(key):
        # SpecForge counts layer outputs, unless the last of them would then be past the end.
        shift = 1 if max(outputs) < target.depth else 0
        return [index + shift for index in outputs]
    return [min(2, target.depth), target.depth // 2, max(target.depth - 3, 0)]


def build_eagle(stored: HeadCheckpoint, target: TargetShape) -> EagleHead:
    tensors = {name: x for name, x in stored.tensors.items() if "rotary_emb" not in name}
    head = EagleHead(flat_config(stored.config), target, set(tensors))
    fill(head, tensors, stored.where)
    return head


def build_eagle3(stored: HeadCheckpoint, target: TargetShape, parallel: bool = False) -> Eagle3Head:
    config = flat_config(stored.config)
    first = "midlayer." if any(name.startswith("midlayer.") for name in stored.tensors) else "layers.0."
    tensors = {name.replace(first, "layers.0."): x for name, x in stored.tensors.items() if "rotary_emb" not in name}
    names = set(tensors)
    if parallel:  # P-EAGLE must have an embedding of its own, for its mask token.
        names.add("embed_tokens.weight")
    head = Eagle3Head(config, target, names)
    taps = checked_taps(eagle3_taps(config, target), target, stored.where)
    if parallel:
        head.mask_hidden = mx.zeros((1, 1, len(taps) * target.width))
    head.spread = reduced_vocabulary(tensors, "d2t", head.lm_head.weight.shape[0], target, stored)
    fill(head, tensors, stored.where, lambda name: name.replace("layers.0.", first))
    head._taps = taps
    return head
