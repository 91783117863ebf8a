"""Gives whole layers to the CPU kernels, in the passes that need nothing but causal attention on plain caches."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .._backend import Backend
from .._views import wrap
from . import trace
from .batch import Each
from .kv import PlainCache


def _run(block: Any, inner: Any, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
    if type(cache) is PlainCache and x.shape[0] == 1 and not isinstance(mask, mx.array):
        return block(x, [cache], [x.shape[1]])
    if type(cache) is Each and all(
        type(own) is PlainCache and not isinstance(hides, mx.array) for own, hides in zip(cache, mask, strict=True)
    ):
        return block(x, cache, [part.rows for part in trace.current.get().parts])
    return inner(x, mask, cache)


def fuse_layers(network: nn.Module, backend: Backend) -> None:
    for layer in getattr(network, "layers", ()):
        if backend.kernels and layer is not None and (block := backend.kernels.block(layer)):
            wrap(layer, partial(_run, block))
