"""Sorts a reply into reasoning, answer and tool calls as it is written. One parser serves every family."""

from collections.abc import Collection, Sequence
from itertools import groupby

from .call_writer import CallWriter
from .events import CallDelta, Reasoning, ReplyEvent, Text
from .families.base import Family
from .scanner import NEVER, Malformed, Match, Reader, Scanner, Sink, compiled, literal
from .stops import StopStrings
from .tools import Tool


class _Prose:
    """Holds back trailing white space, which is dropped if only markers follow it."""

    def __init__(self) -> None:
        self.started = False
        self.space: list[str] = []

    def add(self, text: str) -> str:
        words = text.rstrip()
        ready = ""
        if words:
            ready = "".join(self.space) + words
            self.space = []
            self.started = True
        if len(words) < len(text):
            self.space.append(text[len(words) :])
        return ready

    def resume(self, space: str) -> str:
        """What to keep of the white space after a marker: a gap from earlier text, or the first line's indent."""
        if self.started:
            return "" if self.space else space
        self.space = []
        return space.rpartition("\n")[2] if "\n" in space else ""


class _Patterns:
    """The markers to look for in each part of a reply."""

    def __init__(self, family: Family, tool_names: Collection[str], json_answer: bool) -> None:
        call = next_call = NEVER
        if tool_names:
            names = "(?P<name>" + "|".join(map(literal, tool_names)) + ")"
            call = f"{family.header(names)}|{family.unnamed_header}"
            next_call = f"{call}|{family.next_header(names)}"
        start = end = later_start = NEVER
        if family.reasoning:
            start = literal(family.reasoning.start)
            end = literal(family.reasoning.end)
            later_start = start if family.reasoning.anywhere else NEVER

        def any_of(call: str, reasoning: str, ignored: str) -> str:
            return f"(?P<call>{call})|(?P<reasoning>{reasoning})|(?P<turn_end>{family.turn_end})|{ignored}"

        self.reasoning_end = end
        self.next_call = next_call
        self.in_reasoning = f"(?P<call>{call})|{end}"
        self.before_text = any_of(call, start, f"{family.ignored}|{end}")
        self.after_call = any_of(next_call, start, f"{family.ignored}|{end}")
        self.in_text = any_of(call if family.calls_after_text else NEVER, later_start, family.ignored)
        if json_answer:
            self.in_text = NEVER


