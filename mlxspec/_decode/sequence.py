"""One conversation's state, and the steps that advance it."""

import mlx.core as mx

from .._model.cache import KVQuantization
from .._model.model import Model
from .._progress import Progress
from .accept import agreed
from .draft import Method
from .team import Hidden, Team


class Sequence:
    """Between rounds, the cache holds every token but the last, or all of them after a look-ahead."""

    def __init__(self, target: Model, methods: list[Method], quantization: KVQuantization | None = None) -> None:
        self.target, self.methods, self.quantization = target, methods, quantization
        self.reset()

    def reset(self) -> None:
        self.tokens: list[int] = []
        self.cache = self.target.make_cache(self.quantization)
        self.team = Team(self.methods, self.tokens, self.cache)

    def resume(self, prompt: list[int]) -> int:
        """Keep what the cache shares with `prompt`. Returns how many tokens that spares."""
        shared = agreed(self.tokens, prompt)
        # A drafter's state for a position may depend on the token after it.
        keep = min(self.cache.length, shared - 1 if self.methods else shared, len(prompt) - 1)
        keep = next((n for n in (keep, min(keep, self.cache.marked)) if n > 0 and self.cache.can_rewind(n)), 0)
        if keep:
            self.team.rewind(keep + 1)
            self.cache.rewind(keep)
        else:
            self.reset()
        self.tokens[:] = prompt[: self.cache.length + 1]
        return self.cache.length

    def prefill(self, prompt: list[int], step: int, progress: Progress, mark: int = 0) -> None:
        """Run all of the prompt but its last token. Logits are never asked for, so they are never computed.

        A later prompt that shares more than `mark` tokens can resume from there, whatever the cache.
        """
        while len(self.tokens) < len(prompt):
            start = self.cache.length
            end = mark if start < mark else len(prompt) - 1
            rows = min(step, self.target.backend.max_prefill_step, self.cache.room(), end - start)
            progress(start, len(prompt))
            self.cache.reserve(min(len(prompt) - start, self.cache.room()))
            hidden = self.target.forward(mx.array(prompt[start : start + rows]), self.cache).hidden
            self._extend(prompt[start + 1 : start + rows + 1], hidden)
            mx.eval(self.cache.arrays(), self.team.prefill())
            if self.cache.length == mark:
                self.cache.mark()
            mx.clear_cache()
        progress(len(prompt), len(prompt))

    def commit(self, rows: int, tokens: list[int], path: list[int], hidden: Hidden) -> None:
        """Take `tokens` from a pass of `rows`, keep the rows that picked them, and roll back the rest."""
        self.cache.keep(rows, path)
        if self.methods and len(path) < rows:
            kept = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(path)
            hidden = {tap: states[:, kept] for tap, states in hidden.items()}
        self._extend(tokens, hidden)

    def _extend(self, tokens: list[int], hidden: Hidden) -> None:
        self.tokens += tokens
        self.team.observe(hidden, len(tokens))
