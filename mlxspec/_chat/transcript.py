"""Reads a reply as it is decoded. It makes a chunk of each token, and says when the text should end the reply."""

import json
from dataclasses import replace

from .._decode.reply import Token
from .events import CallEnd, Reasoning, ReplyEvent, Text
from .grammar.demands import Demands
from .parser import OutputParser
from .result import Chunk, ToolCall
from .validation import check_answer, check_call


class Transcript:
    def __init__(self, parser: OutputParser, demands: Demands | None = None) -> None:
        """A reply that does not meet its `demands` ends with an error."""
        self.error: Exception | None = None  # If the reply could not be read, this says why.
        self.reasoning_tokens = 0
        self.calls: list[ToolCall] = []
        self.unreported: list[Token] = []  # No event has these tokens yet.
        self.ending = Chunk(text="")  # At the reply's end, this gets what was held back.
        self._parser = parser
        self._demands = demands or Demands()
        self._chunks: list[Chunk] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._answer: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def answer(self) -> str:
        return "".join(self._answer)

    @property
    def stop_string(self) -> str | None:
        return self._parser.stop_string

    @property
    def is_over(self) -> bool:
        return self._parser.finished or self.error is not None

    def add(self, token: Token) -> None:
        try:
            self._add(token)
        except Exception as error:  # One reply that cannot be read must not end the others in its round.
            self.error = error

    def end(self, text: str, cut_off: bool) -> None:
        try:
            self._end(text, cut_off)
        except Exception as error:
            self.error = self.error or error

    def take_chunks(self) -> list[Chunk]:
        """Return the chunks that have come since the last call."""
        chunks = self._chunks
        self._chunks = []
        return chunks

    def _add(self, token: Token) -> None:
        was_reasoning = self._parser.in_reasoning
        events = self._parser.add(token.text)
        if was_reasoning or self._parser.in_reasoning:
            self.reasoning_tokens += 1
            self.unreported.append(token._replace(logprobs=None))  # The protocols score only the answer.
        else:
            self.unreported.append(token)
        events = self._recorded(events)
        text = self._take_text()
        self._chunks.append(
            Chunk(text=text, events=events, token=token.id, origin=token.origin, logprobs=token.logprobs)
        )

    def _end(self, text: str, cut_off: bool) -> None:
        events = self._recorded([] if self._parser.finished else self._parser.end(text, cut_off))
        if any(token.logprobs for token in self.unreported):
            events += self._recorded([Text("")])
        self.ending = Chunk(text=self._take_text(), events=events)
        if not self.calls and (self._parser.finished or not cut_off):
            check_answer(self._demands, self.answer, self.stop_string)

    def _take_text(self) -> str:
        self._text.append(self._parser.take_written())
        return self._text[-1]

    def _recorded(self, events: list[ReplyEvent]) -> list[ReplyEvent]:
        """Keep the reply's parts. The first event is given the tokens that were read since the last."""
        for event in events:
            match event:
                case Reasoning(text):
                    self._reasoning.append(text)
                case Text(text):
                    self._answer.append(text)
                case CallEnd(identity, name, arguments):
                    check_call(self._demands, name, arguments)  # This also keeps back the call's closing brace.
                    self.calls.append(ToolCall(identity, name, json.loads(arguments)))
        if events:
            events[0] = replace(events[0], tokens=self.unreported)
            self.unreported = []
        return events
