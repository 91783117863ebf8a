"""A multi-token-prediction head: the target's own, or one that `mlxspec train` made."""

from functools import partial
from typing import Any

import mlx.core as mx

from ..._checkpoint.language_model import LanguageModel
from ..._decode.draft import DrafterSpec
from ..._model.model import FINAL, Model
from ..heads.autoregressive import AutoregressiveHead, Steps
from ..heads.head import HeadCheckpoint
from ..heads.head_format import HeadFormat, target_shape
from ..vocabulary import Scorer
from . import weights as mtp_weights
from .network import TRAINED_TYPE, MTPHead, Wiring


def build(stored: HeadCheckpoint, target: LanguageModel | None) -> MTPHead:
    if stored.config.get("model_type") == TRAINED_TYPE:
        return mtp_weights.build_trained(stored, target_shape(stored, target).width)
    if target is None:
        target_type = stored.config["model_type"].removesuffix("_mtp")
        return mtp_weights.build(stored, stored.config | {"model_type": target_type})
    return mtp_weights.build(stored, target.config)


def method(head: MTPHead, target: Model, output: Scorer, wiring: Wiring | None = None) -> DrafterSpec:
    wiring = wiring or head.family.wiring
    tap = FINAL if wiring.reads_normed else len(target.network.layers)
    target.tap(tap)
    embed = target.embedding

    def run(tokens: mx.array, hidden: mx.array, caches: list[Any]) -> tuple[mx.array, mx.array]:
        return head(embed(tokens[None]), hidden, caches[0], wiring)

    steps = Steps(lambda hidden: hidden[tap], run, output, 1, bool(target.capabilities.batching), head.writes_in_place)
    return DrafterSpec("mtp", depth=3, start=partial(AutoregressiveHead, steps))


MTP = HeadFormat("mtp", build, method)
