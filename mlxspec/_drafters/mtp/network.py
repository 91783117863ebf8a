"""Multi-token-prediction heads: one network, and how each family wires and names it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import deepseek_v3, glm4_moe, glm4_moe_lite, llama, mimo, qwen3_5, qwen3_next
from mlx_lm.models.base import create_attention_mask

from ..._model.batch import Each
from ..._model.config import Config, text_config


@dataclass(frozen=True)
class Wiring:
    """The choices on which families, or implementations of one family, differ."""

    hidden_first: bool = False  # The hidden state comes before the embedding in fc's input.
    reads_normed: bool = True  # The head takes the target's hidden state after the final norm, not before it.
    feeds_normed: bool = True  # When it drafts deeper, it takes its own hidden state after its norm.
    blanks_first: bool = False  # The embedding at position 0 is zeroed.


@dataclass(frozen=True)
class MTPFamily:
    layer: Callable[[Config], nn.Module]
    names: dict[str, str] = field(default_factory=dict)  # This maps our names to the original's, where they differ.
    norms_less_one: bool = False  # The original stores each norm weight w as w - 1.
    array_mask: bool = False  # The layer needs its attention mask as an array.
    wiring: Wiring = Wiring()
    other_wiring: Wiring | None = None  # Another widely used implementation wires the head this way.


def _qwen3_5_layer(config: Config) -> nn.Module:
    args = qwen3_5.TextModelArgs.from_dict(text_config(config))
    return qwen3_5.DecoderLayer(args, args.full_attention_interval - 1)


def _qwen3_next_layer(config: Config) -> nn.Module:
    args = qwen3_next.ModelArgs.from_dict(config | {"mlp_only_layers": [], "decoder_sparse_step": 1})
    return qwen3_next.Qwen3NextDecoderLayer(args, args.full_attention_interval - 1)


def _extra_layer_family(args: Any, layer: Any) -> MTPFamily:
    """DeepSeek and GLM store the head as one more layer of the target."""
    return MTPFamily(
        lambda config: layer(args.from_dict(config), config["num_hidden_layers"]),
        names={
            "fc": "eh_proj",
            "pre_fc_norm_embedding": "enorm",
            "pre_fc_norm_hidden": "hnorm",
            "norm": "shared_head.norm",
            "layers.0": "",
        },
        other_wiring=Wiring(feeds_normed=False, blanks_first=True),
    )


_QWEN = MTPFamily(_qwen3_5_layer, norms_less_one=True)
FAMILIES = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "prism_hadamard_qwen35": _QWEN,
    "qwen3_next": replace(_QWEN, layer=_qwen3_next_layer),
    "deepseek_v3": replace(
        _extra_layer_family(deepseek_v3.ModelArgs, deepseek_v3.DeepseekV3DecoderLayer), array_mask=True
    ),
    "glm4_moe": _extra_layer_family(glm4_moe.ModelArgs, glm4_moe.DecoderLayer),
    "glm4_moe_lite": replace(
        _extra_layer_family(glm4_moe_lite.ModelArgs, glm4_moe_lite.Glm4MoeLiteDecoderLayer), array_mask=True
    ),
    "mimo": MTPFamily(
        lambda config: mimo.TransformerBlock(mimo.ModelArgs.from_dict(config)),
        names={
            "fc": "input_proj",
            "pre_fc_norm_embedding": "token_layernorm",
            "pre_fc_norm_hidden": "hidden_layernorm",
            "norm": "final_layernorm",
            "layers.0": "",
        },
        wiring=Wiring(hidden_first=True, reads_normed=False, blanks_first=True),
        other_wiring=Wiring(hidden_first=True, blanks_first=True),
    ),
}


# `mlxspec train` makes this kind of head. Its config is its own, so it serves a target of any family.
TRAINED_TYPE = "mlxspec_mtp"
TRAINED = MTPFamily(lambda config: llama.TransformerBlock(llama.ModelArgs.from_dict(config)))


class MTPHead(nn.Module):
    """Row i joins the target's state at position i with token i + 1, and predicts token i + 2."""

    def __init__(self, family: MTPFamily, config: Config, window: int | None = None) -> None:
        super().__init__()
        text = text_config(config)
        width = text["hidden_size"]
        eps = text.get("rms_norm_eps", 1e-6)
        self.family = family
        self.pre_fc_norm_embedding = nn.RMSNorm(width, eps)
        self.pre_fc_norm_hidden = nn.RMSNorm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = [family.layer(config)]
        self.layers[0].window = window  # A back end that fuses the layer reads it here.
        self.norm = nn.RMSNorm(width, eps)

    def __call__(self, embedded: mx.array, hidden: mx.array, cache: Any, wiring: Wiring) -> tuple[mx.array, mx.array]:
        """Returns the input to the target's LM head, and the `hidden` for the next draft step."""
        # A sequence's first row is never part of a shared pass.
        if wiring.blanks_first and not isinstance(cache, Each) and cache.offset == 0:
            embedded = mx.where(mx.arange(embedded.shape[1])[:, None] > 0, embedded, 0)
        pair = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        x = self.fc(mx.concatenate(pair[::-1] if wiring.hidden_first else pair, axis=-1))
        layer = self.layers[0]
        x = layer(x, create_attention_mask(x, cache, layer.window, self.family.array_mask), cache)
        normed = self.norm(x)
        return normed, normed if wiring.feeds_normed else x
