"""A prompt with its reply as it is kept, and the marks that show which conversation it goes on with."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from xxhash import xxh3_64_digest

from ..._chat.prompt import EncodedPrompt
from ..._decode.prompt import Prompt

# Of a longer prompt, the start and the end are kept. An agent's whole prompt would take minutes to read for each reply.
OPENING_TOKENS = 128
PROMPT_TOKENS = 2048
ENDING_TOKENS = 32  # A reply is known again by this many of its last tokens.


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    reply: list[int]  # It has its end token, if it came to one.

    @classmethod
    def excerpt(cls, prompt: list[int], reply: list[int]) -> Self:
        if len(prompt) > PROMPT_TOKENS:
            prompt = prompt[:OPENING_TOKENS] + prompt[OPENING_TOKENS - PROMPT_TOKENS :]
        return cls(prompt, reply)

    @property
    def ending(self) -> bytes | None:
        """A short reply has none, since it could turn up anywhere. A template may write the end token otherwise."""
        return next(endings(self.reply[:-1]), None)


def questions(prompt: Prompt) -> list[bytes]:
    """Returns a mark for each message, the last first. A later turn sends them again, and a repeated prompt does too.

    Each covers the message before it as well, so that a mere "yes" does not join two conversations.
    """
    messages = prompt.messages if isinstance(prompt, EncodedPrompt) else []
    said = [message for message in messages if message["role"] != "system"]
    return [_digest(pair) for pair in pairwise([None, *said])][::-1] or [_digest(prompt.tokens)]


def endings(tokens: list[int]) -> Iterator[bytes]:
    """Yields what `Turn.ending` would be for any reply that these tokens quote, the last first."""
    packed = array("I", tokens)
    for end in range(len(tokens), ENDING_TOKENS - 1, -1):
        yield xxh3_64_digest(packed[end - ENDING_TOKENS : end])


def _digest(value: object) -> bytes:
    return xxh3_64_digest(json.dumps(value, sort_keys=True, default=str).encode())
