"""The one door to kernels: MLX's stock operations, its Metal kernels, or our own for a CPU."""

import sys
from functools import cache

import mlx.core as mx

from .._errors import OptionError, log
from .base import Backend
from .metal import MetalBackend

BACKENDS = ("auto", "stock")


def require_known(name: str) -> None:
    if name not in BACKENDS:
        raise OptionError("backend", f"should be one of {', '.join(BACKENDS)}, not {name!r}.")


@cache
def choose(name: str) -> Backend:
    if name == "auto" and mx.metal.is_available() and mx.default_device() == mx.gpu:
        return MetalBackend()
    if name == "stock" or sys.platform != "linux" or mx.default_device() != mx.cpu:
        return Backend()
    from .cpu import BuildError, CPUBackend

    try:
        return CPUBackend()
    except BuildError as error:
        log.warning(
            f"The CPU kernels are not available: {error}. Using stock MLX, which is far slower on a CPU "
            "and gains nothing from drafting. --backend stock hides this notice."
        )
        return Backend()
