"""Drafting with a head that keeps its own cache and feeds on its own output: MTP and EAGLE heads."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from .._decode.draft import Budget, Draft, Drafter
from .._decode.grow import Fork, unroll
from .._decode.sampling import Sampler
from .._model.cache import Cache
from .._model.kv import PlainCache
from .._model.trace import tracing
from .output import Output


@dataclass(frozen=True)
class Steps:
    """A head as three functions."""

    features: Callable[[dict[int, mx.array]], mx.array]  # from the target's taps
    # (tokens, features, caches) to (what the output matrix reads, the features for the next row)
    run: Callable[[mx.array, mx.array, list[PlainCache]], tuple[mx.array, mx.array]]
    output: Output
    layers: int = 1


class Chained(Drafter):
    """Row i of the head's cache is made from the target's features at position i and token i + 1.

    Rows made from the head's own features last one round. True features replace them, accepted or not.
    """

    state = ("caches", "rows", "waiting")

    def __init__(self, steps: Steps, tokens: list[int], cache: Cache) -> None:
        super().__init__(tokens, cache)
        self.steps, self.logits = steps, steps.output(tokens)
        self.caches = [PlainCache() for _ in range(steps.layers)]
        self.rows = 0  # true rows in the caches
        self.waiting: list[mx.array] = []  # features of the positions after those

    def observe(self, hidden: dict[int, mx.array]) -> None:
        self.waiting.append(self.steps.features(hidden))

    def take_waiting(self) -> tuple[mx.array, mx.array]:
        """The tokens and features of the true rows that the caches lack, which must be run next."""
        for cache in self.caches:
            cache.trim(cache.offset - self.rows)
        features, self.waiting = mx.concatenate(self.waiting, axis=1), []
        tokens = mx.array(self.tokens[self.rows + 1 : self.rows + 1 + features.shape[1]])
        self.rows += tokens.size
        return tokens, features

    def prefill(self) -> list[mx.array]:
        if self.waiting:
            self.steps.run(*self.take_waiting(), self.caches)
        return [array for cache in self.caches if cache.offset for array in (cache.keys, cache.values)]

    def propose(self, budget: Budget, sampler: Sampler) -> Draft:
        state, features = (rows[:, -1:] for rows in self.steps.run(*self.take_waiting(), self.caches))

        def step(tokens: mx.array, fork: Fork | None) -> mx.array:
            nonlocal features
            with tracing(fork and fork.tree):
                state, features = self.steps.run(tokens, features[:, fork.sources] if fork else features, self.caches)
            return self.logits(state[0])

        return unroll(self.tokens, budget, sampler, self.logits(state[0]), step)

    def rewind(self, length: int) -> None:
        self.prefill()
        self.rows = min(self.rows, length - 1)
