"""Checks that a head is with the target that it was made for, where shapes cannot tell."""

import mlx.core as mx
import numpy as np

from ..._errors import WrongTargetError

FINGERPRINT_KEY = "mlxspec_target_norm"
FINGERPRINT_SIZE = 256
TOLERANCE = 0.02  # A cast to 16 bits changes the norm's weights by less than this share.


def fingerprint(final_norm: mx.array) -> list[float]:
    """The final norm tells apart targets of one shape, and no conversion quantizes it."""
    mx.eval(final_norm)
    return [round(value, 4) for value in final_norm[:FINGERPRINT_SIZE].astype(mx.float32).tolist()]  # type: ignore[arg-type, union-attr]


def are_close(stored: list[float], ours: list[float]) -> bool:
    return len(ours) == len(stored) and np.abs(np.subtract(ours, stored)).mean() <= TOLERANCE * np.abs(ours).mean()


def require_same_target(made_for: list[float], final_norm: mx.array, where: str) -> None:
    if not are_close(made_for, fingerprint(final_norm)):
        raise WrongTargetError(
            f"The draft head in {where} was made for another model: this target's tensor model.norm.weight "
            "differs from that model's. Use the head from the repository that this target was converted from."
        )
