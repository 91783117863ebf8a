"""A prompt as the model reads it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from .._model.images import NO_IMAGES, PromptImages


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]  # An image's rows have ids above the vocabulary.
    images: PromptImages = field(default=NO_IMAGES, kw_only=True)
    # These are the offsets from which a later prompt is likely to go on differently.
    checkpoints: Collection[int] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        """The positions that it takes in the context."""
        return len(self.tokens)
