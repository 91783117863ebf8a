"""A reply as it grows: its tokens, where each came from, and where it ends."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

from .detokenizer import Detokenizer


@dataclass(frozen=True)
class Logprobs:
    """A token's log-probability, and the likeliest tokens with theirs."""

    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]


class TokenOrigin(StrEnum):
    """What first proposed a token. The target has verified them all."""

    TARGET = "target"  # No draft had it, so it ends its round.
    DRAFTER = "drafter"  # This is a head or a draft model.
    PROMPT = "prompt"  # Lookup found it in the prompt, or earlier in this reply.
    EARLIER_REPLY = "earlier_reply"
    PREDICTION = "prediction"
    GRAMMAR = "grammar"


class Token(NamedTuple):
    id: int
    text: str  # These are the characters that it completes.
    origin: TokenOrigin
    logprobs: Logprobs | None = None


class Listener(Protocol):
    """It reads a reply's text, and so may end the reply: at a stop string, say."""

    @property
    def is_over(self) -> bool:
        """Whether the reply should end with what has been read."""

    def add(self, token: Token) -> None: ...

    def end(self, text: str, cut_off: bool) -> None:
        """Take any part of a character that was left. The reply was `cut_off` if its limit ended it."""


class Reply:
    def __init__(self, detokenizer: Detokenizer, listener: Listener, end_tokens: set[int], limit: int) -> None:
        self.end_tokens = end_tokens
        self.limit = limit
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []  # Each token adds one, if they were asked for.
        self.finish_reason: str | None = None
        self.first_at = 0.0
        self.last_at = 0.0
        self._detokenizer = detokenizer
        self._listener = listener

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    def add_round(self, tokens: list[int], origins: Sequence[TokenOrigin], scored: Sequence[Logprobs] = ()) -> int:
        """Take a round's tokens up to the reply's end. Returns how many were used, with any end token."""
        self.last_at = time.perf_counter()
        if not self.tokens:
            self.first_at = self.last_at
        listener = self._listener
        for index, token in enumerate(tokens):
            is_end_token = token in self.end_tokens
            if not is_end_token:
                self.tokens.append(token)
                self.logprobs += scored[index : index + 1]
                text = self._detokenizer.add(token)
                listener.add(Token(token, text, origins[index], scored[index] if scored else None))
            if is_end_token or listener.is_over or self.room == 0:
                listener.end(self._detokenizer.flush(), cut_off=not is_end_token)
                self.finish_reason = "stop" if is_end_token or listener.is_over else "length"
                return index + 1
        return len(tokens)

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / (self.last_at - self.first_at) if len(self.tokens) > 1 else 0.0
