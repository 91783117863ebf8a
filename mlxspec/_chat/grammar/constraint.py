"""What a reply may say next: its grammar, and the budget for its reasoning.

The logits are masked for each path of a draft, so the reply is the one that plain decoding gives.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from ..._decode.vocabulary import Spelling
from ..reasoning import ReasoningMarkers
from .matcher import Matcher

TAIL = 96  # This many bytes hold any marker.


class Phase(Enum):
    OPENING = auto()  # The reply may yet begin with reasoning.
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class State:
    phase: Phase
    tail: bytes = b""  # These are the last bytes since the phase began.
    spent: int = 0  # This counts the tokens of reasoning.
    forced: int = 0  # This counts the tokens written so far of an ending that the budget forces.


@dataclass(frozen=True)
class Thinking:
    """A model's markers for reasoning, and the limit on it."""

    markers: ReasoningMarkers
    is_open: bool  # If so, the prompt has opened the reasoning.
    budget: int | None = None
    end_token: int | None = None  # If the closing marker is a token, the same text in other tokens only quotes it.
    call_marker: str = ""  # A call that has to be made also ends the reasoning, since models forget to close it.


class ReplyConstraint:
    def __init__(
        self,
        spelling: Spelling,
        size: int,
        known_ids: int,
        end_tokens: Collection[int],
        matcher: Matcher | None,
        holds_whole_answer: bool,
        thinking: Thinking | None,
    ) -> None:
        """A matcher that `holds_whole_answer` waits while the model reasons. Any other reads every token."""
        self._spelling = spelling
        self._size = size
        self._known_ids = known_ids
        self._end_tokens = sorted(end_tokens)
        self._matcher = matcher
        self._waits = matcher is not None and holds_whole_answer
        self._thinking = thinking
        self._masks: dict[tuple[int, ...], np.ndarray] = {}  # A round asks for each path's while it drafts, and again.
        self._state = State(Phase.ANSWER)
        if thinking:
            markers = thinking.markers
            self._state = State(Phase.REASONING if thinking.is_open else Phase.OPENING)
            self._ending = spelling.encode(markers.before_end) + spelling.encode(markers.end)
            self._opening_token = spelling.encode(markers.start.removeprefix(markers.shared_start))[0]

    @property
    def problem(self) -> str | None:
        return self._matcher.problem if self._matcher else None

    def is_idle(self, tokens: int) -> bool:
        """Whether every token is sure to be allowed for this many more."""
        thinking = self._thinking
        if self._matcher:
            return False
        if thinking is None or thinking.budget is None:
            return True
        if self._state.phase is Phase.ANSWER and not thinking.markers.anywhere:
            return True
        return self._state.spent + tokens <= thinking.budget

    def allowed(self, path: Sequence[int]) -> np.ndarray:
        """[vocabulary]: the tokens that may come next, if the reply so far went on by this path."""
        key = tuple(path)
        if key not in self._masks:
            self._masks[key] = np.ones(self._size, bool)
            if set(path).isdisjoint(self._end_tokens):  # A row after an end token is never reached.
                self._fill(self._masks[key], *self._after(path))
        return self._masks[key]

    def advance(self, tokens: list[int]) -> None:
        self._masks.clear()
        self._state, matched = self._after(tokens)
        if self._matcher:
            self._matcher.advance(matched)

    def _fill(self, row: np.ndarray, state: State, matched: list[int]) -> None:
        if self._waits and state.phase is Phase.REASONING:
            row[self._end_tokens] = False
        elif self._matcher:
            legal = self._matcher.allowed(matched)
            if legal is None or not legal.any():  # Nor is a row after an illegal token.
                return
            row[:] = legal
        thinking = self._thinking
        if thinking is None or not self._is_spent(state):
            return
        if state.phase is Phase.REASONING:
            ending = self._ending[min(state.forced, len(self._ending) - 1)]
            if row[ending]:  # Otherwise a strict call is being written, which has to end first.
                row[:] = False
                row[ending] = True
        elif self._may_open(state) and state.tail.endswith(thinking.markers.shared_start.encode()):
            row[self._opening_token] = False
            if not row.any():
                row[self._opening_token] = True

    def _is_spent(self, state: State) -> bool:
        budget = self._thinking.budget if self._thinking else None
        return budget is not None and state.spent >= budget

    def _may_open(self, state: State) -> bool:
        may_reopen = self._thinking is not None and self._thinking.markers.anywhere and not self._waits
        return state.phase is Phase.OPENING or may_reopen

    def _after(self, tokens: Sequence[int]) -> tuple[State, list[int]]:
        """The state after these further tokens, and those of them that the matcher has to read."""
        state = self._state
        matched: list[int] = []
        for token in tokens:
            is_waiting = self._waits and state.phase is Phase.REASONING
            if not is_waiting:
                matched.append(token)
            if self._thinking is None or (state.phase is Phase.ANSWER and not self._may_open(state)):
                continue
            data = self._spelling.token_bytes(token) if token < self._known_ids else b""
            state = replace(state, tail=state.tail[-TAIL:] + data)
            call_marker = self._thinking.call_marker
            if state.phase is not Phase.REASONING:
                state = _outside_reasoning(state, self._thinking.markers)
            elif is_waiting and call_marker and state.tail.endswith(call_marker.encode()):
                matched += self._spelling.encode(call_marker)
                state = State(Phase.ANSWER, spent=state.spent)
            else:
                state = self._inside_reasoning(state, token, self._thinking)
        return state, matched

    def _inside_reasoning(self, state: State, token: int, thinking: Thinking) -> State:
        is_text = thinking.end_token is None
        if token == thinking.end_token or (is_text and thinking.markers.end.encode() in state.tail):
            return State(Phase.ANSWER, spent=state.spent)
        if not self._is_spent(state):
            return replace(state, spent=state.spent + 1)
        is_forced = token == self._ending[min(state.forced, len(self._ending) - 1)]
        return replace(state, forced=state.forced + 1 if is_forced else 0)


def _outside_reasoning(state: State, markers: ReasoningMarkers) -> State:
    start = markers.start.encode()
    is_first = state.tail.lstrip().startswith(start) if state.phase is Phase.OPENING else False
    if is_first or (state.phase is Phase.ANSWER and start in state.tail):
        return State(Phase.REASONING, spent=state.spent)
    if state.phase is Phase.OPENING and not start.startswith(state.tail.lstrip()):
        return replace(state, phase=Phase.ANSWER)
    return state
