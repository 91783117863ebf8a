"""Stepping the scheduler on the caller's own thread, for Python and the terminal."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

import mlx.core as mx

from .._chat.prompt import EncodedPrompt, Prompt
from .._decode.reply import Chunk, Result
from .._decode.request import Request, Status
from .._decode.sharded import broadcast
from .._errors import MlxspecError
from .._machine import wired_memory
from .._progress import Progress
from .admission import Limits
from .batching import CacheSettings, make_scheduler
from .core import EngineCore
from .memory import MemoryBudget, resident_limit
from .prompt_cache.last import LastSequence
from .scheduler import Scheduler


class Conversation:
    """It gives one reply at a time with one set of options. Each reuses what the last one's cache shares with it."""

    prompt: EncodedPrompt  # These two are the latest reply's.
    request: Request

    def __init__(self, core: EngineCore, **changes: Any) -> None:
        self.core = core
        self.options = core.defaults.updated(changes)
        self.scheduler = Scheduler(core.decoder(self.options), LastSequence(core.sequences(self.options)))

    def stream(
        self, prompt: Prompt, progress: Progress = lambda done, total: None, goes_on: bool = False
    ) -> Generator[Chunk, None, None]:
        """With `goes_on`, state is checkpointed where the next turn's prompt is likely to leave this one."""
        self.prompt = self._prepare(prompt)
        checkpoints = self.core.prompts.boundaries(self.prompt) if goes_on else []
        self.request = self.core.request(self.prompt, self.options, checkpoints=checkpoints)
        return _on_one_thread(self._run(self.request, progress))

    def _prepare(self, prompt: Prompt) -> EncodedPrompt:
        encoded = self.core.encode(prompt, self.options)
        if self.core.source.ranks:
            return replace(encoded, tokens=broadcast(encoded.tokens, self.core.source.ranks))
        return encoded

    def _run(self, request: Request, progress: Progress) -> Generator[Chunk, None, None]:
        self.scheduler.add(request)
        with wired_memory():
            try:
                while request.status in (Status.WAITING, Status.PREFILLING):
                    progress(request.prefilled, len(request.prompt))
                    self.scheduler.step()
                progress(len(request.prompt), len(request.prompt))
                yield from request.take_chunks()
                while request.status is not Status.FINISHED:
                    self.scheduler.step()
                    yield from request.take_chunks()
            finally:
                self.scheduler.abort(request)  # The reader may have left early.
                self.scheduler.settle()
        finished = result(self.core, request)
        yield Chunk(text=request.reply.pieces[-1], result=finished)


def generate(core: EngineCore, prompt: Prompt, **options: Any) -> Result:
    last = deque(Conversation(core, **options).stream(prompt), maxlen=1).pop()
    assert last.result is not None
    return last.result


def generate_many(core: EngineCore, prompts: Iterable[Prompt], **changes: Any) -> list[Result]:
    """Every prompt is checked before any is run. As many run at once as memory allows, and they share prefixes."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise MlxspecError("generate_many takes a list of prompts. Put the prompt in a list, or use generate.")
    options = core.defaults.updated(changes)
    scheduler = make_scheduler(core, options, Limits(), CacheSettings(conversations=2), MemoryBudget(resident_limit()))
    requests = []
    for index, prompt in enumerate(prompts):
        try:
            encoded = core.encode(prompt, options)
        except MlxspecError as error:
            raise MlxspecError(f"prompts[{index}]: {error}") from error
        requests.append(core.request(encoded, options))
        scheduler.add(requests[-1])
    results = []
    with wired_memory():
        for request in requests:
            while request.status is not Status.FINISHED:
                scheduler.step()
            results.append(result(core, request))
    return results


def result(core: EngineCore, request: Request) -> Result:
    """Sum up a finished request, or raise what ended it."""
    if request.error:
        raise request.error
    assert request.finish_reason is not None
    reply = request.reply
    return Result(
        text="".join(reply.pieces),
        tokens=reply.tokens,
        finish_reason=request.finish_reason,
        method=request.method,
        backend=core.target.backend.name,
        prompt_tokens=len(request.prompt),
        cached_tokens=request.cached_tokens,
        prompt_tps=(len(request.prompt) - request.cached_tokens) / (reply.first_at - request.started_at),
        generation_tps=reply.tokens_per_second,
        rounds=request.stats.rounds,
        drafted=request.stats.drafted,
        accepted=request.stats.accepted,
        peak_memory=mx.get_peak_memory() / 1e9,
        logprobs=None if request.options.logprobs is None else reply.logprobs,
    )


def _on_one_thread(chunks: Generator[Chunk, None, None]) -> Generator[Chunk, None, None]:
    """Between chunks some arrays are still lazy, and MLX ties those to the thread that made them."""
    thread = threading.get_ident()
    with closing(chunks):
        for chunk in chunks:
            yield chunk
            if threading.get_ident() != thread:
                raise MlxspecError("A stream must be read on the thread that began it. Pass its chunks on by a queue.")
