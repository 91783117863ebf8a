"""What a name was resolved to. It is all that opening an engine needs, and text needs nothing more."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from .._checkpoint.language_model import LanguageModel
from .._config import LoadConfig
from .._drafters.loading import LocalDrafter
from .._vision.sight import FetchTower
from .memory import MemoryNeeds


@dataclass(frozen=True)
class Resolved:
    config: LoadConfig
    name: str  # Messages and the prompt cache call the target by this.
    target: Path | LanguageModel  # This is its folder, unless the caller loaded it.
    dtype: str | None = None  # Its 16-bit weights are cast to this type.
    drafters: tuple[LocalDrafter, ...] = ()  # The first of these that loads is used.
    memory: MemoryNeeds | None = None  # This is None where the config does not tell.
    ranks: mx.distributed.Group | None = None  # The target is split between these processes.
    can_see: bool = False
    fetch_tower: FetchTower | None = None  # It is called at the first image, if the target's own files have no tower.

    @property
    def is_cast_by_us(self) -> bool:
        return self.dtype is not None and self.config.dtype is None

    @property
    def folder(self) -> Path:
        assert isinstance(self.target, Path)
        return self.target
