"""How DFlash 2 and DSpark make a row's logits depend on the token before it."""

from typing import Any

import mlx.core as mx

from ..._backends.selection import top_k
from ..._decode.candidates import Candidates
from ..._decode.lattice import Lattice
from ..._model import parts
from .network import BlockHead


def _predecessors(anchor: mx.array, candidates: mx.array) -> mx.array:
    """The tokens that may come before each row's candidates: [rows, K]."""
    return mx.concatenate([mx.broadcast_to(anchor, candidates[:1].shape), candidates[:-1]])


class SelectorLattice(Lattice):
    """DFlash 2 keeps each row's best few tokens, and rescores them with its candidate selector."""

    def __init__(self, head: BlockHead, states: mx.array, rows: Candidates) -> None:
        super().__init__(rows.best(head.config.selector_top_k))
        assert self.rows.ids is not None
        self.ids = self.rows.ids
        self.predecessor_codebook = head.candidate_selector.predecessor_codebook
        self.codes = head.candidate_selector.candidate_codes(states, self.ids).swapaxes(1, 2)  # [rows, rank, K]

    def after(self, row: int, previous: mx.array) -> Candidates:
        plain = self.rows.row(row)
        return Candidates(plain.logits + self.predecessor_codebook(previous) @ self.codes[row], plain.ids)

    def table(self, anchor: mx.array, width: int) -> tuple[mx.array, mx.array]:
        corrections = self.predecessor_codebook(_predecessors(anchor, self.ids)) @ self.codes
        return self.ids, self.rows.logits[:, None] + corrections


class MarkovLattice(Lattice):
    """DSpark adds a low-rank bigram term over its whole vocabulary, and estimates its own acceptance."""

    def __init__(self, head: BlockHead, states: mx.array, rows: Candidates) -> None:
        super().__init__(rows)
        self.markov: Any = head.get("markov_head")
        self.confidence = head.get("confidence_head")
        self.states = states
        self.memories: dict[int, mx.array | None] = {0: None}  # The recurrent variant's, before each row of a walk.

    def _message(self, row: int, previous: mx.array) -> tuple[mx.array, mx.array | None]:
        return self.markov.message(self.markov.markov_w1(previous), self.states[row : row + 1], self.memories[row])

    def after(self, row: int, previous: mx.array) -> Candidates:
        plain = self.rows.row(row)
        if self.markov is None:
            return plain
        message, self.memories[row + 1] = self._message(row, previous)
        return Candidates(plain.logits + self.markov.markov_w2(message), plain.ids)

    def table(self, anchor: mx.array, width: int) -> tuple[mx.array, mx.array]:
        """The bigram term can promote any token, so the candidates are the best along the greedy chain."""
        if self.markov is None:
            return super().table(anchor, width)
        along_chain = []
        previous = anchor
        for row in range(self.depth):
            corrected = self.after(row, previous)
            along_chain.append(corrected.logits)
            previous = corrected.tokens_at(corrected.logits.argmax(axis=-1, keepdims=True))[0]
        columns = top_k(mx.concatenate(along_chain), width)
        ids = self.rows.tokens_at(columns)

        predecessors = _predecessors(anchor, ids)
        messages = mx.stack([self._message(row, predecessors[row])[0] for row in range(self.depth)])
        weights = parts.rows(self.markov.markov_w2, columns.flatten()).reshape(*columns.shape, -1)
        plain = mx.take_along_axis(self.rows.logits, columns, axis=-1)
        return ids, plain[:, None] + messages @ weights.swapaxes(1, 2)

    def confidences(self, previous: mx.array) -> mx.array | None:
        if self.confidence is None:
            return None
        if not self.confidence.reads_token:
            return self.confidence(self.states)
        return self.confidence(mx.concatenate([self.states, self.markov.markov_w1(previous)], axis=-1))
