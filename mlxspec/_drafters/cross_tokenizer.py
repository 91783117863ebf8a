"""A draft model with another tokenizer. It continues the text, and the target's tokenizer reads what it wrote.

Its draft tokens are deterministic, like lookup's, so rejection sampling stays exact.
"""

from dataclasses import replace
from functools import partial
from typing import Any, Self

from .._decode.detokenizer import Detokenizer
from .._decode.draft import Budget, Draft, DrafterSpec
from .._decode.sampling import Sampler
from .._decode.vocabulary import REPLACEMENT, Spelling, common_prefix_length, known_ids
from .._model.cache import Cache
from .._options import Options
from .batched import BatchedDrafter

CONTEXT = 16  # This many characters before some text can affect how it is tokenized.
UNSETTLED = 128  # At most this many characters at the end are tokenized afresh each round.


def _encode_after(tokenizer: Any, before: str, text: str) -> list[int]:
    """`text` as it is tokenized after `before`, where a token boundary falls between the two."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    lead = encode(before[-CONTEXT:])
    whole = encode(before[-CONTEXT:] + text)
    return whole[len(lead) :] if whole[: len(lead)] == lead else encode(text)


class CrossTokenizer(BatchedDrafter):
    def __init__(
        self, inner: DrafterSpec, ours: Any, theirs: Any, sizes: tuple[int, int], tokens: list[int], cache: Cache
    ) -> None:
        super().__init__(tokens, cache)
        self.ours = ours
        self.theirs = theirs
        self.our_size, self.their_size = sizes
        self.own: list[int] = []  # The text, in the drafter's tokens.
        self.inner = inner.start(self.own, cache)
        self.rewind(0)

    def rewind(self, length: int) -> None:
        self.detokenizer = Detokenizer(Spelling(self.ours), self.our_size)
        self.detokenized = 0  # How many of the target's tokens it has been given.
        self.settled = 0  # How many of `own` will not be tokenized again.
        self.tail = ""  # The text after those.
        self.before = ""  # Some of the text before it.

    def _retokenize(self) -> None:
        self.tail += "".join(map(self.detokenizer.add, self.tokens[self.detokenized :]))
        self.detokenized = len(self.tokens)
        start = self.settled
        fresh: list[int] = []
        if len(self.tail) > UNSETTLED:
            cut = self.tail.rfind(" ", UNSETTLED // 4, -CONTEXT)
            cut = cut if cut > 0 else len(self.tail) - CONTEXT
            fresh = _encode_after(self.theirs, self.before, self.tail[:cut])
            self.before, self.tail = self.tail[:cut], self.tail[cut:]
            self.settled = start + len(fresh)
        fresh += _encode_after(self.theirs, self.before, self.tail)
        shared = start + common_prefix_length(self.own[start:], fresh)
        self.own[start:] = fresh
        self.inner.rewind(max(0, min(shared, len(self.own) - 1)))

    def behind(self) -> int:
        return max(0, len(self.tokens) - self.detokenized - 2)

    @classmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]:
        for drafter in drafters:
            drafter._retokenize()
        able = {drafter: budget for drafter, budget in zip(drafters, budgets, strict=True) if drafter.own}
        drafts = {drafter: Draft.after(drafter.tokens) for drafter in drafters}
        if able:
            inner = [drafter.inner for drafter in able]
            greedy = [Sampler(Options(), drafter.their_size, drafter.own) for drafter in able]
            proposed = inner[0].propose_batch(inner, list(able.values()), greedy)
            for (drafter, budget), draft in zip(able.items(), proposed, strict=True):
                drafts[drafter] = drafter._translated(draft, budget)
        return list(drafts.values())

    def _translated(self, draft: Draft, budget: Budget) -> Draft:
        written = draft.tokens.tolist()
        known = self.own[-CONTEXT:]
        decode = partial(self.theirs.decode, clean_up_tokenization_spaces=False)
        text = decode(known + written[1:])[len(decode(known)) :].partition(REPLACEMENT)[0]  # type: ignore[index]
        draft_tokens = _encode_after(self.ours, self.before + self.tail, text)[: budget.depth]
        return replace(Draft.after(self.tokens, draft_tokens), confidences=draft.confidences)

    @property
    def nbytes(self) -> int:
        return self.inner.nbytes


def method(inner: DrafterSpec, ours: Any, theirs: Any) -> DrafterSpec:
    sizes = known_ids(ours), known_ids(theirs)
    return replace(inner, start=partial(CrossTokenizer, inner, ours, theirs, sizes), supports_trees=False)
