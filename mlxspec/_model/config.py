"""Facts read from a model's config."""

import sys
from typing import Any

Config = dict[str, Any]
# A config may state its context length under several of these keys. The largest is the extended one.
CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "max_seq_length", "max_sequence_length"),
    *("seq_length", "model_max_length"),
)
HEAD_KEYS = ("num_attention_heads", "num_heads", "n_heads", "n_head")
NO_LIMIT = 2**40  # Tokenizers write a number past this for a length that is not known.


def text_config(config: Config) -> Config:
    """The language model's settings, which multimodal checkpoints keep a level down."""
    inner = config.get("text_config") or {}
    return {**config, **(inner if isinstance(inner, dict) else vars(inner))}


def flat_config(config: Config) -> Config:
    """A draft head's settings. The `speculators` library and DFlash nest part of them."""
    return {**config, **(config.get("transformer_layer_config") or {}), **(config.get("dflash_config") or {})}


def attention_heads(config: Config) -> int | None:
    text = text_config(config)
    return next((text[key] for key in HEAD_KEYS if isinstance(text.get(key), int)), None)


def context_length(config: Config) -> int:
    # Other multimodal families call their `text_config` by these names.
    text = text_config(config) | (config.get("llm_config") or {}) | (config.get("language_config") or {})
    stated = [text[key] for key in CONTEXT_KEYS if isinstance(text.get(key), int | float)]
    lengths = [int(length) for length in stated if 0 < length < NO_LIMIT]
    if not lengths:
        return sys.maxsize
    # Publishers tell users to add a scaling to the config without raising the stated length. Gemma 3 has raised it.
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if isinstance(rope, dict) and not str(text.get("model_type")).startswith("gemma3"):
        rope = rope.get("full_attention") or rope  # Some configs have settings for each type of layer.
        if rope.get("rope_type", rope.get("type")) in ("yarn", "dynamic", "linear"):
            trained = rope.get("original_max_position_embeddings") or lengths[0]
            lengths.append(int((rope.get("factor") or 1) * trained))
    return max(lengths)
