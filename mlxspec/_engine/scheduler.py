"""Continuous batching with chunked prefill. It knows no protocol and owns no thread: its caller steps it."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import mlx.core as mx

from .._decode.loop import Decoder
from .._decode.request import Request, Status
from .._decode.round import NotFiniteError
from .._decode.sequence import Sequence
from .._errors import GpuTimeoutError, MlxspecError, brief, is_gpu_timeout, log
from .admission import Admission, Limits
from .core import EngineCore
from .memory import MemoryBudget, MemoryNeeds
from .prompt_cache.base import PromptCache

# In a responsive scheduler, a prefill chunk should take this many seconds while replies wait for it,
CHUNK_SECONDS = 0.25
LONE_CHUNK_SECONDS = 2.0  # and this many while none does.
MIN_CHUNK = 16
RETRY_CHUNK = 128  # After a GPU time-out, a request's chunks are halved, and have at most this many tokens.
OLDEST_EVERY = 3  # One prefill chunk in this many goes to the oldest prompt, and the others to the shortest.


class Scheduler:
    def __init__(
        self,
        core: EngineCore,
        decoder: Decoder,
        new_cache: Callable[[], PromptCache],
        limits: Limits,
        memory: MemoryBudget,
        needs: MemoryNeeds | None,
        footprint: Callable[[int], int] = lambda tokens: 0,
    ) -> None:
        """`needs` sizes the prefill chunks. `footprint` gives the bytes that a sequence claims from `memory`."""
        self.core = core
        self.decoder = decoder
        self.cache = new_cache()
        self.limits = limits
        self.memory = memory
        self.needs = needs
        self._new_cache = new_cache
        self._dtype = core.target.dtype  # All of its sequences were computed in this type.
        self.admission = Admission(self.limits, self.memory, footprint)
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self._uncached: dict[Request, int] = {}  # What requests would have to prefill, until the cache changes.
        self._chunks = 0
        self._prefill_speed = 100.0  # In tokens a second.
        self._next_chunk_at = 0.0  # By then, decoding has had as much time as the last chunk took.

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def abort(self, request: Request, reason: str = "cancelled", error: BaseException | None = None) -> None:
        """End a request from outside. One that has already ended is left as it is."""
        if request.status is not Status.FINISHED:
            self._finish(request, reason, error)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self) -> None:
        """Admit requests, prefill one chunk of one prompt, and run one round for all that are decoding."""
        if self._is_outdated:
            self._start_over()
        if self.cache.busy:
            self._uncached.clear()
        if self.cache.busy or not self.busy:
            self.settle()
        with self._failing([]):
            self.cache.step(idle=not self.busy)
        self.admission.admit(self.waiting, self.running, self._tokens_left)
        if request := self._next_to_prefill():
            self.settle()
            with self._failing([request]):
                self._prefill(request)
        self._renew_claims()
        if decoding := self._decoding():
            with self._failing(decoding):
                self._decode(decoding)
        for request in decoding:
            self._finish_if_done(request)

    def close(self) -> None:
        """Write the prompt cache to its disk, if it has one, and give back its memory."""
        self.cache.close()
        self.memory.claims.pop(self, None)
        self.memory.caches = [cache for cache in self.memory.caches if cache is not self.cache]

    @property
    def bytes_wanted(self) -> int:
        """The free memory that the first waiting request needs, and that growing replies are about to ask for."""
        requests = self.waiting[:1] + list(filter(self.admission.has_outgrown_its_claim, self._decoding()))
        return sum(map(self.admission.wanted_bytes, requests))

    @property
    def starved(self) -> bool:
        """Whether its requests wait for memory that only another scheduler's requests can give back."""
        return bool(self.waiting) and not self.running and self.bytes_wanted > self.memory.free

    # Schedulers that run in lockstep extend these three, and `_release`.
    def _take(self, request: Request) -> Sequence:
        return self.cache.take(request)

    def _run_chunk(self, request: Request, size: int, checkpoints: Collection[int]) -> None:
        request.sequence.prefill_chunk(request.context, size, checkpoints)
        self.cache.after_chunk(request)

    def _decode(self, requests: list[Request]) -> None:
        self.decoder.step(requests)

    def settle(self) -> None:
        """Wait for a pass that was queued ahead, so that its failure is not taken for that of other work."""
        with self._failing(self._decoding()):
            self.decoder.settle()

    def _decoding(self) -> list[Request]:
        return [request for request in self.running if request.status is Status.DECODING]

    def _tokens_left(self, request: Request) -> int:
        if request.status is not Status.WAITING:
            return len(request.context) - len(request.sequence.tokens)
        if request not in self._uncached:
            reusable = self.cache.reusable(request.context, request.options.cache_salt)
            self._uncached[request] = len(request.context) - 1 - reusable
        return self._uncached[request]

    def _next_to_prefill(self) -> Request | None:
        candidates = [request for request in self.running if request.status is not Status.DECODING]
        if not candidates or (self._decoding() and time.perf_counter() < self._next_chunk_at):
            return None
        self._chunks += 1
        if self._chunks % OLDEST_EVERY == 0:
            return min(candidates, key=lambda request: request.arrived_at)
        return min(candidates, key=self._tokens_left)

    def _prefill(self, request: Request) -> None:
        self._uncached.clear()
        # The cache is asked only now, since a prompt that starts the same way may have been prefilled meanwhile.
        if request.status is Status.WAITING:
            request.begin_prefill(self._take(request))
        if tower_bytes := request.prompt.images.tower_bytes:
            self.memory.claims[self] = tower_bytes
        if not self.memory.make_room(last=self.cache):
            return
        if self._tokens_left(request):
            self._prefill_chunk(request)
        if not self._tokens_left(request):
            request.begin_decoding()

    def _prefill_chunk(self, request: Request) -> None:
        started = time.perf_counter()
        before = self._tokens_left(request)
        self._run_chunk(request, self._chunk_size(request), self.cache.checkpoints(request))
        seconds = time.perf_counter() - started
        left = self._tokens_left(request)
        if before - left >= MIN_CHUNK:
            self._prefill_speed = (before - left) / seconds
        if left and self.limits.responsive:
            self._next_chunk_at = time.perf_counter() + seconds

    def _chunk_size(self, request: Request) -> int:
        size = self._usual_chunk_size(request)
        return min(max(size // 2, 1), RETRY_CHUNK) if request.is_retried else size

    def _usual_chunk_size(self, request: Request) -> int:
        most = request.options.prefill_step_size
        if self.needs:
            most = self.needs.chunk(self.memory.room_beside(self.core, request), len(request.context), most)
        if not self.limits.responsive:
            return most
        seconds = CHUNK_SECONDS if self._decoding() else LONE_CHUNK_SECONDS
        least = max(MIN_CHUNK, request.sequence.target.min_prefill_rows)
        return min(max(least, int(seconds * self._prefill_speed)), most)

    def _renew_claims(self) -> None:
        """When a growing reply finds no memory, the request that arrived last goes back to wait."""
        for request in [request for request in self._decoding() if self.admission.has_outgrown_its_claim(request)]:
            while request in self.running and not self.admission.claim(request):
                self._preempt(max(self.running, key=lambda other: other.arrived_at))
            with self._failing([]):
                self.memory.make_room(last=self.cache)

    def _preempt(self, request: Request) -> None:
        log.info("Memory is full, so a request waits for others to end. A larger --memory-limit lets more run at once.")
        self._release(request)
        self.cache.put(request, request.preempt())
        self.waiting.insert(0, request)

    def _finish_if_done(self, request: Request) -> None:
        if request.status is Status.FINISHED:
            return
        if isinstance(request.failure, NotFiniteError):
            with self._failing([request]):
                self.core.take_back_cast()
            if self._is_outdated or request.error:
                return
        if request.failure:
            self._finish(request, "failed", request.failure)
        elif request.constraint and (problem := request.constraint.problem):
            self._finish(request, "failed", MlxspecError(f"The schema could not be followed: {problem}. Simplify it."))
        elif request.reply.finish_reason:
            if self.core.learner:
                self.core.learner.record(request)
            self._finish(request, request.reply.finish_reason)

    @contextmanager
    def _failing(self, requests: list[Request]) -> Iterator[None]:
        """A failure ends the requests that it touched, and no others. After a GPU time-out, each is tried once more."""
        try:
            yield
        except BaseException as error:
            with suppress(RuntimeError):  # More of the same work may fail, and Metal would tell the next request.
                mx.synchronize()
            for request in requests:
                if not is_gpu_timeout(error):
                    self._finish(request, "failed", error)
                elif request.can_retry:
                    self._retry(request)
                else:
                    self._finish(request, "failed", GpuTimeoutError())
            if not isinstance(error, Exception):
                raise
            if not requests:
                log.warning(f"The prompt cache could not keep a sequence: {brief(error)}.")
            if not isinstance(error, MlxspecError):
                self.cache.clear()  # The likeliest cause is a lack of memory.

    def _retry(self, request: Request) -> None:
        """The stopped job may have left the request's cache half written, so only its tokens are kept."""
        log.warning(
            "macOS stopped the GPU's work, as it does when one job keeps the display waiting. Trying once more in "
            "smaller chunks. If this happens often, use a smaller --prefill-step-size."
        )
        request.is_retried = True
        self._requeue(request)

    @property
    def _is_outdated(self) -> bool:
        return self._dtype != self.core.target.dtype

    def _start_over(self) -> None:
        """The target has been reloaded after an overflow. Requests keep their tokens, and nothing else is kept."""
        self.settle()
        for request in reversed(self.running.copy()):
            request.failure = None
            self._requeue(request)
        self.close()
        self.cache = self._new_cache()
        self._uncached.clear()
        self._dtype = self.core.target.dtype

    def _requeue(self, request: Request) -> None:
        self._release(request)
        request.preempt()
        self.cache.put(request, None)
        self.waiting.insert(0, request)

    def _finish(self, request: Request, reason: str, error: BaseException | None = None) -> None:
        """This is the one way for a request to end."""
        self._release(request)
        self.cache.put(request, request.finish(reason, error))

    def _release(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        self._uncached.pop(request, None)
        self.admission.release(request)
        self.decoder.release(request)
