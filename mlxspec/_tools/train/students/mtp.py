"""An MTP head: one that `train` makes, or a model's own."""

from collections.abc import Iterable
from typing import Self

import mlx.core as mx
import numpy as np

from ...._drafters.heads.head import Tensors, parameters
from ...._drafters.heads.layers import TargetShape
from ...._drafters.mtp.network import TRAINED, TRAINED_TYPE, MTPHead
from ...._model.config import Config
from ...._model.model import FINAL, Model
from ..attention import Unrolled
from ..data import Batch
from ..least_squares import LeastSquares
from .base import NewHead, assign, layer_config, start_as_identity


class MTPStudent(NewHead):
    @classmethod
    def new(cls, target: Model, shape: TargetShape) -> Self:
        config: Config = layer_config(shape, grouped=True) | {"model_type": TRAINED_TYPE}
        student = cls(MTPHead(TRAINED, config), target)
        student.config = config
        student.copying_heads = slice(None, None, config["num_attention_heads"] // config["num_key_value_heads"])
        return student

    @property
    def taps(self) -> list[int]:
        return [FINAL] if self.network.family.wiring.reads_normed else [len(self.target.network.layers), FINAL]

    def initialize(self, batches: Iterable[Batch], rms: mx.array) -> None:
        head = self.network
        head.pre_fc_norm_hidden.weight = rms.square().mean().sqrt() / rms
        start_as_identity(head.layers[0])
        problem = LeastSquares(2 * rms.size, rms.size)
        for batch in batches:
            hidden, tokens, following = batch.pairs(1)
            pair = [head.pre_fc_norm_embedding(self.embed(tokens)), head.pre_fc_norm_hidden(hidden[:, -1])]
            problem.add(mx.concatenate(pair, -1), following / rms)
        weight = problem.solve()
        # The final norm would undo the prediction's scale, so that scale moves into the norm's weight.
        scale = problem.rms(weight)
        assign(head.fc, "weight", ..., weight / scale)
        head.norm.weight = rms * scale

    def states(self, batch: Batch, depth: int, step: int) -> tuple[list[mx.array], np.ndarray]:
        def run(embedded: mx.array, hidden: mx.array, caches: list[Unrolled]) -> tuple[mx.array, mx.array]:
            return self.network(embedded, hidden, caches[0], self.network.family.wiring)

        return self._unroll(run, batch.hidden[:, :, 0], batch, depth, layers=1)

    def export(self, ids: mx.array) -> tuple[Config, Tensors]:
        return self.config, parameters(self.network)
