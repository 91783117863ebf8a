"""Drafting with a head that keeps its own cache and feeds on its own output: MTP and EAGLE heads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx

from ..._decode.draft import Budget, Draft
from ..._decode.sampling import Sampler
from ..._decode.unroll import Front, Growth, grow, unroll
from ..._model.batch import Packing
from ..._model.cache import Cache
from ..._model.context import forward_context
from ..._model.kv import PlainCache
from ..._model.state import Snapshot
from ..._model.tree import Tree
from ..batched import BatchedDrafter
from ..vocabulary import Scorer, score
from .layer_state import restore_layers, snapshot_layers

LANES = 3
USUAL_ROWS = 8  # A first step catches up on this many positions at no extra cost.


@dataclass(frozen=True)
class Steps:
    """A head as three functions."""

    features: Callable[[dict[int, mx.array]], mx.array]  # This takes the target's hidden states, by tap.
    # This takes tokens, features and caches. It returns what the output matrix reads, and the next row's features.
    run: Callable[[mx.array, mx.array, list[Any]], tuple[mx.array, mx.array]]
    output: Scorer
    layers: int
    shares_passes: bool  # Whether several sequences' rows can go through `run` together.
    writes_in_place: bool  # Whether it needs only one lane.

    def run_together(self, blocks: list["Rows"]) -> list[tuple[mx.array, mx.array]]:
        """Run each sequence's rows. Returns its two results of `run`."""
        rows = Packing([block.tokens.size for block in blocks], [block.tree for block in blocks])
        # A head may treat a sequence's first row specially, and it cannot find that row in a shared pass.
        if rows.is_shared and not (self.shares_passes and all(block.caches[0].offset for block in blocks)):
            return [self.run_together([block])[0] for block in blocks]
        tokens = rows.join([block.tokens for block in blocks])
        features = rows.join([block.features for block in blocks], axis=1)
        caches = [rows.each(layer) for layer in zip(*(block.caches for block in blocks), strict=True)]
        with rows.context():
            states, features = self.run(tokens, features, caches)
        return list(zip(rows.split(states[0]), rows.split(features, axis=1), strict=True))


@dataclass(frozen=True)
class Rows:
    """One sequence's part of a step."""

    tokens: mx.array
    features: mx.array
    caches: list[PlainCache]
    tree: Tree | None = None


