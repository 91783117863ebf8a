"""DFlash, DFlash 2 and DSpark draft a block in one pass.

Their caches hold only what the target has committed, so a rejection leaves nothing to roll back.
"""

from collections.abc import Callable
from functools import partial
from typing import Self

import mlx.core as mx

from ..._backends import tiles
from ..._checkpoint.language_model import LanguageModel
from ..._decode.candidates import Candidates
from ..._decode.draft import Budget, Draft, DrafterSpec
from ..._decode.lattice import Lattice, draft_from
from ..._decode.sampling import Sampler
from ..._model.batch import Packing
from ..._model.cache import Cache
from ..._model.config import text_config
from ..._model.model import Model
from ..._model.state import Snapshot
from ..batched import BatchedDrafter
from ..heads.head import HeadCheckpoint
from ..heads.head_format import HeadFormat, target_shape
from ..heads.layer_state import restore_layers, snapshot_layers
from ..vocabulary import Scorer, score, whole
from . import network as block
from .lattices import MarkovLattice, SelectorLattice
from .network import BlockHead

LATTICES: dict[str, Callable[[BlockHead, mx.array, Candidates], Lattice]] = {
    "dflash": lambda head, states, rows: Lattice(rows),
    "dflash2": SelectorLattice,
    "dspark": MarkovLattice,
}


class BlockDrafter(BatchedDrafter):
    def __init__(
        self,
        head: BlockHead,
        target: Model,
        output: Scorer,
        tokens: list[int],
        cache: Cache,
        other_anchor: bool = False,
    ) -> None:
        """With `other_anchor`, drafts start from the row that the config does not name. `check` tries that."""
        super().__init__(tokens, cache)
        self.head = head
        self.target = target
        self.first_row = 1 - head.config.first_row if other_anchor else head.config.first_row
        self.logits = (whole(head.lm_head) if "lm_head" in head else output)(tokens)
        self.caches = head.make_caches()
        self.needs_checkpoints = any(cache.needs_checkpoints for cache in self.caches)

    def observe(self, hidden: dict[int, mx.array]) -> None:
        self.head.extend_context([hidden[tap] for tap in self.head.config.taps], self.caches)

    def behind(self) -> int:
        return max(0, len(self.tokens) - self.caches[0].offset - 1 - self.head.config.block_size)

    def prefill(self) -> list[mx.array]:
        return [array for cache in self.caches for array in cache.arrays()]

    @classmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]:
        lattices = cls.lattices(drafters, [budget.depth for budget in budgets])
        return list(map(draft_from, lattices, [drafter.tokens for drafter in drafters], budgets, samplers))

    @classmethod
    def lattices(cls, drafters: list[Self], depths: list[int]) -> list[Lattice]:
        """Run each sequence's block in one pass, and score up to its depth of the rows."""
        first = drafters[0]
        head = first.head
        ends = [min(first.first_row + depth, head.config.block_size) for depth in depths]
        masks = [head.config.mask_token_id] * (head.block_rows(max(ends)) - 1)
        blocks = [token for drafter in drafters for token in (drafter.tokens[-1], *masks)]
        rows = Packing([1 + len(masks)] * len(drafters))
        caches = [rows.each(layer) for layer in zip(*(drafter.caches for drafter in drafters), strict=True)]
        with rows.context():
            states = rows.split(head(embed(head, first.target, mx.array([blocks])), caches))
        states = [own[first.first_row : end] for own, end in zip(states, ends, strict=True)]

        dtype = head.dtype if "lm_head" in head else first.target.dtype
        logits = score([drafter.logits for drafter in drafters], [own.astype(dtype) for own in states])
        ids = None if head.draft_ids is None else head.draft_ids[None]
        scored = [Candidates(head.adjusted(own), ids) for own in logits]
        mx.async_eval([own.logits for own in scored])  # The output matrix runs while Python builds the walks.
        return [LATTICES[head.config.kind](head, *own) for own in zip(states, scored, strict=True)]

    def checkpoint(self) -> None:
        for cache in self.caches:
            cache.checkpoint()
        mx.eval(self.snapshot(self.caches[0].offset).state)

    def can_rewind(self, length: int) -> bool:
        return all(cache.can_rewind(length) for cache in self.caches)

    def rewind(self, length: int) -> None:
        for cache in self.caches:
            cache.rewind(length)
        self.logits.rewind(length)

    def snapshot(self, length: int) -> Snapshot:
        return snapshot_layers(self.caches, length)

    def restore(self, snapshot: Snapshot) -> None:
        restore_layers(self.caches, snapshot)

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.caches)


def embed(head: BlockHead, target: Model, block: mx.array) -> mx.array:
    config = head.config
    if "embed_tokens" in head:
        embedded = head.embed_tokens(block)
        scale = config.hidden_size**0.5 if config.gemma_layers else 1.0
    else:
        embedded = target.embedding(block)
        # The speculators library trains on the target's table as it is stored, without Gemma's scale.
        scale = 1.0 if config.speculators else getattr(target.trunk, "embed_scale", 1.0)
    return embedded.astype(head.dtype) * (scale * config.input_embedding_scale)


def method(head: BlockHead, target: Model, output: Scorer) -> DrafterSpec:
    config = head.config
    for tap in config.taps:
        target.tap(tap)
    depth = config.block_size - config.first_row
    start = partial(BlockDrafter, head, target, output)
    taps = tuple(config.taps)
    tree_depth = min(depth, tiles.max_chain_here())
    return DrafterSpec(config.kind, tree_depth, start, max_depth=depth, one_pass=True, taps=taps)


def _build(kind: str, stored: HeadCheckpoint, target: LanguageModel | None) -> BlockHead:
    if target is None:
        return block.build(kind, stored, None, None)
    return block.build(kind, stored, target_shape(stored, target), target.config | text_config(target.config))


def _format(kind: str) -> HeadFormat:
    return HeadFormat(
        kind,
        build=partial(_build, kind),
        method=method,
        overflows_float16=True,
    )


BLOCK_FORMATS = [_format(kind) for kind in LATTICES]
