"""Loading a target in shards, when `mlx.launch` has started several processes."""

import os
from typing import Any

import mlx.core as mx

from ..._checkpoint import language_model
from ..._errors import MlxspecError, brief, silenced
from ..._model.model import FINAL
from ..._resolve import catalogue, hub
from ..core import EngineCore
from ..load import load_core

LAUNCHED = ("MLX_RANK", "OMPI_COMM_WORLD_RANK")  # the launcher sets one of these


def group() -> mx.distributed.Group | None:
    found = mx.distributed.init() if any(name in os.environ for name in LAUNCHED) else None
    return found if found and found.size() > 1 else None


def load_shard(settings: dict[str, Any], ranks: mx.distributed.Group) -> EngineCore:
    """`settings` are `load`'s keywords. Only the first rank gets a drafter."""
    name = catalogue.published(settings["model"])  # Every rank must have the same weights, whatever is on its disk.
    trusted = settings["trust_remote_code"]
    target = language_model.open_folder(hub.fetch(name, with_code=trusted), name, trusted)
    network, target.ranks = target.network, ranks
    if settings["adapter_path"]:
        raise MlxspecError("An adapter cannot be sharded. Merge it into the model first, with mlx_lm.fuse.")
    if not hasattr(network, "shard"):
        raise MlxspecError(f"mlx-lm cannot shard {target.config['model_type']} models. Run it without mlx.launch.")
    outputs = [(module, module.lm_head) for module in network.modules() if "lm_head" in module]
    try:
        network.shard(ranks)
    except (ValueError, AssertionError) as error:
        raise MlxspecError(f"{name} does not split {ranks.size()} ways: {brief(error)}. Use fewer ranks.") from error
    for owner, whole in outputs:  # a head drafts on one rank, and needs all of the output matrix
        if owner.lm_head is not whole:
            owner.lm_head, owner.sharding_group = whole, None

    settings = settings | {"model": target}
    if ranks.rank() == 0:
        core = load_core(**settings)
        if any(method.name == "assistant" for method in core.methods):
            raise MlxspecError("An assistant reads the target's cache, which is sharded. Use another drafter.")
    else:
        alone: dict[str, Any] = {"method": "none", "draft_model": None, "draft_vocab": None}
        with silenced():
            core = load_core(**settings | alone)
    core.target.tap(FINAL)
    return core
