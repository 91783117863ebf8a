"""KV caches for one attention layer: plain, quantized, sliding-window and chunked."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.cache import ChunkedKVCache, create_attention_mask

from .._backends.base import KeepRows
from . import context
from .layer_cache import LayerCache, StateCache, is_prefix
from .state import Snapshot

STEP = 256  # Buffers grow by multiples of this many rows.
# A long buffer grows by this fraction of its length, so that it is copied, and leaves a dead buffer, only rarely.
GROWTH = 1 / 8
QUANTIZED_PARTS = ("words", "scales", "biases")

# Fused layers write a pass's rows themselves. They are lent the keys, the values, how many rows of these are filled,
# and the capacity that the buffers must have afterwards.
Lent = tuple[mx.array, mx.array, int, int]


@dataclass(frozen=True)
class KVQuantization:
    """Tokens from position `start` on see every key and value quantized. Earlier tokens see none quantized."""

    bits: int
    group_size: int
    start: int
    unpack: bool = False  # The family's attention must be handed ordinary arrays.


def spare_rows(length: int) -> int:
    """How many rows a buffer gains when it is outgrown at this length."""
    return max(1, int(length * GROWTH) // STEP) * STEP


def _extended(rows: mx.array, capacity: int) -> mx.array:
    """A new buffer that begins with `rows`."""
    room = mx.zeros((*rows.shape[:2], capacity - rows.shape[2], rows.shape[3]), rows.dtype)
    return mx.concatenate([rows, room], axis=2) if rows.shape[2] else room


def _row_bytes(buffers: list[mx.array]) -> int:
    return sum(buffer.shape[1] * buffer.shape[3] * buffer.itemsize for buffer in buffers)


class _AttentionCache(LayerCache):
    """What the caches that can take a tree have in common."""

    start = 0  # This is the position of the buffer's first row.

    def __init__(self, float16: bool = False) -> None:
        """With `float16`, keys and values are stored in that type, whatever type they come in."""
        super().__init__()
        self.float16 = float16
        self.keys: Any = None
        self.values: Any = None
        self.offset = 0
        self.pass_start = 0
        self._tree_rows: tuple[mx.array, ...] = ()

    def _append(self, keys: mx.array, values: mx.array) -> None:
        raise NotImplementedError

    def keys_and_values(self) -> Any:
        """What the last pass attends to."""
        raise NotImplementedError

    def visible(self) -> Any:
        """The keys and values that the last position sees."""
        return self.keys_and_values()

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        if self.float16:
            keys = keys.astype(mx.float16)
            values = values.astype(mx.float16)
        self._tree_rows = (keys, values) if context.current_tree() else ()
        self.pass_start = self.offset
        self._append(keys, values)
        return self.keys_and_values()

    def _start_empty(self, heads: int, width: int) -> None:
        dtype = mx.float16 if self.float16 else mx.float32
        self.keys = mx.zeros((1, heads, 0, width), dtype)
        self.values = mx.zeros((1, heads, 0, width), dtype)

    def take_back(self, keys: mx.array, values: mx.array, rows: int) -> None:
        """Take the buffers that `lend` gave to fused layers, which have written this many rows to them."""
        self.keys = keys
        self.values = values
        self.pass_start = self.offset
        self.offset += rows

    def trim(self, rows: int) -> None:
        self.offset -= rows

    def commit(self, path: list[int]) -> None:
        if is_prefix(path):
            self.rewind(self.pass_start + len(path))
            return
        # The rows are written again from the pass's own arrays, since reading them from the buffer would copy it.
        keys, values = self._tree_rows
        rows = mx.array(path)
        self.offset = self.pass_start
        self._tree_rows = ()
        self._append(keys[:, :, rows], values[:, :, rows])

    def arrays(self) -> list[mx.array]:
        return [] if self.keys is None else [self.keys, self.values]

    @property
    def capacity(self) -> int:
        return 0 if self.keys is None else self.arrays()[0].shape[2]


class _FullAttention(_AttentionCache):
    """A cache with a row for every position, which can be cut to any length."""

    def __init__(self, float16: bool = False) -> None:
        super().__init__(float16)
        self._reserved = 0

    def _named(self) -> dict[str, mx.array]:
        raise NotImplementedError

    def reserve(self, rows: int) -> None:
        self._reserved = self.offset + rows

    def grown_capacity(self, rows: int) -> int:
        """The size of the buffer that replaces one with no room for this many more rows."""
        needed = max(self.offset + rows, self._reserved)
        return needed + spare_rows(self.offset)

    def make_mask(self, rows: int, window_size: int | None = None, return_array: bool = False) -> Any:
        if tree := context.current_tree():
            return tree.mask(self.offset, window_size)
        if (images := context.current_images()) and (mask := images.mask(self.offset, window_size)) is not None:
            return mask
        return create_attention_mask(rows, self.offset, return_array, window_size)

    def size(self) -> int:
        return self.offset

    def can_rewind(self, length: int) -> bool:
        return length <= self.offset

    def rewind(self, length: int) -> None:
        self.offset = length
        self._reserved = 0

    def snapshot(self, length: int) -> Snapshot:
        if not length:
            return Snapshot(0)
        return Snapshot(length, rows={name: buffer[..., :length, :] for name, buffer in self._named().items()})

    @property
    def token_bytes(self) -> int:
        return _row_bytes(self.arrays())


class PlainCache(_FullAttention):
    def _named(self) -> dict[str, mx.array]:
        return {"keys": self.keys, "values": self.values}

    def _append(self, keys: mx.array, values: mx.array) -> None:
        start = self.offset
        end = start + keys.shape[2]
        if self.keys is None or end > self.keys.shape[2]:
            capacity = self.grown_capacity(end - start)
            self.keys = _extended((self.keys if start else keys)[..., :start, :], capacity)
            self.values = _extended((self.values if start else values)[..., :start, :], capacity)
        self.keys[..., start:end, :] = keys
        self.values[..., start:end, :] = values
        self.offset = end

    def lend(self, rows: int, heads: int, width: int) -> Lent:
        if self.keys is None:
            self._start_empty(heads, width)
        capacity = self.keys.shape[2]
        if self.offset + rows > capacity:
            capacity = self.grown_capacity(rows)
        return self.keys, self.values, self.offset, capacity

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys[..., : self.offset, :], self.values[..., : self.offset, :]

    def restore(self, snapshot: Snapshot) -> None:
        """The snapshot may have fewer rows than its length, and then the cache is that short."""
        self.keys = copy(snapshot.rows.get("keys"))
        self.values = copy(snapshot.rows.get("values"))
        self.rewind(0 if self.keys is None else min(snapshot.length, self.keys.shape[2]))


class RecentCache(PlainCache):
    """It shows a pass what `WindowCache` would, but keeps every row, so that it can be cut to any length."""

    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        rows = slice(max(0, self.pass_start - self.window + 1), self.offset)
        return self.keys[..., rows, :], self.values[..., rows, :]


class QuantizedCache(_FullAttention):
    """Its keys and its values are each a list of packed words, scales and biases, as in mlx-lm."""

    def __init__(self, quantization: KVQuantization) -> None:
        super().__init__()
        self.group_size = quantization.group_size
        self.bits = quantization.bits
        self.unpack = quantization.unpack

    @classmethod
    def taking_over(cls, plain: PlainCache, quantization: KVQuantization) -> "QuantizedCache":
        cache = cls(quantization)
        if plain.offset:
            keys, values = plain.keys_and_values()
            dtype = mx.float32 if plain.float16 else keys.dtype
            cache.keys = cache._quantize(keys.astype(dtype))
            cache.values = cache._quantize(values.astype(dtype))
            cache.offset = plain.offset
        return cache

    def _quantize(self, x: mx.array) -> list[mx.array]:
        return list(mx.quantize(x, group_size=self.group_size, bits=self.bits))

    def _named(self) -> dict[str, mx.array]:
        names = [f"{kind}.{part}" for kind in ("keys", "values") for part in QUANTIZED_PARTS]
        return dict(zip(names, self.arrays(), strict=True))

    def _append(self, keys: mx.array, values: mx.array) -> None:
        start = self.offset
        end = start + keys.shape[2]
        new = self._quantize(keys) + self._quantize(values)
        buffers = self.arrays()
        if not buffers or end > buffers[0].shape[2]:
            capacity = self.grown_capacity(end - start)
            buffers = [_extended(buffer[..., :start, :], capacity) for buffer in buffers or new]
        for buffer, rows in zip(buffers, new, strict=True):
            buffer[..., start:end, :] = rows
        self.keys = buffers[: len(QUANTIZED_PARTS)]
        self.values = buffers[len(QUANTIZED_PARTS) :]
        self.offset = end

    def _read(self, buffers: list[mx.array]) -> Any:
        words, scales, biases = (buffer[..., : self.offset, :] for buffer in buffers)
        if self.unpack:
            return mx.dequantize(words, scales, biases, self.group_size, self.bits)
        return words, scales, biases

    def keys_and_values(self) -> Any:
        return self._read(self.keys), self._read(self.values)

    def arrays(self) -> list[mx.array]:
        return [] if self.keys is None else [*self.keys, *self.values]

    def restore(self, snapshot: Snapshot) -> None:
        self.keys = [copy(snapshot.rows[f"keys.{part}"]) for part in QUANTIZED_PARTS]
        self.values = [copy(snapshot.rows[f"values.{part}"]) for part in QUANTIZED_PARTS]
        self.rewind(snapshot.length)


class WindowCache(_AttentionCache, StateCache):
    """A sliding window kept in time order, in a buffer with spare room.

    mlx-lm's ring buffer overwrites its oldest rows, so it cannot undo a pass once the window is full. This one drops
    old rows only when it runs out of room, and even then keeps enough to undo a round.
    """

    step = STEP

    def __init__(self, max_size: int, float16: bool = False) -> None:
        super().__init__(float16)
        self.max_size = max_size

    def _append(self, keys: mx.array, values: mx.array) -> None:
        rows = keys.shape[2]
        if self.keys is None:
            self.keys = keys[..., :0, :]
            self.values = values[..., :0, :]
        if self._is_full(rows):
            capacity = self._drop_old_rows(rows)
            self.keys = _extended(self.keys, capacity)
            self.values = _extended(self.values, capacity)
        at = self.offset - self.start
        self.keys[..., at : at + rows, :] = keys
        self.values[..., at : at + rows, :] = values
        self.offset += rows

    def lend(self, rows: int, heads: int, width: int) -> Lent:
        if self.keys is None:
            self._start_empty(heads, width)
        capacity = self._drop_old_rows(rows) if self._is_full(rows) else self.keys.shape[2]
        return self.keys, self.values, self.offset - self.start, capacity

    def _is_full(self, rows: int) -> bool:
        return bool(self.offset + rows - self.start > self.keys.shape[2])

    def _drop_old_rows(self, rows: int) -> int:
        """Keep only the rows that are still needed. Returns the size of buffer for them and this many more."""
        start = max(self.start, self.offset - self.max_size - self.step)
        self.keys, self.values = self._between(start, self.offset)
        self.start = start
        # Whole steps make each new buffer of a full window as large as the last, so MLX reuses the memory.
        return (round((self.offset - start + rows) / self.step) + 1) * self.step

    def _between(self, first: int, end: int) -> tuple[mx.array, mx.array]:
        rows = slice(max(0, first) - self.start, end - self.start)
        return self.keys[..., rows, :], self.values[..., rows, :]

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._between(self.pass_start - self.max_size + 1, self.offset)

    def visible(self) -> tuple[mx.array, mx.array]:
        return self._between(self.offset - self.max_size, self.offset)

    def make_mask(self, rows: int, window_size: int | None = None, return_array: bool = False) -> Any:
        window = window_size or self.max_size
        past = min(self.offset, self.max_size - 1)
        if context.is_verifying():
            # Each row must see what it would see alone, even where a family asks for one key more, as PLaMo 3 does.
            window = min(window, self.max_size)
        if tree := context.current_tree():
            return tree.mask(past, window)
        if (images := context.current_images()) and (mask := images.mask(past, window)) is not None:
            return mask
        if past + rows > window or (return_array and rows > 1):
            return create_causal_mask(rows, past, window_size=window)
        return "causal" if rows > 1 else None

    def size(self) -> int:
        return min(self.offset, self.max_size)

    def _can_undo(self, length: int) -> bool:
        return length <= self.offset and max(0, length - self.max_size) >= self.start

    def _undo(self, length: int) -> None:
        self.offset = length

    def _state_at(self, length: int) -> dict[str, mx.array]:
        if not length:
            return {}
        keys, values = self._between(length - self.max_size, length)
        return {"keys": mx.contiguous(keys), "values": mx.contiguous(values)}

    def _load(self, length: int, state: dict[str, mx.array]) -> None:
        self.keys = state.get("keys")
        self.values = state.get("values")
        self.offset = length
        self.start = max(0, length - self.max_size)

    @property
    def state_bytes(self) -> int:
        return (round(self.max_size / self.step) + 2) * self.step * _row_bytes(self.arrays())


UNQUANTIZED_CACHES = frozenset({PlainCache, WindowCache})


def commit_all(caches: list[Any], path: list[int], keep_rows: KeepRows) -> None:
    """Commit a path in unquantized caches. The back end moves its rows to the front of the pass's, in place."""
    buffers = [buffer for cache in caches for buffer in (cache.keys, cache.values)]
    starts = [cache.pass_start - cache.start for cache in caches for _ in range(2)]
    moved = keep_rows(buffers, starts, path)
    for cache, keys, values in zip(caches, moved[::2], moved[1::2], strict=True):
        cache.keys = keys
        cache.values = values
        cache.offset = cache.pass_start + len(path)


