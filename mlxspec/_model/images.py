"""The rows that images take in a sequence: their ids, their embeddings, their positions and what they see.

Each image row has an id of its own, above every vocabulary. So whatever compares tokens, as the prompt cache does,
also tells one image from another. No network is given such an id.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from . import context

FIRST_IMAGE_ID = 2**24
IMAGE_ID_LIMIT = 2**31


@dataclass(frozen=True)
class ImageRules:
    """How a family's text model treats image rows."""

    filler: int = 0  # The network is given this id for them, which matters to embeddings that single layers have.
    bidirectional: bool = False  # In sliding-window layers, the rows of an image see each other.
    bidirectional_everywhere: bool = False  # They do so in the other layers too.
    # With these, a position has three axes: time, row and column. Each turns this many of the rotary frequencies.
    rope_sections: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """An image in a prompt. Its rows form a grid, which is read line by line."""

    start: int
    height: int
    width: int
    encode: Callable[[], mx.array]  # It runs the tower, and returns the embeddings [rows, width].

    @property
    def rows(self) -> int:
        return self.height * self.width

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def shift(self) -> int:
        """What it adds to every later position, where positions have three axes. It spans only its longer side."""
        return max(self.height, self.width) - self.rows


@dataclass(frozen=True)
class PromptImages:
    spans: Sequence[ImageSpan] = ()
    rules: ImageRules = ImageRules()
    tower_bytes: int = 0  # The tower's weights, which stay loaded from then on, and its pass over the largest image.


NO_IMAGES = PromptImages()


@dataclass(frozen=True)
class PassImages:
    """What a sequence's images mean for one pass, which has the rows from `start` to `end`."""

    start: int
    end: int
    rules: ImageRules
    shift: int  # The images that end before the pass add this to its positions.
    embeddings: dict[ImageSpan, mx.array]  # These are the images that have rows in the pass.

    def _overlap(self, span: ImageSpan) -> tuple[slice, slice]:
        """The rows that an image has in the pass: as the pass counts them, and as the image does."""
        first = max(span.start, self.start)
        end = min(span.end, self.end)
        return slice(first - self.start, end - self.start), slice(first - span.start, end - span.start)

    def embedded(self, x: mx.array) -> mx.array:
        """Put the images' embeddings in place of the filler's, in [1, rows, width]."""
        for span, embeddings in self.embeddings.items():
            in_pass, in_image = self._overlap(span)
            if embeddings.shape[-1] == x.shape[-1]:  # A head may have a narrower table of its own.
                x[0, in_pass] = embeddings[in_image].astype(x.dtype)
        return x

    @cached_property
    def positions(self) -> list[mx.array]:
        """Each row's position on each of the three axes."""
        positions = np.tile(np.arange(self.start, self.end, dtype=np.int32) + self.shift, (3, 1))
        corner_shift = self.shift
        for span in self.embeddings:
            in_pass, in_image = self._overlap(span)
            grid = np.indices((1, span.height, span.width)).reshape(3, -1)
            positions[:, in_pass] = span.start + corner_shift + grid[:, in_image]
            positions[:, in_pass.stop :] += span.shift
            corner_shift += span.shift
        return [mx.array(axis) for axis in positions]

    def mask(self, past: int, window: int | None) -> mx.array | None:
        """[rows, past + rows]: a causal mask, but an image's rows see its later rows too. None means that none does."""
        if not (self.embeddings and (self.rules.bidirectional if window else self.rules.bidirectional_everywhere)):
            return None
        rows = np.arange(self.start, self.end)
        last_seen = rows.copy()
        for span in self.embeddings:
            last_seen[self._overlap(span)[0]] = span.end - 1
        keys = mx.arange(self.start - past, self.end)
        return (keys <= mx.array(last_seen)[:, None]) & (keys > mx.array(rows - (window or self.end))[:, None])


class SequenceImages:
    """One sequence's images. Each is encoded when a pass first reaches it, so one that is cached never is."""

    def __init__(self, prompt: PromptImages = NO_IMAGES) -> None:
        self.spans = prompt.spans
        self.rules = prompt.rules
        self._embeddings: dict[ImageSpan, mx.array] = {}

    def in_pass(self, start: int, rows: int) -> PassImages | None:
        if not self.spans:
            return None
        end = start + rows
        reached = [span for span in self.spans if span.start < end and start < span.end]
        for span in reached:
            if span not in self._embeddings:
                self._embeddings[span] = span.encode()
        shift = sum(span.shift for span in self.spans if span.end <= start)
        return PassImages(start, end, self.rules, shift, {span: self._embeddings[span] for span in reached})

    def forget_before(self, length: int) -> None:
        """Free the embeddings of the images that have been prefilled."""
        self._embeddings = {span: rows for span, rows in self._embeddings.items() if span.end > length}

    def chunk_end(self, start: int, end: int) -> int:
        """Where a prefill chunk that is meant to end at `end` may end. Rows that see each other share a chunk."""
        if self.rules.bidirectional:
            for span in self.spans:
                if span.start < end < span.end:
                    return span.start if start < span.start else span.end
        return end

    def ids(self, tokens: list[int]) -> mx.array:
        """Some of the sequence's tokens, as a network takes them."""
        if self.spans:
            tokens = [token if token < FIRST_IMAGE_ID else self.rules.filler for token in tokens]
        return mx.array(tokens)


def embed(inner: Any, ids: mx.array) -> mx.array:
    """An embedding that is wrapped in this gives the image rows of its pass their embeddings."""
    images = context.current_images()
    return images.embedded(inner(ids)) if images else inner(ids)
