"""What training needs of a drafter."""

import math
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...._drafters.difference import Layers, can_change
from ...._drafters.heads.head import Tensors
from ...._drafters.heads.layers import TargetShape
from ...._model import parts
from ...._model.cache import Cache
from ...._model.config import Config
from ...._model.model import FINAL, Model, Output
from ..answers import Example
from ..attention import Unrolled, attend
from ..data import Batch
from ..ops import ops_for, prepare, product

HEAD_DIM = 64
DEPTH = 3
OUTPUT_BLOCK = 8192  # A whole output matrix of its own is applied this many rows at a time.
DEPTH_WEIGHTS = (1.0, 0.6, 0.4)
# Routers have to agree with their experts or clusters, and the loss says nothing of a confidence.
NOT_TUNED = re.compile(r"(.*\.)?(gate|router(\..*)?|shared_expert_gate|centroids|confidence_head\.proj)")


class Student(ABC):
    """A drafter's network, run on whole answers at once."""

    attend: Callable[..., mx.array] = staticmethod(attend)
    reads_cache = False  # Whether `observed` takes more from the target than its hidden states.
    most_observed = sys.maxsize  # One call of `observed` can cover this many positions.

    def __init__(self, network: nn.Module, target: Model) -> None:
        """`network` must be a view."""
        self.network = network
        self.target = target
        self.ops = ops_for(target.backend)
        self.caches: list[Unrolled] = []  # These are from the last call of `states`, if the head is unrolled.
        self.note_piece: Callable[[mx.array], None] = lambda output: None  # It hears of arrays that are worth a piece.

    def prepare(self) -> None:
        """Gives the network's forward code gradients. It comes before any call of `states`."""
        prepare(self.network, self.ops, self.attend)

    @abstractmethod
    def states(self, batch: Batch, depth: int, step: int) -> tuple[list[mx.array], np.ndarray]:
        """Drafts from positions of the batch, and returns the states at each depth and those positions.

        Draft token s from position i has state `states[s][example, n]`, where `positions[n]` is i. It stands for
        the target's state at i + s + 1. A head that drafts from only some positions takes others at each `step`.
        """

    def logits(self, batch: Batch, rows: mx.array | None, step: int) -> tuple[list[mx.array], np.ndarray]:
        """Returns what `states` does, but as the logits for these `rows` of the output matrix, or for all."""
        states, positions = self.states(batch, len(self.depth_weights), step)
        return [self._output(depth, state, rows) for depth, state in enumerate(states)], positions

    def _output(self, depth: int, states: mx.array, rows: mx.array | None) -> mx.array:
        if (own := self.own_output(depth)) is not None:
            return self._own_logits(own, states, rows)
        if rows is None:
            return self.target.output_matrix(states.astype(self.target.dtype))
        return product(self.ops, parts.output_layer(self.target.network), states, rows)

    def _own_logits(self, matrix: nn.Module, states: mx.array, rows: mx.array | None) -> mx.array:
        if rows is not None:
            return product(self.ops, matrix, states, rows)
        blocks = []
        for start in range(0, len(matrix.weight), OUTPUT_BLOCK):
            own_rows = mx.arange(start, min(start + OUTPUT_BLOCK, len(matrix.weight)))
            blocks.append(product(self.ops, matrix, states, own_rows))
            self.note_piece(blocks[-1])
        return mx.concatenate(blocks, axis=-1)

    def drafts(self, batch: Batch) -> tuple[list[mx.array], np.ndarray]:
        """Returns what `states` does, but as the output matrix's row that the drafter would choose."""
        logits, positions = self.logits(batch, None, 0)
        return [self.target.backend.argmax(each.flatten(0, 1)).reshape(each.shape[:2]) for each in logits], positions

    @property
    def taps(self) -> list[int]:
        """The hidden states to collect. The last is always the target's final state."""
        return [FINAL]

    def observed(self, output: Output, cache: Cache) -> mx.array:
        """Returns what an example keeps of the target's last pass, as [rows, taps, width]."""
        return mx.stack([output.hidden[tap][0] for tap in self.taps], axis=1).astype(mx.bfloat16)

    def adapted(self, example: Example) -> Example:
        """Returns an example in the drafter's own tokens."""
        return example

    @property
    def depth_weights(self) -> list[float]:
        """The weight in the loss of each draft token that is trained."""
        return list(DEPTH_WEIGHTS)

    @property
    def passes(self) -> float:
        """How many rows go through the network for each token of an answer."""
        return len(self.depth_weights)

    def own_output(self, depth: int) -> nn.Module | None:
        """Returns the drafter's own output matrix, if it has one."""
        return self.network.get("lm_head")

    def is_output(self, layer: nn.Module) -> bool:
        return any(layer is self.own_output(depth) for depth in range(len(self.depth_weights)))

    def tuned_layers(self) -> Layers:
        """The matrices that it multiplies by, and its norms. Its experts and lookup tables stay as they are."""
        return {
            path: layer
            for path, layer in self.network.named_modules()
            if isinstance(layer, nn.Linear | nn.QuantizedLinear | nn.RMSNorm) or self.is_output(layer)
            if can_change(layer) and not NOT_TUNED.fullmatch(path)
        }

    @property
    def draft_ids(self) -> mx.array | None:
        """The token of each row of a reduced output matrix."""
        return self.network.get("spread", {}).get("_ids")

    def embed(self, tokens: np.ndarray) -> mx.array:
        return mx.stop_gradient(self.target.embedding(mx.array(tokens)).astype(mx.float32))

    def _unroll(
        self, run: Callable[..., Any], features: mx.array, batch: Batch, depth: int, layers: int
    ) -> tuple[list[mx.array], np.ndarray]:
        """`run(embedded, features, caches)` gives a step's states, and the features for the next step."""
        first = batch.first_scored
        rows = batch.rows
        tokens = np.pad(batch.tokens, [(0, 0), (0, depth)])
        self.caches = [Unrolled(first) for _ in range(layers)]
        if first:  # MLX is lazy, so only the keys and values of these rows are computed.
            run(self.embed(tokens[:, 1 : first + 1]), features[:, :first], self.caches)
        features = features[:, first:]
        states = []
        for ahead in range(1, depth + 1):
            inputs = tokens[:, first + ahead : rows + ahead]
            if ahead > 1:
                inputs, features = self._fed_back(inputs, features)
            state, features = run(self.embed(inputs), features, self.caches)
            states.append(state)
        return states, np.arange(first, rows)

    def _fed_back(self, tokens: np.ndarray, features: mx.array) -> tuple[np.ndarray, mx.array]:
        """Returns the input of a later step, given the tokens before its drafts and the last step's features."""
        return tokens, features


class NewHead(Student):
    """A kind of head that can also be made from nothing."""

    autoregressive = True  # Each further draft token costs another forward pass.
    copying_heads: slice | None = None  # These attention heads of a new head are taught to copy.
    config: Config  # Only a new head has one here.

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
    def export(self, ids: mx.array) -> tuple[Config, Tensors]:
        """Returns a new head's checkpoint. `ids` are the tokens to keep, if it has an output matrix of its own."""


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