class AutoregressiveHead(BatchedDrafter):
    """Row i of the head's cache is made from the target's features at position i and token i + 1.

    Rows made from the head's own features last one round. True features replace them, accepted or not.

    MLX copies a buffer to write to it while a queued step still reads it. So a round's steps take turns on a few
    lanes, each a whole cache, and hand on only the rows that the next lacks. Lane 0 is `caches`.
    """

    def __init__(self, steps: Steps, tokens: list[int], cache: Cache) -> None:
        super().__init__(tokens, cache)
        self.steps = steps
        self.logits = steps.output(tokens)
        self.caches = [PlainCache() for _ in range(steps.layers)]
        self.rows = 0  # The true rows in the caches.
        self.waiting: list[mx.array] = []  # The features of the positions after those.
        self.newest: mx.array | None = None  # The features of the last true row.
        self._free_lanes()

    def finish(self, reply_length: int) -> None:
        self._free_lanes()

    def _free_lanes(self) -> None:
        spare = 0 if self.steps.writes_in_place else LANES - 1
        self.spare = [[PlainCache() for _ in self.caches] for _ in range(spare)]
        self.spare_rows = [0] * len(self.spare)  # The true rows in each.

    @property
    def lanes(self) -> list[list[PlainCache]]:
        return [self.caches, *self.spare]

    def hand_on(self, step: int) -> list[PlainCache]:
        """The caches for a later step of this round, up to date."""
        if not self.spare:
            return self.caches
        lane = step % LANES
        known = self.rows if step >= LANES else self.spare_rows[lane - 1]
        for source, cache in zip(self.lanes[lane - 1], self.lanes[lane], strict=True):
            cache.trim(cache.offset - known)
            cache.update_and_fetch(*(x[:, :, known : source.offset] for x in (source.keys, source.values)))
        if lane:
            self.spare_rows[lane - 1] = self.rows
        return self.lanes[lane]

    def observe(self, hidden: dict[int, mx.array]) -> None:
        self.waiting.append(self.steps.features(hidden))

    def behind(self) -> int:
        return max(0, len(self.tokens) - self.rows - 1 - USUAL_ROWS)

    def take_waiting(self) -> Rows:
        """The true rows that the caches lack, which must be run next."""
        if not self.waiting:  # A draft starts from the last true row's output, so that row is run again.
            assert self.newest is not None
            self.waiting = [self.newest]
            self.rows -= 1
        for cache in self.caches:
            cache.trim(cache.offset - self.rows)
        features = mx.concatenate(self.waiting, axis=1)
        self.waiting = []
        tokens = self.target_cache.images.ids(self.tokens[self.rows + 1 : self.rows + 1 + features.shape[1]])
        self.rows += tokens.size
        return Rows(tokens, features, self.caches)

    def prefill(self) -> list[mx.array]:
        if self.waiting:
            rows = self.take_waiting()
            self.newest = rows.features[:, -1:]
            # It gets an image's embeddings as the target does, but at consecutive positions.
            count = rows.tokens.size
            with forward_context(images=self.target_cache.images.in_pass(self.rows + 1 - count, count)):
                self.steps.run(rows.tokens, rows.features, self.caches)
        return [array for cache in self.caches if cache.offset for array in (cache.keys, cache.values)]

    @classmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]:
        steps = drafters[0].steps
        results = steps.run_together([drafter.take_waiting() for drafter in drafters])
        logits = score([drafter.logits for drafter in drafters], [states[-1:] for states, _ in results])
        features = [features[:, -1:] for _, features in results]
        rounds = list(map(_LaterSteps, drafters, budgets, samplers, features))

        def step(fronts: dict[_LaterSteps, Front]) -> list[mx.array]:
            results = steps.run_together([drafting.next_rows(front) for drafting, front in fronts.items()])
            for drafting, (_, features) in zip(fronts, results, strict=True):
                drafting.features = features
            return score([drafting.drafter.logits for drafting in fronts], [states for states, _ in results])

        return unroll({drafting: drafting.grow(first) for drafting, first in zip(rounds, logits, strict=True)}, step)

    def rewind(self, length: int) -> None:
        self.prefill()
        self.logits.rewind(length)
        self.rows = min(self.rows, length)
        self.newest = None
        self.spare_rows = [min(rows, self.rows) for rows in self.spare_rows]

    def snapshot(self, length: int) -> Snapshot:
        self.prefill()
        return snapshot_layers(self.caches, length)

    def restore(self, snapshot: Snapshot) -> None:
        restore_layers(self.caches, snapshot)
        self.rows = snapshot.length

    @property
    def nbytes(self) -> int:
        caches = sum(cache.nbytes for lane in self.lanes for cache in lane)
        return caches + sum(features.nbytes for features in self.waiting)


class _LaterSteps:
    """One sequence's later steps in one round."""

    def __init__(self, drafter: AutoregressiveHead, budget: Budget, sampler: Sampler, features: mx.array) -> None:
        self.drafter = drafter
        self.budget = budget
        self.sampler = sampler
        self.features = features  # The last step gave these.
        self.caches = drafter.caches  # The last step wrote to these.
        self.inputs: list[mx.array] = []  # The tokens that each step was given, which the step before it drew.

    def grow(self, logits: mx.array) -> Growth:
        # With one layer, the keys and values of an abandoned step are a small part of it.
        builds_ahead = self.sampler.backend.submits_early and self.drafter.steps.layers == 1
        abandon_step = self._abandon_step if builds_ahead else None
        return grow(self.drafter.tokens, self.budget, self.sampler, logits, abandon_step=abandon_step)

    def next_rows(self, front: Front) -> Rows:
        self.inputs.append(front.tokens)
        if len(self.inputs) >= LANES and self.sampler.backend.submits_early and not self.budget.stop_rule:
            # This lane's last reader must be done. The step after that one keeps the device busy meanwhile.
            mx.eval(self.inputs[1 - LANES])
        self.caches = self.drafter.hand_on(len(self.inputs))
        return Rows(front.tokens, front.continuing(self.features), self.caches, front.tree)

    def _abandon_step(self) -> None:
        """Its keys and values are written all the same. Left lazy, they would make the next write copy a lane."""
        mx.async_eval([cache.arrays() for cache in self.caches])
