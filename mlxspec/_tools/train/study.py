"""The target reads a conversation, and what a drafter can learn from its reply is kept."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .answers import Example, likeliest
from .pieces import Pieces
from .students import Student


class ExampleSize(NamedTuple):
    context: int = 1024  # An example has at most this many tokens before its answer.
    answer: int = 256  # A longer reply makes several examples.


FULL_SIZE = ExampleSize()


def study(
    student: Student, tokens: Sequence[int], prompt_length: int, rows: int, size: ExampleSize = FULL_SIZE
) -> Pieces[list[Example]]:
    """The target sees the whole conversation, `rows` tokens in each piece. The reply follows `prompt_length` tokens."""
    target = student.target
    rows = min(rows, student.most_observed)
    first_kept = max(0, prompt_length - size.context)
    cache = target.make_cache()
    kept = []
    ranked = []
    for start in range(0, len(tokens) - 1, rows):
        end = min(start + rows, len(tokens) - 1)
        output = target.forward(mx.array(list(tokens[start:end])), cache)
        if end > first_kept:
            kept.append(student.observed(output, cache)[max(0, first_kept - start) :])
        mx.eval(cache.arrays(), kept[-1:])
        if end >= prompt_length:
            ranked.append(likeliest(target, output.logits[max(0, prompt_length - 1 - start) :]))
        yield
    if not ranked:
        return []

    hidden = mx.concatenate(kept)
    mx.eval(hidden)
    choices, logits = map(np.concatenate, zip(*ranked, strict=True))
    examples = []
    for answer_start in range(prompt_length, len(tokens), size.answer):
        start = max(0, answer_start - size.context)
        end = min(answer_start + size.answer, len(tokens))
        states = hidden[start - first_kept : end - 1 - first_kept]
        answer = slice(answer_start - prompt_length, end - prompt_length)
        own_tokens = np.array(tokens[start:end])
        examples.append(Example(own_tokens, answer_start - start, states, choices[answer], logits[answer], start))
    return examples
