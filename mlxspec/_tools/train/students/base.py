"""What the trainer needs of a head."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...._drafters.heads.head import Tensors
from ...._drafters.heads.layers import TargetShape
from ...._model.config import Config
from ...._model.model import FINAL, Model
from ..attention import Unrolled, attend_unrolled
from ..data import Batch

HEAD_DIM = 64
DEPTH = 3
DEPTH_WEIGHTS = (1.0, 0.6, 0.4)


class Student(ABC):
    """A head's network, run on whole answers at once. It is either new, or was loaded from a checkpoint."""

    autoregressive = True  # Each further draft token costs another forward pass.
    attend: Callable[..., mx.array] = staticmethod(attend_unrolled)
    # These attention heads are taught to copy, and `attention` has their weights from the last call of `states`.
    copying_heads: slice | None = None
    attention: mx.array

    def __init__(self, network: nn.Module, target: Model) -> None:
        self.network = network
        self.target = target
        self.config: Config = {}  # Only a new head has one here.
        # Whether its states are meant to equal the target's. A published head only has to give the same logits.
        self.imitates_states = False

    @classmethod
    @abstractmethod
    def new(cls, target: Model, shape: TargetShape) -> Self:
        """Returns a head that has learned nothing. It reads the target's output matrix until it is exported."""

    @abstractmethod
    def initialize(self, batches: Iterable[Batch], rms: mx.array) -> None:
        """Sets a new head to a least-squares prediction, which gradient descent needs thousands of steps for.

        `rms` is the root mean square of each dimension of the target's final state.
        """

    @abstractmethod
    def states(self, batch: Batch, depth: int, step: int) -> tuple[list[mx.array], np.ndarray]:
        """Drafts from positions of the batch, and returns the states at each depth and those positions.

        Draft token s from position i has state `states[s][example, n]`, where `positions[n]` is i. It stands for
        the target's state at i + s + 1. A head that drafts from only some positions takes others at each `step`.
        """

    @abstractmethod
    def export(self, ids: mx.array) -> tuple[Config, Tensors]:
        """Returns a new head's checkpoint. `ids` are the tokens to keep, if it has an output matrix of its own."""

    @property
    def is_new(self) -> bool:
        return bool(self.config)

    @property
    def taps(self) -> list[int]:
        """The hidden states to collect. The last is always the target's final state."""
        return [FINAL]

    @property
    def depth_weights(self) -> list[float]:
        """The weight in the loss of each draft token that is trained."""
        return list(DEPTH_WEIGHTS)

    def own_output(self, depth: int) -> tuple[nn.Module, mx.array | None] | None:
        """Returns the head's own output matrix, if it has one, and the token of each row, if it is reduced."""
        return None

    def embed(self, tokens: np.ndarray) -> mx.array:
        return mx.stop_gradient(self.target.embedding(mx.array(tokens)).astype(mx.float32))

    def _unroll(
        self, run: Callable[..., Any], features: mx.array, batch: Batch, depth: int, layers: int
    ) -> tuple[list[mx.array], np.ndarray]:
        """`run(embedded, features, caches)` gives a step's states, and the features for the next step."""
        first = batch.first_scored
        rows = batch.rows
        tokens = np.pad(batch.tokens, [(0, 0), (0, depth)])
        caches = [Unrolled(first) for _ in range(layers)]
        if first:  # MLX is lazy, so only the keys and values of these rows are computed.
            run(self.embed(tokens[:, 1 : first + 1]), features[:, :first], caches)
        features = features[:, first:]
        states = []
        for ahead in range(1, depth + 1):
            state, features = run(self.embed(tokens[:, first + ahead : rows + ahead]), features, caches)
            states.append(state)
        if self.copying_heads:
            self.attention = caches[0].attention[:, self.copying_heads]
        return states, np.arange(first, rows)


def layer_config(target: TargetShape, grouped: bool) -> Config:
    """Describes a Llama layer as wide as the target, whatever the target's own layers are."""
    heads = max(1 if grouped else 2, target.width // HEAD_DIM)
    group = next(size for size in (4, 3, 2, 1) if heads % size == 0) if grouped else 1
    return {
        "model_type": "llama",
        "hidden_size": target.width,
        "intermediate_size": math.ceil(target.width * 8 / 3 / 64) * 64,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // group,
        "head_dim": HEAD_DIM,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "vocab_size": target.vocab_size,
    }


def start_as_identity(layer: nn.Module) -> None:
    for matrix in (layer.self_attn.o_proj, layer.mlp.down_proj):
        matrix.weight = mx.zeros_like(matrix.weight)


def assign(layer: nn.Module, name: str, where: Any, values: np.ndarray) -> None:
    """Overwrites part of one of a layer's parameters."""
    whole = np.array(layer[name])
    whole[where] = values
    layer[name] = mx.array(whole)
