"""Which waiting requests may start, and which running ones must give way.

Requests start in the order of their arrival, when they have a seat and their memory. A short prompt may overtake
long ones, but only while that cannot delay the first of them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from .._decode.request import Request, Status
from .memory import MemoryBudget

SHORT_TOKENS = 256  # A prompt with no more than this to prefill is short,
SHORT_FACTOR = 4  # and so is one that is this many times shorter than any in prefill.
REPLY_TOKENS = 512  # A reply claims its memory this many tokens at a time.
ROUND_TOKENS = 72  # A claim is renewed when it has less left than the largest round adds.


@dataclass(frozen=True)
class Limits:
    running: int = 32
    prefilling: int = 8  # How many of the running requests may be in the prefill of a long prompt.
    responsive: bool = False  # Whether prefill chunks are sized by the clock, so that no stream stalls.


class Admission:
    def __init__(self, limits: Limits, memory: MemoryBudget, footprint: Callable[[int], int]) -> None:
        """`footprint` gives the bytes that a sequence of some length takes."""
        self.limits = limits
        self.memory = memory
        self.footprint = footprint
        self._claimed_tokens: dict[Request, int] = {}

    def _wanted_tokens(self, request: Request) -> int:
        return len(request.prompt) + min(len(request.reply.tokens) + REPLY_TOKENS, request.reply.limit)

    def wanted_bytes(self, request: Request) -> int:
        return self.footprint(self._wanted_tokens(request)) - self.memory.claims.get(request, 0)

    def claim(self, request: Request, always: bool = False) -> bool:
        """Claim the memory for a request's next tokens, if it is free. A request that runs alone always gets it."""
        others_run = any(isinstance(other, Request) and other is not request for other in self.memory.claims)
        if others_run and not always and self.wanted_bytes(request) > self.memory.free:
            return False
        self._claimed_tokens[request] = self._wanted_tokens(request)
        self.memory.claims[request] = self.footprint(self._claimed_tokens[request])
        return True

    def release(self, request: Request) -> None:
        self._claimed_tokens.pop(request, None)
        self.memory.claims.pop(request, None)

    def has_outgrown_its_claim(self, request: Request) -> bool:
        next_length = len(request.prompt) + min(len(request.reply.tokens) + ROUND_TOKENS, request.reply.limit)
        return next_length > self._claimed_tokens[request]

    def admit(self, waiting: list[Request], running: list[Request], left: Callable[[Request], int]) -> None:
        """Move requests from `waiting` to `running`. `left` gives the tokens that one has yet to prefill."""
        blocked: Request | None = None
        for request in list(waiting):
            if len(running) >= self.limits.running or (blocked and self._only_overtakers_block(blocked, running)):
                return
            is_short = self._is_short(request, running, left)
            may_start = is_short or (blocked is None and self._fits_as_long(request, running))
            if may_start and self.claim(request):
                waiting.remove(request)
                running.append(request)
            elif blocked is None:
                blocked = request

    def _is_short(self, request: Request, running: list[Request], left: Callable[[Request], int]) -> bool:
        own = left(request)
        if own <= SHORT_TOKENS:
            return True
        if len(running) == self.limits.running - 1 and own > SHORT_FACTOR * SHORT_TOKENS:
            return False  # The last seat is kept for a prompt that will soon give it back.
        prefilling = [left(other) for other in running if other.status is not Status.DECODING]
        return SHORT_FACTOR * own <= min(prefilling, default=0)

    def _fits_as_long(self, request: Request, running: list[Request], freed: int = 0) -> bool:
        """Long prompts leave a seat and some memory for a short one, unless nothing else is running."""
        prefilling = sum(other.status is not Status.DECODING for other in running)
        if prefilling >= max(1, min(self.limits.prefilling, self.limits.running - 1)):
            return False
        for_a_short_one = self.footprint(SHORT_TOKENS + REPLY_TOKENS)
        return not running or self.wanted_bytes(request) + for_a_short_one <= self.memory.free + freed

    def _only_overtakers_block(self, blocked: Request, running: list[Request]) -> bool:
        older = [other for other in running if other.arrived_at <= blocked.arrived_at]
        freed = sum(self.memory.claims[other] for other in running if other.arrived_at > blocked.arrived_at)
        return self._fits_as_long(blocked, older, freed)
