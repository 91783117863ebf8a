"""Tunes a drafter of any kind, at the bits that it runs with, to choose the tokens that its target would."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..._backends.base import read_weights
from ..._checkpoint.language_model import LanguageModel
from ..._decode.draft import DrafterSpec
from ..._drafters import difference, stored_difference
from ..._drafters.heads.head import Tensors
from ..._drafters.loading import OpenedDrafter
from ..._drafters.stored_difference import Description
from ..._model.model import Model
from ..._views import wrap
from .answers import Example
from .data import Batch, by_length, pad
from .pieces import Pieces, Tape
from .score import HeldOutScore
from .students import student_of
from .study import FULL_SIZE, ExampleSize, study
from .trainer import SHARPEN

# The peak learning rate is RATE / layers ** DEPTH_POWER, since the changes to a network's layers add up. The two were
# set on a head of one layer and a draft model of thirty.
RATE = 8e-3
DEPTH_POWER = 0.75
WARM_UP_STEPS = 10
MOMENTUM = 0.9
SQUARE_MOMENTUM = 0.99
EPSILON = 1e-8
BATCH_ROWS = 800  # A step takes examples with this many positions in all, or one longer example.
STUDY_ROWS = 32  # The target reads this many tokens in one piece, which is one tile of Metal's matmul.


class Tuner:
    def __init__(self, drafter: OpenedDrafter, target: Model) -> None:
        """It starts from the difference that the drafter has, if any. The drafter itself is never changed."""
        self.student = student = student_of(drafter, target)
        self.base = drafter.network
        self.steps = 0
        self._drafter = drafter
        self._tape = Tape()
        student.note_piece = self._tape.note_output
        self._peak_rate = RATE / len(getattr(student.network, "layers", [None])) ** DEPTH_POWER
        layers = student.tuned_layers()
        self._means = self._squares = difference.nothing(layers)  # These are Adam's averages of the gradients.
        self._learned: Tensors = {}
        self.go_on_from(drafter.learned or {})
        student.prepare()
        for path, layer in layers.items():
            if layer.weight.ndim == 2:
                wrap(layer, partial(self._marked, path))
        for tap in student.taps:
            target.tap(tap)
        own = student.own_output(0)
        rows = len(own.weight) if own else target.vocab_size
        self._tokens = np.arange(rows) if student.draft_ids is None else np.array(student.draft_ids)  # One is a row.

    def _marked(self, path: str, call: Any, x: mx.array) -> mx.array:
        return self._tape.marked(path, call(x))

    def study(
        self, tokens: Sequence[int], prompt_length: int, rows: int = STUDY_ROWS, size: ExampleSize = FULL_SIZE
    ) -> Pieces[list[Example]]:
        """Makes examples of a conversation, whose reply follows its first `prompt_length` tokens."""
        return study(self.student, tokens, prompt_length, rows, size)

    def _batch(self, examples: list[Example]) -> Batch:
        return pad([self.student.adapted(example) for example in examples])

    def step(self, examples: list[Example], progress: float) -> Pieces[None]:
        """Learns from one group of `by_length(examples, BATCH_ROWS)`. Nothing changes before the last piece.

        The learning rate falls as `progress` goes from 0 to 1.
        """
        gradients = mx.grad(self._surrogate_loss)(self._learned, self._batch(examples))
        by_layer: dict[str, Tensors] = defaultdict(dict)
        for name, gradient in gradients.items():
            by_layer[name.rpartition(".")[0]][name] = gradient
        yield from self._tape.evaluate_gradients(by_layer)
        if not mx.isfinite(mx.stack([gradient.sum() for gradient in gradients.values()]).sum()):
            return  # A target's states may overflow, and one such batch would spoil every weight.
        self._update(gradients, self._peak_rate * min((self.steps + 1) / WARM_UP_STEPS, 1.02 - progress, 1))

    def _update(self, gradients: Tensors, rate: float) -> None:
        """This is Adam. `mlx.optimizers` would change its state before the step is sure to end."""
        steps = self.steps + 1
        rate *= (1 - SQUARE_MOMENTUM**steps) ** 0.5 / (1 - MOMENTUM**steps)
        means = {name: MOMENTUM * x + (1 - MOMENTUM) * gradients[name] for name, x in self._means.items()}
        squares = {
            name: SQUARE_MOMENTUM * x + (1 - SQUARE_MOMENTUM) * gradients[name].square()
            for name, x in self._squares.items()
        }
        learned = {name: x - rate * means[name] / (squares[name].sqrt() + EPSILON) for name, x in self._learned.items()}
        mx.eval(learned, means, squares)
        self._learned, self._means, self._squares, self.steps = learned, means, squares, steps

    def _surrogate_loss(self, learned: Tensors, batch: Batch) -> mx.array:
        """Returns a number that has the gradient of the cross-entropy, which has a closed form.

        The softmax covers only the tokens that the target ranks high somewhere in the batch.
        """
        student = self.student
        student.network.load_weights(difference.changed(self._layers, learned, as_stored=False), strict=False)
        rows = np.flatnonzero(np.isin(self._tokens, batch.choices))
        total = mx.array(0.0)
        if not rows.size:
            return total
        logits, positions = student.logits(batch, mx.array(rows), self.steps)
        for depth, (own, weight) in enumerate(zip(logits, student.depth_weights, strict=True)):
            wanted = _target_probabilities(batch, positions, depth + 1, self._tokens[rows])
            wanted *= weight / max(batch.scored(1)[:, positions].sum(), 1)
            drafted = student.ops.softmax(mx.stop_gradient(own))
            gradient = drafted * mx.array(wanted.sum(-1, keepdims=True)) - mx.array(wanted)
            total = total + (mx.stop_gradient(gradient) * own).sum()
        return total

    def score(self, examples: list[Example]) -> Pieces[HeldOutScore]:
        """Scores the drafter with the very weights that `difference` would give it."""
        student = self.student
        right = []
        counted = []
        student.network.load_weights(difference.changed(self._layers, self.difference()), strict=False)
        for group in by_length(examples, BATCH_ROWS):
            batch = self._batch(group)
            drafts, positions = student.drafts(batch)
            yield from self._tape.evaluate_outputs(drafts)
            depths = range(1, len(drafts) + 1)
            best = np.stack([np.roll(batch.choices[..., 0], -ahead, axis=1)[:, positions] for ahead in depths], -1)
            scored = np.stack([batch.scored(ahead)[:, positions] for ahead in depths], -1)
            hits = (self._tokens[np.stack(drafts, -1)] == best) & scored
            right.append(hits[scored[..., 0]])
            counted.append(scored[scored[..., 0]])
        return HeldOutScore(np.concatenate(right), np.concatenate(counted))

    def difference(self) -> Tensors:
        """What has been learned, as it is stored."""
        return self._replacements | difference.rounded(self._learned)

    def go_on_from(self, learned: Tensors) -> None:
        """Takes up a difference in place of its own."""
        self._replacements = difference.replacements(learned)
        start = difference.applied(self.base, self._replacements)
        self._layers = dict(start.named_modules())
        self.student.network.update(start.parameters())
        self._learned = {
            name: learned.get(name, mx.zeros(x.shape)).astype(mx.float32) for name, x in self._means.items()
        }

    def drafter(self) -> DrafterSpec:
        """Returns the drafter as it is now, ready to run beside the target."""
        return replace(self._drafter, learned=self.difference()).finish(self.student.target)

    def write(self, folder: Path, base: str, target: LanguageModel, training: dict[str, Any]) -> None:
        """Makes a folder for `--draft-model`. `base` is the value of that flag for the drafter that was tuned."""
        drafter = self._drafter
        description = Description(
            method=drafter.method, base=base, head_bits=drafter.head_bits, target=target.name, training=training
        )
        stored_difference.write(folder, description, self.difference(), self.base, target)

    def state(self) -> Tensors:
        """All that `restore` needs to go on as if there had been no break."""
        kinds = {"difference": self._replacements | self._learned, "mean": self._means, "square": self._squares}
        state = {f"{kind}.{name}": x for kind, tensors in kinds.items() for name, x in tensors.items()}
        return state | {"steps": mx.array(self.steps)}

    def restore(self, state: Tensors) -> None:
        def of_kind(prefix: str) -> Tensors:
            return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}

        read_weights(list(state.values()))
        self.go_on_from(of_kind("difference."))
        self._means = of_kind("mean.")
        self._squares = of_kind("square.")
        self.steps = int(state["steps"])


def _target_probabilities(batch: Batch, positions: np.ndarray, ahead: int, tokens: np.ndarray) -> np.ndarray:
    """Returns [batch, positions, tokens] for the token that is `ahead` of each position's. It is 0 outside answers."""
    example, column = np.nonzero(batch.scored(ahead)[:, positions])
    choices = batch.choices[example, positions[column] + ahead]
    chances = np.exp(SHARPEN * batch.logits[example, positions[column] + ahead].astype(np.float32))
    places = np.full(max(tokens.max(), choices.max(initial=0)) + 1, len(tokens))  # Others go to a spare place.
    places[tokens] = np.arange(len(tokens))
    spread = np.zeros((len(batch.tokens), len(positions), len(tokens) + 1), np.float32)
    spread[example[:, None], column[:, None], places[choices]] = chances / chances.sum(-1, keepdims=True)
    return spread[..., :-1]
