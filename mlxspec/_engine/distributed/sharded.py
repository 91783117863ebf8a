"""Splitting a target into shards, when `mlx.launch` has started several processes."""

import os

import mlx.core as mx

from ..._checkpoint.language_model import LanguageModel
from ..._errors import MlxspecError, brief

LAUNCHED = ("MLX_RANK", "OMPI_COMM_WORLD_RANK")  # the launcher sets one of these


def group() -> mx.distributed.Group | None:
    found = mx.distributed.init() if any(name in os.environ for name in LAUNCHED) else None
    return found if found and found.size() > 1 else None


def shard(target: LanguageModel, ranks: mx.distributed.Group) -> None:
    """Leaves only this rank's part of the weights in the target's network."""
    network, target.ranks = target.network, ranks
    if not hasattr(network, "shard"):
        raise MlxspecError(f"mlx-lm cannot shard {target.config['model_type']} models. Run it without mlx.launch.")
    outputs = [(module, module.lm_head) for module in network.modules() if "lm_head" in module]
    try:
        network.shard(ranks)
    except (ValueError, AssertionError) as error:
        raise MlxspecError(
            f"{target.name} does not split {ranks.size()} ways: {brief(error)}. Use fewer ranks."
        ) from error
    for owner, whole in outputs:  # a head drafts on one rank, and needs all of the output matrix
        if owner.lm_head is not whole:
            owner.lm_head, owner.sharding_group = whole, None
