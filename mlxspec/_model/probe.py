"""Compares the rewired network with mlx-lm's own forward code on a few tokens, to learn what the engine may do.

The reference is a view of the same weights with stock caches, run one token at a time. Our plain steps must match it.
They in turn must be matched by a chain with a rollback, a tree with a commit, and two sequences in one pass.

Where the two differ at all, rounding must be told from a fault, and on a real model the fault can be the smaller.
A check then passes only if the difference is within the reference's own noise, and if the accepted rows do not move
at all when the rejected tokens are replaced, or when positions are wrong everywhere but in the rotary embeddings.
A fault shows on any tokens, while a swapped expert shows only on some, so a check gets several draws of tokens.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import ArraysCache, CacheList, make_prompt_cache

from .._errors import MlxspecError, brief
from .._views import UnboundNameError, view, wrap
from . import families
from .cache import Cache
from .capabilities import Capabilities, Capability
from .tree import Tree
from .wiring import Block, FastPath, WiredNetwork

DRAWS = 3
PROMPT = 3  # The prompt is short, so that one token that is wrongly seen or placed changes much.
COMMON_IDS = 20_000  # Tokens are drawn from below this id, since the rarest ones may never have been trained.

# An error is the root mean square of a row's differences, as a share of the standard deviation of its logits.
EXACT = 1e-4  # Two passes that do the same sums agree within this.
FLOAT32_TOLERANCE = 0.01  # This allows for the TF32 matmuls of an M5.
NOISE_FACTOR = 3  # With fewer bits, a check may err by this many times the reference's noise,
MAX_TOLERANCE = 0.3  # up to this.
NUDGE = 2**-7  # To measure noise, the first layer's input is moved by about one step of bfloat16.

# The rows on the tree's right path are its first and its last. The wrong ones between them must be neither seen nor
# counted as positions.
TREE = [-1, 0, 1, 1, 0, 0]
RIGHT_PATH = [0, 5]
MISPLACEMENT = 8  # To find who reads positions, the caches report offsets that are larger by this.

Wire = Callable[[Collection[FastPath]], WiredNetwork]
Compared = list[tuple[mx.array, mx.array]]  # Each pair is some rows of our logits, and of the reference's.


@dataclass(frozen=True)
class Verdict:
    capabilities: Capabilities
    turned_off: tuple[FastPath, ...] = ()


def _error(compared: Compared) -> float:
    """The largest error of any row."""
    ours, theirs = (np.array(mx.concatenate(list(side)).astype(mx.float32)) for side in zip(*compared, strict=True))
    worst = 0.0
    for found, expected in zip(ours, theirs, strict=True):
        finite = np.isfinite(expected)  # Some families give unused tokens a logit of minus infinity.
        if not np.isfinite(found[finite]).all():
            return np.inf
        if finite.any():
            # A shift of the whole row changes no probability, so the mean difference does not count.
            spread = max(float(expected[finite].std()), 1e-6)
            worst = max(worst, float((found[finite] - expected[finite]).std()) / spread)
    return worst


def nudged(network: nn.Module, share: float, seed: int) -> nn.Module:
    """Returns a view whose first layer's input is off by up to this share, so that its roundings fall differently."""
    random = np.random.default_rng(seed)

    def nudge(inner: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        factors = mx.array(1 + share * random.uniform(-1, 1, x.shape))
        return inner((x * factors).astype(x.dtype), *args, **kwargs)

    copy = view(network)
    wrap(copy.layers[0], nudge)
    return copy


class _Draw:
    """A prompt, three tokens that follow it and some wrong tokens, with the reference's logits."""

    def __init__(self, reference: nn.Module, vocab_size: int, seed: int) -> None:
        ids = np.random.default_rng(seed).integers(min(vocab_size, COMMON_IDS), size=PROMPT + 7).tolist()
        self.prompt = ids[:PROMPT]
        self.right = ids[PROMPT : PROMPT + 3]
        self.wrong = ids[PROMPT + 3 :]
        self._reference = reference
        self._seed = seed
        self._singly = [[token] for token in self.right]
        self.expected = self._logits(reference, self._singly)

    def _logits(self, network: nn.Module, passes: list[list[int]]) -> mx.array:
        caches = make_prompt_cache(network)
        network(mx.array([self.prompt]), cache=caches)
        logits = mx.concatenate([network(mx.array([tokens]), cache=caches)[0] for tokens in passes])
        mx.eval(logits)
        return logits

    @cached_property
    def noise(self) -> float:
        """How far the reference's logits move when all its roundings fall differently."""
        return _error([(self._logits(nudged(self._reference, NUDGE, self._seed), self._singly), self.expected)])


class _Misplaced:
    """A layer's cache that reports a wrong offset."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._layer, name)
        return value + MISPLACEMENT if name == "offset" else value


def _misplaced(layer: Any) -> Any:
    if isinstance(layer, CacheList):
        return CacheList(*map(_misplaced, layer.caches))
    return layer if layer is None or isinstance(layer, ArraysCache) else _Misplaced(layer)


class _Checks:
    """One wiring on one draw. Each check returns the logits to compare."""

    def __init__(self, wired: WiredNetwork, draw: _Draw) -> None:
        self.wired = wired
        self.draw = draw
        self.reruns = False
        self._verified: dict[bool, mx.array] = {}
        state = wired.make_cache()
        wired.forward(mx.array(draw.prompt), state)
        self._snapshots = []
        steps = []
        for token in draw.right:
            self._snapshots.append(state.snapshot(state.length))
            steps.append(wired.forward(mx.array([token]), state).logits)
        self.steps = mx.concatenate(steps)

    def _cache(self, stepped: bool = False) -> Cache:
        state = self.wired.make_cache()
        state.restore(self._snapshots[1 if stepped else 0])
        return state

    def _block(self, as_tree: bool, wrong: list[int]) -> tuple[Block, list[int]]:
        """A verify block after the prompt, and its rows that hold the first two right tokens."""
        first, second, _ = self.draw.right
        if as_tree:
            return Block(mx.array([first, *wrong, second]), self._cache(), Tree(TREE)), RIGHT_PATH
        return Block(mx.array([first, second, *wrong[:2]]), self._cache()), [0, 1]

    def plain(self) -> Compared:
        return [(self.steps, self.draw.expected)]

    def verify(self, as_tree: bool) -> Compared:
        self._verified[as_tree] = self._verify(*self._block(as_tree, self.draw.wrong))
        return [(self._verified[as_tree], self.steps)]

    def isolated(self, as_tree: bool) -> Compared:
        """The pass of `verify` again, with changes that must not reach its accepted rows."""
        block, path = self._block(as_tree, self.draw.wrong[::-1])
        if block.tree:
            block.cache.layers = list(map(_misplaced, block.cache.layers))
            block.tree.positions = [position - MISPLACEMENT for position in block.tree.positions]
        return [(self._verify(block, path), self._verified[as_tree])]

    def _verify(self, block: Block, path: list[int]) -> mx.array:
        """The logits of the rows on the path, and of a step after they are committed."""
        logits = self.wired.forward(block.tokens, block.cache, block.tokens.size, block.tree).logits
        self.reruns = block.cache.reruns(PROMPT + len(path))
        block.cache.commit(path)
        committed = self.wired.make_cache()
        committed.restore(block.cache.snapshot(block.cache.length))
        after = self.wired.forward(mx.array(self.draw.right[2:]), committed).logits
        return mx.concatenate([logits[mx.array(path)], after])

    def shared(self, as_tree: bool) -> Compared:
        longer = Block(mx.array([self.draw.right[1], self.draw.wrong[0]]), self._cache(stepped=True))
        shorter, path = self._block(as_tree, self.draw.wrong)
        first = self.wired.shared_pass([longer, shorter])
        longer.cache.commit([0])
        shorter.cache.commit(path)
        last = mx.array(self.draw.right[2:])
        second = self.wired.shared_pass([Block(last, shorter.cache), Block(last, longer.cache)])
        return [
            (mx.concatenate([first[1].logits[mx.array(path)], second[0].logits]), self.steps),
            (mx.concatenate([first[0].logits[:1], second[1].logits]), self.steps[1:]),
        ]


Check = Callable[[_Checks], Compared]


class Probe:
    def __init__(self, loaded: nn.Module, wire: Wire, rounded: bool) -> None:
        """`wire` makes the network with some fast paths off. `rounded` says that it keeps fewer bits than float32."""
        self.may_be_stored = True  # It becomes false after a failure that may not happen again.
        self._reference = view(loaded)
        self._wire = cache(wire)
        self._rounded = rounded
        vocab_size = self._reference(mx.array([[0, 0]]), cache=make_prompt_cache(self._reference)).shape[-1]
        self._draw = cache(partial(_Draw, self._reference, vocab_size))
        self._trial = cache(lambda off, seed: _Checks(self._wire(off), self._draw(seed)))

    def run(self) -> Verdict:
        try:
            return self._judge()
        finally:
            # A large hybrid's trials hold hundreds of megabytes of state, which must not wait for the collector.
            self._trial.cache_clear()
            mx.clear_cache()

    def _judge(self) -> Verdict:
        self._draw(0)  # If the reference itself cannot run, its error is the one to raise.
        off, rollback = self._choose_fast_paths()
        if not rollback:
            return Verdict(Capabilities(rollback, rollback, rollback, rollback), off)
        replay = Capability()
        trees = Capability(families.tree_obstacle(self._reference))
        if self._trial(off, 0).reruns:
            replay = Capability("its state cannot be replayed, so each rejection costs a further pass")
            trees = Capability("its state cannot follow several branches at once")
        if trees:
            trees = self._check_verify(off, as_tree=True)
        batching = self._check(off, "a shared pass", partial(_Checks.shared, as_tree=bool(trees)))
        return Verdict(Capabilities(rollback, trees, batching, replay), off)

    def _choose_fast_paths(self) -> tuple[tuple[FastPath, ...], Capability]:
        """The fewest fast paths to turn off so that chains are right, or failing that, so that plain steps are."""
        always: tuple[FastPath, ...] = ()
        try:
            self._wire(always)
        except UnboundNameError:
            always = (FastPath.LATENT,)
        if FastPath.FUSED in self._wire(always).fast_paths and not self._fused_agrees(always):
            always += (FastPath.FUSED,)

        in_use = [path for path in FastPath if path in self._wire(always).fast_paths]
        choices = dict.fromkeys([always, *((*always, path) for path in in_use), (*always, *in_use)])
        plain_only = None
        for off in choices:
            if plain := self._check(off, "a plain step", _Checks.plain):
                rollback = self._check_verify(off, as_tree=False)
                if rollback:
                    return off, rollback
                plain_only = plain_only or (off, rollback)
        if plain_only is None:
            raise MlxspecError(
                f"mlxspec cannot run this model as mlx-lm does: {plain.reason}. Install the mlx-lm version that "
                "mlxspec asks for, and report this if it is already installed."
            )
        return plain_only

    def _fused_agrees(self, off: tuple[FastPath, ...]) -> bool:
        steps = [self._trial(without, 0).steps for without in (off, (*off, FastPath.FUSED))]
        return _error([(steps[0], steps[1])]) <= EXACT

    def _check_verify(self, off: tuple[FastPath, ...], as_tree: bool) -> Capability:
        what = "a tree" if as_tree else "a verify pass with a rollback"
        return self._check(
            off, what, partial(_Checks.verify, as_tree=as_tree), partial(_Checks.isolated, as_tree=as_tree)
        )

    def _check(self, off: tuple[FastPath, ...], what: str, run: Check, isolated: Check | None = None) -> Capability:
        errors = []
        for seed in range(DRAWS):
            try:
                trial = self._trial(off, seed)
                errors.append(_error(run(trial)))
                if errors[-1] <= EXACT:
                    return Capability()
                if self._is_rounding(errors[-1], trial.draw) and not (isolated and _error(isolated(trial)) > EXACT):
                    return Capability()
            except Exception as failure:  # A family's code may fail in any way on what it was not written for.
                if isinstance(failure, RuntimeError | MemoryError):
                    self.may_be_stored = False
                return Capability(f"its code fails on {what} ({type(failure).__name__}: {brief(failure, 120)})")
        return Capability(f"the logits of {what} are off by {min(errors):.1%} of their spread")

    def _is_rounding(self, error: float, draw: _Draw) -> bool:
        if error <= FLOAT32_TOLERANCE:
            return True
        return self._rounded and error <= MAX_TOLERANCE and error <= NOISE_FACTOR * draw.noise
