"""Gemma 4's 12B, which has no encoder. Each row is a projection of one large patch."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from ..._backends.base import Backend
from ..._model.images import ImageRules
from .gemma4 import Gemma4Vision


class Gemma4UnifiedVision(Gemma4Vision):
    model_types = ("gemma4_unified",)

    @property
    def rules(self) -> ImageRules:
        rules = super().rules
        return replace(rules, bidirectional_everywhere=rules.bidirectional)

    def build(self) -> nn.Module:
        from mlx_vlm.models.gemma4_unified import VisionConfig, VisionEmbedder

        config = VisionConfig.from_dict(self.vision_config)
        config.model_patch_size = config.patch_size * config.pooling_kernel_size
        tower = self._with_projection(config)
        tower.vision_embedder = VisionEmbedder(config)
        return tower

    def bind(self, tower: nn.Module, backend: Backend) -> None:
        """It has no attention."""

    def _features(
        self, tower: nn.Module, patches: mx.array, positions: mx.array, grid: tuple[int, int], dtype: mx.Dtype
    ) -> mx.array:
        """Its own processor needs PyTorch. That one joins each square of these patches, as is done here."""
        pool = self._processor.pooling_kernel_size
        side = self._processor.patch_size
        squares = patches.reshape(grid[0], pool, grid[1], pool, side, -1).transpose(0, 2, 1, 4, 3, 5)
        corners = positions.reshape(grid[0], pool, grid[1], pool, 2)[:, 0, :, 0] // pool
        return tower.vision_embedder(squares.flatten(2).flatten(0, 1).astype(dtype), corners.flatten(0, 1))
