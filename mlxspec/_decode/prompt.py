"""A prompt as the model reads it."""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    # These are the offsets from which a later prompt is likely to go on differently.
    checkpoints: Collection[int] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        """The positions that it takes in the context."""
        return len(self.tokens)
