"""Gemma 4. Every image is scaled to about the same number of rows, which see each other in the larger models."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from ..._backends.base import Backend
from ..._model.config import text_config
from ..._model.images import ImageRules
from ..._views import wrap
from .base import VisionFamily, padded_attention


class Gemma4Vision(VisionFamily):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    placeholder = "<|image|>"
    opening = "<|image>"
    closing = "<image|>"
    mlp_matrices = 3

    @property
    def rules(self) -> ImageRules:
        text = text_config(self.config)
        return ImageRules(text.get("pad_token_id") or 0, text.get("use_bidirectional_attention") == "vision")

    @cached_property
    def _processor(self) -> Any:
        from transformers import Gemma4ImageProcessorPil

        return Gemma4ImageProcessorPil(**self.processor_settings)

    def grid(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch = self._processor.patch_size
        pool = self._processor.pooling_kernel_size
        patches = self._processor.max_soft_tokens * pool**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, patches, pool)
        return height // (patch * pool), width // (patch * pool)

    def build(self) -> nn.Module:
        from mlx_vlm.models.gemma4 import VisionConfig, VisionModel

        config = VisionConfig.from_dict(self.vision_config)
        tower = self._with_projection(config)
        tower.vision_tower = VisionModel(config)
        return tower

    def _with_projection(self, config: Any) -> nn.Module:
        from mlx_vlm.models.gemma4.gemma4 import MultimodalEmbedder

        tower = nn.Module()
        width = text_config(self.config)["hidden_size"]
        tower.embed_vision = MultimodalEmbedder(config.hidden_size, width, config.rms_norm_eps)
        return tower

    def bind(self, tower: nn.Module, backend: Backend) -> None:
        for layer in tower.vision_tower.encoder.layers:
            wrap(layer.self_attn, partial(_attend, padded_attention(backend)))

    def embed(self, tower: nn.Module, picture: Any, dtype: mx.Dtype) -> mx.array:
        inputs = self._processor([picture])
        count = int(inputs["num_soft_tokens_per_image"][0]) * self._processor.pooling_kernel_size**2
        patches = mx.array(inputs["pixel_values"][0][:count])  # Padding follows these.
        positions = mx.array(inputs["image_position_ids"][0][:count], mx.int32)
        features = self._features(tower, patches, positions, self.grid(picture.height, picture.width), dtype)
        # mlx-lm scales all embeddings up, and an image's are meant to stay as they are.
        return tower.embed_vision(features.astype(dtype)) / text_config(self.config)["hidden_size"] ** 0.5

    def _features(
        self, tower: nn.Module, patches: mx.array, positions: mx.array, grid: tuple[int, int], dtype: mx.Dtype
    ) -> mx.array:
        """mlx-vlm's own call is for padded batches. It needs a mask, and looks positions up by a product of 0.2 GB."""
        model = tower.vision_tower
        by_column, by_row = model.patch_embedder.position_embedding_table
        x = model.patch_embedder.input_proj((2 * patches - 1).astype(dtype))
        x = x + by_column[positions[:, 0]] + by_row[positions[:, 1]]
        x = model.encoder(x[None], positions[None], None).astype(mx.float32)
        pool = model.pooling_kernel_size
        x = x.reshape(grid[0], pool, grid[1], pool, -1).mean(axis=(1, 3)).flatten(0, 1) * x.shape[-1] ** 0.5
        return (x - model.std_bias) * model.std_scale if model.config.standardize else x


def _attend(attention: Callable[..., mx.array], call: Any, x: mx.array, positions: mx.array, _: None) -> mx.array:
    """mlx-vlm imports its attention inside this method, where no binding reaches."""
    from mlx_vlm.models.gemma4.vision import apply_multidimensional_rope

    layer = call.__self__
    turned = partial(apply_multidimensional_rope, positions=positions, base_frequency=layer.rope_base_frequency)
    q, k, v = (mx.unflatten(layer[f"{name}_proj"](x), -1, (-1, layer.head_dim)) for name in "qkv")
    heads = turned(layer.q_norm(q)), turned(layer.k_norm(k)), layer._v_norm(v)
    mixed = attention(*(each.swapaxes(1, 2) for each in heads), scale=1.0)
    return layer.o_proj(mixed.swapaxes(1, 2).flatten(2))
