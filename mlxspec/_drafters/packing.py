"""Makes a difference small on disk. Its tensors, read 16 bits at a time, mostly have only a few distinct values.

Such a tensor is stored as NAME.values, and NAME.indices: a byte for each place, deflated. One that replaces a
parameter of the base is first made relative to that, so that weights which have not moved cost almost nothing.
"""

import zlib

import mlx.core as mx
import numpy as np

from .heads.head import Tensors

MAX_VALUES = 256


def _words(x: mx.array) -> np.ndarray:
    return np.asarray(x.reshape(-1).view(mx.uint16))


def packed(tensors: Tensors, origins: Tensors) -> Tensors:
    """`origins` has a tensor of the same shape and type for each name. Only what differs from that is kept."""
    stored = {}
    for name, x in tensors.items():
        changes = _words(x) - _words(origins[name])
        is_used = np.bincount(changes) > 0
        if is_used.sum() > MAX_VALUES:
            stored[name] = x
            continue
        indices = (np.cumsum(is_used) - 1).astype(np.uint8)[changes]
        deflater = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # The values have no repeats worth finding.
        deflated = deflater.compress(indices.tobytes()) + deflater.flush()
        stored[f"{name}.values"] = mx.array(np.flatnonzero(is_used).astype(np.uint16))
        stored[f"{name}.indices"] = mx.array(np.frombuffer(deflated, np.uint8))
    return stored


def unpacked(stored: Tensors, origins: Tensors) -> Tensors:
    """Raises LookupError, ValueError or zlib.error if the tensors are damaged, or were packed against other shapes."""
    tensors = {}
    for name, x in stored.items():
        stem, _, part = name.rpartition(".")
        if part == "indices":
            origin = origins[stem]
            words = _words(origin)
            inflated = zlib.decompressobj().decompress(np.asarray(x).data, words.size + 1)
            changes = np.asarray(stored[f"{stem}.values"]).take(np.frombuffer(inflated, np.uint8).reshape(words.shape))
            tensors[stem] = mx.array(words + changes).view(origin.dtype).reshape(origin.shape)
        elif part != "values":
            tensors[name] = x.reshape(origins[name].shape)
    return tensors
