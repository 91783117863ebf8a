"""A small language model. It needs only the tokens, and none of the target's states."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...._model import parts
from ...._model.model import Model
from ...._views import wrap
from ..answers import Example
from ..data import Batch
from .base import DEPTH, Student


class DraftModelStudent(Student):
    def __init__(self, network: nn.Module, target: Model, tokenizers: tuple[Any, Any] | None = None) -> None:
        """`tokenizers` are the target's and the model's own, if they differ."""
        super().__init__(network, target)
        self._tokenizers = tokenizers
        self._matrix = parts.output_layer(network)
        self._rows: mx.array | None = None
        self._first_output = 0  # The positions before this one need no logits.

    def prepare(self) -> None:
        """The output matrix is changed inside the model, since some families go on to scale or cap their logits."""

        def output(x: mx.array) -> mx.array:
            return self._own_logits(self._matrix, x[:, self._first_output :], self._rows)

        super().prepare()
        self.network.train()  # mlx-lm's recurrent layers then use operations that have gradients.
        if self._matrix is parts.embedding(self.network):
            self._matrix.as_linear = output
            wrap(self._matrix, lambda look_up, tokens: mx.stop_gradient(look_up(tokens)))
        else:
            wrap(self._matrix, lambda _, x: output(x))

    @property
    def depth_weights(self) -> list[float]:
        """It reads its own draft tokens as it reads any others, so the first stands for them all."""
        return [1.0]

    def own_output(self, depth: int) -> nn.Module:
        return self._matrix

    def adapted(self, example: Example) -> Example:
        """With another tokenizer, all that it can learn is the answer's text."""
        if self._tokenizers is None:
            return example
        targets, own = self._tokenizers
        prompt, answer = (
            own.encode(targets.decode(part.tolist()), add_special_tokens=False, verbose=False)
            for part in np.split(example.tokens, [example.prompt_length])
        )
        tokens = np.array((prompt or [0]) + answer)
        choices = np.array(answer, np.int32)[:, None]
        return Example(tokens, len(prompt) or 1, mx.zeros((len(tokens) - 1, 1, 1)), choices, np.zeros(choices.shape))

    def states(self, batch: Batch, depth: int, step: int) -> tuple[list[mx.array], np.ndarray]:
        """Its states are its logits already."""
        tokens = np.minimum(batch.tokens, len(self._matrix.weight) - 1)  # The target may have more padding.
        first = batch.first_scored
        self._first_output = first + 1
        return [self.network(mx.array(tokens))], np.arange(first, batch.rows)

    def logits(self, batch: Batch, rows: mx.array | None, step: int) -> tuple[list[mx.array], np.ndarray]:
        self._rows = rows
        return self.states(batch, 1, step)

    def drafts(self, batch: Batch) -> tuple[list[mx.array], np.ndarray]:
        (first,), positions = super().drafts(batch)
        return [mx.roll(first, -depth, axis=1) for depth in range(DEPTH)], positions
