"""EAGLE heads of every generation, as they were published."""

import mlx.core as mx
import numpy as np

from ...._model.model import FINAL
from ..data import Batch
from .base import Student


class EagleStudent(Student):
    @property
    def taps(self) -> list[int]:
        return [*self.network.get("_taps", []), FINAL]

    def embed(self, tokens: np.ndarray) -> mx.array:
        tokens = np.minimum(tokens, self.network.args.vocab_size - 1)  # The target's vocabulary may have more padding.
        if "embed_tokens" in self.network:
            return self.network.embed_tokens(mx.array(tokens)).astype(mx.float32)
        return super().embed(tokens)

    def states(self, batch: Batch, depth: int, step: int) -> tuple[list[mx.array], np.ndarray]:
        read = len(self.network.get("_taps", [FINAL]))
        features = self.network.fuse([batch.hidden[:, :, tap] for tap in range(read)])
        return self._unroll(self.network, features, batch, depth, len(self.network.layers))


class PEagleStudent(EagleStudent):
    """Its mask rows see what an unrolled head's later steps see, and only their inputs differ."""

    def _fed_back(self, tokens: np.ndarray, features: mx.array) -> tuple[np.ndarray, mx.array]:
        head = self.network
        masked = head.fuse(list(mx.split(head.mask_hidden, len(head._taps), axis=-1)))
        return np.full_like(tokens, head.mask_token), mx.broadcast_to(masked, features.shape)
