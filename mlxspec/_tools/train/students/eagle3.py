"""An EAGLE-3 head. A new one is saved in the speculators layout, with EAGLE 3.1's norms."""

from collections.abc import Iterable
from typing import Self

import mlx.core as mx
import numpy as np

from ...._drafters.eagle.network import Eagle3Head
from ...._drafters.heads.head import Tensors, parameters
from ...._drafters.heads.layers import TargetShape
from ...._model.config import Config
from ...._model.model import Model
from ..data import Batch
from ..least_squares import LeastSquares
from .base import HEAD_DIM, NewHead, assign, layer_config, start_as_identity
from .eagle import EagleStudent

QUERY_RMS = 1.5  # Where queries equal keys and are this large, a row attends almost wholly to itself.
RESIDUAL_SHARE = 0.5  # The features start as this share of the prediction, which the attention corrects.


class Eagle3Student(EagleStudent, NewHead):
    @classmethod
    def new(cls, target: Model, shape: TargetShape) -> Self:
        taps = [min(2, shape.depth - 1), shape.depth // 2, shape.depth]
        return cls._new(target, shape, taps, layer_config(shape, grouped=False))

    @classmethod
    def new_for_version_1(cls, target: Model, shape: TargetShape) -> Self:
        """A workspace of version 1 holds the states of other layers, and the weights of fewer KV heads."""
        taps = [min(2, shape.depth - 1), shape.depth // 2, max(shape.depth - 3, shape.depth * 3 // 4)]
        return cls._new(target, shape, taps, layer_config(shape, grouped=True))

    @classmethod
    def _new(cls, target: Model, shape: TargetShape, taps: list[int], layer: Config) -> Self:
        config = {
            "speculators_model_type": "eagle3",
            "eagle_aux_hidden_state_layer_ids": taps,
            "fc_norm": True,
            "norm_output": True,
            "norm_before_residual": True,
            "transformer_layer_config": layer,
        }
        network = Eagle3Head(config | layer, shape, set())
        network._taps = taps
        del network["lm_head"]
        student = cls(network, target)
        student.config = config
        group = layer["num_attention_heads"] // layer["num_key_value_heads"]
        student.copying_heads = slice(student._carriers * group, None, group)
        return student

    @property
    def _carriers(self) -> int:
        """How many KV heads start by carrying the least-squares prediction. The others learn to copy."""
        return self.network.args.num_key_value_heads * 2 // 3

    def initialize(self, batches: Iterable[Batch], rms: mx.array) -> None:
        """The next token reaches an EAGLE-3 head's state only through attention, so some heads attend to their own row.

        The features start as the target's final state, which is also what the head feeds back to itself.
        """
        head = self.network
        layer = head.layers[0]
        width = rms.size
        start_as_identity(layer)
        layer.hidden_norm.weight = rms.square().mean().sqrt() / rms
        problem = LeastSquares(2 * width, width)
        for batch in batches:
            hidden, tokens, following = batch.pairs(1)
            if not problem.rows:  # The final norm scales each dimension by one number, which few rows reveal.
                last = head.fc_norm[-1](hidden[:, -2])
                norm_weight = np.array((last * hidden[:, -1]).sum(0) / (last.square().sum(0) + 1e-6))
                diagonal = np.diag(norm_weight / rms.square().mean().sqrt().item())
                assign(head.fc, "weight", ..., np.pad(diagonal, [(0, 0), (2 * width, 0)]))
            features = layer.hidden_norm(head.fuse([hidden[:, tap] for tap in range(3)]))
            problem.add(mx.concatenate([layer.input_layernorm(self.embed(tokens)), features], -1), following / rms)
        weight = problem.solve()
        scale = problem.rms(weight)
        head.norm.weight = rms * scale

        # The layer's input is scaled along with its residual, and the weights that read it make up for that.
        layer.hidden_norm.weight *= RESIDUAL_SHARE
        rescale = np.repeat([1, 1 / RESIDUAL_SHARE], width)
        rank = self._carriers * HEAD_DIM
        outer, inner = problem.factors(weight / scale - RESIDUAL_SHARE * np.eye(width, 2 * width, width), rank)
        keys = problem.random_features(rank) * QUERY_RMS * rescale
        group = head.args.num_attention_heads // head.args.num_key_value_heads
        first_in_group = np.arange(rank) // HEAD_DIM * HEAD_DIM * group + np.arange(rank) % HEAD_DIM
        assign(layer.self_attn.q_proj, "weight", first_in_group, keys)
        assign(layer.self_attn.k_proj, "weight", np.s_[:rank], keys)
        assign(layer.self_attn.v_proj, "weight", np.s_[:rank], inner * rescale)
        assign(layer.self_attn.o_proj, "weight", np.s_[:, first_in_group], outer)

    def export(self, ids: mx.array) -> tuple[Config, Tensors]:
        own = {"lm_head.weight": self.target.output_rows(ids), "d2t": (ids - mx.arange(ids.size)).astype(mx.int64)}
        return self.config | {"draft_vocab_size": ids.size}, parameters(self.network) | own
