"""A small model with the target's tokenizer drafts one token after another."""

from dataclasses import replace
from functools import partial
from typing import Self

import mlx.core as mx

from .._decode.draft import Budget, Draft, DrafterSpec
from .._decode.sampling import Sampler
from .._decode.unroll import BEAM, Front, grow, unroll
from .._errors import log
from .._model.cache import Cache
from .._model.model import FINAL, Block, Model
from .._model.state import Snapshot
from .batched import BatchedDrafter
from .text_only import TextOnly
from .vocabulary import Scorer, score

CATCH_UP = 512  # The most tokens in one prefill chunk.
SHORT = 8  # For up to this many tokens, logits for them all cost less than a further pass.
IDLE_CATCH_UP = 128  # A pass in an idle moment is shorter, as a request may arrive during it.


class SmallModel(BatchedDrafter):
    can_catch_up = True

    def __init__(self, model: Model, output: Scorer | None, tokens: list[int], cache: Cache) -> None:
        super().__init__(tokens, cache)
        self.model = model
        self.text = TextOnly(tokens)
        self.cache = model.make_cache()  # It has a row for each text token.
        self.trimmed = output(tokens) if output else None
        self.outgrown = False

    def _known(self, tokens: mx.array) -> mx.array:
        """A target with more padding in its vocabulary can produce ids that this model has no row for."""
        return mx.minimum(tokens, self.model.vocab_size - 1)

    def _prefill(self, end: int) -> None:
        self.model.forward(self._known(mx.array(self.text.tokens[self.cache.length : end])), self.cache)

    def observe(self, hidden: dict[int, mx.array]) -> None:
        # A round commits the accepted tokens and a bonus token, so any other position was rejected.
        self.cache.rewind(min(self.cache.length, len(self.text.tokens) - 1))

    def behind(self) -> int:
        return max(0, len(self.text.tokens) - self.cache.length - 2)

    def catch_up(self) -> bool:
        end = min(len(self.text.tokens) - 1, self.cache.length + IDLE_CATCH_UP, self.model.context_length)
        if end <= self.cache.length:
            return False
        self._prefill(end)
        mx.eval(self.cache.arrays())
        return True

    def _first_block(self) -> Block:
        """The tokens that it has not run. It prefills a long stretch only now, so as not to delay the first token."""
        step = min(CATCH_UP, self.model.backend.max_prefill_step)
        while (missing := len(self.text.tokens) - self.cache.length) > SHORT:
            self._prefill(self.cache.length + min(step, missing - 1))
            mx.async_eval(self.cache.arrays())
        return Block(self._known(mx.array(self.text.tokens[self.cache.length :])), self.cache, undo=0)

    def _next_block(self, front: Front) -> Block:
        undo = self.cache.length + front.tokens.size - len(self.text.tokens)
        return Block(self._known(front.tokens), self.cache, front.tree, undo)

    def _within_context(self, budget: Budget) -> Budget:
        room = self.model.context_length - len(self.text.tokens) + 1
        if room <= 0 and not self.outgrown:
            self.outgrown = True
            log.warning(
                f"The draft model's context ends at {self.model.context_length} tokens, so drafting stops "
                "here. --method ngram has no such limit."
            )
        return budget if budget.depth <= room else replace(budget, depth=room)

    @classmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]:
        model = drafters[0].model

        def logits_after(blocks: dict[Self, Block], rows: slice) -> list[mx.array]:
            outputs = model.verify(list(blocks.values()))
            if trimmed := [drafter.trimmed for drafter in blocks if drafter.trimmed]:
                return score(trimmed, [output.hidden[FINAL][0, rows] for output in outputs])
            return [output.logits[rows] for output in outputs]

        def step(fronts: dict[Self, Front]) -> list[mx.array]:
            return logits_after({drafter: drafter._next_block(front) for drafter, front in fronts.items()}, slice(None))

        fitted = {drafter: drafter._within_context(budget) for drafter, budget in zip(drafters, budgets, strict=True)}
        sampler_of = dict(zip(drafters, samplers, strict=True))
        able = [drafter for drafter in drafters if fitted[drafter].depth > 0]
        logits = logits_after({drafter: drafter._first_block() for drafter in able}, slice(-1, None))
        # A model that cannot run trees still offers alternatives along its best chain.
        beam = BEAM if model.grows_trees else 1
        growths = {
            drafter: grow(drafter.tokens, fitted[drafter], sampler_of[drafter], first, beam)
            for drafter, first in zip(able, logits, strict=True)
        }
        drafts = dict(zip(able, unroll(growths, step), strict=True))
        for drafter in able:
            if fitted[drafter].nodes:
                drafter.cache.rewind(len(drafter.text.tokens))
        return [drafts.get(drafter) or Draft.after(drafter.tokens) for drafter in drafters]

    def rewind(self, length: int) -> None:
        if self.trimmed:
            self.trimmed.rewind(length)
        keep = min(self.cache.length, self.text.count(length))
        self.text.rewind(length)
        if self.cache.can_rewind(keep):
            self.cache.rewind(keep)
        else:
            self.cache = self.model.make_cache()

    def snapshot(self, length: int) -> Snapshot:
        """An idle draft model has fallen behind, so its snapshot may cover fewer positions than were asked for."""
        own = min(self.cache.length, self.text.count(length))
        if not own or not self.cache.can_rewind(own):
            return Snapshot(length)
        kept = self.cache.snapshot(own)
        state = kept.state | {"length": mx.array([own])} if kept.state else {}
        return Snapshot(length, {name: self.text.spread(rows, length) for name, rows in kept.rows.items()}, state)

    def restore(self, snapshot: Snapshot) -> None:
        """What the snapshot lacks is run again, before the next draft."""
        stored = {name: self.text.gathered(rows) for name, rows in snapshot.rows.items()}
        own = min((rows.shape[-2] for rows in stored.values()), default=self.text.count(snapshot.length))
        state = dict(snapshot.state)
        if self.cache.needs_checkpoints:
            if "length" not in state or int(state["length"]) > own:
                return
            own = int(state.pop("length"))
        if stored or state:
            rows = {name: array[..., :own, :] for name, array in stored.items()}
            self.cache.restore(Snapshot(own, rows, state))

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes


def method(model: Model, trimmed: Scorer | None) -> DrafterSpec:
    if trimmed:
        model.tap(FINAL)
    return DrafterSpec("draft-model", depth=3, start=partial(SmallModel, model, trimmed))
