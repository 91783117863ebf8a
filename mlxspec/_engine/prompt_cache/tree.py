"""A prefix tree of token sequences, whose nodes hold blocks of cached arrays.

A segment never changes once it is made. A sequence that parts from it in the middle hangs its own segment there,
so nothing is split, stored twice or written twice.

A drafter's row for a position depends on the token after it. So a position is shared only if that token is too, and
a segment has one token more than it has positions.
"""

import hashlib
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import mlx.core as mx

from ..._decode.vocabulary import common_prefix_length

SEGMENT = 256  # No segment crosses a multiple of this many positions.

# A block's kind is one of these two, or else the length at which its state is right.
ROWS = "rows"  # No position can be reused without these.
SPARE_ROWS = "spare-rows"  # A draft model's rows, which it can make again.
Kind = str | int
Arrays = dict[str, mx.array]


@dataclass(eq=False)
class CachedBlock:
    segment: "Segment"
    kind: Kind
    arrays: Arrays | None = None  # It is None while the block is only on the disk.
    nbytes: int = 0
    saved: bool = False
    superseded: bool = False  # A conversation has gone past this state, and is not expected to come back.

    @property
    def name(self) -> str:
        return f"{self.segment.name}-{self.kind}"


@dataclass(eq=False)
class Segment:
    name: str
    parent: "Segment | None" = None
    start: int = 0
    tokens: list[int] = field(default_factory=list)
    provisional: bool = False  # It holds a reply, which the next prompt may rewrite.
    blocks: dict[Kind, CachedBlock] = field(default_factory=dict)
    # Children are found by their first position and its two tokens. Only another process's segments can share those.
    children: dict[tuple[int, ...], list["Segment"]] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) - 1

    @property
    def key(self) -> tuple[int, ...]:
        return self.start, *self.tokens[:2]

    def add_child(self, start: int, tokens: list[int]) -> "Segment":
        """A child's name covers all the tokens before it, since its parent's name is part of it."""
        content = self.name.encode() + array("Q", [start, *tokens]).tobytes()
        child = Segment(hashlib.sha256(content).hexdigest()[:32], self, start, tokens)
        self.children.setdefault(child.key, []).append(child)
        return child

    def detach(self) -> None:
        assert self.parent is not None
        siblings = self.parent.children[self.key]
        siblings.remove(self)
        if not siblings:
            del self.parent.children[self.key]

    def all_children(self) -> list["Segment"]:
        return [child for siblings in self.children.values() for child in siblings]

    def subtree(self) -> Iterator["Segment"]:
        stack = [self]
        while stack:
            segment = stack.pop()
            stack += segment.all_children()
            yield segment

    def forks_at(self, position: int) -> bool:
        """Whether stored sequences go on from this position in more than one way."""
        ways = sum(key[0] == position for key in self.children)
        return ways + (position < self.end) > 1


@dataclass
class Path:
    """The segments that hold the first `length` positions of a sequence."""

    root: Segment
    segments: list[Segment]
    length: int

    def spans(self) -> Iterator[tuple[Segment, int]]:
        """Yield each segment with the position at which the path leaves it."""
        ends = [segment.start for segment in self.segments[1:]] + [self.length]
        return zip(self.segments, ends, strict=False)

    def cut(self, length: int) -> "Path":
        return Path(self.root, [segment for segment in self.segments if segment.start < length], length)

    def states(self) -> list[CachedBlock]:
        """The states on the path, from the shortest length to the longest."""
        found = [
            (kind, block)
            for segment, end in self.spans()
            for kind, block in segment.blocks.items()
            if isinstance(kind, int) and kind <= end
        ]
        return [block for _, block in sorted(found, key=lambda pair: pair[0])]

    def blocks(self) -> list[CachedBlock]:
        """The blocks on the path, each after those without which it is useless."""
        rows = [segment.blocks.get(kind) for kind in (ROWS, SPARE_ROWS) for segment in self.segments]
        ordered = [block for block in rows if block] + self.states()
        return sorted(ordered, key=lambda block: block.segment.start)

    def extend(self, tokens: list[int], length: int, cuts: Collection[int]) -> None:
        """Add segments, with no blocks yet, until the path holds `length` positions."""
        while self.length < length:
            start = self.length
            end = min(length, start - start % SEGMENT + SEGMENT, *(cut for cut in cuts if cut > start))
            parent = self.segments[-1] if self.segments else self.root
            self.segments.append(parent.add_child(start, tokens[start : end + 1]))
            self.length = end


def salted(tokens: list[int], salt: str) -> list[int]:
    """The tokens as the tree has them. A digest of the salt lies in the unused upper bits of the first two.

    Every path starts by matching those two, and every name covers them, so salts share nothing here or on the disk.
    """
    if not salt:
        return tokens
    digest = array("I", hashlib.sha256(salt.encode()).digest())
    return [token | word << 32 for token, word in zip(tokens[:2], digest, strict=False)] + tokens[2:]


def match(root: Segment, tokens: list[int]) -> Path:
    """Return the longest stored path that `tokens` follow. It visits only the segments on the way."""
    tip = root
    length = 0
    stack = [(root, 0)]
    while stack:
        segment, position = stack.pop()
        if position > length:
            tip = segment
            length = position
        for child in segment.children.get((position, *tokens[position : position + 2]), ()):
            own = tokens[child.start : child.end + 1]
            shared = len(own) if own == child.tokens else common_prefix_length(own, child.tokens)
            stack.append((child, child.start + shared - 1))
    segments = []
    while tip.parent is not None:
        segments.append(tip)
        tip = tip.parent
    return Path(root, segments[::-1], length)
