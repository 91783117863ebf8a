"""One request, from its arrival to its end. Every caller's prompt becomes one of these."""

import time
from collections.abc import Collection
from enum import Enum, auto
from functools import partial

from .._options import Options
from .constraint import ConstrainedSampler, Constraint
from .draft import Source
from .prompt import Prompt
from .reply import Reply
from .sampling import Sampler
from .sequence import Sequence
from .stats import DraftStats


class Status(Enum):
    WAITING = auto()
    PREFILLING = auto()
    DECODING = auto()
    FINISHED = auto()


class Request:
    """Any thread may make a request. From then on, only the scheduler's thread changes it."""

    sequence: Sequence  # It exists from `begin_prefill` to `finish`.
    sampler: Sampler  # It exists from `begin_decoding` to `finish`.

    def __init__(
        self,
        prompt: Prompt,
        options: Options,
        reply: Reply,
        *,
        constraint: Constraint | None = None,
        xtc_spared: Collection[int] = (),
        prediction: list[int] | None = None,
    ) -> None:
        self.prompt = prompt
        self.context = prompt.tokens  # The tokens to prefill. After a preemption, the reply so far is among them.
        self.options = options
        self.reply = reply
        self.constraint = constraint
        self.xtc_spared = xtc_spared
        self.prediction = prediction or []  # The tokens of the text that the reply is expected to resemble.

        self.status = Status.WAITING
        self.finish_reason: str | None = None  # One of stop, length, cancelled, shutdown and failed.
        self.error: BaseException | None = None
        self.failure: Exception | None = None  # A round sets this when the request cannot go on, but others can.
        self.is_retried = False  # It has started again after a GPU time-out.
        self.arrived_at = time.perf_counter()
        self.started_at = 0.0
        self.cached_tokens = 0
        self.committed = 0  # The reply's tokens that its sequence has too. A round that fails may leave more.
        self.stats = DraftStats()
        self._methods: list[str] = []

    def begin_prefill(self, sequence: Sequence) -> None:
        """`sequence` may already hold the start of the prompt."""
        self.status = Status.PREFILLING
        self.sequence = sequence
        sequence.show(self.prompt.images)
        if not self.started_at:
            self.started_at = time.perf_counter()
            self.cached_tokens = sequence.cache.length
        self._methods = [method.name for method in sequence.methods]

    def begin_decoding(self) -> None:
        self.status = Status.DECODING
        target = self.sequence.target
        self.sequence.drafters.begin(self.prediction, len(self.prompt), self.options.cache_salt)
        new_sampler = partial(ConstrainedSampler, self.constraint) if self.constraint else Sampler
        self.sampler = new_sampler(
            self.options,
            target.vocab_size,
            self.sequence.tokens,
            target.backend,
            prompt_length=len(self.prompt),
            xtc_spared=self.xtc_spared,
        )

    def finish(self, reason: str, error: BaseException | None = None) -> Sequence | None:
        """End the request, for whatever reason. Returns its sequence, if that is fit to be used again."""
        if self.status is Status.DECODING and error is None:
            self.sequence.drafters.finish(len(self.sequence.tokens) - len(self.prompt))
        sequence = self._give_up_sequence()
        self.status = Status.FINISHED
        self.finish_reason = reason
        self.error = error
        # After an error, the cache may not match the tokens.
        return sequence if error is None else None

    def preempt(self) -> Sequence | None:
        """Go back to waiting, to go on later from the same token. Returns the sequence."""
        if self.status is Status.DECODING:
            self.context = list(self.sequence.tokens)
        sequence = self._give_up_sequence()
        self.status = Status.WAITING
        return sequence

    @property
    def can_retry(self) -> bool:
        """Whether it can go on from its tokens after a failure. One shard of a model cannot do so alone."""
        is_sharded = self.status is not Status.WAITING and self.sequence.target.sharded
        is_between_rounds = self.committed == len(self.reply.tokens)
        return not self.is_retried and not is_sharded and is_between_rounds

    def _give_up_sequence(self) -> Sequence | None:
        if self.status is Status.WAITING:
            return None
        if self.status is Status.DECODING:
            del self.sampler
        sequence = self.sequence
        del self.sequence
        return sequence

    @property
    def prefilled(self) -> int:
        """How many of the prompt's tokens need no more prefill."""
        if self.reply.tokens or self.status in (Status.DECODING, Status.FINISHED):
            return len(self.prompt)
        return self.sequence.cache.length if self.status is Status.PREFILLING else 0

    def max_depth(self) -> int:
        """How deep the next draft may be."""
        return min(self.reply.room, self.sequence.cache.room()) - 1

    @property
    def method(self) -> str:
        """What drafted, or if nothing did, the method that would have been first."""
        names = dict.fromkeys([*self._methods, *(source.value for source in Source)])
        used = [name for name in names if name in self.stats.methods]
        return "+".join(used or self._methods[:1]) or "none"
