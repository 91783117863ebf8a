"""Gemma 4's assistant. It reads the target's cache and writes nothing, so it has nothing to roll back."""

from functools import partial
from typing import Self

import mlx.core as mx

from ..._decode.draft import Budget, Draft, DrafterSpec
from ..._decode.sampling import Sampler
from ..._decode.unroll import Front, grow, unroll
from ..._model.batch import Packing
from ..._model.cache import Cache
from ..._model.model import FINAL, Model
from ..._model.tree import Tree
from ..batched import BatchedDrafter
from ..heads.head_format import HeadFormat
from .network import AssistantHead, build


def attended_layers(target: Model, cache: Cache) -> dict[str, int]:
    """It attends to the last layer of each type, among the target's layers that have a cache."""
    return {layer.layer_type: index for index, layer in enumerate(target.trunk.layers[: len(cache.layers)])}


class Assistant(BatchedDrafter):
    def __init__(self, head: AssistantHead, target: Model, shift: int, tokens: list[int], cache: Cache) -> None:
        super().__init__(tokens, cache)
        self.head = head
        self.shift = shift
        self.trunk = target.trunk
        self.sources = attended_layers(target, cache)

    def observe(self, hidden: dict[int, mx.array]) -> None:
        self.hidden = hidden[FINAL][:, -1:]

    @classmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]:
        first = drafters[0]
        hidden = {drafter: drafter.hidden for drafter in drafters}

        def step(fronts: dict[Self, Front]) -> list[mx.array]:
            # All of a tree's rows are at the one position.
            trees = [Tree([-1] * front.tokens.size) if front.fork else None for front in fronts.values()]
            rows = Packing([front.tokens.size for front in fronts.values()], trees)
            tokens = rows.join([front.tokens for front in fronts.values()])
            embedded = first.trunk.embed_tokens(tokens[None]) * first.trunk.embed_scale
            states = [front.continuing(hidden[drafter]) for drafter, front in fronts.items()]
            caches = [drafter.target_cache for drafter in fronts]
            shared = {kind: rows.each([own.visible(index) for own in caches]) for kind, index in first.sources.items()}
            positions = rows.each([own.length - 1 + first.shift for own in caches])
            with rows.context():
                logits, next_states = first.head(embedded, rows.join(states, axis=1), shared, positions)
            hidden.update(zip(fronts, rows.split(next_states, axis=1), strict=True))
            return rows.split(logits)

        logits = step({drafter: Front(mx.array(drafter.tokens[-1:])) for drafter in drafters})
        growths = map(grow, [drafter.tokens for drafter in drafters], budgets, samplers, logits)
        return unroll(dict(zip(drafters, growths, strict=True)), step)


def method(head: AssistantHead, target: Model, _: object = None, shift: int = 0) -> DrafterSpec:
    """Every step asks from the last cached position, as in vLLM; `shift=1` is what transformers does."""
    target.tap(FINAL)
    return DrafterSpec("assistant", depth=3, start=partial(Assistant, head, target, shift))


ASSISTANT = HeadFormat(
    "assistant",
    build=lambda stored, target: build(stored, target.config if target else None),
    method=method,
    shares_output=lambda _: False,
)
