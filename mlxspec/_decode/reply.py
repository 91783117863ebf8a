"""A reply as it grows: where it ends, and its text."""

import time
from dataclasses import dataclass

from .._chat.stops import StopStrings
from .detokenizer import Detokenizer


@dataclass(frozen=True)
class Logprobs:
    """A token's log-probability, and the likeliest tokens with theirs."""

    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished reply. The fields are the keys of `generate --json`."""

    text: str
    tokens: list[int]
    finish_reason: str
    method: str
    backend: str
    prompt_tokens: int
    cached_tokens: int
    prompt_tps: float
    generation_tps: float
    rounds: int
    drafted: int
    accepted: int
    peak_memory: float
    logprobs: list[Logprobs] | None = None


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One token and the text that it completes. A stream's last chunk has no token, and has the result."""

    text: str
    token: int | None = None
    from_draft: bool = False
    result: Result | None = None
    logprobs: Logprobs | None = None


class Reply:
    def __init__(self, detokenizer: Detokenizer, stops: StopStrings, end_tokens: set[int], limit: int) -> None:
        self.end_tokens = end_tokens
        self.limit = limit
        self.tokens: list[int] = []
        self.pieces: list[str] = []  # Each token adds one. So does the end, for the text that was held back.
        self.logprobs: list[Logprobs] = []  # Each token adds one, if they were asked for.
        self.finish_reason: str | None = None
        self.first_at = 0.0
        self.last_at = 0.0
        self._detokenizer = detokenizer
        self._stops = stops

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)

    def add_round(self, tokens: list[int]) -> tuple[list[Chunk], int]:
        """Take a round's tokens up to the reply's end. Returns their chunks, and how many were used."""
        self.last_at = time.perf_counter()
        if not self.tokens:
            self.first_at = self.last_at
        accepted = len(tokens) - 1
        chunks: list[Chunk] = []
        for index, token in enumerate(tokens):
            if token in self.end_tokens:
                self.finish_reason = "stop"
            else:
                self.tokens.append(token)
                self.pieces.append(self._stops.add(self._detokenizer.add(token)))
                chunks.append(Chunk(text=self.pieces[-1], token=token, from_draft=index < accepted))
                if self._stops.matched or self.room == 0:
                    self.finish_reason = "length"
            if self.finish_reason:
                self.pieces.append(self._stops.add(self._detokenizer.flush()) + self._stops.flush())
                if self._stops.matched:
                    self.finish_reason = "stop"
                return chunks, index + 1
        return chunks, len(tokens)

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / (self.last_at - self.first_at) if len(self.tokens) > 1 else 0.0
