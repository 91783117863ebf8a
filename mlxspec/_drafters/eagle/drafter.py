"""EAGLE-1 and 2, EAGLE-3, and P-EAGLE, which drafts every position in one pass."""

from functools import partial
from typing import Any, Self

import mlx.core as mx

from ..._checkpoint.language_model import LanguageModel
from ..._decode.candidates import Candidates
from ..._decode.draft import Budget, Draft, DrafterSpec
from ..._decode.lattice import Lattice, draft_from
from ..._decode.sampling import Sampler
from ..._model import images
from ..._model.cache import Cache
from ..._model.model import FINAL, Model
from ..heads.autoregressive import AutoregressiveHead, Rows, Steps
from ..heads.head import HeadCheckpoint
from ..heads.head_format import HeadFormat, target_shape
from ..vocabulary import Scorer, score, whole
from .network import Eagle3Head, EagleHead, build_eagle, build_eagle3


def _steps(head: EagleHead | Eagle3Head, target: Model, output: Scorer) -> Steps:
    embed = partial(images.embed, head.embed_tokens) if "embed_tokens" in head else target.embedding
    last_id = head.args.vocab_size - 1  # The target's vocabulary may have more padding.
    taps = head.get("_taps", [FINAL])
    for tap in taps:
        target.tap(tap)

    def features(hidden: dict[int, mx.array]) -> mx.array:
        return head.fuse([hidden[tap] for tap in taps])

    def run(tokens: mx.array, features: mx.array, caches: list[Any]) -> tuple[mx.array, mx.array]:
        return head(embed(mx.minimum(tokens, last_id)[None]), features, caches)

    if "lm_head" in head:
        output = whole(lambda states: head.spread(head.lm_head(states)))
    return Steps(features, run, output, len(head.layers), shares_passes=True, writes_in_place=head.writes_in_place)


class PEagle(AutoregressiveHead):
    """After the true rows come rows of a mask token and a mask state, one for each further draft token."""

    def __init__(self, mask: tuple[int, mx.array], steps: Steps, tokens: list[int], cache: Cache) -> None:
        super().__init__(steps, tokens, cache)
        self.mask_token, self.mask_features = mask

    def _with_masks(self, masks: int) -> Rows:
        rows = self.take_waiting()
        tokens = mx.concatenate([rows.tokens, mx.full(masks, self.mask_token)])
        features = mx.concatenate([rows.features, mx.repeat(self.mask_features, masks, axis=1)], axis=1)
        return Rows(tokens, features, self.caches)

    @classmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]:
        blocks = [drafter._with_masks(budget.depth - 1) for drafter, budget in zip(drafters, budgets, strict=True)]
        results = drafters[0].steps.run_together(blocks)
        states = [states[-budget.depth :] for (states, _), budget in zip(results, budgets, strict=True)]
        lattices = [Lattice(Candidates(logits)) for logits in score([drafter.logits for drafter in drafters], states)]
        return list(map(draft_from, lattices, [drafter.tokens for drafter in drafters], budgets, samplers))


def _eagle(head: EagleHead, target: Model, output: Scorer) -> DrafterSpec:
    return DrafterSpec("eagle", depth=3, start=partial(AutoregressiveHead, _steps(head, target, output)))


def _eagle3(head: Eagle3Head, target: Model, output: Scorer) -> DrafterSpec:
    start = partial(AutoregressiveHead, _steps(head, target, output))
    return DrafterSpec("eagle3", depth=3, start=start, taps=tuple(head._taps))


def _peagle(head: Eagle3Head, target: Model, output: Scorer) -> DrafterSpec:
    mask_features = head.fuse(list(mx.split(head.mask_hidden, len(head._taps), axis=-1)))
    mx.eval(mask_features)
    start = partial(PEagle, (head.mask_token, mask_features), _steps(head, target, output))
    return DrafterSpec("peagle", depth=4, start=start, one_pass=True, taps=tuple(head._taps))


def _build_parallel(stored: HeadCheckpoint, target: LanguageModel | None) -> Eagle3Head:
    head = build_eagle3(stored, target_shape(stored, target), parallel=True)
    head.mask_token = stored.config["mask_token_id"]
    return head


EAGLE = HeadFormat(
    "eagle",
    build=lambda stored, target: build_eagle(stored, target_shape(stored, target)),
    method=_eagle,
)
EAGLE3 = HeadFormat(
    "eagle3",
    build=lambda stored, target: build_eagle3(stored, target_shape(stored, target)),
    method=_eagle3,
)
PEAGLE = HeadFormat("peagle", build=_build_parallel, method=_peagle)
