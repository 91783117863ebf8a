"""The interface of a back end, with the one that uses nothing but MLX's own operations."""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import base
from mlx_lm.models.switch_layers import SwitchLinear

from .._views import Bindings
from .selection import top_k

SHORT_BLOCK = 65  # The longest verify pass has this many rows. Anything longer is a prompt.
# The CPU kernels gain nothing from longer prefill chunks, whose float32 activations would cost gigabytes.
CPU_PREFILL_STEP = 128
MAX_SCORE_BYTES = 10**9  # One layer's attention scores for a prefill chunk stay near this size.
TILE = 32  # Metal's quantized matmul works on tiles of this many rows, so 33 rows cost what 64 do.
EXPERT_TILE = 128  # Its matmul for experts shares their weights between rows only from this many.

KeepRows = Callable[[list[mx.array], list[int], list[int]], list[mx.array]]


@dataclass(frozen=True)
class PrefillShape:
    """What a back end needs to know about a model to size its prefill chunks."""

    heads: int  # Its attention has this many query heads. It is 0 if no layer attends to the whole context.
    head_width: int  # This is the width of a head's keys. It is 0 if its values have another width.
    itemsize: int  # An activation takes this many bytes.
    has_experts: bool


@dataclass(frozen=True)
class FusedPass:
    caches: list[Any]  # For each layer in turn, it has each sequence's cache.
    sequences: list[tuple[int, int, list[int]]]  # Each has its length so far, its rows, and its tree's parents.


class FusedHost(Protocol):
    """What fused layers need from the model that they run in."""

    @property
    def tapped(self) -> Collection[int]: ...

    def report(self, tap: int, states: mx.array) -> None: ...

    def fused_pass(self, caches: Any, rows: int) -> FusedPass | None:
        """Describe the pass that is being built, or return None if fused layers cannot use its caches."""


def read_weights(weights: nn.Module | list[mx.array]) -> None:
    """Evaluate arrays one by one. Do so before anything is computed from them.

    MLX reads files on the CPU, and macOS stops a job on the GPU that waits a few seconds for that. Where a tensor was
    already rearranged as its file was opened, the GPU waits for that tensor alone.
    """
    for array in dict(tree_flatten(weights)).values():
        mx.eval(array)


def _gather_mm(x: mx.array, w: mx.array, **indices: Any) -> mx.array:
    return mx.gather_mm(x.astype(mx.float32), w.astype(mx.float32), **indices).astype(mx.result_type(x, w))


# On a CPU, MLX multiplies unquantized experts only in float32.
_FLOAT32_EXPERTS = SimpleNamespace(**{**vars(mx), "gather_mm": _gather_mm})


