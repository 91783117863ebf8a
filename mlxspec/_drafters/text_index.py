"""An index that finds where a text's ending has occurred before, with a fixed amount of work for each token."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LONGEST = 32  # Matches are compared this many tokens back.
KEYS = (12, 4, 2, 1)  # Endings of these lengths are hashed, so that a long match is found behind many short ones.
LINKS = 4  # For each of those, this many of the latest occurrences are examined.
BITS = 32  # A token takes this many.
BREAK = 2**BITS - 1  # It stands before a text and between two, and is no token.
LEAST_TABLE = 3**7
REBUILD_SHARE = 0.1  # When a text grows by this share at once, it is quicker to index all of it again with NumPy.


def pack(tokens: Sequence[int]) -> int:
    """Return the last `LONGEST` tokens as one number. The last token has the highest bits."""
    recent = array("I", tokens[-LONGEST:])
    return int.from_bytes(recent, "little") << BITS * (LONGEST - len(recent))


class Chains(NamedTuple):
    """The positions of a text, linked by the hash of the `key` tokens before each. Zero ends a chain."""

    key: int
    latest: "array[int]"  # The last position with each hash.
    earlier: "array[int]"  # For each position, the one before it with the same hash.

    @classmethod
    def link(cls, key: int, slots: np.ndarray, size: int) -> "Chains":
        """`slots` are the hashes of the positions from `LONGEST` on."""
        ordered = np.sort(slots << BITS | np.arange(LONGEST, LONGEST + slots.size, dtype=np.uint64))
        slots = ordered >> BITS
        positions = ordered.astype(np.uint32)
        is_last = np.ones(slots.size, bool)
        is_last[:-1] = slots[1:] != slots[:-1]
        latest = np.zeros(size, np.uint32)
        latest[slots[is_last]] = positions[is_last]
        earlier = np.zeros(LONGEST + slots.size, np.uint32)
        earlier[positions[1:]] = np.where(is_last[:-1], 0, positions[:-1])
        return cls(key, array("I", latest.tobytes()), array("I", earlier.tobytes()))


class TextIndex:
    """A text with hash chains, as in LZ77. A position is the place of the token that follows a match.

    The hash of an ending is its packed number modulo the table's size, which is a power of three so that every bit
    of the number counts.
    """

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self.tokens = array("I", [BREAK] * LONGEST)
        self.tokens.extend(tokens)
        self._rebuild()

    def __len__(self) -> int:
        """How many tokens it has been given."""
        return len(self.tokens) - LONGEST

    @property
    def nbytes(self) -> int:
        tables = [table for chains in self._chains for table in (chains.latest, chains.earlier)]
        return sum(table.itemsize * len(table) for table in (self.tokens, *tables))

    def extend(self, tokens: Sequence[int]) -> None:
        start = len(self.tokens)
        self.tokens.extend(tokens)
        if len(self.tokens) > len(self._chains[0].latest) or len(tokens) > max(REBUILD_SHARE * start, 4 * LONGEST):
            self._rebuild()
            return
        for position in range(start, len(self.tokens)):
            ending = int.from_bytes(self.tokens[position - KEYS[0] : position], "little")
            for key, latest, earlier in self._chains:
                slot = (ending >> BITS * (KEYS[0] - key)) % len(latest)
                earlier.append(latest[slot])
                latest[slot] = position

    def _rebuild(self) -> None:
        size = LEAST_TABLE
        while size < 1.2 * len(self.tokens):
            size *= 3
        tokens = np.array(self.tokens, np.uint64)
        slots = np.zeros(len(self), np.uint64)
        chains = []
        for key in range(1, KEYS[0] + 1):
            slots = (slots << BITS | tokens[LONGEST - key : -key]) % size
            if key in KEYS:
                chains.append(Chains.link(key, slots, size))
        self._chains = chains[::-1]

    def match_length(self, position: int, ending: int) -> int:
        """How many tokens before a position are the last ones of a packed ending."""
        difference = int.from_bytes(self.tokens[position - LONGEST : position], "little") ^ ending
        return (BITS * LONGEST - difference.bit_length()) // BITS

    def matches(self, ending: int, shortest: int = 1) -> dict[int, int]:
        """Return the lengths of some matches by their positions, the latest first. They are of the longest key."""
        found = {}
        for key, latest, earlier in self._chains:
            position = latest[(ending >> BITS * (LONGEST - key)) % len(latest)]
            for _ in range(LINKS):
                if not position:
                    break
                length = self.match_length(position, ending)
                if length >= key:  # Otherwise only the hash is the same.
                    found[position] = length
                position = earlier[position]
            if found or key <= shortest:
                break
        return found
