"""A network rewired for speculative decoding, and its passes.

It has three views of one set of weights, for chains, trees and shared passes, so that a chain never pays for the
wrappers that the other two need. All are wired at load, but for images, which text alone should not pay for.
"""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from .._backends.base import Backend
from .._views import view, watch, wrap
from . import batch, context, fusing, images, latent, parts, positions, recurrent, stacking, taps
from .cache import Cache, KVQuantization
from .images import ImageRules, PassImages
from .tree import Tree

SUBMIT_EVERY = 4  # A verify pass is submitted after its first layer, and then after this many at a time.


class FastPath(StrEnum):
    """A change to how the network computes that the probe can turn off. Its value names it to the user."""

    FUSED = "the fused CPU layers"
    LATENT = "the absorbed form of latent attention"
    REPLAY = "the replay of recurrent state"
    OPERATIONS = "the back end's attention and activations"
    STACKED = "the stacked projections"


@dataclass(frozen=True)
class Output:
    logits: mx.array  # Its shape is [rows, vocabulary].
    hidden: dict[int, mx.array]  # Each tap's states have the shape [1, rows, width].


@dataclass(frozen=True)
class Block:
    """One sequence's rows of a verify pass."""

    tokens: mx.array
    cache: Cache
    tree: Tree | None = None
    undo: int | None = None  # How many positions may be taken back afterwards, if not just its own.

    @property
    def undone(self) -> int:
        return self.tokens.size if self.undo is None else max(self.undo, self.tokens.size if self.tree else 0)


def _submit(_: Any, result: Any) -> None:
    """Start the device on the layers built so far. A single step has no need: it is queued behind the one before."""
    states = result[0] if isinstance(result, tuple) else result
    if context.is_verifying() and states.shape[1] > 1:
        mx.async_eval(states)


class WiredNetwork:
    def __init__(
        self,
        loaded: nn.Module,
        backend: Backend,
        float16_kv: bool,
        off: Collection[FastPath] = (),
        stacks: Sequence[stacking.Stack] = (),
    ) -> None:
        """`loaded` has been through `backend.load`, and is not changed. `off` are the fast paths to leave out."""
        self.backend = backend
        self.fast_paths: set[FastPath] = set()  # These are in use.
        self._float16_kv = float16_kv
        self._off = off
        self._tapped: set[int] = set()
        self._takes_images = False
        self._rewiring = threading.Lock()
        self._stock_caches = make_prompt_cache(loaded)
        self.is_recurrent = any(isinstance(layer, recurrent.RecurrentCache) for layer in self._new_cache().leaves)

        common = view(loaded)
        self._rebind(common)
        if stacks and self._takes(FastPath.STACKED):
            stacking.install(common, stacks)
        positions.step_dynamic_ropes(common)
        if self.is_recurrent and self._takes(FastPath.REPLAY):
            recurrent.record(common, backend.batch_invariant)
        if backend.submits_early:
            for layer in common.layers[::SUBMIT_EVERY]:
                watch(layer, _submit)

        self.network = view(common)
        self._tree_network = common
        positions.place_by_depth(self._tree_network)
        self._shared_network = view(self._tree_network)
        batch.share_passes(self._shared_network)
        if FastPath.FUSED not in off:
            for network in (self.network, self._tree_network, self._shared_network):
                if backend.fuse(network, fusing.Host(self._tapped)):
                    self.fast_paths.add(FastPath.FUSED)

    def _takes(self, path: FastPath) -> bool:
        if path not in self._off:
            self.fast_paths.add(path)
        return path not in self._off

    def _rebind(self, network: nn.Module) -> None:
        if latent.layers(network) and self._takes(FastPath.LATENT):
            latent.absorb(network, self.backend)
        if self._takes(FastPath.OPERATIONS):
            self.backend.bind(network)

    def tap(self, index: int) -> None:
        """Have every pass return this hidden state. A drafter asks for its taps when it is loaded."""
        if index not in self._tapped:
            self._tapped.add(index)
            for network in (self.network, self._tree_network, self._shared_network):
                taps.install(network, index)

    def take_images(self, rules: ImageRules) -> None:
        """Have every pass from now on heed its sequence's images."""
        with self._rewiring:
            if self._takes_images:
                return
            self._takes_images = True
            for network in (self.network, self._tree_network, self._shared_network):
                wrap(parts.embedding(network), images.embed)
                if rules.rope_sections:
                    positions.place_by_images(network)

    def _new_cache(self, quantization: KVQuantization | None = None) -> Cache:
        return Cache(self._stock_caches, quantization, self._float16_kv, self.forward, self.backend.keep_rows)

    def make_cache(self, quantization: KVQuantization | None = None) -> Cache:
        return self._new_cache(quantization)

    def forward(self, tokens: mx.array, cache: Cache, undo: int = 0, tree: Tree | None = None) -> Output:
        """Append `tokens` to the cache, lazily. Afterwards its last `undo` positions can be rewound."""
        if tree:
            undo = max(undo, tokens.size)
        tree = _if_it_branches(tree)
        shown = cache.images.in_pass(cache.length, tokens.size)
        _begin_pass(cache, undo)
        with recurrent.recording():
            output = self.run(tokens[None], cache.layers, tree, undo > 0, shown)
        cache.end_pass(tokens, undo, branched=_is_whole(tree))
        return Output(output.logits[0], output.hidden)

    def run(
        self,
        tokens: mx.array,
        caches: list[Any],
        tree: Tree | None = None,
        verifying: bool = False,
        shown: PassImages | None = None,
    ) -> Output:
        """The network's own call, on [batch, rows] tokens. The logits keep their batch axis."""
        network = self._tree_network if tree else self.network
        with context.forward_context(tree, verifying, shown), stacking.sharing(), taps.collected() as hidden:
            return Output(network(tokens, cache=caches), hidden)

    def shared_pass(self, blocks: list[Block]) -> list[Output]:
        """Run several sequences' blocks in one pass."""
        trees = [_if_it_branches(block.tree) for block in blocks]
        for block in blocks:
            _begin_pass(block.cache, block.undone)
        shown = [block.cache.images.in_pass(block.cache.length, block.tokens.size) for block in blocks]
        rows = batch.Packing([block.tokens.size for block in blocks], trees, verifying=True, images=shown)
        caches = [rows.each(layers) for layers in zip(*(block.cache.layers for block in blocks), strict=True)]
        tokens = mx.concatenate([block.tokens for block in blocks])
        with rows.context(), recurrent.recording(), stacking.sharing(), taps.collected() as hidden:
            logits = self._shared_network(tokens[None], cache=caches)[0]

        outputs = []
        for block, tree, own in zip(blocks, trees, rows.slices, strict=True):
            block.cache.end_pass(block.tokens, block.undone, branched=_is_whole(tree))
            outputs.append(Output(logits[own], {tap: states[:, own] for tap, states in hidden.items()}))
        return outputs


def _if_it_branches(tree: Tree | None) -> Tree | None:
    """A tree with no branch runs as a chain, which needs no commit when all of it is accepted."""
    return tree if tree and tree.depths[-1] < len(tree.depths) - 1 else None


def _is_whole(tree: Tree | None) -> bool:
    """Whether a pass ran all of a tree, and not just its newest level."""
    return tree is not None and tree.fresh == len(tree.parents)


def _begin_pass(cache: Cache, undo: int) -> None:
    if cache.has_left_buffers():
        # MLX keeps freed buffers for a request of the same size, and on Metal they stay wired meanwhile.
        mx.clear_cache()
    cache.begin_pass(undo)
