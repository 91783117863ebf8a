"""A drafter's output matrix, and a cheaper one that scores only the frequent tokens and those of the sequence.

Tokenizers number their tokens roughly by frequency, so the frequent ones are taken to be the first ids. The special
tokens often come last, and are always scored. Trimming changes only the drafts, and never the text.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from .._errors import MlxspecError
from .._model import parts, ternary
from .._model.batch import Packing
from .._model.model import FINAL, Model
from .._views import view

BITS = 4
MAX_RARE = 1024  # A sequence's most recent rare tokens are scored, up to this many.
RECENT = 128
# A drafter that reads the matrix once a round saves less by trimming, and one miss costs more of its long draft. It
# goes back to the whole matrix at this share of a rule's `max_missed`.
ONE_PASS_MISSES = 0.5


@dataclass(frozen=True)
class Rule:
    """When a matrix is trimmed by default, and to what size."""

    size: int
    least_saving: float  # A step must save this share of what the target reads, to make up for lost draft tokens.
    # The whole matrix is used while more than this share of the recent tokens would have been missed. Near that
    # share, the rejections cost what trimming saves.
    max_missed: float

    def trimmed_bytes(self, vocab_size: int, width: int, output_bytes: float) -> float:
        four_bit_bytes = self.size * width * (BITS + 0.5) / 8  # A group's scale and bias add half a bit.
        return min(four_bit_bytes, output_bytes * self.size / vocab_size)


# A vocabulary gets the first rule that would leave out a third of it. The second is for small targets, of which
# even a small vocabulary's matrix is a large part.
RULES = (Rule(65536, least_saving=0.015, max_missed=0.04), Rule(16384, least_saving=0.05, max_missed=0.2))


class Logits:
    """One sequence's way from a drafter's states [rows, width] to its logits [rows, vocabulary]."""

    def __init__(self, matrix: Callable[[mx.array], mx.array]) -> None:
        self.matrix = matrix

    def chosen_matrix(self) -> Callable[[mx.array], mx.array]:
        """The matrix that this sequence's next states go through. Other sequences may choose the same one."""
        return self.matrix

    def completed(self, product: mx.array, states: mx.array) -> mx.array:
        """Turn that matrix's product into logits."""
        return product

    def rewind(self, length: int) -> None:
        """Hear that the sequence's tokens from index `length` on are about to change."""


def score(scorers: list[Logits], states: list[mx.array]) -> list[mx.array]:
    """Return each sequence's logits. A matrix is read once for all the sequences that choose it."""
    matrices = [scorer.chosen_matrix() for scorer in scorers]
    products: dict[int, mx.array] = {}
    for matrix in {id(matrix): matrix for matrix in matrices}.values():
        readers = [index for index, chosen in enumerate(matrices) if chosen is matrix]
        rows = Packing([states[index].shape[0] for index in readers])
        product = matrix(rows.join([states[index] for index in readers]))
        products.update(zip(readers, rows.split(product), strict=True))
    return [scorer.completed(products[index], states[index]) for index, scorer in enumerate(scorers)]


Scorer = Callable[[list[int]], Logits]  # It is given a sequence's own list of tokens.


def whole(matrix: Callable[[mx.array], mx.array]) -> Scorer:
    return lambda tokens: Logits(matrix)


@dataclass(frozen=True)
class Trimmed:
    """A scorer with the first `size` rows of a model's output matrix. Sequences share it."""

    model: Model
    size: int
    frequent: nn.Module
    special: list[int]  # Those that are not among the frequent tokens.
    max_missed: float  # As in `Rule`. At 1, it never goes back to the whole matrix.
    bytes_saved: int  # A step reads this much less than with the whole matrix.
    bytes_copied: int  # It takes this much memory besides the model's.

    def __call__(self, tokens: list[int]) -> Logits:
        return _TrimmedLogits(self, tokens)


def trim(model: Model, size: int, special: list[int], max_missed: float = 1.0) -> Trimmed | None:
    """Return None if `size` would leave nothing out."""
    if size >= model.vocab_size:
        return None
    shared = _first_rows(parts.output_layer(model.network), size)
    frequent = nn.Sequential(shared or _quantized_copy(model, size))
    nbytes = parts.weight_bytes(frequent)
    model.adopt(frequent)
    return Trimmed(
        model,
        size,
        frequent,
        special=sorted({token for token in special if size <= token < model.vocab_size})[:MAX_RARE],
        max_missed=max_missed,
        bytes_saved=model.output_bytes - nbytes,
        bytes_copied=0 if shared else nbytes,
    )


def _rule_for(vocab_size: int) -> Rule | None:
    return next((rule for rule in RULES if vocab_size >= 1.5 * rule.size), None)


def default_rule(vocab_size: int, width: int, output_bytes: float, target_bytes: float) -> Rule | None:
    """The rule by which an output matrix is trimmed, or None if trimming would not pay."""
    if (rule := _rule_for(vocab_size)) is None:
        return None
    saving = output_bytes - rule.trimmed_bytes(vocab_size, width, output_bytes)
    return rule if saving >= rule.least_saving * target_bytes else None


