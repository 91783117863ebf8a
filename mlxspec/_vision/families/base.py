"""What a family of models that see must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

import mlx.core as mx
import mlx.nn as nn

from ..._backends.base import Backend
from ..._model.config import Config
from ..._model.images import ImageRules
from ..._views import Bindings
from ..layout import TENSOR_PREFIXES

MAX_IMAGE_TOKENS = 2048  # A larger image is scaled down.


class VisionFamily(ABC):
    """Its methods import mlx-vlm and transformers' processors themselves, since text alone needs neither."""

    model_types: ClassVar[tuple[str, ...]]
    placeholder: ClassVar[str]  # The chat template writes this token for an image.
    opening: ClassVar[str] = ""  # These tokens go around the image's rows, in the placeholder's place.
    closing: ClassVar[str] = ""
    mlp_matrices: ClassVar[int] = 2  # Each of the tower's layers has this many, which tells its size without its files.

    def __init__(self, config: Config, processor_settings: Config) -> None:
        self.config = config
        self.vision_config = config["vision_config"]
        self.processor_settings = processor_settings
        self.tensor_prefix = TENSOR_PREFIXES[config["model_type"]]

    def has_tensor(self, name: str) -> bool:
        return bool(self.tensor_prefix.match(name))

    @property
    def rules(self) -> ImageRules:
        return ImageRules()

    @abstractmethod
    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The height and width, in rows of the prompt, of an image with this many pixels."""

    @abstractmethod
    def build(self) -> nn.Module:
        """The tower and what projects its output to the text model's width, without weights."""

    def sanitized(self, tower: nn.Module, tensors: dict[str, mx.array]) -> dict[str, mx.array]:
        """The tensors, with any that are in PyTorch's layout turned to MLX's."""
        return tensors

    def bind(self, tower: nn.Module, backend: Backend) -> None:  # noqa: B027
        """Send to the back end any attention that `Backend.bind` cannot reach."""

    @abstractmethod
    def embed(self, tower: nn.Module, picture: Any, dtype: mx.Dtype) -> mx.array:
        """The embeddings [rows, width] of a Pillow image. The tower computes in `dtype`."""


def padded_attention(backend: Backend) -> Callable[..., mx.array]:
    """mlx-vlm's attention on a back end's kernel. It pads heads of 72 to a width that Metal's fused kernel takes."""
    from mlx_vlm.models.base import ensure_fused_sdpa

    operations = SimpleNamespace(**vars(mx) | {"fast": backend.fast})
    return Bindings({"mx": lambda _: operations}).rebound(ensure_fused_sdpa)
