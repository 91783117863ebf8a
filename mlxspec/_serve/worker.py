"""The thread that steps the schedulers for the HTTP server, and so does all of its MLX work."""

import queue
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from .._decode.request import Status
from .._embedding.embedder import Embedder
from .._engine.admission import Limits
from .._engine.batching import CacheSettings, fit_context, make_scheduler
from .._engine.core import EngineCore
from .._engine.memory import MemoryBudget, resident_limit
from .._engine.scheduler import Scheduler
from .._errors import MlxspecError, brief, log
from .._machine import wired_memory
from .chat_request import Refusal
from .embedding_queue import EmbeddingJob, EmbeddingQueue
from .metrics import Metrics
from .models import Loaded, ModelPool, ServedModel
from .served_reply import ServedReply

IDLE_SECONDS = 0.2
WRITER_SECONDS = 0.005  # While requests wait for the disk to free their memory, the worker sleeps this long at a time.
SHUTTING_DOWN = "The server is shutting down. Send the request again when it is back."


@dataclass(frozen=True)
class ServerLimits:
    running: int = 32
    prefilling: int = 8  # How many of the running requests may be in the prefill of a long prompt.
    waiting: int = 64
    cache: CacheSettings = field(default_factory=CacheSettings)
    memory: float | None = None
    idle_seconds: float | None = None


def failure(error: BaseException) -> Refusal:
    """Logs an error that is not the request's fault, and words it for the client."""
    log.error(f"A request failed: {type(error).__name__}: {brief(error)}")
    return Refusal(500, f"The reply failed: {brief(error)}.")


