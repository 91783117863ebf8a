"""What a file in this folder declares so that its kind of head can be loaded and converted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._checkpoint.language_model import LanguageModel
from ..._decode.draft import DrafterSpec
from ..._model.config import flat_config, text_config
from ..._model.model import Model
from ..vocabulary import Scorer
from .head import HeadCheckpoint
from .layers import TargetShape


@dataclass(frozen=True)
class HeadFormat:
    name: str  # `kinds.kind_of` gives this for its checkpoints.
    build: Callable[[HeadCheckpoint, LanguageModel | None], Any]  # It checks the network. `convert` has no target.
    method: Callable[[Any, Model, Scorer], DrafterSpec]
    shares_output: Callable[[Any], bool] = lambda head: "lm_head" not in head
    overflows_float16: bool = False  # Beside a float16 target, such a head computes in bfloat16.


def target_shape(stored: HeadCheckpoint, target: LanguageModel | None) -> TargetShape:
    """Without a target, this is a shape that the head says it fits."""
    if target is not None:
        text = text_config(target.config)
        width = text.get("hidden_size") or text["n_embd"]
        return TargetShape(width, len(target.network.layers), text["vocab_size"])
    own = flat_config(stored.config)
    width = own.get("target_hidden_size") or own["hidden_size"]
    return TargetShape(width, own.get("num_target_layers", 10_000), own["vocab_size"])
