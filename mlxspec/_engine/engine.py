"""The engine that users hold: a loaded target and its drafters."""

from collections.abc import Iterable, Iterator
from typing import Any

from .._chat.prompt import Prompt
from .._decode.reply import Chunk, Result
from .conversation import Conversation, generate, generate_many
from .core import EngineCore


class Engine:
    """`mlxspec.load` makes it. Each call starts from an empty cache, and no call changes another's text."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Return the whole reply to text, a list of messages or a list of token ids."""
        return generate(self._core, prompt, **options)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Chunk]:
        """Yield the reply as it is written. Bad input raises here, before the first chunk is asked for."""
        return Conversation(self._core, **options).stream(prompt)

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Answer many prompts in one batch, and return their results in order."""
        return generate_many(self._core, prompts, **options)