class Worker:
    def __init__(self, models: list[ServedModel], limits: ServerLimits, embedder: Embedder | None = None) -> None:
        self.limits = limits
        self.metrics = Metrics()
        self.memory = MemoryBudget(resident_limit() if limits.memory is None else limits.memory)
        # This comes first, so that the models' contexts fit what it leaves.
        self.embeddings = EmbeddingQueue(embedder, self.memory, limits.idle_seconds) if embedder else None
        self.pool = ModelPool(models, self.memory, self._make_scheduler, limits.idle_seconds)
        self.stopping = False
        self._is_learning = False
        self.streams: dict[ServedReply, ServedModel] = {}
        # None only wakes the worker. In Python 3.11, a SimpleQueue that wakes just past its timeout waits for ever.
        self._arrivals: queue.Queue[tuple[ServedReply, ServedModel] | None] = queue.Queue()
        self._places = threading.BoundedSemaphore(limits.running + limits.waiting)

    def _make_scheduler(self, core: EngineCore) -> Scheduler:
        limits = Limits(self.limits.running, self.limits.prefilling, responsive=True)
        scheduler = make_scheduler(core, core.defaults, limits, self.limits.cache, self.memory)
        try:
            fit_context(core, scheduler, limit_was_given=self.limits.memory is not None)
        except MlxspecError:
            scheduler.close()
            raise
        return scheduler

    def acquire(self, model: ServedModel) -> Future[Loaded]:
        """Any thread may call this. Afterwards it must `submit` a stream, release the model or withdraw."""
        if self.stopping:
            raise Refusal(503, SHUTTING_DOWN)
        if self.pool.waiting >= self.limits.running + self.limits.waiting:
            raise self._queue_is_full()
        future = self.pool.acquire(model)
        if not future.done():
            self._arrivals.put(None)
        return future

    def submit(self, stream: ServedReply, model: ServedModel) -> None:
        """Any thread may call this. The worker releases the model when the stream ends."""
        self._take_place()
        self._arrivals.put((stream, model))

    def embed(self, job: EmbeddingJob) -> None:
        """Any thread may call this."""
        assert self.embeddings is not None
        self._take_place()
        job.future.add_done_callback(lambda _: self._places.release())
        self.embeddings.jobs.append(job)
        self._arrivals.put(None)

    def _take_place(self) -> None:
        if self.stopping:
            raise Refusal(503, SHUTTING_DOWN)
        if not self._places.acquire(blocking=False):
            raise self._queue_is_full()

    @property
    def _is_embedding(self) -> bool:
        return bool(self.embeddings and self.embeddings.jobs)

    def _refuse_waiting(self, refusal: Refusal) -> None:
        self.pool.refuse_waiting(refusal)
        if self.embeddings:
            self.embeddings.refuse_all(refusal)

    def _queue_is_full(self) -> Refusal:
        return Refusal(429, f"{self.limits.waiting} requests are waiting. Try again, or raise --max-queue.")

    def run(self) -> None:
        """Serve until `stopping` is set. Memory stays wired between requests, as wiring it again is slow."""
        with wired_memory():
            while not self.stopping:
                self.step(self._patience())
        self._receive(0)
        self._refuse_waiting(Refusal(503, SHUTTING_DOWN))
        for stream in list(self.streams):
            self._scheduler(stream).abort(stream.request, "shutdown")
            self._close(stream)
        for scheduler in self.pool.schedulers:
            scheduler.close()

    def abandon(self, refusal: Refusal) -> None:
        """Send every client an error, when the worker's own thread cannot go on. Any thread may call this."""
        self.stopping = True
        self._refuse_waiting(refusal)
        streams = list(self.streams)
        with suppress(queue.Empty):
            while True:
                if arrival := self._arrivals.get_nowait():
                    streams.append(arrival[0])
        for stream in streams:
            stream.deliver(refusal)

    def _patience(self) -> float:
        """How long the next step may wait for a request to arrive."""
        if self._is_learning:
            return 0
        caches = self.memory.caches
        if not self.streams and not self._is_embedding and not any(cache.busy for cache in caches):
            return WRITER_SECONDS if self.pool.waiting else IDLE_SECONDS
        decoding = any(stream.request.status is Status.DECODING for stream in self.streams)
        return WRITER_SECONDS if not decoding and any(cache.writing for cache in caches) else 0

    def step(self, patience: float = 0) -> None:
        """Take in new requests and hang-ups, step each model's scheduler, and pass on what they wrote."""
        self._receive(patience)
        for stream in self.streams:
            if stream.cancelled:
                self._scheduler(stream).abort(stream.request)
        self._learn_or_give_way()
        self.pool.step()
        schedulers = self.pool.schedulers
        for scheduler in schedulers:
            scheduler.step()
        for stream in list(self.streams):
            self._forward(stream)
            if stream.request.status is Status.FINISHED:
                self._close(stream)
        if self.embeddings:
            self.embeddings.step(schedulers)
        self.metrics.waiting.set(self.pool.waiting + sum(len(scheduler.waiting) for scheduler in schedulers))
        self.metrics.running.set(sum(len(scheduler.running) for scheduler in schedulers))
        self.metrics.cache_bytes.set(self.memory.cached)
        self.metrics.cache_entries.set(sum(cache.conversations for cache in self.memory.caches))

    def _learn_or_give_way(self) -> None:
        """A model is in use from the moment that a request asks for it, so learning stops before a prompt is ready."""
        self._is_learning = False
        learners = {model: model.loaded.core.learner for model in self.pool.models if model.loaded}
        if not any(learners.values()):
            return
        is_idle = not (self.pool.is_in_use or self._is_embedding or any(cache.busy for cache in self.memory.caches))
        spare = self.memory.free - self.memory.cached - self.pool.bytes_wanted
        for model, learner in learners.items():
            if learner is None:
                continue
            own = spare - sum(other.nbytes for other in learners.values() if other and other is not learner)
            if not is_idle:
                learner.give_way(own)
            elif not self._is_learning and learner.step(own):
                self._is_learning = True
                model.used_at = time.monotonic()  # --idle-unload lets a lesson end.

    def _scheduler(self, stream: ServedReply) -> Scheduler:
        loaded = self.streams[stream].loaded
        assert loaded is not None
        return loaded.scheduler

    def _receive(self, patience: float) -> None:
        with suppress(queue.Empty):
            while True:
                if arrival := self._arrivals.get(timeout=patience):
                    stream, model = arrival
                    self.streams[stream] = model
                    self._scheduler(stream).add(stream.request)
                patience = 0

    def _forward(self, stream: ServedReply) -> None:
        request = stream.request
        try:
            stream.forward()
        except Exception as error:  # One reply that fails must not end the others.
            self._scheduler(stream).abort(request, "failed", error)
            request.error = error

    def _close(self, stream: ServedReply) -> None:
        request = stream.request
        self.pool.release(self.streams.pop(stream))
        self._places.release()
        self.metrics.record(request)
        if isinstance(request.error, MlxspecError):
            stream.deliver(request.error)
        elif request.error:
            stream.deliver(failure(request.error))
        elif request.finish_reason == "shutdown":
            stream.deliver(Refusal(503, SHUTTING_DOWN))
