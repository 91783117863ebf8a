"""Finds what a conversion leaves out of its source, so that the user is told."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from ..._checkpoint import files, layout
from ..._checkpoint.language_model import NUMBERED_LAYER, LanguageModel, head_tensors
from ..._drafters.heads.head import Tensors, parameters
from .tensors import total_bytes

WRAPPERS = re.compile(r"((model|language_model|transformer|thinker)\.)*")
MAX_LISTED = 8


def _part(name: str) -> str:
    """Returns the part of the model that a tensor is in, such as `visual` or `layers`."""
    return WRAPPERS.sub("", name, count=1).split(".")[0]


def _is_ignored(model: LanguageModel, source: Tensors, part: Tensors) -> bool:
    """mlx-lm renames some parts and drops others. It drops this one if its result is the same without it."""
    rest = {name: tensor for name, tensor in source.items() if name not in part}
    sanitize = getattr(model.network, "sanitize", dict)
    try:
        return sanitize(rest).keys() == sanitize(dict(source)).keys()
    except KeyError:
        return False


def tensors(model: LanguageModel, shards: list[Path], kept: Collection[str]) -> list[str]:
    """Describes each part of the source's weights that is neither in the network nor `kept` in a side file."""
    source = {name: tensor for shard in shards for name, tensor in files.read_tensors(shard).items()}
    is_head = head_tensors(model.config)
    # A tied LM head is a copy of the embedding, so nothing is lost with it.
    loaded = {word for name in parameters(model.network) for word in name.split(".")} | {"lm_head"}
    heads: dict[str, Tensors] = defaultdict(dict)
    others: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in source.items():
        if name in kept:
            continue
        if is_head(name):
            layer = NUMBERED_LAYER.match(name)
            heads[f"layers.{layer[1]}" if layer else _part(name)][name] = tensor
        elif _part(name) not in loaded:
            others[_part(name)][name] = tensor
    dropped = heads | {label: part for label, part in others.items() if _is_ignored(model, source, part)}
    return [f"{label} ({total_bytes(part) / 1e6:,.1f} MB)" for label, part in dropped.items()]


def other_files(names: Iterable[str], used: Collection[str]) -> list[str]:
    """Returns the source's files that are neither converted nor copied. A folder stands for all that is in it."""
    accounted_for = {name.partition("/")[0] for name in (*used, layout.INDEX)}
    entries = {name.partition("/")[0] for name in names if not name.startswith(".")}
    return sorted(entries - accounted_for)


def listed(items: list[str]) -> str:
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more
