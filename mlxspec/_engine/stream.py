"""One reply as every caller reads it, whichever thread steps its scheduler."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx

from .._chat.events import End, Timings
from .._chat.result import Chunk, Result
from .._chat.transcript import Transcript
from .._decode.request import Request
from .._decode.vocabulary import common_subsequence_length


@dataclass(eq=False)
class ReplyStream:
    request: Request
    transcript: Transcript
    backend: str
    context_length: int

    def take(self) -> Iterator[Chunk]:
        """Yield the chunks that have come since the last call. Only the scheduler's thread may call it.

        Once the request has finished, this also yields the last chunk, or raises what ended the reply. A reply that
        was cancelled has no last chunk.
        """
        yield from self.transcript.take_chunks()
        if error := self.request.error or self.transcript.error:
            raise error
        if self.request.finish_reason in ("stop", "length"):
            ending = self.transcript.ending
            yield replace(ending, events=[*ending.events, self._end()], result=self.result())

    def _end(self) -> End:
        request = self.request
        reply = request.reply
        written = len(reply.tokens)
        return End(
            reason=self._reason,
            stop=self.transcript.stop_string,
            prompt=len(request.prompt),
            cached=request.cached_tokens,
            written=written,
            thought=self.transcript.reasoning_tokens,
            drafted=len(request.prediction),
            accepted=common_subsequence_length(reply.tokens, request.prediction),
            context_full=self._reason == "length" and len(request.prompt) + written >= self.context_length,
            timings=Timings(
                prefill_seconds=reply.first_at - request.started_at,
                decode_seconds=reply.last_at - reply.first_at,
                drafted=request.stats.drafted - request.stats.recalled,
                accepted=request.stats.accepted - request.stats.recalled_accepted,
            ),
            tokens=self.transcript.unreported,
        )

    def result(self) -> Result:
        request = self.request
        reply = request.reply
        return Result(
            text=self.transcript.text,
            reasoning=self.transcript.reasoning,
            answer=self.transcript.answer,
            tool_calls=self.transcript.calls,
            tokens=reply.tokens,
            finish_reason=self._reason,
            method=request.method,
            backend=self.backend,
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

    @property
    def _reason(self) -> str:
        reason = str(self.request.finish_reason)
        return "tool_calls" if self.transcript.calls and reason == "stop" else reason
