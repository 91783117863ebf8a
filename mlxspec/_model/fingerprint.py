"""Digests that tell one network from another."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash

SETTINGS = (bool, int, float, str)


def digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def versions() -> list[str]:
    return [version(name) for name in ("mlxspec", "mlx", "mlx-lm")]


def structure(network: nn.Module) -> str:
    """Covers each module's class, its settings, such as a LoRA adapter's scale, and its arrays' shapes and types."""
    facts = []
    for path, module in network.named_modules():
        settings = {name: value for name, value in vars(module).items() if isinstance(value, SETTINGS)}
        arrays = {name: (x.shape, x.dtype) for name, x in module.items() if isinstance(x, mx.array)}
        facts.append((path, type(module).__module__, type(module).__qualname__, settings, arrays))
    return digest(facts)


def _arrays(network: nn.Module) -> list[mx.array]:
    return [x for module in network.modules() for x in module.values() if isinstance(x, mx.array) and x.size]


def all_weights(network: nn.Module) -> str:
    """Covers every bit of every weight, as fast as memory can be read. It guards against mix-ups, not forgery."""
    arrays = [array.reshape(-1).view(mx.uint8) for array in _arrays(network)]
    mx.eval(arrays)
    in_place = [np.ascontiguousarray(array).data for array in arrays]  # Only a strided view is copied.
    with ThreadPoolExecutor() as pool:
        return digest(*pool.map(xxhash.xxh3_128_digest, in_place))
