"""The memory that tuning takes beside the target."""

import math

import mlx.nn as nn

from ... import _machine
from ..._drafters import difference
from ..._errors import MlxspecError
from ..._model.parts import weight_bytes
from .answers import CHOICES
from .data import BYTES_AT_ONCE
from .students import Student
from .study import FULL_SIZE, ExampleSize
from .tuner import BATCH_ROWS

FLOAT = 4
# A step holds the difference, Adam's two averages, the next of each, the gradient, and the scales and their gradient.
COPIES_OF_DIFFERENCE = 9
COPIES_OF_ACTIVATIONS = 2  # What lies between the matrices takes less than their inputs and outputs.
COPIES_OF_ATTENTION = 3
USUAL_HEAD_WIDTH = 64
COPIES_OF_MATRIX = 3  # One matrix at a time is dequantized, and has a gradient of its whole size.
COPIES_OF_LOGITS = 3


def _shape(layer: nn.Module) -> tuple[int, int]:
    rows, words = layer.weight.shape
    return rows, words * 32 // layer.bits if "scales" in layer else words


def _attention_heads(network: nn.Module) -> int:
    """This is the sum over its layers."""
    layers = (layer for layer in network.modules() if "q_proj" in layer)
    return sum(len(layer.q_proj.weight) // getattr(layer, "head_dim", USUAL_HEAD_WIDTH) for layer in layers)


def step_bytes(student: Student, vocab_size: int, positions: int, rows: float) -> int:
    """The most that a step or a score takes with the drafter's own weights, if these `positions` make these `rows`."""
    layers = student.tuned_layers()
    matrices = [layer for layer in layers.values() if layer.weight.ndim == 2]
    inner = [_shape(layer) for layer in matrices if not student.is_output(layer)]
    unquantized = sum(layer.weight.size for layer in matrices if "scales" not in layer)
    step = (
        COPIES_OF_ACTIVATIONS * rows * sum(map(sum, inner))
        + COPIES_OF_ATTENTION * rows * positions * _attention_heads(student.network)
        + COPIES_OF_MATRIX * (max(map(math.prod, inner), default=0) + unquantized)
        + COPIES_OF_LOGITS * rows * min(vocab_size, CHOICES * positions)
    )
    score = COPIES_OF_LOGITS * positions * vocab_size
    learned = COPIES_OF_DIFFERENCE * sum(x.size for x in difference.nothing(layers).values())
    return weight_bytes(student.network) + int(FLOAT * (learned + max(step, score)))


def largest_step_bytes(student: Student, vocab_size: int, batch_rows: int, size: ExampleSize) -> int:
    many_short = step_bytes(student, vocab_size, batch_rows, batch_rows * student.passes)
    one_long = step_bytes(student, vocab_size, sum(size), size.context + size.answer * student.passes)
    return max(many_short, one_long)


def needed(student: Student, vocab_size: int) -> int:
    """The most that tuning takes beside the target, with the stored answers that it reads."""
    return largest_step_bytes(student, vocab_size, BATCH_ROWS, FULL_SIZE) + BYTES_AT_ONCE


def require_room(student: Student, name: str) -> None:
    total = student.target.weight_bytes + needed(student, student.target.vocab_size)
    if total > _machine.memory():
        raise MlxspecError(
            f"Tuning {name} needs {total / 1e9:.1f} GB with its target, and this machine has "
            f"{_machine.memory_in_words(_machine.memory())} of memory. Use fewer bits, or a smaller drafter."
        )
