"""Which models have an MTP head, and where their files keep it. It imports no network's code."""

import re
from collections.abc import Callable
from pathlib import Path

from ..._checkpoint import files
from ..._model.config import Config, text_config

# In a family's original checkpoint, the head's tensors start with this. {depth} is the target's layer count.
PREFIXES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next", "prism_hadamard_qwen35"), "mtp."),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), "model.layers.{depth}."),
    "mimo": "model.mtp_layers.0.",
}
# Some checkpoints give the head copies of the target's matrices. It shares the target's instead.
COPIES = ("embed_tokens.", "shared_head.head.", "lm_head.")


def declares_head(config: Config) -> bool:
    """Whether the original of this model has an MTP head. A conversion that lost the head keeps the config's keys."""
    text = text_config(config)
    # Qwen3-Next has a head, though its config has no key for one.
    layers = text.get("mtp_num_hidden_layers", text.get("num_nextn_predict_layers", 1))
    is_borrowed = config.get("model_type") == "prism_hadamard_qwen35"  # It can use Qwen3.8's, and never had its own.
    return config.get("model_type") in PREFIXES and bool(layers) and not is_borrowed


def original_prefix(config: Config) -> str:
    return PREFIXES[config["model_type"]].format(depth=text_config(config)["num_hidden_layers"])


def head_prefix(config: Config) -> re.Pattern[str]:
    """Matches the part of a tensor's name that marks it as the head's."""
    return re.compile(rf"(?:[\w.]*\.)?mtp\.|{re.escape(original_prefix(config))}")


def is_head_tensor(config: Config) -> Callable[[str], bool]:
    prefix = head_prefix(config)
    return lambda name: bool((match := prefix.match(name)) and not name.startswith(COPIES, match.end()))


def has_head(folder: Path, config: Config, added: Path) -> bool:
    """Only tensors count, since a config may declare a lost head. `added` is where `add-head` would have put one."""
    if config.get("model_type") not in PREFIXES:
        return False
    if added.exists() or files.side_files(folder):
        return True
    names = (name for shard in files.weight_files(folder) for name in files.header(shard).tensors)
    return any(map(is_head_tensor(config), names))
