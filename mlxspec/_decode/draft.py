"""What a drafter is, and what it hands to the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, Self

import mlx.core as mx

from .._backends import tiles
from .._model.cache import Cache
from .._model.state import Snapshot
from .._model.tree import Tree
from .candidates import Candidates
from .sampling import Sampler

# Given the drafter's confidence in each token of a chain so far, a stop rule says whether to keep the newest
# token, and whether to draft another.
StopRule = Callable[[Sequence[float]], tuple[bool, bool]]


@dataclass(frozen=True)
class Budget:
    depth: int
    nodes: int = 0  # The draft tokens in a tree. Zero asks for a chain.
    stop_rule: StopRule | None = None


class Source(StrEnum):
    """Where draft tokens come from when no network makes them. Calibrations store these values."""

    SEQUENCE = "ngram"
    REPLIES = "suffix"
    PREDICTION = "prediction"
    GRAMMAR = "grammar"


class Continuation(NamedTuple):
    """A chain that the host knows, with the evidence for it: tokens that a grammar forces, then looked-up ones."""

    tokens: list[int]
    source: Source = Source.GRAMMAR  # Where the looked-up tokens were found, if there are any.
    length: int = 0  # The length of the match that they follow.
    resumes: bool = False  # Whether they go on with a passage that the reply has just left.
    forks: Sequence[int] = ()  # The looked-up tokens, counted from 0, at which other matches differ.
    forced: int = 0

    def first(self, count: int) -> "Continuation":
        return self._replace(tokens=self.tokens[:count], forced=min(self.forced, count))


@dataclass(frozen=True)
class Draft:
    """A block to verify. Token 0, the root, is the last token of the sequence, and the rest are draft tokens."""

    tokens: mx.array  # [1 + draft tokens], on the device
    scores: Candidates | None = None  # What a chain's first tokens were sampled from. Any others are certain.
    tree: Tree | None = None  # A chain has none.
    found: Sequence[Continuation] = ()  # These make up the end of a chain, or all of it.
    sources: Sequence[Source] = ()  # In a tree that lookup made, where each draft token was found.
    confidences: Sequence[float] = ()  # What the stop rule was shown, with a last token that it dropped.

    @classmethod
    def after(cls, tokens: list[int], draft_tokens: Sequence[int] = ()) -> "Draft":
        return cls(mx.array([tokens[-1], *draft_tokens]))

    @classmethod
    def looked_up(cls, tokens: list[int], found: Continuation) -> "Draft":
        return cls(mx.array([tokens[-1], *found.tokens]), found=[found])

    @property
    def num_draft_tokens(self) -> int:
        return self.tokens.size - 1


class Drafter(ABC):
    """One sequence's drafting state. Only `propose` has to be written.

    `tokens` is the sequence's own list: read it, and never change it. A `length` always counts positions that
    the target has run, so the first `length + 1` tokens are known.

    The call order is:

    1. `restore` may come first, on a new drafter whose tokens are already there.
    2. `observe` gets each position exactly once, in order, after the token that follows it has joined `tokens`.
       While the drafter is idle, many positions arrive late and together.
    3. `propose` comes only when every position but the last token's has been observed, and at least one of them
       since the last `restore` or `rewind`. Before the next `propose`, `observe` gives that round's positions,
       and the drafter must then drop what it made for rejected tokens.
    4. `prefill`, `catch_up`, `checkpoint`, `snapshot`, `begin` and `finish` may come between any two rounds.
       They change no draft.
    5. `rewind` comes between replies, before `tokens` is cut.
    """

    needs_checkpoints = False  # Whether it can only go back to lengths at which `checkpoint` was called.
    can_catch_up = False  # Whether it needs only the tokens, and so may fall behind and lose its rows.

    def __init__(self, tokens: list[int], cache: Cache) -> None:
        self.tokens = tokens
        self.target_cache = cache

    @abstractmethod
    def propose(self, budget: Budget, sampler: Sampler) -> Draft:
        """Draft what follows the tokens."""

    @classmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]:
        """Draft for several sequences. A drafter with weights overrides this, to read them once for all."""
        work = zip(drafters, budgets, samplers, strict=True)
        return [drafter.propose(budget, sampler) for drafter, budget, sampler in work]

    def look_up(self, depth: int, after: Sequence[int] = ()) -> Continuation | None:
        """A lookup says what would follow the tokens and `after`. It may be asked at any time, and observes nothing."""
        return None

    def begin(self, prediction: Sequence[int], prompt_length: int, salt: str = "") -> None:  # noqa: B027
        """Hear that decoding starts, and what the request predicts. It may draw only on replies with its `salt`."""

    def observe(self, hidden: dict[int, mx.array]) -> None:  # noqa: B027
        """Take the target's hidden states, by tap, for positions that it has committed."""

    def prefill(self) -> list[mx.array]:
        """Run what has been observed through the network, if that is cheap. Returns the arrays to evaluate."""
        return []

    def behind(self) -> int:
        """How many tokens `propose` must run through its network before it can start."""
        return 0

    def catch_up(self) -> bool:
        """Run a short stretch of the tokens that it is behind by. Returns whether there were any."""
        return False

    def finish(self, reply_length: int) -> None:  # noqa: B027
        """Hear that the last `reply_length` tokens were a reply, and that it has ended. Scratch memory can go."""

    def checkpoint(self) -> None:  # noqa: B027
        """Make the present length one that can be rewound to."""

    def can_rewind(self, length: int) -> bool:
        return True

    def rewind(self, length: int) -> None:  # noqa: B027
        """Forget all but the first `length` positions."""

    def snapshot(self, length: int) -> Snapshot:
        """Return what it holds for the first `length` positions and could not make again from the tokens."""
        return Snapshot(length)

    def restore(self, snapshot: Snapshot) -> None:  # noqa: B027
        """Start from a snapshot, which may have been cut short, or have come from the disk."""

    @property
    def nbytes(self) -> int:
        """The memory that it holds for this sequence."""
        return 0


@dataclass(frozen=True)
class DrafterSpec:
    """A way to draft, with its weights loaded. Sequences share it."""

    name: str
    depth: int  # The depth of its trees, when the user gives none.
    start: Callable[[list[int], Cache], Drafter]
    supports_trees: bool = True  # Whether it can rank alternatives.
    is_lookup: bool = False  # Whether it drafts on the host at no cost, and has `look_up`.
    max_depth: int = field(default_factory=tiles.max_chain_here)  # The deepest chain that the controller may ask for.
    one_pass: bool = False  # Whether one pass of its network makes a whole draft, and not one token.
    taps: tuple[int, ...] = ()  # The target's layers whose inputs it joins, if its config chooses them.
    relative_cost: float = 0.0  # The weights that one of its passes reads, as a share of the target's.
    network: Any = None  # A head's or a draft model's network.
    size: int = 0  # The bytes of that network.
    identity: str = ""  # It tells these weights from others.
