"""The families of models that see. A new one is a file here, and a line in `FAMILIES`."""

from ..._model.config import Config
from .base import VisionFamily
from .gemma4 import Gemma4Vision
from .gemma4_unified import Gemma4UnifiedVision
from .qwen import QwenVision
from .smolvlm import SmolVLMVision

FAMILIES: tuple[type[VisionFamily], ...] = (QwenVision, Gemma4Vision, Gemma4UnifiedVision, SmolVLMVision)


def of(config: Config) -> type[VisionFamily] | None:
    return next((family for family in FAMILIES if config.get("model_type") in family.model_types), None)