class OutputParser:
    """The events do not depend on how the text is split into parts, except in how they are split themselves."""

    def __init__(
        self,
        family: Family | None,
        tools: Sequence[Tool] = (),
        *,
        in_reasoning: bool = False,
        stop: Sequence[str] = (),
        one_call: bool = False,
        json_answer: bool = False,
        marker_tokens: Collection[str] = (),
    ) -> None:
        """With no family the reply is plain text. Markers inside a `json_answer` are text too.

        Stop strings apply to the answer alone. One that holds the end of the reasoning can only be meant for the whole
        reply, so it is matched before the text is sorted.
        """
        markers = family.reasoning if family else None
        anywhere = [text for text in stop if markers and markers.end in text]
        self.in_reasoning = in_reasoning
        self.finished = False  # If so, the reply should end here.
        self._tools = {tool.name: tool for tool in tools}
        self._one_call = one_call
        self._scanner = Scanner(() if anywhere else marker_tokens)  # Text that was held back is no longer one token's.
        self._has_stops = bool(stop)
        self._stops = StopStrings([text for text in stop if text not in anywhere])
        self._stops_anywhere = StopStrings(anywhere)
        self._written: list[str] = []  # This is the text that `take_written` has yet to return.
        self._taken = 0  # This counts the characters that it has returned,
        self._settled = 0  # and this those that are sure to come before any stop string.
        self._events: list[ReplyEvent] = []
        self._reasoning = _Prose()
        self._answer = _Prose()
        if family is None or not (tools or family.reasoning):
            self._reader = self._read_plain()
        else:
            self._family = family
            self._patterns = _Patterns(family, self._tools, json_answer)
            self._reader = self._read()

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched or self._stops_anywhere.matched

    def add(self, text: str) -> list[ReplyEvent]:
        """With `marker_tokens`, `text` must be that of one token."""
        text = self._stops_anywhere.add(text)
        if self._scanner.ended:
            text += self._stops_anywhere.flush()
        if self._stops_anywhere.matched:
            self._scanner.ended = True
        self._written.append(text)
        self._scanner.add(text)
        next(self._reader, None)
        self.finished = self.finished or self.stop_string is not None
        events = _joined(self._events)
        self._events.clear()
        return events

    def end(self, text: str = "", cut_off: bool = False) -> list[ReplyEvent]:
        """Takes the last text. The reply was `cut_off` if a limit ended it."""
        self._scanner.ended = True
        self._scanner.cut_off = cut_off
        return self.add(text)

    def take_written(self) -> str:
        """Return more of the reply as the model wrote it, with its markers, but with no part of a stop string."""
        scanner = self._scanner
        is_whole = not self._has_stops or ((self.finished or scanner.ended) and self._stops.matched is None)
        count = (scanner.length if is_whole else self._settled) - self._taken
        if count == 0:
            return ""
        written = "".join(self._written)
        self._written = [written[count:]]
        self._taken += count
        return written[:count]

    def _settle(self) -> None:
        self._settled = self._scanner.position - self._stops.withheld

    def _read_plain(self) -> Reader[None]:
        while True:
            text = self._stops.add(self._scanner.take(len(self._scanner.text)))
            if self._scanner.ended:
                text += self._stops.flush()
            if text:
                self._events.append(Text(text))
            self._settle()
            yield

    def _read(self) -> Reader[None]:
        scanner = self._scanner
        at_start = not self.in_reasoning
        if self.in_reasoning:
            yield from self._read_reasoning()
        after_call = False
        while not self.finished:
            space = yield from scanner.space()
            found = yield from scanner.peek(self._patterns.after_call if after_call else self._patterns.before_text)
            if not found:
                if not at_start and not scanner.text:
                    return
                self._add_answer(space if at_start else self._answer.resume(space))
                found = yield from self._read_answer()
            at_start = False
            after_call = False
            while found and found["call"] is not None and not self.finished:
                after_call = yield from self._read_call_in_answer(found)
                found = None if after_call else (yield from self._read_answer())
            if after_call:
                continue
            if not found or self.finished:
                return
            scanner.take(found.end())
            self.finished = found["turn_end"] is not None
            if found["reasoning"] is not None:
                yield from self._read_reasoning()

    def _until_marker(self, pattern: str, sink: Sink) -> Reader[Match | None]:
        scanner = self._scanner
        while found := (yield from scanner.until(pattern, sink)):
            if found["call"] is not None or not scanner.is_spelled_out():
                break
            sink(scanner.take(1))
        return found

    def _add_answer(self, text: str) -> None:
        self._send_answer(self._stops.add(text))
        self._settle()
        if self._stops.matched is not None and not self.finished:
            self.finished = True
            self._send_space()

    def _send_answer(self, text: str) -> None:
        if ready := self._answer.add(text):
            self._events.append(Text(ready))

    def _send_space(self) -> None:
        if self._answer.space:
            self._events.append(Text("".join(self._answer.space)))
            self._answer.space = []

    def _read_answer(self) -> Reader[Match | None]:
        """Reads text up to the next marker, which is returned unread."""
        found = yield from self._until_marker(self._patterns.in_text, self._add_answer)
        self._send_answer(self._stops.flush())
        if not found:
            self._send_space()
        return found

    def _add_reasoning(self, text: str) -> None:
        self._settle()
        if ready := self._reasoning.add(text):
            self._events.append(Reasoning(ready))

    def _read_reasoning(self) -> Reader[None]:
        scanner = self._scanner
        self.in_reasoning = True
        self._add_reasoning(self._reasoning.resume((yield from scanner.space())))
        while found := (yield from self._until_marker(self._patterns.in_reasoning, self._add_reasoning)):
            if found["call"] is None:
                scanner.take(found.end())
                break
            scanner.mark()
            try:
                calls = yield from self._read_last_calls(found)
            except Malformed:
                self._add_reasoning(scanner.back_off(found.end()))
                continue
            scanner.unmark()
            for events in calls:
                if not self.finished:
                    self._events += events
                    self._count_call()
            break
        self.in_reasoning = False

    def _read_last_calls(self, found: Match) -> Reader[list[list[ReplyEvent]]]:
        """Calls in reasoning are real if nothing follows them: the model forgot to close it. Others are only drafts."""
        scanner = self._scanner
        patterns = self._patterns
        calls: list[list[ReplyEvent]] = []
        while found:
            calls.append([])
            yield from self._read_call(found, calls[-1])
            yield from scanner.space()
            found = yield from scanner.peek(patterns.next_call)
        after_reasoning = compiled(patterns.reasoning_end).split(scanner.marked(), maxsplit=1)[1:]
        if any(map(compiled(patterns.next_call).search, after_reasoning)):  # An unclosed draft ran on into a real call.
            raise Malformed
        yield from scanner.accept(f"{patterns.reasoning_end}|{self._family.ignored}")
        yield from scanner.space()
        if (scanner.text or scanner.cut_off) and not (yield from scanner.peek(self._family.turn_end)):
            raise Malformed
        return calls

    def _read_call_in_answer(self, found: Match) -> Reader[bool]:
        """What turns out not to be a call is read again as text, so that nothing is lost."""
        scanner = self._scanner
        scanner.mark()
        try:
            yield from self._read_call(found, self._events)
        except Malformed:
            if scanner.cut_off:  # The finish reason tells the client why a call is missing.
                scanner.unmark()
                scanner.take(len(scanner.text))
            else:
                self._add_answer(scanner.back_off(found.end()))
            return False
        scanner.unmark()
        self._count_call()
        return True

    def _count_call(self) -> None:
        self._settle()
        self.finished = self._one_call

    def _read_call(self, header: Match, events: list[ReplyEvent]) -> Reader[None]:
        if header["name"] is None:
            events += yield from self._read_unnamed()
            return
        self._scanner.take(header.end())
        call = CallWriter(self._tools[header["name"]], events)
        try:
            yield from self._family.read_arguments(self._scanner, call)
        except Malformed:
            call.drop()
            raise
        call.finish()

    def _read_unnamed(self) -> Reader[list[ReplyEvent]]:
        """No grammar has held a call in this form, so it does not count as one to a strict tool."""
        calls = yield from self._family.read_unnamed(self._scanner, list(self._tools.values()))
        if not calls or any(name not in self._tools or self._tools[name].strict for name, _ in calls):
            raise Malformed
        events: list[ReplyEvent] = []
        for name, arguments in calls[:1] if self._one_call else calls:
            call = CallWriter(self._tools[name], events)
            for key, value in arguments.items():
                call.put(key, value)
            call.finish()
        return events


def _joined(events: list[ReplyEvent]) -> list[ReplyEvent]:
    """Neighbouring parts of one text become one event."""
    joined: list[ReplyEvent] = []
    for kind, group in groupby(events, type):
        if kind in (Text, Reasoning, CallDelta):
            joined.append(kind("".join(event.text for event in group)))  # type: ignore[union-attr]
        else:
            joined += group
    return joined
