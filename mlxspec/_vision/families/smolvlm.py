"""SmolVLM. An image is scaled to one square tile, where its processor's default would add sixteen more."""

from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..._checkpoint import idefics3
from ..._model.config import text_config
from .base import VisionFamily


class SmolVLMVision(VisionFamily):
    model_types = idefics3.MODEL_TYPES
    placeholder = "<image>"
    opening = "<fake_token_around_image><global-img>"
    closing = "<fake_token_around_image>"

    @cached_property
    def _processor(self) -> Any:
        from transformers import Idefics3ImageProcessorPil

        one_tile = {"do_image_splitting": False, "max_image_size": {"longest_edge": self.vision_config["image_size"]}}
        return Idefics3ImageProcessorPil(**self.processor_settings | one_tile)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        side = self.vision_config["image_size"] // self.vision_config["patch_size"] // self.config["scale_factor"]
        return side, side

    def build(self) -> nn.Module:
        from mlx_vlm.models.idefics3 import ModelConfig, TextConfig, VisionConfig, VisionModel
        from mlx_vlm.models.idefics3.idefics3 import Idefics3Connector

        vision = VisionConfig.from_dict(self.vision_config | {"model_type": "idefics3"})
        text = TextConfig.from_dict(idefics3.DEFAULTS | text_config(self.config))
        tower = nn.Module()
        tower.vision_model = VisionModel(vision)
        tower.vision_model.post_layernorm.eps = vision.layer_norm_eps  # mlx-vlm leaves it at MLX's default.
        tower.connector = Idefics3Connector(
            ModelConfig(text, vision, "idefics3", scale_factor=self.config["scale_factor"])
        )
        return tower

    def sanitized(self, tower: nn.Module, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        return tower.vision_model.sanitize(tensors)

    def embed(self, tower: nn.Module, picture: Any, dtype: mx.Dtype) -> mx.array:
        tile = mx.array(self._processor([picture])["pixel_values"][0], dtype)
        features, *_ = tower.vision_model(tile.transpose(0, 2, 3, 1))
        return tower.connector(features)[0]
