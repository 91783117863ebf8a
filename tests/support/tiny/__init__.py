"""Tiny random checkpoints, laid out as each family's publisher lays out the real one.

Weights are a function of the seed and the tensor's name, so none is stored. The arrays in `tests/reference`
depend on them: after changing a size or a scale here, run `tests/reference/make.py` again.
"""

from .checkpoint import write, write_tokenizer
from .configs import ASSISTANTS, MTP, TARGETS, config
from .layouts import tensors

__all__ = ["ASSISTANTS", "MTP", "TARGETS", "config", "tensors", "write", "write_tokenizer"]
