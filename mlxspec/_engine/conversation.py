"""Stepping the scheduler on the caller's own thread, for the terminal and the tools."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from .._chat.prompt import EncodedPrompt, PromptInput
from .._chat.result import Chunk, Result
from .._decode.request import Request, Status
from .._decode.sharded import broadcast
from .._machine import wired_memory
from .._progress import Progress
from .admission import Limits
from .batching import CacheSettings, make_scheduler
from .core import EngineCore
from .memory import MemoryBudget, resident_limit
from .prompt_cache.last import LastSequence
from .scheduler import Scheduler
from .stream import ReplyStream

REPLY_TOKENS = 4096  # Learning leaves the memory for a conversation to grow by this much.


class Conversation:
    """It gives one reply at a time with one set of options. Each reuses what the last one's cache shares with it."""

    reply: ReplyStream  # This is the latest.

    def __init__(self, core: EngineCore, **changes: Any) -> None:
        self.core = core
        self.options = core.defaults.updated(changes)
        new_cache = partial(LastSequence, core.sequences(self.options))
        memory = MemoryBudget(resident_limit())
        self._length = 0  # The latest prompt has this many tokens.
        self.scheduler = Scheduler(core, core.decoder(self.options), new_cache, Limits(), memory, core.resolved.memory)

    def stream(
        self, prompt: PromptInput, progress: Progress = lambda done, total: None, goes_on: bool = False
    ) -> Generator[Chunk, None, None]:
        """With `goes_on`, state is checkpointed where the next turn's prompt is likely to leave this one."""
        encoded = self._prepare(prompt)
        self._length = len(encoded)
        self.pause_learning()
        self.reply = self.core.start(self.core.with_checkpoints(encoded) if goes_on else encoded, self.options)
        return self._run(self.reply, progress)

    @property
    def request(self) -> Request:
        return self.reply.request

    def learn(self) -> bool:
        """Between replies, let the core's learner do a short piece of work. Returns whether it had any."""
        return self.core.learner is not None and self.core.learner.step(self._spare_bytes)

    def pause_learning(self) -> None:
        if self.core.learner:
            self.core.learner.give_way(self._spare_bytes)

    @property
    def _spare_bytes(self) -> float:
        needs = self.scheduler.needs
        taken = needs.total(self._length + REPLY_TOKENS) if needs else self.core.weight_bytes
        return self.scheduler.memory.room - taken

    def _prepare(self, prompt: PromptInput) -> EncodedPrompt:
        encoded = self.core.encode(prompt, self.options)
        if self.core.source.ranks:
            return replace(encoded, tokens=broadcast(encoded.tokens, self.core.source.ranks))
        return encoded

    def _run(self, reply: ReplyStream, progress: Progress) -> Generator[Chunk, None, None]:
        request = reply.request
        self.scheduler.add(request)
        with wired_memory():
            try:
                while request.status in (Status.WAITING, Status.PREFILLING):
                    progress(request.prefilled, len(request.prompt))
                    self.scheduler.step()
                progress(len(request.prompt), len(request.prompt))
                while request.status is not Status.FINISHED:
                    yield from reply.take()
                    self.scheduler.step()
            finally:
                self.scheduler.abort(request)  # The reader may have left early.
                self.scheduler.settle()
        yield from reply.take()


def generate(core: EngineCore, prompt: PromptInput, **options: Any) -> Result:
    return _result(Conversation(core, **options).stream(prompt))


def generate_many(core: EngineCore, prompts: Iterable[PromptInput]) -> list[Result]:
    """Answer the prompts in one batch."""
    scheduler = make_scheduler(core, core.defaults, Limits(), CacheSettings(), MemoryBudget(resident_limit()))
    replies = [core.open(prompt, core.defaults) for prompt in prompts]
    for reply in replies:
        scheduler.add(reply.request)
    with wired_memory():
        while scheduler.busy:
            scheduler.step()
    return [_result(reply.take()) for reply in replies]


def _result(chunks: Iterable[Chunk]) -> Result:
    last = deque(chunks, maxlen=1).pop()
    assert last.result is not None
    return last.result
