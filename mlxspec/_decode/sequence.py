"""One conversation's tokens, KV cache and drafters, and the steps that advance them together."""

from collections.abc import Collection

import mlx.core as mx

from .._model.cache import KVQuantization
from .._model.images import PromptImages, SequenceImages
from .._model.model import Model
from .._model.state import Snapshot
from .draft import DrafterSpec
from .drafter_set import DrafterSet, Hidden
from .vocabulary import common_prefix_length


class Sequence:
    """Between rounds, the cache holds every token but the last, or all of them when a pass has been queued ahead."""

    def __init__(self, target: Model, methods: list[DrafterSpec], quantization: KVQuantization | None = None) -> None:
        self.target = target
        self.methods = methods
        self.quantization = quantization
        self.reset()

    def reset(self) -> None:
        self.tokens: list[int] = []
        self.cache = self.target.make_cache(self.quantization)
        self.drafters = DrafterSet(self.methods, self.tokens, self.cache)
        self._checkpoints: set[int] = set()

    def show(self, images: PromptImages) -> None:
        """Hear where the prompt has images. This comes after `resume` or `restore`."""
        if images.spans:
            self.target.take_images(images.rules)
        self.cache.images = SequenceImages(images)

    def prefill(self, prompt: list[int], step: int) -> None:
        """Run all of the prompt but its last token."""
        self.resume(prompt)
        while len(self.tokens) < len(prompt):
            self.prefill_chunk(prompt, step)

    def prefill_chunk(self, prompt: list[int], step: int, checkpoints: Collection[int] = ()) -> None:
        """Run the next chunk of the prompt. Logits are never asked for, so they are never computed.

        A chunk ends at the next of `checkpoints` at the latest, unless that is inside an image that must stay whole.
        """
        start = self.cache.length
        end = min([len(prompt) - 1, *(checkpoint for checkpoint in checkpoints if checkpoint > start)])
        rows = min(self.target.prefill_rows(start, step), self.cache.room(), end - start)
        images = self.cache.images
        end = images.chunk_end(start, start + rows)
        crosses_into_quantized = end - start > self.cache.room()
        self.cache.reserve(min(len(prompt) - start, self.cache.room()))
        hidden = self.target.forward(images.ids(prompt[start:end]), self.cache).hidden
        if crosses_into_quantized:  # A snapshot of this length must have quantized rows.
            self.cache.quantize_if_due()
        self._extend(prompt[start + 1 : end + 1], hidden)
        # Every shard must run every layer, whether or not it has a drafter that needs the last.
        mx.eval(self.cache.arrays(), self.drafters.prefill(), hidden if self.target.sharded else [])
        images.forget_before(end)
        mx.clear_cache()

    def commit(self, rows: int, tokens: list[int], path: list[int], hidden: Hidden) -> None:
        """Take `tokens` from a pass of `rows`, keep the rows on `path` that gave them, and roll back the rest."""
        # When all of a pass is kept, the next may already have been queued, and must be left alone.
        if len(path) < rows:
            self.cache.commit(path)
            kept = slice(len(path)) if path[-1] == len(path) - 1 else mx.array(path)
            hidden = {tap: states[:, kept] for tap, states in hidden.items()}
        self._extend(tokens, hidden)

    def _extend(self, tokens: list[int], hidden: Hidden) -> None:
        self.tokens += tokens
        self.drafters.observe(hidden, len(tokens))

    @property
    def needs_checkpoints(self) -> bool:
        """Whether it has recurrent or sliding-window state, which cannot be cut to any length."""
        return self.cache.needs_checkpoints or self.drafters.needs_checkpoints

    def checkpoint(self) -> None:
        """Make the present length one that can be rewound to."""
        self.cache.checkpoint()
        self.drafters.checkpoint()
        self._checkpoints.add(self.cache.length)

    def can_rewind(self, length: int) -> bool:
        return self.cache.can_rewind(length) and self.drafters.can_rewind(length)

    def reusable(self, prompt: list[int]) -> int:
        """How many of the prompt's tokens `resume` would spare."""
        shared = common_prefix_length(self.tokens, prompt)
        if self.methods:
            shared -= 1  # A drafter's state for a position may depend on the token after it.
        most = min(self.cache.length, shared, len(prompt) - 1)
        lengths = sorted((length for length in (most, *self._checkpoints) if 0 < length <= most), reverse=True)
        return next((length for length in lengths if self.can_rewind(length)), 0)

    def resume(self, prompt: list[int]) -> None:
        """Keep what the cache shares with `prompt`."""
        if keep := self.reusable(prompt):
            self.drafters.rewind(keep)
            self.cache.rewind(keep)
            self._checkpoints = {length for length in self._checkpoints if length <= keep}
        else:
            self.reset()
        self.tokens[:] = prompt[: keep + 1]

    def snapshot(self, length: int) -> Snapshot:
        """Return the state after `length` positions. It must be a length that can be rewound to."""
        return Snapshot.join(length, {"target": self.cache.snapshot(length), "drafter": self.drafters.snapshot(length)})

    def restore(self, prompt: list[int], snapshot: Snapshot) -> None:
        """Start again from a snapshot of a sequence that began as `prompt` does."""
        self.reset()
        self.tokens[:] = prompt[: snapshot.length + 1]
        self.cache.restore(snapshot.part("target"))
        self.drafters.restore(snapshot.part("drafter"))

    @property
    def spare_row_prefixes(self) -> tuple[str, ...]:
        """A snapshot's rows whose names start so may be cut short or left out, as their drafter can catch up."""
        return tuple(f"drafter.{name}." for name, drafter in self.drafters.by_name.items() if drafter.can_catch_up)

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + self.drafters.nbytes
