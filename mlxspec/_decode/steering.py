"""What a server's request may ask of a reply beyond the options."""

from dataclasses import dataclass, field
from typing import Protocol

import mlx.core as mx
import numpy as np

from .._model.tree import Tree
from .._text.reply import Logprobs


class Grammar(Protocol):
    def allowed(self, paths: list[list[int]]) -> np.ndarray:
        """[paths, vocabulary]: the tokens that may come next, if the reply so far went on by each path."""

    def advance(self, tokens: list[int]) -> None: ...


@dataclass(frozen=True)
class Steering:
    bias: dict[int, float] = field(default_factory=dict)
    whole_reply: bool = False  # whether presence and frequency penalties look back on the reply, not a window
    grammar: Grammar | None = None
    logprobs: int | None = None  # how many alternatives to report for each token


def constrained(logits: mx.array, block: mx.array, tree: Tree | None, grammar: Grammar) -> mx.array:
    """Each row keeps what is legal after its own guesses. An illegal guess so has no chance, and is rejected."""
    tokens: list[int] = np.asarray(block).tolist()
    rows = [tree.path(row) if tree else range(row + 1) for row in range(len(tokens))]
    return mx.where(mx.array(grammar.allowed([[tokens[row] for row in path[1:]] for path in rows])), logits, -mx.inf)


def logprobs(logits: mx.array, tokens: list[int], count: int) -> list[Logprobs]:
    """The model's own, before any penalty, bias, grammar or temperature. Each row of `logits` picked a token."""
    found = []
    for row, token in zip(np.array(logits.astype(mx.float32)), tokens, strict=True):
        row -= row.max()
        row -= np.log(np.exp(row).sum())
        best = sorted(np.argpartition(-row, count)[:count].tolist(), key=lambda other: (-row[other], other))
        found.append(Logprobs(token, float(row[token]), [(other, float(row[other])) for other in best]))
    return found
