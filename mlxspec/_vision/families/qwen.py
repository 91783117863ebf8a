"""Qwen 3.5 to 3.8, dense and with experts. An image keeps its size, and its rows have positions on three axes."""

from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..._backends.base import Backend
from ..._model.config import Config, text_config
from ..._model.images import ImageRules
from ..._views import Bindings
from .base import MAX_IMAGE_TOKENS, VisionFamily, padded_attention

# Every published model has these, and some conversions lack the file that states them.
PUBLISHED = {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
ROPE_SECTIONS = (11, 11, 10)


class QwenVision(VisionFamily):
    model_types = ("qwen3_5", "qwen3_5_moe")
    placeholder = "<|image_pad|>"

    @property
    def rules(self) -> ImageRules:
        rope = text_config(self.config).get("rope_parameters") or {}
        return ImageRules(rope_sections=tuple(rope.get("mrope_section", ROPE_SECTIONS)))

    @cached_property
    def _row_side(self) -> int:
        """A row of the prompt stands for a square with this many pixels on a side."""
        return self.vision_config["patch_size"] * self.vision_config["spatial_merge_size"]

    @cached_property
    def _processor(self) -> Any:
        from transformers import Qwen2VLImageProcessorPil

        shape = {"patch_size": self.vision_config["patch_size"], "merge_size": self.vision_config["spatial_merge_size"]}
        settings: Config = PUBLISHED | self.processor_settings | shape
        most = settings.get("max_pixels") or settings["size"]["longest_edge"]
        settings |= {"size": dict(settings["size"]), "max_pixels": min(most, MAX_IMAGE_TOKENS * self._row_side**2)}
        return Qwen2VLImageProcessorPil(**settings)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        areas = self._processor.size
        height, width = smart_resize(height, width, self._row_side, areas.shortest_edge, areas.longest_edge)
        return height // self._row_side, width // self._row_side

    def build(self) -> nn.Module:
        from mlx_vlm.models.qwen3_5 import VisionConfig, VisionModel

        return VisionModel(VisionConfig.from_dict(self.vision_config))

    def sanitized(self, tower: nn.Module, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        return tower.sanitize(tensors)

    def bind(self, tower: nn.Module, backend: Backend) -> None:
        Bindings({"ensure_fused_sdpa": lambda _: padded_attention(backend)}).apply(tower)

    def embed(self, tower: nn.Module, picture: Any, dtype: mx.Dtype) -> mx.array:
        inputs = self._processor([picture])
        embeddings, _ = tower(mx.array(inputs["pixel_values"], dtype), mx.array(inputs["image_grid_thw"]))
        return embeddings
