"""All the layers' caches for one sequence, behind the same state interface that each of them has."""

import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, RotatingKVCache

from .._backends.base import KeepRows
from . import kv
from .images import SequenceImages
from .kv import STEP, ChunkedCache, KVQuantization, PlainCache, QuantizedCache, WindowCache, spare_rows
from .layer_cache import LayerCache, StateCache, is_prefix, recent
from .opaque import OpaqueCache
from .recurrent import RecurrentCache
from .state import Snapshot

__all__ = ["Cache", "CacheSize", "KVQuantization"]


@dataclass(frozen=True)
class CacheSize:
    """The memory that one sequence's cache takes, without checkpoints."""

    token_bytes: int  # Each position takes this much.
    state_bytes: int  # Sliding windows and recurrent state take this much at any length.

    def at(self, tokens: int) -> int:
        """The bytes for a sequence of this length, with the buffers' spare room."""
        return (tokens + spare_rows(tokens)) * self.token_bytes + self.state_bytes


@dataclass(frozen=True)
class _Pass:
    start: int
    tokens: mx.array


class Cache:
    def __init__(
        self,
        stock: list[Any],
        quantization: KVQuantization | None = None,
        float16: bool = False,
        rerun: "Callable[[mx.array, Cache, int], object] | None" = None,
        keep_rows: KeepRows | None = None,
    ) -> None:
        """`stock` is the family's list of empty mlx-lm caches, which only says what kind each layer needs.

        With `float16`, unquantized keys and values are stored in that type, not in the network's own. `rerun` is
        the model's forward pass, for the layers that can go back only to the start of a pass. `keep_rows` is the
        back end's, if it has one.
        """
        self.quantization = quantization
        self._stock = stock
        self._float16 = float16
        self._rerun = rerun
        self._keep_rows = keep_rows
        self.images = SequenceImages()  # They decide the positions of the rows after them.
        self._clear()

    def _clear(self) -> None:
        self.length = 0
        self.quantized = False
        self.leaves: list[LayerCache] = []
        self.layers = [self._adopt(layer) for layer in self._stock]  # The network is given these.
        self._stateful = [layer for layer in self.leaves if isinstance(layer, StateCache)]
        self.needs_checkpoints = bool(self._stateful)
        self._one_of_each_kind = list({type(layer): index for index, layer in enumerate(self.leaves)}.values())
        self._sizes: list[int] = []
        self._warnings = 0
        self._passes: list[_Pass] = []
        self._pass_start = 0
        self._branched = False  # The last pass was a tree that has not been committed.

    def _adopt(self, stock: Any) -> Any:
        if stock is None:
            return None
        if type(stock) is CacheList:
            return CacheList(*map(self._adopt, stock.caches))
        layer: LayerCache
        if type(stock) is KVCache:
            layer = PlainCache(self._float16)
        elif type(stock) is RotatingKVCache and stock.keep == 0:
            layer = WindowCache(stock.max_size, self._float16)
        elif type(stock) is ChunkedKVCache:
            layer = ChunkedCache(stock.chunk_size)
        elif type(stock) is ArraysCache:
            layer = RecurrentCache(len(stock.cache))
        else:
            layer = OpaqueCache(deepcopy(stock))
        self.leaves.append(layer)
        return layer.for_network

    def room(self) -> int:
        """How many rows the next pass may have.

        No pass crosses the point where quantization starts, so what a token sees does not depend on how the tokens
        fell into passes.
        """
        if self.quantization and self.length < self.quantization.start:
            return self.quantization.start - self.length
        return sys.maxsize

    def reserve(self, rows: int) -> None:
        """Have the next growth of the buffers make room for this many more positions, since growing copies them."""
        self.quantize_if_due()
        for layer in self.leaves:
            layer.reserve(rows)

    def quantize_if_due(self) -> None:
        if self.quantization and not self.quantized and self.length >= self.quantization.start:
            self._quantize(self.quantization)

    def _quantize(self, quantization: KVQuantization) -> None:
        self.quantized = True
        for index, layer in enumerate(self.layers):
            if isinstance(layer, PlainCache):
                self.layers[index] = QuantizedCache.taking_over(layer, quantization)
                self.leaves[self.leaves.index(layer)] = self.layers[index]

    def begin_pass(self, undo: int) -> None:
        self.quantize_if_due()
        for layer in self._stateful:
            layer.begin_pass(undo)

    def end_pass(self, tokens: mx.array, undo: int, branched: bool = False) -> None:
        self._pass_start = self.length
        self._branched = branched
        self.length += tokens.size
        if self._stateful:
            self._passes = recent([*self._passes, _Pass(self._pass_start, tokens)], self.length, undo)
        for layer in self._stateful:
            layer.end_pass(tokens.size)

    def has_left_buffers(self) -> bool:
        """Whether buffers that MLX will never reuse have died in the last passes. It is asked once before each pass.

        A buffer is dead when it is outgrown, and so are the masks and scores of a context that has become longer.
        """
        sizes = [self.length // STEP, *(self.leaves[index].capacity for index in self._one_of_each_kind)]
        if sizes != self._sizes:
            self._sizes = sizes
            # The pass that outgrew them may still be running, so they may die only after the next one is queued.
            self._warnings = 2
        self._warnings -= 1
        return self._warnings >= 0

    def commit(self, path: list[int]) -> None:
        """Of the last pass's rows, keep those on `path`."""
        length = self._pass_start + len(path)
        if self._branched:
            self._commit_layers(path)
            self.length = length
            self._branched = False
            self._passes = []
        else:
            assert is_prefix(path)
            self.rewind(length)

    def _commit_layers(self, path: list[int]) -> None:
        layers = self.leaves
        if self._keep_rows and not is_prefix(path):
            unquantized = [layer for layer in layers if type(layer) in kv.UNQUANTIZED_CACHES and layer.arrays()]
            layers = [layer for layer in layers if type(layer) not in kv.UNQUANTIZED_CACHES]
            kv.commit_all(unquantized, path, self._keep_rows)
        for layer in layers:
            layer.commit(path)

    @property
    def checkpoints(self) -> list[int]:
        """The checkpointed lengths, shortest first. A cache that can be cut anywhere keeps none."""
        return sorted(self._stateful[0].checkpoints) if self._stateful else []

    def checkpoint(self) -> None:
        """Make the present length one that can always be rewound to. Only a few checkpoints are kept."""
        for layer in self._stateful:
            layer.checkpoint()
        mx.eval([layer.snapshot(self.length).state for layer in self._stateful])

    def _layers_can_rewind(self, length: int) -> bool:
        return all(layer.can_rewind(length) for layer in self._stateful)

    def _pass_to_rerun(self, length: int) -> _Pass | None:
        if self._rerun is None or self._branched:
            return None
        over = next((kept for kept in reversed(self._passes) if kept.start < length), None)
        return over if over and self._layers_can_rewind(over.start) else None

    def reruns(self, length: int) -> bool:
        """Whether a rewind to this length takes a further pass, over the tokens that stay."""
        return not self._layers_can_rewind(length)

    def can_rewind(self, length: int) -> bool:
        if length > self.length or (self.quantized and self.quantization and length < self.quantization.start):
            return False
        return self._layers_can_rewind(length) or self._pass_to_rerun(length) is not None

    def rewind(self, length: int) -> None:
        """Keep the first `length` positions."""
        if length >= self.length:
            return
        if self._layers_can_rewind(length):
            for layer in self.leaves:
                layer.rewind(length)
            self._passes = [kept for kept in self._passes if kept.start < length]
            self.length = length
            self._branched = False
            return
        over = self._pass_to_rerun(length)
        assert over is not None and self._rerun is not None
        undo = length - self._passes[0].start
        self.rewind(over.start)
        self._rerun(over.tokens[: length - over.start], self, undo)

    def snapshot(self, length: int) -> Snapshot:
        """What the cache would hold after `rewind(length)`, which must be possible. The cache does not change.

        The rows are lazy views of the live buffers. While they are held, the cache's next write copies those buffers,
        so whoever keeps rows should evaluate `mx.contiguous` of the part that it needs.
        """
        if self._layers_can_rewind(length):
            parts = {str(index): layer.snapshot(length) for index, layer in enumerate(self.leaves)}
            return Snapshot.join(length, parts)
        over = self._pass_to_rerun(length)
        assert over is not None and self._rerun is not None
        twin = Cache(self._stock, self.quantization, self._float16, self._rerun, self._keep_rows)
        twin.images = self.images
        twin.restore(self.snapshot(over.start))
        self._rerun(over.tokens[: length - over.start], twin, 0)
        return twin.snapshot(length)

    def can_restore(self, snapshot: Snapshot) -> bool:
        """Quantized rows serve only lengths from where quantization starts, and float rows only lengths up to it."""
        if not self.quantization or not snapshot.length:
            return not _is_quantized(snapshot)
        if _is_quantized(snapshot):
            return snapshot.length >= self.quantization.start
        return snapshot.length <= self.quantization.start

    def restore(self, snapshot: Snapshot) -> None:
        """Hold what a snapshot of such a cache holds. Its arrays are never written to."""
        assert self.can_restore(snapshot)
        self._clear()
        if self.quantization and _is_quantized(snapshot):
            self._quantize(self.quantization)
        for index, layer in enumerate(self.leaves):
            layer.restore(snapshot.part(str(index)))
        self.length = snapshot.length

    @property
    def nbytes(self) -> int:
        """The memory held, with spare room, checkpoints and what a rollback needs."""
        return sum(layer.nbytes for layer in self.leaves)

    def size(self) -> CacheSize:
        """What a cache like this one takes at any length. A pass must have been built first."""
        token_bytes = sum(layer.token_bytes for layer in self.leaves)
        return CacheSize(token_bytes, sum(layer.state_bytes for layer in self.leaves))

    def visible(self, index: int) -> Any:
        """The keys and values that the last position sees in one layer."""
        return self.layers[index].visible()

    def arrays(self) -> list[mx.array]:
        """The arrays to evaluate so that no pass stays lazy."""
        return [array for layer in self.leaves for array in layer.arrays()]


def _is_quantized(snapshot: Snapshot) -> bool:
    return any(name.endswith(".words") for name in snapshot.rows)
