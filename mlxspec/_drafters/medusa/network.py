"""Medusa: independent small heads on the target's last hidden state. Head k predicts the token k + 2 ahead."""

import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..heads.head import HeadCheckpoint, Tensors, fill
from ..heads.layers import TargetShape, reduced_vocabulary

PREFIX = re.compile(r"^(medusa_heads?\.)")


class _ResidualStack(nn.Module):
    def __init__(self, width: int, depth: int, bias: bool) -> None:
        super().__init__()
        self.layers = [nn.Linear(width, width, bias=bias) for _ in range(depth)]

    def __call__(self, x: mx.array) -> mx.array:
        for layer in self.layers:
            x = x + nn.silu(layer(x))
        return x


class MedusaHead(nn.Module):
    """Its tensors have vLLM's names."""

    def __init__(self, width: int, count: int, depth: int, bias: bool, rows: int, shared: bool = False) -> None:
        super().__init__()
        self.blocks = [_ResidualStack(width, depth, bias) for _ in range(count)]
        self.lm_heads = [nn.Linear(width, rows, bias=False) for _ in range(1 if shared else count)]
        self.spread: nn.Module = nn.Identity()

    def __call__(self, hidden: mx.array, index: int) -> mx.array:
        return self.spread(self.lm_heads[index % len(self.lm_heads)](self.blocks[index](hidden)))


def _vllm_name(name: str) -> str:
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", PREFIX.sub("", name))
    return re.sub(r"^(\d+)\.\d+\.", r"lm_heads.\1.", name).replace("lm_head.", "lm_heads.0.")


def sizes(stored: HeadCheckpoint) -> dict[str, int]:
    """The first releases' configs give none, so they are read from an output matrix."""
    for name, x in stored.tensors.items():
        if _vllm_name(name) == "lm_heads.0.weight" and x.ndim == 2:
            return {"vocab_size": x.shape[0], "hidden_size": x.shape[1]}
    return {}


def build(stored: HeadCheckpoint, target: TargetShape) -> MedusaHead:
    config = stored.config
    # A release that includes its base model marks the heads with a prefix.
    names = [name for name in stored.tensors if PREFIX.match(name)] or list(stored.tensors)
    file_names = {_vllm_name(name): name for name in names}
    tensors: Tensors = {ours: stored.tensors[theirs] for ours, theirs in file_names.items()}
    if "token_map" in stored.tensors:
        tensors["token_map"] = stored.tensors["token_map"]
    # Published configs understate the number of heads, so the tensors are counted.
    count = 1 + max((int(name.split(".")[1]) for name in tensors if name.startswith("blocks.")), default=0)
    vocab_size = config.get("vocab_size", target.vocab_size)
    rows = config.get("truncated_vocab_size") or vocab_size
    if rows == vocab_size:
        tensors.pop("token_map", None)
    ids = tensors.get("token_map")
    spread = reduced_vocabulary(tensors, "token_map", rows, target, stored)
    if ids is not None:
        for name, x in tensors.items():
            if name.startswith("lm_heads.") and x.shape[0] == vocab_size:
                tensors[name] = x[mx.array(np.array(ids))]
    depth = config["medusa_num_layers"] if "medusa_num_layers" in config else config.get("num_hidden_layers", 1)
    bias = any(name.endswith(".bias") for name in tensors)
    head = MedusaHead(target.width, count, depth, bias, rows, config.get("original_lm_head", False))
    head.spread = spread
    fill(head, tensors, stored.where, lambda name: file_names.get(name, name))
    return head
