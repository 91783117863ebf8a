"""Gemma 4's assistant. Its examples hold the target's keys and values too, in place of further taps."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...._drafters.assistant.drafter import attended_layers
from ...._model.cache import Cache
from ...._model.config import text_config
from ...._model.model import Model, Output
from ..attention import bias
from ..data import Batch
from .base import Student


class AssistantStudent(Student):
    reads_cache = True

    def __init__(self, network: nn.Module, target: Model) -> None:
        super().__init__(network, target)
        cache = target.make_cache()
        target.forward(mx.array([0]), cache)
        self._sources = attended_layers(target, cache)
        self._shapes = [array.shape[1::2] for array in self._keys_and_values(cache)]  # Each is (heads, head width).
        self.most_observed = self._window = text_config(target.config).get("sliding_window", 512)

    def _keys_and_values(self, cache: Cache) -> list[mx.array]:
        return [array for index in self._sources.values() for array in cache.visible(index)]

    def observed(self, output: Output, cache: Cache) -> mx.array:
        final = super().observed(output, cache)
        rows, _, width = final.shape
        flat = mx.concatenate([x[0, :, -rows:].swapaxes(0, 1).flatten(1) for x in self._keys_and_values(cache)], -1)
        flat = mx.pad(flat, [(0, 0), (0, -flat.shape[1] % width)]).astype(final.dtype)
        return mx.concatenate([flat.reshape(rows, -1, width), final], axis=1)

    def _shared(self, batch: Batch) -> dict[str, tuple[mx.array, mx.array]]:
        """Undoes the packing of `observed`."""
        ends = np.cumsum([math.prod(shape) for shape in self._shapes]).tolist()
        parts = zip(mx.split(batch.hidden.flatten(2), ends, axis=-1), self._shapes, strict=False)
        arrays = [mx.unflatten(part, -1, shape).swapaxes(1, 2) for part, shape in parts]
        return dict(zip(self._sources, zip(arrays[::2], arrays[1::2], strict=True), strict=True))

    def states(self, batch: Batch, depth: int, step: int) -> tuple[list[mx.array], np.ndarray]:
        first = batch.first_scored
        positions = np.arange(first, batch.rows)
        age = positions[:, None] - np.arange(batch.rows)
        masks = {"full_attention": bias(age >= 0), "sliding_attention": bias((age >= 0) & (age < self._window))}
        offsets = mx.array((batch.starts + first).astype(np.int32))
        shared = self._shared(batch)
        tokens = np.pad(batch.tokens, [(0, 0), (0, depth)])
        hidden = batch.hidden[:, first:, -1]
        states = []
        for ahead in range(1, depth + 1):
            embedded = self.embed(tokens[:, positions + ahead]) * self.target.trunk.embed_scale
            states.append(self.network.states(embedded, hidden, shared, offsets, masks))
            hidden = self.network.post_projection(states[-1])
        return states, positions

    def own_output(self, depth: int) -> nn.Module:
        return self.network.get("lm_head", self.network.model.embed_tokens)

    def _output(self, depth: int, states: mx.array, rows: mx.array | None) -> mx.array:
        """Learning ignores the clusters, which only leave tokens out. The whole vocabulary is scored with them."""
        if rows is None and "masked_embedding" in self.network:
            return mx.unflatten(self.network.logits(states.flatten(0, 1)), 0, states.shape[:2])
        return super()._output(depth, states, rows)
