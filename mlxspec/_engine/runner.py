"""The thread that does an engine's MLX work for Python's callers.

MLX ties a lazy array to the thread that made it. With all of them on this one, a caller may be on any thread or event
loop, and calls that overlap share a batch and a prompt cache.
"""

import math
import queue
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from .._chat.result import Chunk
from .._decode.request import Status
from .._errors import MlxspecError
from .._machine import wired_memory
from .._options import Options
from .admission import Limits
from .batching import CacheSettings, make_scheduler
from .core import EngineCore, kv_quantization
from .memory import MemoryBudget, resident_limit
from .scheduler import Scheduler
from .stream import ReplyStream

CLOSED = "This engine is closed. Load the model again."
READ_AHEAD = 64  # A reply that is streamed waits for its reader when it is this many tokens ahead, if it runs alone.

Delivery = Chunk | BaseException


@dataclass(eq=False)
class Call:
    """`deliver` is called on the runner's thread. The last thing that it gets is an error or has the result."""

    stream: ReplyStream
    deliver: Callable[[Delivery], object]
    is_streamed: bool = False  # If not, only the last chunk is delivered.
    tokens_read: int = 0

    @property
    def is_awaited(self) -> bool:
        lead = READ_AHEAD if self.is_streamed else math.inf
        return len(self.stream.request.reply.tokens) < self.tokens_read + lead


class Runner:
    """Any thread may call the public methods. They only queue a command, so even a finalizer can."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._memory = MemoryBudget(resident_limit())
        self._schedulers: dict[Hashable, Scheduler] = {}
        self._calls: dict[Call, Scheduler] = {}
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: list[tuple[Call, Delivery]] = []
        self._wiring: ExitStack | None = None
        self._submitting = threading.RLock()  # No call may be queued after the command to stop.
        self._is_closed = False
        self._is_running = True
        self._thread = threading.Thread(target=self._run, name="mlxspec", daemon=True)
        self._thread.start()

    @contextmanager
    def running(self, *calls: Call) -> Iterator[None]:
        """Start these calls. Those that have not ended when the block is left are cancelled."""
        with self._submitting:
            if self._is_closed:
                raise MlxspecError(CLOSED)
            self._commands.put(partial(self._add, calls))
        try:
            yield
        finally:
            self._commands.put(partial(self._cancel, calls))

    def advance(self, call: Call) -> None:
        """Hear that a call's reader has taken a token."""
        call.tokens_read += 1
        if call.tokens_read % (READ_AHEAD // 2) == 0:
            self._commands.put(lambda: None)

    def clear_cache(self) -> None:
        self._commands.put(self._clear_cache)

    def close(self) -> None:
        """End every call with an error, and wait until the thread has let go of the model."""
        with self._submitting:
            self._is_closed = True
            self._commands.put(self._stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while self._is_running:
            try:
                self._work()
            except BaseException as error:  # No caller may be left waiting.
                self._fail(error)
            self._deliver()
        del self._core
        mx.clear_streams()

    def _work(self) -> None:
        """Carry out a command, or step each scheduler. With nothing to do, wait for a command."""
        if self._commands.empty() and any(call.is_awaited for call in self._calls):
            self._step()
        else:
            self._commands.get()()
        if self._wiring and not self._calls:
            self._rest()

    def _step(self) -> None:
        if self._wiring is None:
            self._wiring = ExitStack()
            self._wiring.enter_context(wired_memory())
        busy = [scheduler for scheduler in self._schedulers.values() if scheduler.busy]
        for scheduler in busy:
            scheduler.step()
            if len(busy) > 1:  # A pass that it has queued could fail while another scheduler waits.
                scheduler.settle()
        for call in list(self._calls):
            if call.stream.request.status is not Status.WAITING:
                self._collect(call)

    def _collect(self, call: Call) -> None:
        try:
            for chunk in call.stream.take():
                if call.is_streamed or chunk.result:
                    self._outbox.append((call, chunk))
        except BaseException as error:
            self._outbox.append((call, error))
        if call.stream.request.status is Status.FINISHED:
            del self._calls[call]

    def _deliver(self) -> None:
        """This comes last, so that a caller whose reply has ended finds the device at rest."""
        outbox = self._outbox
        self._outbox = []
        for call, delivery in outbox:
            try:
                call.deliver(delivery)
            except RuntimeError:  # Its event loop has closed.
                self._commands.put(partial(self._cancel, (call,)))

    def _rest(self) -> None:
        for scheduler in self._schedulers.values():
            scheduler.settle()
        wiring = self._wiring
        self._wiring = None
        if wiring:
            wiring.close()

    def _add(self, calls: tuple[Call, ...]) -> None:
        for call in calls:
            try:
                scheduler = self._scheduler(call.stream.request.options)
            except Exception as error:
                self._outbox.append((call, error))
            else:
                scheduler.add(call.stream.request)
                self._calls[call] = scheduler

    def _scheduler(self, options: Options) -> Scheduler:
        """Calls can share one if they draft alike and have one kind of KV cache. A new one replaces those at rest."""
        methods = tuple(map(id, self._core.active_methods(options)))
        drafts = (options.num_draft_tokens, options.max_draft_tokens, options.tree_nodes)
        key = (methods, drafts, kv_quantization(options))
        if key not in self._schedulers:
            self._close_schedulers_at_rest()
            self._schedulers[key] = make_scheduler(self._core, options, Limits(), CacheSettings(), self._memory)
        return self._schedulers[key]

    def _close_schedulers_at_rest(self) -> None:
        for key, scheduler in list(self._schedulers.items()):
            scheduler.settle()
            if not scheduler.busy:
                self._schedulers.pop(key).close()

    def _cancel(self, calls: tuple[Call, ...]) -> None:
        for call in calls:
            if scheduler := self._calls.pop(call, None):
                scheduler.abort(call.stream.request)

    def _clear_cache(self) -> None:
        for cache in self._memory.caches:
            cache.clear()
        mx.clear_cache()

    def _fail(self, error: BaseException) -> None:
        self._outbox += [(call, error) for call in self._calls]
        self._calls.clear()
        self._schedulers.clear()
        self._memory = MemoryBudget(self._memory.limit)
        with suppress(RuntimeError):  # Metal may report more of the same failure.
            mx.synchronize()

    def _stop(self) -> None:
        self._is_running = False
        self._outbox += [(call, MlxspecError(CLOSED)) for call in self._calls]
        self._cancel(tuple(self._calls))
        self._close_schedulers_at_rest()
        self._memory.claims.clear()
