"""Tiny targets with a drafter of every kind, and a tuner for each."""

import json

from mlxspec._config import LoadConfig
from mlxspec._drafters.loading import open_drafter
from mlxspec._engine.opening import open_core
from mlxspec._resolve.route import resolve
from mlxspec._tools.train.tuner import Tuner

from .tiny import block_heads, heads
from .tiny.configs import ASSISTANTS

OWN_HEADS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe", "mimo", "deepseek_v3"]
DRAFT_MODELS = ["llama", "llama_tied", "llama_sliding", "gpt2", "gpt_oss", "gemma4", "qwen3_5", "mamba"]
EVERY_DRAFTER = [
    *OWN_HEADS,
    *heads.HEADS,
    "eagle3_sliding",
    *block_heads.NAMES,
    *ASSISTANTS,
    *(f"{name} model" for name in DRAFT_MODELS),
]


def write_pair(name, checkpoint, folder):
    """Returns the keywords of `load` for a target and this drafter. It runs at 4 bits if it is a published head."""
    if name in OWN_HEADS:
        return {"model": checkpoint(name), "draft_model": checkpoint(name), "method": "mtp"}
    if name in ASSISTANTS:
        return {"model": checkpoint(ASSISTANTS[name]), "draft_model": checkpoint(name, dtype="bfloat16")}
    if name.endswith(" model"):
        return {"model": checkpoint("qwen3"), "draft_model": checkpoint(name.removesuffix(" model"), bits=4)}
    if name in block_heads.NAMES:
        return {
            "model": checkpoint(block_heads.target(name)),
            "draft_model": block_heads.write(name, folder),
            "head_bits": 4,
        }
    heads.write("eagle3_1_speculators" if name == "eagle3_sliding" else name, folder)
    if name == "eagle3_sliding":
        config = heads.config("eagle3_1_speculators")
        config["transformer_layer_config"] |= {"layer_types": ["sliding_attention"], "sliding_window": 5}
        (folder / "config.json").write_text(json.dumps(config))
    return {"model": checkpoint("qwen3", **heads.TARGET), "draft_model": folder, "head_bits": 4}


def core_and_tuner(pair, **keywords):
    """A core that drafts with the pair's drafter, and a tuner beside it."""
    resolved = resolve(LoadConfig().updated(**pair | keywords))
    core = open_core(resolved)
    return core, Tuner(open_drafter(resolved.drafters[0], core.source, resolved.config), core.target)
