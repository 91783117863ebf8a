"""The page's replies. It asks as an OpenAI client does, and is told of each round with its drafts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Literal

from pydantic import Field

from ..._chat.events import CallEnd, End, Event, Reasoning, Text
from ..._chat.result import Chunk
from ..._decode.reply import TokenOrigin
from ..._decode.request import Status
from ..._decode.trace import Trace, TracedRound
from ..._engine.core import EngineCore
from ..chat_request import ChatRequest, Json, Refusal
from ..fields import set_option
from ..history import History
from ..openai_chat import ChatBody
from ..protocol import Writer
from ..served_reply import ServedReply, Standing, open_reply, spelling

SALT_PREFIX = "page:"
LEARNED_FROM_OTHERS = (TokenOrigin.DRAFTER, TokenOrigin.EARLIER_REPLY)  # Under --learn, these may hold anyone's text.


class PageBody(ChatBody):
    """Lookup drafts from earlier replies, so rejected drafts would show their text.

    A reply for the page therefore shares earlier replies only with those of the same browser. Its salt is too long to
    be guessed, and has a prefix, so that it cannot be made the salt of a client of the API.
    """

    stream: Literal[True] = True
    cache_salt: Annotated[str, Field(min_length=32, max_length=256)]

    def ask(self, history: History) -> ChatRequest:
        request = super().ask(history)
        set_option(request, "cache_salt", "cache_salt", SALT_PREFIX + self.cache_salt)
        return request


@dataclass(eq=False, kw_only=True)
class WatchedReply(ServedReply):
    """It sends one message for each round, and one whenever its prefill has come further."""

    core: EngineCore
    trace: Trace
    _rounds_sent: int = 0
    _standing_sent: Standing | None = None

    @classmethod
    def open(cls, core: EngineCore, ask: ChatRequest) -> "WatchedReply":
        if core.learner:  # It records no reply that has a salt. So `_guess` must keep others' text back instead.
            del ask.options["cache_salt"]
        reply = open_reply(core, ask)
        trace = reply.request.stats.trace = Trace()
        return cls(reply.stream, preface=reply.preface, core=core, trace=trace)

    def _deliver_news(self) -> None:
        if not self._rounds_sent:
            self._send_progress()
        chunks = list(self.stream.take())
        rounds = self.trace.rounds[self._rounds_sent :]
        self._rounds_sent += len(rounds)
        events = [event for chunk in chunks for event in chunk.events]
        if rounds:
            self.deliver(self._text(events) | self._drafting(rounds, iter(chunks)))
        if events and isinstance(events[-1], End):
            self.deliver(events[-1])

    def _send_progress(self) -> None:
        request = self.request
        if self.standing != self._standing_sent:
            self._standing_sent = self.standing
            self.deliver(
                {
                    "type": "progress",
                    "waiting": request.status is Status.WAITING,
                    "prompt": len(request.prompt),
                    "cached": request.cached_tokens,
                    "read": request.prefilled,
                    "seconds": time.perf_counter() - request.started_at if request.started_at else 0,
                    "drafting": self._policy,
                }
            )

    @property
    def _policy(self) -> str:
        options = self.request.options
        if not self.core.active_methods(options):
            return "off"
        return "fixed" if options.num_draft_tokens or options.tree_nodes else "adaptive"

    def _text(self, events: list[Event]) -> Json:
        answer = self.preface + "".join(event.text for event in events if isinstance(event, Text))
        self.preface = ""
        return {
            "type": "rounds",
            "reasoning": "".join(event.text for event in events if isinstance(event, Reasoning)),
            "answer": answer,
            "calls": [
                {"id": event.id, "name": event.name, "arguments": event.arguments}
                for event in events
                if isinstance(event, CallEnd)
            ],
        }

    def _drafting(self, rounds: list[TracedRound], chunks: Iterator[Chunk]) -> Json:
        gain = self.trace.gain
        return {
            "rounds": [self._round(traced, chunks) for traced in rounds],
            "reasons": {traced.back_off.kind: traced.back_off.sentence for traced in rounds if traced.back_off},
            "gain": gain and {"seconds": gain.seconds, "plainSeconds": gain.plain_seconds},
            "written": len(self.request.reply.tokens),
            "speed": self.request.reply.tokens_per_second,
        }

    def _round(self, traced: TracedRound, chunks: Iterator[Chunk]) -> Json:
        return {
            "tokens": [(chunk.text, chunk.origin) for chunk in islice(chunks, traced.written)],
            "accepted": traced.accepted,
            "rejected": [self._guess(*rejected) for rejected in traced.rejected],
            "reason": traced.back_off.kind if traced.back_off else "",
        }

    def _guess(self, token: int, origin: TokenOrigin) -> str | None:
        is_withheld = self.core.learner is not None and origin in LEARNED_FROM_OTHERS
        return None if is_withheld else spelling(self.core, token)["token"]


class PageWriter(Writer):
    """A `WatchedReply` words all else itself."""

    ID_PREFIX = "page"

    def add(self, event: Event) -> Iterator[Json]:
        assert isinstance(event, End)
        self.end = event
        yield self.whole()

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def whole(self) -> Json:
        assert self.end is not None
        return {"type": "end", "reason": "context" if self.end.context_full else self.end.reason}

    def failed(self, refusal: Refusal) -> Json:
        return {"type": "error"} | self.error(refusal)
