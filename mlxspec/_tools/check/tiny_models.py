"""The tiny random models that the check of a machine builds in memory."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from ..._checkpoint.language_model import stock_classes
from ..._drafters.mtp.network import FAMILIES, MTPHead
from ..._model.config import Config
from ..._views import view

VOCAB_SIZE = 256
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# With heads of 128, mlx-lm runs the same Metal kernel for the delta rule as it does for Qwen 27B.
GATED_DELTA = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
CONFIGS: dict[str, Config] = {
    "dense": {"model_type": "llama", **SIZES},
    "sliding-window": {"model_type": "llama", **SIZES, **WINDOWS},
    "hybrid": {"model_type": "qwen3_5", "text_config": {"model_type": "qwen3_5_text", **SIZES, **GATED_DELTA}},
}


def _randomized(network: nn.Module, dtype: mx.Dtype) -> nn.Module:
    """The network with seeded weights at 4 bits."""
    random = np.random.default_rng(0)

    def draw(weight: mx.array) -> mx.array:
        if weight.ndim > 1:
            values = random.normal(size=weight.shape) * 1.5 / weight.shape[1] ** 0.5
        else:
            values = random.uniform(0.5, 1.5, weight.shape)
        return mx.array(values.astype(np.float32)).astype(dtype)

    network.update(tree_map(draw, network.parameters()))
    nn.quantize(network, 64, 4)
    network.eval()
    return network


def network(kind: str, dtype: mx.Dtype) -> nn.Module:
    network_class, args_class = stock_classes(CONFIGS[kind])
    return _randomized(network_class(args_class.from_dict(CONFIGS[kind])), dtype)


def mtp_head(dtype: mx.Dtype) -> MTPHead:
    """A head for the hybrid."""
    return view(_randomized(MTPHead(FAMILIES["qwen3_5"], CONFIGS["hybrid"]), dtype))


def tokenizer() -> Any:
    words = models.WordLevel({f"t{index}": index for index in range(VOCAB_SIZE)}, "t0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
