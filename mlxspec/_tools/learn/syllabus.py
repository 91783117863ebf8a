"""Which turns a lesson learns from, which it is judged on, and when one is due. All sizes are in tokens of replies."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Self

from .store import ListedTurn

REPLY_TOKENS = 2048  # Only the start of a longer reply is learned from.
HELD_OUT_TOKENS = 2100  # With this many, a gain of about 3% can be told from chance.
LEAST_HELD_OUT = 3  # No conversation counts for more than one part in this many of those.
LEAST_TOKENS = 2000
MOST_TOKENS = 40_000
NEW_SHARE = 0.25  # The next lesson is due when this share of its size has been written since the last.


def tokens_in(turns: Iterable[ListedTurn]) -> int:
    return sum(min(turn.reply_length, REPLY_TOKENS) for turn in turns)


def first_turns(turns: list[ListedTurn], tokens: float) -> list[ListedTurn]:
    """The fewest that have this many tokens, or else all."""
    for count, turn in enumerate(turns):
        if tokens <= 0:
            return turns[:count]
        tokens -= tokens_in([turn])
    return turns


@dataclass(frozen=True)
class Syllabus:
    held_out: list[ListedTurn]
    training: list[ListedTurn]  # The most useful comes first.
    newest: int  # This is the id of the newest turn that there was.
    missing: int  # The lesson is due when this many more tokens have been written.

    @classmethod
    def of(cls, listing: list[ListedTurn], last_turn: int) -> Self:
        """`listing` has the newest first. The last lesson knew the turns up to `last_turn`.

        The conversations that began last are held out. New turns can only move that line forward, so what has been
        learned from is never held out later.
        """
        by_conversation = defaultdict(list)
        for turn in listing:
            by_conversation[turn.conversation].append(turn)
        held_out = []
        older = []
        wanted: float = HELD_OUT_TOKENS
        share = HELD_OUT_TOKENS / LEAST_HELD_OUT
        for _, turns in sorted(by_conversation.items(), reverse=True):
            if wanted > 0:
                held_out += first_turns(turns, share)
                wanted -= min(tokens_in(turns), share)
            else:
                older.append(turns)
        # Each conversation's newest turn comes before any other's second, so that one long session is not all of it.
        older.sort(key=lambda turns: -turns[0].id)
        training = first_turns([turn for turn in chain(*zip_longest(*older)) if turn], MOST_TOKENS)

        size = tokens_in(training)
        new = tokens_in(turn for turn in listing if turn.id > last_turn)
        missing = max(max(wanted, 0) + LEAST_TOKENS - size, max(LEAST_TOKENS, NEW_SHARE * size) - new, 0)
        return cls(held_out, training, listing[0].id if listing else 0, round(missing))