class Backend:
    name = "stock"
    batch_invariant = False  # A row's result does not depend, to the last bit, on the other rows of its pass.
    computes_in_float32 = False  # Activations are float32, whatever the type of the weights.
    submits_early = False  # It gains from being given a verify pass's first layers while the rest are being built.
    stacks_projections = False  # It gains from one matmul for the projections that share an input.
    max_prefill_step = sys.maxsize
    fused_head_widths: Collection[int] = ()  # Attention on heads this wide never stores a chunk's scores.
    # If it has this, one call commits a tree's path in every unquantized KV cache. See `kv.commit_all`.
    keep_rows: KeepRows | None = None

    def __init__(self) -> None:
        self.fast: Any = mx.fast
        self.gumbel: Any = mx.random.gumbel
        self.softmax: Any = partial(mx.softmax, axis=-1)
        self.argmax: Any = lambda x: mx.argmax(x, axis=-1).astype(mx.int32)
        self.logsumexp: Any = partial(mx.logsumexp, axis=-1, keepdims=True)
        self.top_k: Any = top_k

    def gumbel_at(self, size: int, key: mx.array, places: mx.array) -> mx.array:
        """Return `gumbel((size,), key=key)[places]`. The logarithms are most of its cost, and only these are taken."""
        return -mx.log(-mx.log(mx.random.uniform(shape=(size,), key=key)[places]))

    def load(self, network: nn.Module) -> None:
        """Put a view's weights in the form that this back end multiplies. Its forward code stays as it is.

        Nothing stays lazy, since a lazy array is tied to this thread's stream.
        """
        network.eval()
        self._convert(network)
        read_weights(network)
        mx.clear_cache()

    def _convert(self, network: nn.Module) -> None:
        if mx.default_device() == mx.cpu:
            experts = [module for module in network.modules() if isinstance(module, SwitchLinear)]
            Bindings({"mx": lambda _: _FLOAT32_EXPERTS}).apply(*experts)

    def bind(self, network: nn.Module) -> None:
        """Make a loaded view's forward code call this back end's operations."""
        Bindings(self._names()).apply(network)

    def _names(self) -> dict[str, Callable[[Any], Any]]:
        """What the families' global names mean on this back end, given their usual meaning."""

        def attention(usual: Any) -> Any:
            return self.attend if usual is base.scaled_dot_product_attention else usual

        return {"scaled_dot_product_attention": attention}

    def fuse(self, network: nn.Module, host: FusedHost) -> bool:
        """Make a loaded view run whole layers in one call, if this back end can. Returns whether it does."""
        return False

    def fuse_head(self, head: nn.Module, host: FusedHost) -> bool:
        """Do the same for each layer of a draft head."""
        return False

    def empty_rows(self, like: mx.array, rows: int) -> mx.array:
        """Return a buffer like `like`, but with this many rows on axis -2. Their values are undefined."""
        return mx.zeros((*like.shape[:-2], rows, like.shape[-1]), like.dtype)

    def linear(self, weight: mx.array) -> Callable[[mx.array], mx.array]:
        return lambda x: x @ weight.T

    def training_ops(self) -> Any:
        """Operations with gradients that replace MLX's own when a head is trained, or None."""
        return None

    def prefill_tile(self, shape: PrefillShape) -> int:
        """A prefill chunk with fewer rows than this wastes the device."""
        return 1

    def score_bytes(self, shape: PrefillShape) -> int:
        """The memory that one layer's attention scores take for each pair of a chunk's row and a key."""
        return 0 if shape.head_width in self.fused_head_widths else shape.heads * shape.itemsize

    def prefill_rows(self, shape: PrefillShape, context: int, most: int) -> int:
        """How many rows, up to `most`, the prefill chunk after `context` positions should have."""
        rows = min(most, self.max_prefill_step)
        tile = self.prefill_tile(shape)
        if score_bytes := self.score_bytes(shape):
            fitting = MAX_SCORE_BYTES // (score_bytes * (context + rows))
            rows = min(rows, max(fitting, tile, TILE))
        unit = min(tile, TILE)
        return rows - rows % unit if rows > unit else rows

    def attend(
        self,
        queries: mx.array,
        keys: Any,
        values: Any,
        cache: Any,
        scale: float,
        mask: Any,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """mlx-lm's attention, except that quantized keys are known by their form, not by their cache.

        Layers that borrow another layer's keys, as in Gemma 4, have no cache to ask.
        """
        if not isinstance(keys, mx.array):
            width = queries.shape[-1]
            group = width // keys[1].shape[-1]
            bits = keys[0].shape[-1] * 32 // width
            if not self.batch_invariant and sinks is None and queries.shape[2] <= SHORT_BLOCK:
                return _attend_quantized(queries * scale, keys, values, mask, group, bits)
            keys, values = (mx.dequantize(x, scales, biases, group, bits) for x, scales, biases in (keys, values))
        return self._attend(queries, keys, values, scale, mask, sinks)

    def _attend(self, queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: Any, sinks: Any) -> Any:
        return self.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask, sinks=sinks)


def _attend_quantized(queries: mx.array, keys: Any, values: Any, mask: Any, group: int, bits: int) -> mx.array:
    """The query heads that share a KV head are folded into the rows, so that the cache is read once, not per head."""
    batch, heads, rows, width = queries.shape
    _, kv_heads, length, _ = keys[0].shape
    packing: dict[str, Any] = {"group_size": group, "bits": bits}
    folded = queries.reshape(batch, kv_heads, -1, width)
    scores = mx.quantized_matmul(folded, keys[0], keys[1], keys[2], transpose=True, **packing)
    scores = scores.reshape(batch, heads, rows, length)
    if isinstance(mask, str):
        mask = base.create_causal_mask(rows, length - rows)
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min) if mask.dtype == mx.bool_ else scores + mask
    weights = mx.softmax(scores, axis=-1, precise=True).reshape(batch, kv_heads, -1, length)
    mixed = mx.quantized_matmul(weights, values[0], values[1], values[2], transpose=False, **packing)
    return mixed.reshape(batch, heads, rows, -1)
