"""Memory accounting: what weights and requests have claimed, and what is left for the prompt caches."""

import bisect
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from .. import _machine
from .._decode.sequence import Sequence
from .prompt_cache.base import PromptCache

PROCESS_BYTES = 300 * 10**6  # Python and its libraries take about this much.
TOKENIZER_BYTES = 1000  # A tokenizer and its grammar tables take about this much for each token.
LEAST_CHUNK = 256  # A prefill chunk shrinks to this many rows before bits, a drafter or context are given up.
LONGEST_CONTEXT = 2**24
# MLX may keep this much in freed buffers. They are in no sum, since it gives them back near the GPU's limit.
FREED_SHARE = 0.06
MOST_FREED_BYTES = 2 * 10**9
SYSTEM_SHARE = 0.1  # Where no GPU sets the bound, this share of the memory is left to the system.
HEAD_COPIES = 3  # A head that is drafting holds its cache this many times.
TRIAL_TOKENS = 9


def resident_limit() -> int:
    """The bytes that this machine can keep resident for one process."""
    return _machine.gpu_memory() or int((1 - SYSTEM_SHARE) * _machine.memory())


@dataclass(frozen=True)
class MemoryNeeds:
    """The one sum of what a model takes with its drafter. `plan`, the choice of weights and the server all use it."""

    weight_bytes: int
    known_ids: int  # Its tokenizer has about this many tokens.
    cache_bytes: Callable[[int], int]  # A sequence of this many tokens keeps so much.
    pass_bytes: Callable[[int, int], int]  # A pass at this length, with a chunk of so many rows, takes so much more.
    least_chunk: int = LEAST_CHUNK

    def total(self, tokens: int, chunk: int | None = None) -> int:
        """Without a `chunk`, this is the least that so many tokens can do with."""
        fixed = self.weight_bytes + TOKENIZER_BYTES * self.known_ids
        return fixed + self.cache_bytes(tokens) + self.pass_bytes(tokens, chunk or self.least_chunk)

    def longest_context(self, room: float, most: int) -> int:
        return bisect.bisect_right(range(1, min(most, LONGEST_CONTEXT) + 1), room, key=self.total)

    def chunk(self, room: float, tokens: int, most: int) -> int:
        """Returns the rows of a prefill chunk, up to `most`, that fit beside a sequence of this many tokens."""
        rows = most
        while rows > self.least_chunk and self.total(tokens, rows) > room:
            rows = max(rows // 2, self.least_chunk)
        return rows


class MemoryBudget:
    """All the models of a process share one. A claim always comes before anything that is only cached."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.capacity = limit - PROCESS_BYTES  # This much may be claimed or cached.
        self.pass_bytes = 0  # This much is set aside for passes. Only one runs at a time, whatever its model.
        self.freed_buffer_bytes = int(min(FREED_SHARE * limit, MOST_FREED_BYTES))
        self.claims: dict[Hashable, int] = {}
        self.caches: list[PromptCache] = []

    @property
    def room(self) -> float:
        """What a model that is alone may take in all. `plan` has the same figure."""
        return self.capacity + self.pass_bytes

    def set_aside(self, pass_bytes: int) -> None:
        self.capacity -= max(0, pass_bytes - self.pass_bytes)
        self.pass_bytes = max(pass_bytes, self.pass_bytes)

    @property
    def free(self) -> float:
        return self.capacity - sum(self.claims.values())

    @property
    def cached(self) -> int:
        return sum(cache.nbytes for cache in self.caches)

    def room_for(self, cache: PromptCache) -> float:
        """How much one cache may hold, if the others keep what they have."""
        return self.free - sum(other.nbytes for other in self.caches if other is not cache)

    def room_beside(self, *owners: Hashable) -> float:
        """How much these owners and a pass may take, if all other claims and the caches stay as they are."""
        return self.pass_bytes + self.free - self.cached + sum(self.claims.get(owner, 0) for owner in owners)

    def make_room(self, last: PromptCache | None = None) -> bool:
        """Shrink the caches to what the claims leave. Returns False while some are still being written out."""
        for cache in sorted(self.caches, key=lambda cache: cache is last):
            cache.shrink(max(0, self.room_for(cache)))
        return not any(cache.writing for cache in self.caches) or self.cached <= self.free


class SequenceSize:
    """The memory that one running sequence takes, by its length."""

    def __init__(self, new_sequence: Callable[[], Sequence]) -> None:
        """A few tokens are run, to see what the drafters keep."""
        trial = new_sequence()
        quantization = trial.quantization
        self._float = trial.target.cache_size()
        self._quantized = trial.target.cache_size(replace(quantization, start=0)) if quantization else None
        self._quantized_from = quantization.start if quantization else 0
        self._drafter_bytes = trial.drafters.nbytes
        self._drafter_token_bytes = 0
        # Every shard of a target must run every pass, whether or not it has the drafter.
        if trial.target.sharded or any(not method.is_lookup for method in trial.methods):
            trial.prefill([0] * TRIAL_TOKENS, TRIAL_TOKENS)
            trial.drafters.catch_up()
            rows = trial.drafters.snapshot(TRIAL_TOKENS - 1).rows.values()
            copies = 1 if trial.spare_row_prefixes else HEAD_COPIES
            self._drafter_token_bytes = copies * sum(array.nbytes // array.shape[-2] for array in rows)
            self._drafter_bytes = copies * trial.drafters.nbytes

    def at(self, tokens: int) -> int:
        target = self._float.at(tokens)
        if self._quantized and tokens > self._quantized_from:
            target = max(self._float.at(self._quantized_from), self._quantized.at(tokens))
        # Recurrent state is held twice while a round may still be rolled back.
        return target + self._float.state_bytes + self._drafter_bytes + tokens * self._drafter_token_bytes
