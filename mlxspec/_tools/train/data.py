"""Collected answers as padded batches."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import mlx.core as mx
import numpy as np

from . import answers
from .answers import Example

BATCH_ROWS = 2400
# Only this many files, of this many bytes in all, are shuffled together, which bounds memory.
FILES_AT_ONCE = 24
BYTES_AT_ONCE = 2 * 10**9
MAX_HELD_OUT = 32


@dataclass(frozen=True)
class Batch:
    tokens: np.ndarray  # [batch, rows + 1]
    hidden: mx.array  # [batch, rows, taps, width], float32
    loss_mask: np.ndarray  # [batch, rows], true where the position's state predicts a token of the answer
    choices: np.ndarray  # [batch, rows, CHOICES], as in `Example`, at those positions
    logits: np.ndarray
    starts: np.ndarray  # [batch]

    @property
    def rows(self) -> int:
        return self.loss_mask.shape[1]

    @property
    def first_scored(self) -> int:
        """Before this position, every example is still in its prompt."""
        return int(self.loss_mask.any(0).argmax())

    def scored(self, ahead: int) -> np.ndarray:
        """Is true where a position, and the one `ahead` of it, both predict tokens of the answer."""
        return self.loss_mask & np.pad(self.loss_mask[:, ahead:], [(0, 0), (0, min(ahead, self.rows))])

    def pairs(self, ahead: int) -> tuple[mx.array, np.ndarray, mx.array]:
        """For each scored position, returns its states, the next token, and the final state `ahead` of it."""
        example, position = np.nonzero(self.scored(ahead))
        index = mx.array(example * self.rows + position)
        hidden = self.hidden.flatten(0, 1)
        return hidden[index], self.tokens[example, position + 1], hidden[index + ahead, -1]


def pad(examples: list[Example]) -> Batch:
    rows = max(len(example.tokens) for example in examples) - 1
    positions = np.arange(rows)
    tokens = []
    hidden = []
    loss_mask = []
    choices = []
    logits = []
    for example in examples:
        length = len(example.tokens) - 1
        tokens.append(np.pad(example.tokens, (0, rows - length)))
        hidden.append(mx.pad(example.hidden, [(0, rows - length), (0, 0), (0, 0)]))
        loss_mask.append((positions >= example.prompt_length - 1) & (positions < length))
        around_answer = [(example.prompt_length - 1, rows - length), (0, 0)]
        choices.append(np.pad(example.choices, around_answer))
        logits.append(np.pad(example.logits, around_answer))
    states = mx.stack(hidden).astype(mx.float32)
    starts = np.array([example.start for example in examples])
    return Batch(np.stack(tokens), states, np.stack(loss_mask), np.stack(choices), np.stack(logits), starts)


def by_length(examples: list[Example], rows: int) -> list[list[Example]]:
    """Groups examples of similar length, so that a group has at most `rows` once it is padded, or one example."""
    groups: list[list[Example]] = []
    for example in sorted(examples, key=lambda example: len(example.tokens)):
        if not groups or (len(groups[-1]) + 1) * len(example.tokens) > rows:
            groups.append([])
        groups[-1].append(example)
    return groups


class Data:
    """The first answer of each of the first few files is held out."""

    def __init__(self, files: list[Path], batch_rows: int = BATCH_ROWS) -> None:
        self.files = files
        self.batch_rows = batch_rows
        self._held_out_files = set(files[: min(MAX_HELD_OUT, len(files) - 1)])

    def held_out(self) -> list[Example]:
        examples = [answers.load(file)[0] for file in self.files if file in self._held_out_files]
        for example in examples:
            example.hidden = example.hidden + 0  # This copy lets the file's other answers be freed.
            mx.eval(example.hidden)
        return examples

    def counts(self, vocab_size: int) -> np.ndarray:
        """Returns how often each token occurs in the answers."""
        tokens = [example.tokens[example.prompt_length :] for file in self.files for example in answers.load(file)]
        return np.bincount(np.concatenate(tokens), minlength=vocab_size)

    def _training_examples(self, file: Path) -> list[Example]:
        examples = answers.load(file)
        return examples[1:] if file in self._held_out_files else examples

    def epoch(self, seed: int, number: int) -> Iterator[list[Example]]:
        """Yields every training answer once, in shuffled batches."""
        rng = random.Random(f"{seed} {number}")
        files = rng.sample(self.files, len(self.files))
        at_once = int(np.clip(BYTES_AT_ONCE // max(file.stat().st_size for file in files), 1, FILES_AT_ONCE))
        for start in range(0, len(files), at_once):
            chosen = files[start : start + at_once]
            examples = [example for file in chosen for example in self._training_examples(file)]
            groups = by_length(rng.sample(examples, len(examples)), self.batch_rows)
            yield from rng.sample(groups, len(groups))

    def batches(self, seed: int) -> Iterator[list[Example]]:
        """Yields training batches without end."""
        for number in count():
            yield from self.epoch(seed, number)
