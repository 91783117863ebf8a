"""Texts that wait to be embedded. The worker does a little of them between rounds, so that no stream stalls."""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import groupby

import mlx.core as mx
import numpy as np

from .._embedding.embedder import Embedder
from .._engine.memory import MemoryBudget
from .._engine.scheduler import Scheduler
from .._errors import GpuTimeoutError, MlxspecError, OptionError, is_gpu_timeout, log

PASS_TOKENS = 1024  # Texts of one length share a pass, up to this many tokens.
STEP_SECONDS = 0.05  # A step ends with the first layer that ends after this long.


class EmbeddingJob:
    """One request's texts. Cancelling its future drops what is left of it."""

    def __init__(self, texts: list[np.ndarray], dimensions: int) -> None:
        self.texts = texts
        self.dimensions = dimensions
        self.future: Future[list[np.ndarray]] = Future()
        self.embeddings: dict[int, np.ndarray] = {}
        self.passes: deque[list[int]] = deque()  # Each has the numbers of its texts.
        lengths = [len(text) for text in texts]
        # The longest come first, so that a job that the memory cannot hold is refused at once.
        numbers = sorted(range(len(texts)), key=lengths.__getitem__, reverse=True)
        for length, group in groupby(numbers, lengths.__getitem__):
            alike = list(group)
            size = max(1, PASS_TOKENS // length)
            self.passes += [alike[start : start + size] for start in range(0, len(alike), size)]

    def end(self, error: Exception | None = None) -> None:
        with suppress(InvalidStateError):  # Its client has left.
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result([self.embeddings[number] for number in range(len(self.texts))])


class EmbeddingQueue:
    """Any thread may append to `jobs`. They take turns, a pass each, so that a question never waits for a library."""

    def __init__(self, embedder: Embedder, memory: MemoryBudget, idle_seconds: float | None = None) -> None:
        """The weights keep their share of the memory even while they are unloaded, so no chat's context changes."""
        if embedder.weight_bytes > memory.capacity:
            raise OptionError("embedding_model", "is larger than {} allows. Use a smaller model.", "memory_limit")
        embedder.load()
        memory.capacity -= embedder.weight_bytes
        self.embedder = embedder
        self.jobs: deque[EmbeddingJob] = deque()
        self._memory = memory
        self._idle_seconds = math.inf if idle_seconds is None else idle_seconds
        self._pass: Iterator[np.ndarray | None] | None = None  # This is the first job's, once it has begun.
        self._used_at = time.monotonic()
        self._next_step_at = 0.0  # By then, replies have had as much time as the last step took.

    def step(self, schedulers: list[Scheduler]) -> None:
        started = time.monotonic()
        if not self.jobs:
            self._unload_if_idle()
            return
        is_shared = any(scheduler.running for scheduler in schedulers)
        if is_shared and started < self._next_step_at:
            return
        for scheduler in schedulers:
            scheduler.settle()
        while self.jobs and self._advance(self.jobs[0], is_shared) and time.monotonic() < started + STEP_SECONDS:
            pass
        self._used_at = time.monotonic()
        self._next_step_at = self._used_at + (self._used_at - started)

    def _advance(self, job: EmbeddingJob, is_shared: bool) -> bool:
        """Runs one layer. Returns False if the job has to wait for memory."""
        try:
            if not job.future.done():
                self._pass = self._pass or self._begin(job, is_shared)
                if self._pass is None:
                    self.jobs.rotate(-1)  # Another job's pass may need less.
                    return False
                if (embeddings := next(self._pass)) is None:
                    return True
                job.embeddings |= zip(job.passes.popleft(), embeddings, strict=True)
                if not job.passes:
                    job.end()
        except Exception as error:  # One job that fails must not end the others.
            with suppress(RuntimeError):  # More of the same work may fail, and Metal would tell the next request.
                mx.synchronize()
            job.end(GpuTimeoutError() if is_gpu_timeout(error) else error)
        self._pass = None
        self._memory.claims.pop(self, None)
        self.jobs.popleft()
        if not job.future.done():
            self.jobs.append(job)
        return True

    def _begin(self, job: EmbeddingJob, is_shared: bool) -> Iterator[np.ndarray | None] | None:
        memory = self._memory
        if not self.embedder.is_loaded:
            self.embedder.load()
        tokens = np.stack([job.texts[number] for number in job.passes[0]])
        needed = self.embedder.pass_bytes(*tokens.shape)
        beyond_set_aside = max(0, needed - memory.pass_bytes)
        if beyond_set_aside > max(0, memory.free + memory.claims.get(self, 0)):
            if is_shared:
                return None
            raise MlxspecError(
                f"A text of {tokens.shape[1]:,} tokens needs {needed / 1e9:.2f} GB, which is more than the models "
                "leave free. Split it into shorter texts, or raise --memory-limit."
            )
        memory.claims[self] = beyond_set_aside
        return self.embedder.embed(tokens, job.dimensions) if memory.make_room() else None

    def _unload_if_idle(self) -> None:
        if self.embedder.is_loaded and time.monotonic() - self._used_at > self._idle_seconds:
            log.info(f"Unloading {self.embedder.stored.name}, as it has been idle.")
            self.embedder.unload()

    def refuse_all(self, error: Exception) -> None:
        """Any thread may call this."""
        for job in list(self.jobs):
            job.end(error)
