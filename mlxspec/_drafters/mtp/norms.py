"""Qwen's checkpoints store each norm weight w as w - 1. The head's must get their 1 back exactly once.

A wrong shift raises no error by itself: the head just stops being accepted. Other tools publish heads
shifted, unshifted and half shifted under the same names, so the values are checked too.
"""

import json
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from ..._errors import NormShiftError, log
from ..heads.head import HeadCheckpoint, Tensors, misfit, parameters

MEANS_KEY = "mlxspec_norm_means"
# For these three norms, the mean of a correctly shifted weight lies between the bound and the bound plus 1. Real heads
# are reported to have 0.27 to 0.59, 0.49 to 0.84, and 0.90 to 1.04. The other four vary too much for an upper bound.
LEAST_MEANS = {
    "pre_fc_norm_embedding.weight": 0.15,
    "pre_fc_norm_hidden.weight": 0.3,
    "layers.0.input_layernorm.weight": 0.5,
}
LEAST_OTHER_MEAN = 0.4


def means(tensors: Tensors) -> dict[str, float]:
    norms = {name: x for name, x in tensors.items() if "norm" in name}
    mx.eval(norms)
    return {name: round(float(x.astype(mx.float32).mean()), 4) for name, x in norms.items()}


def shift(head: nn.Module, stored: HeadCheckpoint, spell: Callable[[str], str]) -> None:
    """Adds 1 to the head's norm weights if they lack it, and refuses a head whose norms are still off."""
    tensors = parameters(head)
    found = means(tensors)
    looks_unshifted = MEANS_KEY not in stored.metadata and all(
        found[name] < least for name, least in LEAST_MEANS.items()
    )
    if stored.original or looks_unshifted:
        head.load_weights([(name, tensors[name].astype(mx.float32) + 1) for name in found], strict=False)
        found = {name: mean + 1 for name, mean in found.items()}
        if not stored.original:
            log.info(f"The norms in {stored.where} are stored less 1, as Qwen publishes them; 1 was added.")
    if errors := _errors(found, stored):
        name, error = next(iter(errors.items()))
        problem = "was shifted by 1 twice" if error > 0 else "was never shifted by 1"
        problem += f" (its mean comes to {found[name]:.2f})"
        remedy = "Take the head from the original repository again, with `mlxspec add-head`."
        raise misfit(stored.where, spell(name), problem, remedy, NormShiftError)


def _errors(found: dict[str, float], stored: HeadCheckpoint) -> dict[str, float]:
    """Returns the norms that are off, each with a number that is positive if it is too large."""
    if MEANS_KEY in stored.metadata:
        saved = json.loads(stored.metadata[MEANS_KEY])
        return {name: mean - saved[name] for name, mean in found.items() if abs(mean - saved[name]) > 0.5}
    errors = {name: found[name] - least for name, least in LEAST_MEANS.items() if not 0 <= found[name] - least < 1}
    if stored.original:  # In the publisher's own files, a single unusual mean is taken to be real.
        return errors if len(errors) > 1 else {}
    # Trained heads have a small embedding norm, and query and key norms near 1.75.
    trained = found["pre_fc_norm_embedding.weight"] < 0.7
    for name, mean in found.items():
        least = 1 if trained and ".self_attn." in name else LEAST_OTHER_MEAN
        if name not in LEAST_MEANS and mean < least:
            errors[name] = -1
    return errors
