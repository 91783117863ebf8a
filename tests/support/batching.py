"""A scheduler that a test steps by hand, on token ids."""

import math
from dataclasses import replace

import pytest

from mlxspec._decode.request import Status
from mlxspec._engine.admission import Limits
from mlxspec._engine.batching import CacheSettings, make_scheduler
from mlxspec._engine.memory import MemoryBudget
from support.oracles import END


class Batch:
    def __init__(self, core, limits=None, room=math.inf, **cache):
        """`room` is the memory for requests and cached prompts, or a function of the footprint that gives it."""
        self.core = core
        self.memory = MemoryBudget()
        settings = CacheSettings(**{"conversations": 100, "nbytes": math.inf} | cache)
        self.scheduler = make_scheduler(core, core.defaults, limits or Limits(), settings, self.memory)
        self.cache = self.scheduler.cache
        self.room = room(self.scheduler.admission.footprint) if callable(room) else room
        self.memory.capacity = self.memory.claims[core] + self.room

    def send(self, prompt, max_tokens=3, checkpoints=(), **options):
        options = self.core.defaults.updated({"max_tokens": max_tokens, "logit_bias": {END: -100}} | options)
        request = self.core.request(replace(self.core.encode(prompt, options), checkpoints=checkpoints), options)
        self.scheduler.add(request)
        return request

    def finish(self, *requests, each_step=lambda: None):
        for _ in range(1000):
            if all(request.status is Status.FINISHED for request in requests):
                assert [request.error for request in requests if request.error] == []
                return requests[0]
            self.scheduler.step()
            each_step()
        pytest.fail("a request is stuck")

    def ask(self, *arguments, **options):
        request = self.finish(self.send(*arguments, **options))
        self.settle()
        return request

    def settle(self):
        while self.cache.busy:
            self.scheduler.step()
