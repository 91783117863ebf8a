"""One step of a new head's learning, and its acceptance on held-out answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from ..._drafters.heads.head import Tensors
from .answers import Example
from .data import BATCH_ROWS, Batch, Data, by_length, pad
from .ops import trainable
from .optimizer import Optimizer
from .students import NewHead

RATE = 2e-3  # This is the peak learning rate.
WARM_UP_STEPS = 20
DECAY_SHARE = 0.7  # The learning rate decays linearly over this last share of the time.
SHALLOW_SHARE = 0.7  # This share of the time trains depth 1 alone, where a token costs a third as much.
SHARPEN = 1.25  # The target's logits are multiplied by this, since acceptance depends mostly on its likeliest tokens.
REGRESSION_WEIGHT = 2.0  # This weighs the hidden state's squared error against the cross-entropy.
COPY_WEIGHT = 0.4  # This weighs the attention loss that teaches the head to copy.
# The softmax is sampled. It covers the batch's own tokens, the most frequent ones, and some others at random.
FREQUENT_TOKENS = 3072
SAMPLED_TOKENS = 512
INITIAL_FIT_TOKENS = 100_000


@dataclass(frozen=True)
class Prediction:
    depth: int  # It counts from 0.
    states: mx.array  # These are the head's.
    index: np.ndarray  # These are the flat positions in the batch of the target's states that they stand for.


class Trainer:
    def __init__(self, student: NewHead, data: Data) -> None:
        self.student = student
        self.target = student.target
        self.data = data
        self.ops = student.ops
        self.held_out = list(map(pad, by_length(data.held_out(), BATCH_ROWS)))
        counts = data.counts(self.target.vocab_size)
        self.ranked = np.argsort(-counts, kind="stable")  # These are token ids, the most frequent first.
        sample = pad(next(data.batches(0)))
        states = _final_states(sample)[mx.array(np.flatnonzero(sample.loss_mask))]
        self.variance = states.var(axis=0) + 0.01 * states.var(axis=0).mean() + 1e-9
        self.rms = states.square().mean(axis=0).sqrt() + 1e-3
        student.prepare()
        self.optimizer = Optimizer(self.ops, {})
        self.steps = 0

    def initialize(self) -> None:
        def batches() -> Iterator[Batch]:
            tokens = 0
            for batch in map(pad, self.data.epoch(0, 0)):
                if count := int(batch.scored(1).sum()):
                    yield batch
                tokens += count
                if tokens >= INITIAL_FIT_TOKENS:
                    return

        self.student.initialize(batches(), self.rms)

    def batches(self) -> Iterator[list[Example]]:
        return self.data.batches(self.steps)

    def _predictions(self, batch: Batch, depth: int, step: int) -> list[Prediction]:
        states, positions = self.student.states(batch, depth, step)
        found = []
        for level, state in enumerate(states):
            example, column = np.nonzero(batch.scored(level + 1)[:, positions])
            if example.size:
                chosen = state.flatten(0, 1)[mx.array(example * len(positions) + column)]
                found.append(Prediction(level, chosen, example * batch.rows + positions[column] + level + 1))
        return found

    def _surrogate_loss(self, batch: Batch, depth: int) -> mx.array:
        """Returns a number that has the loss's gradient. That has a closed form, so the loss is never computed."""
        ops = self.ops
        sampled = np.random.default_rng(self.steps).integers(self.target.vocab_size, size=SAMPLED_TOKENS)
        scored = np.unique(np.concatenate([self.ranked[:FREQUENT_TOKENS], batch.tokens.ravel(), sampled]))
        matrix = self.target.output_rows(mx.array(scored)).astype(mx.float32)
        total = mx.array(0.0)
        for prediction in self._predictions(batch, depth, self.steps):
            truth = _final_states(batch)[mx.array(prediction.index)]
            rows, width = truth.shape
            predicted = mx.stop_gradient(prediction.states)
            draft_probs = ops.softmax(ops.dot_rows(predicted, matrix))
            target_probs = ops.softmax(ops.dot_rows(truth * SHARPEN, matrix))
            gradient = ops.dot_rows(draft_probs - target_probs, matrix.T)
            gradient = gradient + (predicted - truth) * (2 * REGRESSION_WEIGHT / self.variance / width)
            gradient = gradient * (self.student.depth_weights[prediction.depth] / rows)
            total = total + (mx.stop_gradient(gradient) * prediction.states).sum()
        return total + COPY_WEIGHT * self._copy_loss(batch)

    def _copy_loss(self, batch: Batch) -> mx.array:
        """Trains induction heads: where a pair of tokens repeats, they must attend to the earlier pair's second token.

        Left to itself, one layer takes many thousands of steps to discover how to copy.
        """
        if self.student.copying_heads is None:
            return mx.array(0.0)
        inputs = batch.tokens[:, 1:]
        labels = np.pad(batch.tokens[:, 2:], [(0, 0), (0, 1)], constant_values=-1)
        # sources[example, i, j] is true where row j holds row i's label, after the same token as row i holds.
        sources = (inputs[:, :, None] == batch.tokens[:, None, :-1]) & (labels[:, :, None] == inputs[:, None, :])
        sources &= np.tri(batch.rows, dtype=bool)
        example, row = np.nonzero(sources.any(-1) & batch.scored(1))
        if not row.size:
            return mx.array(0.0)
        weights = self.student.caches[0].attention[min(batch.first_scored, 1)][:, self.student.copying_heads]
        attention = weights[mx.array(example), :, mx.array(row - batch.first_scored)]
        on_sources = (attention * mx.array(sources[example, row].astype(np.float32))[:, None]).sum(-1)
        return -mx.log(on_sources + 1e-4).mean(-1).sum() / int(batch.loss_mask.sum())

    def step(self, examples: list[Example], progress: float) -> None:
        student = self.student
        shallow = student.autoregressive and progress < SHALLOW_SHARE
        depth = 1 if shallow else len(student.depth_weights)
        _, gradients = nn.value_and_grad(student.network, self._surrogate_loss)(pad(examples), depth)
        self.steps += 1
        rate = RATE * min(self.steps / WARM_UP_STEPS, 1, (1 - progress) / DECAY_SHARE + 0.02)
        stepped = self.optimizer.step(self.weights(), dict(tree_flatten(gradients)), rate)
        self.load(stepped)
        mx.eval(stepped, self.optimizer.state)
        mx.clear_cache()

    def acceptance(self) -> list[float]:
        """Returns the greedy acceptance rate at each depth on held-out answers, with teacher forcing."""
        depth = len(self.student.depth_weights)
        right = np.zeros(depth)
        total = np.zeros(depth)
        for batch in self.held_out:
            for prediction in self._predictions(batch, depth, 0):
                drafted = self.target.output_matrix(prediction.states.astype(self.target.dtype)).argmax(-1)
                right[prediction.depth] += (np.array(drafted) == batch.choices[..., 0].flat[prediction.index]).sum()
                total[prediction.depth] += prediction.index.size
        return (right / np.maximum(total, 1)).tolist()

    def weights(self) -> Tensors:
        return trainable(self.student.network)

    def load(self, weights: Tensors) -> None:
        self.student.network.load_weights(list(weights.items()), strict=False)

    def state(self) -> Tensors:
        weights = {f"weight.{name}": x for name, x in self.weights().items()}
        return weights | self.optimizer.state | {"steps": mx.array(self.steps)}

    def restore(self, state: dict[str, Any]) -> None:
        mx.eval(state)
        self.steps = state["steps"].item()
        self.load({name.removeprefix("weight."): x for name, x in state.items() if name.startswith("weight.")})
        self.optimizer.state = {name: x for name, x in state.items() if name.startswith(("mean.", "square."))}


def _final_states(batch: Batch) -> mx.array:
    return batch.hidden[:, :, -1].flatten(0, 1)
