"""Medusa's heads read the target's last hidden state and keep nothing."""

from functools import partial
from typing import Self

import mlx.core as mx

from ..._backends import tiles
from ..._checkpoint.language_model import LanguageModel
from ..._decode.candidates import Candidates
from ..._decode.draft import Budget, Draft, DrafterSpec
from ..._decode.lattice import Lattice, draft_from
from ..._decode.sampling import Sampler
from ..._model.cache import Cache
from ..._model.model import FINAL, Model
from ..batched import BatchedDrafter
from ..heads.head import HeadCheckpoint
from ..heads.head_format import HeadFormat, target_shape
from ..vocabulary import Scorer
from . import network as medusa


class Medusa(BatchedDrafter):
    def __init__(self, head: medusa.MedusaHead, tokens: list[int], cache: Cache) -> None:
        super().__init__(tokens, cache)
        self.head = head

    def observe(self, hidden: dict[int, mx.array]) -> None:
        self.hidden = hidden[FINAL][0, -1:]

    @classmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]:
        head = drafters[0].head
        hidden = mx.concatenate([drafter.hidden for drafter in drafters])
        depth = min(max(budget.depth for budget in budgets), len(head.blocks))
        logits = mx.stack([head(hidden, index) for index in range(depth)], axis=1)
        lattices = [Lattice(Candidates(logits[row, : budget.depth])) for row, budget in enumerate(budgets)]
        return list(map(draft_from, lattices, [drafter.tokens for drafter in drafters], budgets, samplers))


def _build(stored: HeadCheckpoint, target: LanguageModel | None) -> medusa.MedusaHead:
    stored.config = medusa.sizes(stored) | stored.config
    return medusa.build(stored, target_shape(stored, target))


def _method(head: medusa.MedusaHead, target: Model, _: Scorer) -> DrafterSpec:
    target.tap(FINAL)
    max_depth = min(len(head.blocks), tiles.max_chain_here())
    # It is not priced as one pass, because each of its tokens reads a head of its own.
    return DrafterSpec("medusa", min(3, max_depth), partial(Medusa, head), max_depth=max_depth)


MEDUSA = HeadFormat(
    "medusa",
    build=_build,
    method=_method,
    shares_output=lambda _: False,
)