def trim_if_it_pays(model: Model, target: Model, special: list[int], one_pass: bool = False) -> Trimmed | None:
    """This is the default for a drafter that reads `model`'s output matrix."""
    if _rule_for(model.vocab_size) is None:
        return None
    try:
        layer = parts.output_layer(model.network)
    except MlxspecError:
        return None  # A draft model of an unusual family still drafts, with its own logits.
    width = model.output_rows(mx.array([0])).shape[1]
    rule = default_rule(model.vocab_size, width, model.output_bytes, target.weight_bytes)
    if "bias" in layer or rule is None:
        return None
    if model is not target and not _logits_come_straight_from_the_matrix(model):
        return None
    return trim(model, rule.size, special, rule.max_missed * (ONE_PASS_MISSES if one_pass else 1))


def _logits_come_straight_from_the_matrix(model: Model) -> bool:
    """Some families scale or cap their logits, and a draft model that skipped this would be accepted less."""
    model.tap(FINAL)
    output = model.forward(mx.array([0]), model.make_cache())
    return bool(mx.allclose(output.logits, model.output_matrix(output.hidden[FINAL][0]), rtol=0.02, atol=0.02))


def _first_rows(layer: nn.Module, size: int) -> nn.Module | None:
    """Return a view of a matrix's first rows, which takes no memory, or None if a copy would have fewer bits."""
    if "weight" not in layer:  # It has been repacked for our kernels.
        return layer.first_rows(size) if layer.bits == BITS else None
    if ternary.is_rotated(layer):
        rotated = view(layer)
        rotated.update({name: layer[name][:size] for name in ("weight", "scales", "biases")})
        return rotated
    if "scales" not in layer or layer.mode != "affine" or layer.bits > BITS:
        return None
    rows = nn.QuantizedLinear(layer.group_size, 1, bias=False, group_size=layer.group_size, bits=layer.bits)
    rows.update({name: layer[name][:size] for name in ("weight", "scales", "biases")})
    return rows


def _quantized_copy(model: Model, size: int) -> nn.Module:
    weight = model.output_rows(mx.arange(size))
    width = weight.shape[1]
    rows = nn.Linear(width, size, bias=False)
    rows.weight = weight
    group_size = math.gcd(width, 64)
    return rows.to_quantized(group_size, BITS) if group_size >= 32 else rows


class _TrimmedLogits(Logits):
    """What it scores depends on nothing but the sequence's tokens, so it needs no snapshot."""

    def __init__(self, trimmed: Trimmed, tokens: list[int]) -> None:
        super().__init__(trimmed.model.output_matrix)
        self.trimmed = trimmed
        self.tokens = tokens
        self._seen = 0  # How many of the tokens have been looked at.
        self._missed_at: list[int] = []  # The indices of the tokens that were not being scored when they came.
        self._rare = set(trimmed.special)  # These are scored besides the frequent tokens.
        self._rare_rows: tuple[mx.array, Callable[[mx.array], mx.array]] | None = None

    def chosen_matrix(self) -> Callable[[mx.array], mx.array]:
        self._take_new_tokens()
        return self.matrix if self._text_is_outside() else self.trimmed.frequent

    def completed(self, product: mx.array, states: mx.array) -> mx.array:
        if product.shape[1] > self.trimmed.size:
            return product
        left_out = self.trimmed.model.vocab_size - self.trimmed.size
        logits = mx.pad(product, [(0, 0), (0, left_out)], constant_values=-math.inf)
        if not self._rare:
            return logits
        if self._rare_rows is None:
            model = self.trimmed.model
            ids = mx.array(sorted(self._rare))
            self._rare_rows = ids[None], model.backend.linear(model.output_rows(ids))
        columns, matrix = self._rare_rows
        return mx.put_along_axis(logits, columns, matrix(states), axis=-1)

    def _take_new_tokens(self) -> None:
        rare_ids = range(self.trimmed.size, self.trimmed.model.vocab_size)
        for index, token in enumerate(self.tokens[self._seen :], self._seen):
            if token in rare_ids and token not in self._rare:
                self._missed_at.append(index)
                self._rare.add(token)
                self._rare_rows = None
                if len(self._missed_at) > MAX_RARE:
                    self._rare.remove(self.tokens[self._missed_at[-MAX_RARE - 1]])
        self._seen = len(self.tokens)

    def _text_is_outside(self) -> bool:
        recent = min(RECENT, self._seen)
        missed = len(self._missed_at) - bisect.bisect_left(self._missed_at, self._seen - recent)
        return missed > self.trimmed.max_missed * recent

    def rewind(self, length: int) -> None:
        self._seen = min(self._seen, length)
        kept = bisect.bisect_left(self._missed_at, length)
        if kept < len(self._missed_at):
            del self._missed_at[kept:]
            self._rare = {*self.trimmed.special, *(self.tokens[index] for index in self._missed_at[-MAX_RARE:])}
            self._rare_rows = None
