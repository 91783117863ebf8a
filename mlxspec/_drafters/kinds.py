"""Tells the kinds of draft head from each other, and from language models. It imports no network's code."""

from collections.abc import Collection

from .._model.config import Config
from .block import kinds as block_kinds

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


def kind_of(config: Config, names: Collection[str] = ()) -> str | None:
    """Returns None for a language model. `names` are the tensors', if they are known."""
    model_type = str(config.get("model_type"))
    labels = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    if model_type.endswith("_mtp"):
        return "mtp"
    if model_type in ASSISTANT_TYPES:
        return "assistant"
    if "medusa_num_heads" in config or model_type == "medusa":
        return "medusa"
    if block := block_kinds.kind_of(config, names):
        return block
    if "peagle" in labels:
        return "peagle"
    if "eagle3" in labels or "draft_vocab_size" in config:
        return "eagle3"
    return "eagle" if "fc.weight" in names and "layers.0.self_attn.q_proj.weight" in names else None
