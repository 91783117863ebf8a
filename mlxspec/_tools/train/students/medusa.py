"""Medusa's heads. New ones are saved in vLLM's layout."""

from collections.abc import Iterable
from typing import Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from ...._drafters.heads.head import Tensors, parameters
from ...._drafters.heads.layers import TargetShape
from ...._drafters.medusa.network import MedusaHead
from ...._model.config import Config
from ...._model.model import Model
from ..data import Batch
from ..least_squares import LeastSquares
from .base import DEPTH, DEPTH_WEIGHTS, NewHead, assign

LAYERS = 2


class MedusaStudent(NewHead):
    """A block can add to the target's state, but hardly subtract, and that state predicts the wrong position.

    So each new head has a linear map after its block, which is folded into its output matrix when it is saved.
    """

    autoregressive = False

    @classmethod
    def new(cls, target: Model, shape: TargetShape) -> Self:
        network = MedusaHead(shape.width, DEPTH, LAYERS, bias=True, rows=1)
        network.lm_heads = []
        network.maps = [nn.Linear(shape.width, shape.width, bias=False) for _ in range(DEPTH)]
        for linear in network.maps:  # A workspace of version 1 has trained blocks and no maps.
            linear.weight = mx.eye(shape.width)
        student = cls(network, target)
        student.config = {
            "model_type": "medusa",
            "hidden_size": shape.width,
            "vocab_size": shape.vocab_size,
            "num_heads": DEPTH,
            "num_hidden_layers": LAYERS,
            "medusa_fc_bias": True,
        }
        return student

    @property
    def depth_weights(self) -> list[float]:
        return [DEPTH_WEIGHTS[min(index, DEPTH - 1)] for index in range(len(self.network.blocks))]

    def initialize(self, batches: Iterable[Batch], rms: mx.array) -> None:
        head = self.network
        head.update({"blocks": tree_map(mx.zeros_like, head.parameters()["blocks"])})
        problems = [LeastSquares(rms.size, rms.size) for _ in head.maps]
        for batch in batches:
            for ahead, problem in enumerate(problems, 1):
                hidden, _, following = batch.pairs(ahead)
                problem.add(hidden[:, -1] / rms, following)
        for linear, problem in zip(head.maps, problems, strict=True):
            assign(linear, "weight", ..., problem.solve() / np.array(rms))

    def states(self, batch: Batch, depth: int, step: int) -> tuple[list[mx.array], np.ndarray]:
        hidden = batch.hidden[:, batch.first_scored :, -1]
        states = [block(hidden) for block in self.network.blocks[:depth]]
        if "maps" in self.network:
            states = [linear(state) for linear, state in zip(self.network.maps, states, strict=False)]
        return states, np.arange(batch.first_scored, batch.rows)

    def own_output(self, depth: int) -> nn.Module | None:
        matrices = self.network.lm_heads
        return matrices[depth % len(matrices)] if matrices else None

    def export(self, ids: mx.array) -> tuple[Config, Tensors]:
        tensors = parameters(self.network) | {"token_map": ids.astype(mx.int64)}
        rows = np.array(self.target.output_rows(ids).astype(mx.float32))
        for index in range(DEPTH):  # On a CPU, NumPy's matmul is far faster than MLX's.
            tensors[f"lm_heads.{index}.weight"] = mx.array(rows @ np.array(tensors.pop(f"maps.{index}.weight")))
        return self.config | {"truncated_vocab_size": ids.size}, tensors