class ChunkedCache(StateCache):
    """Llama 4's cache, in which a position sees only its own chunk. The family's code drops the old rows itself."""

    def __init__(self, chunk_size: int) -> None:
        super().__init__()
        self.inner: Any = ChunkedKVCache(chunk_size)
        self._pass_start = 0

    @property
    def for_network(self) -> Any:
        return self.inner

    def end_pass(self, rows: int) -> None:
        self._pass_start = self.offset
        self.offset += rows

    def commit(self, path: list[int]) -> None:
        self.rewind(self._pass_start + len(path))

    def arrays(self) -> list[mx.array]:
        return [] if self.inner.keys is None else [self.inner.keys, self.inner.values]

    def _chunk_start(self, length: int) -> int:
        return length - length % self.inner.chunk_size

    def _can_undo(self, length: int) -> bool:
        return length <= self.offset and self._chunk_start(length) >= self.inner.start_position

    def _undo(self, length: int) -> None:
        self.offset = self.inner.offset = length

    def _state_at(self, length: int) -> dict[str, mx.array]:
        first = self._chunk_start(length)
        if first == length:
            return {}
        rows = slice(first - self.inner.start_position, length - self.inner.start_position)
        keys, values = (mx.contiguous(buffer[..., rows, :]) for buffer in self.arrays())
        return {"keys": keys, "values": values}

    def _load(self, length: int, state: dict[str, mx.array]) -> None:
        self.inner.keys = state.get("keys")
        self.inner.values = state.get("values")
        self.inner.start_position = self._chunk_start(length)
        self._undo(length)

    @property
    def state_bytes(self) -> int:
        return (self.inner.chunk_size + STEP) * _row_bytes(self.arrays())
