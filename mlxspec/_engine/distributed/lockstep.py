"""A scheduler on several processes that each hold a shard of the target.

The first rank schedules as usual, and announces each piece of work before it does it. The others do only what is
announced, so their clocks and their memory decide nothing.
"""

import itertools
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Any

import mlx.core as mx

from ..._chat.prompt import EncodedPrompt
from ..._decode.request import Request, Status
from ..._decode.sequence import Sequence
from ..._decode.sharded import broadcast
from ..._errors import MlxspecError
from ..core import EngineCore
from ..scheduler import Scheduler
from .watchdog import Watchdog

IDLE_SECONDS = 0.1  # Waiting for an announcement keeps a core busy, so an idle follower sleeps first.


class WorkKind(IntEnum):
    IDLE = auto()
    START = auto()
    PREFILL = auto()
    DECODE = auto()
    RELEASE = auto()
    STOP = auto()


class _Rank(Scheduler):
    def __init__(self, core: EngineCore, *arguments: Any) -> None:
        super().__init__(core, *arguments)
        assert core.source.ranks is not None
        self.group = core.source.ranks
        self.watchdog = Watchdog()

    def _take(self, request: Request) -> Sequence:
        """Each rank has its own prompt cache, so they look for the longest prefix that all of them have."""
        most = len(request.context)
        while True:
            sequence = self.cache.take(request, most)
            own = [sequence.cache.length * (rank == self.group.rank()) for rank in range(self.group.size())]
            lengths: Any = mx.distributed.all_sum(mx.array(own), group=self.group, stream=mx.cpu).tolist()
            most = min(lengths)
            if most == max(lengths):
                return sequence

    def close(self) -> None:
        self.watchdog.stop()
        super().close()

    @contextmanager
    def _failing(self, requests: list[Request]) -> Iterator[None]:
        """After a failure on one rank, the ranks are out of step, and none can go on."""
        yield


class Leader(_Rank):
    def __init__(self, core: EngineCore, *arguments: Any) -> None:
        super().__init__(core, *arguments)
        self._numbers: dict[Request, int] = {}
        self._counter = itertools.count()

    def _announce(self, *values: int) -> None:
        broadcast([int(value) for value in values], self.group)
        self.watchdog.beat()

    def step(self) -> None:
        if not self.busy:
            self._announce(WorkKind.IDLE)
        self.watchdog.beat()
        super().step()

    def _take(self, request: Request) -> Sequence:
        number = self._numbers[request] = next(self._counter)
        checkpoints = request.prompt.checkpoints
        salt = request.options.cache_salt.encode()
        sizes = [request.reply.room, len(salt), len(checkpoints)]
        self._announce(WorkKind.START, number, *sizes, *salt, *checkpoints, *request.context)
        return super()._take(request)

    def _run_chunk(self, request: Request, size: int, checkpoints: Collection[int]) -> None:
        self._announce(WorkKind.PREFILL, self._numbers[request], size, *checkpoints)
        super()._run_chunk(request, size, checkpoints)

    def _decode(self, requests: list[Request]) -> None:
        self._announce(WorkKind.DECODE, *(self._numbers[request] for request in requests))
        super()._decode(requests)

    def _release(self, request: Request) -> None:
        if request in self._numbers:
            self._announce(WorkKind.RELEASE, self._numbers.pop(request))
        super()._release(request)

    def close(self) -> None:
        self._announce(WorkKind.STOP)
        super().close()


class Follower(_Rank):
    def follow(self) -> None:
        """Do what the first rank announces, until it stops."""
        requests: dict[int, Request] = {}
        # A signal usually reaches every rank, and then the first announces the stop. Otherwise this one leaves alone.
        while not self.watchdog.signal_is_overdue:
            work, *values = broadcast([], self.group)
            self.watchdog.beat()
            self.cache.step(idle=work == WorkKind.IDLE)
            if work == WorkKind.STOP:
                return
            if work == WorkKind.IDLE:
                time.sleep(IDLE_SECONDS)
            elif work == WorkKind.START:
                requests[values[0]] = self._start(*values[1:])
            elif work == WorkKind.PREFILL:
                self._run_chunk(requests[values[0]], values[1], values[2:])
            elif work == WorkKind.DECODE:
                self._follow_round([requests[number] for number in values])
            elif work == WorkKind.RELEASE:
                self.abort(requests.pop(values[0]))
        raise MlxspecError("This rank was stopped while the first was still serving, so the server ends.")

    def _start(self, room: int, salt_bytes: int, count: int, *values: int) -> Request:
        options = self.core.defaults.updated({"max_tokens": room, "cache_salt": bytes(values[:salt_bytes]).decode()})
        values = values[salt_bytes:]
        request = self.core.request(EncodedPrompt(list(values[count:]), checkpoints=values[:count]), options)
        self.running.append(request)
        self.admission.claim(request, always=True)
        request.begin_prefill(self._take(request))
        return request

    def _follow_round(self, requests: list[Request]) -> None:
        for request in requests:
            if request.status is Status.PREFILLING:
                request.begin_decoding()
            if self.admission.has_outgrown_its_claim(request):
                self.admission.claim(request, always=True)
                self.memory.make_room()
        self._decode(requests)
