"""The families of models that see. A new one is a file here, and a line in `FAMILIES`."""

from ..._model.config import Config
from .base import VisionFamily
from .gemma4 import Gemma4
from .gemma4_unified import Gemma4Unified
from .qwen import Qwen
from .smolvlm import SmolVLM

FAMILIES: tuple[type[VisionFamily], ...] = (Qwen, Gemma4, Gemma4Unified, SmolVLM)


def of(config: Config) -> type[VisionFamily] | None:
    return next((family for family in FAMILIES if config.get("model_type") in family.model_types), None)
