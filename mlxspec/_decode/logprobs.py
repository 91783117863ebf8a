"""The log-probabilities that a request may ask for."""

import mlx.core as mx
import numpy as np

from .reply import Logprobs


def logprobs(logits: mx.array, tokens: list[int], alternatives: int) -> list[Logprobs]:
    """Each row of `logits` gave one token. The figures are the model's own, before any penalty, bias or temperature."""
    found = []
    for row, token in zip(np.array(logits.astype(mx.float32)), tokens, strict=True):
        row -= row.max()
        row -= np.log(np.exp(row).sum())
        likeliest = np.argpartition(-row, alternatives)[:alternatives].tolist()
        likeliest.sort(key=lambda other: (-row[other], other))
        found.append(Logprobs(token, float(row[token]), [(other, float(row[other])) for other in likeliest]))
    return found
