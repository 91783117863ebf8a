"""A loaded model's way to take images. Nothing is imported, read or fetched before the first one."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import numpy as np

from .._backends.base import Backend
from .._checkpoint.language_model import LanguageModel
from .._errors import MlxspecError, brief
from .._model.images import FIRST_IMAGE_ID, IMAGE_ID_LIMIT, ImageSpan, PromptImages
from . import extra, families, stored
from .image import Image, ImageError
from .stored import StoredTower
from .tower import Tower

PASS_ROW_BYTES = 300_000  # A tower's pass holds about this much for each of an image's rows.
TRIAL_SIZE = 512, 512
SEEING = "Use a model that sees: Qwen 3.5 or later, Gemma 4 or SmolVLM."

FetchTower = Callable[[], StoredTower | None]


class Sight:
    def __init__(self, model: LanguageModel, backend: Backend, fetch: FetchTower | None = None) -> None:
        """`fetch` returns the tower of the model's original, for a conversion that has none."""
        self._model = model
        self._backend = backend
        self._fetch = fetch
        self._lock = threading.RLock()
        self._found: StoredTower | None = None
        self._tower: Tower | None = None

    def require(self) -> StoredTower:
        """Raise unless images can be given. This does no MLX work."""
        with self._lock:
            self._found = self._found or self._find()
            return self._found

    def _find(self) -> StoredTower:
        model = self._model
        if families.of(model.config) is None:
            raise MlxspecError(f"{model.name} cannot see images. {SEEING}")
        if model.folder is None:
            raise MlxspecError("mlx_lm.load leaves out the vision tower. Give mlxspec the model's name or folder.")
        if model.ranks:
            raise MlxspecError("A model that is split over several machines cannot see images. Run it on one.")
        found = stored.find(model.folder, model.config)
        if found is None and self._fetch:
            extra.require()
            found = self._fetch()
        if found is None:
            raise MlxspecError(
                f"{model.name} cannot see images, as it has no vision tower. "
                "Convert its original with `mlxspec convert`, which keeps the tower."
            )
        extra.require()
        with self._explained():
            found.family.grid(*TRIAL_SIZE)
        return found

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise MlxspecError(
                f"The vision tower of {self._model.name} is incomplete, or does not fit its config: {brief(error)}. "
                "Download or convert the model again."
            ) from error

    def grid(self, image: Image) -> tuple[int, int]:
        """The height and width of the rows that an image takes. One that cannot be used raises ImageError."""
        family = self.require().family
        size = image.check()
        try:
            return family.grid(*size)
        except ValueError as error:
            raise ImageError(f"{image.name} does not fit this model: {brief(error)}. Crop it.") from error

    def placed(self, tokens: list[int], images: Sequence[Image]) -> tuple[list[int], PromptImages, dict[int, int]]:
        """Put each image's rows where the chat template wrote its placeholder.

        Returns the new tokens, the images' spans, and how many tokens each place has grown by.
        """
        tower = self.require()
        family = tower.family
        encode = partial(self._model.tokenizer.encode, add_special_tokens=False)
        placeholder = encode(family.placeholder)
        places = [place for place, token in enumerate(tokens) if [token] == placeholder]
        if len(places) != len(images):
            raise MlxspecError(
                f"The chat template of {self._model.name} wrote {family.placeholder} {len(places)} times for "
                f"{len(images)} images. Use the template that came with the original model."
            )
        opening, closing = encode(family.opening), encode(family.closing)
        expanded: list[int] = []
        spans = []
        copied = 0
        for place, image in zip(places, images, strict=True):
            expanded += tokens[copied:place] + opening
            spans.append(ImageSpan(len(expanded), *self.grid(image), partial(self._encode, image)))
            expanded += _row_ids(tower, image, spans[-1].rows) + closing
            copied = place + 1
        growth = {place: len(opening) + span.rows + len(closing) - 1 for place, span in zip(places, spans, strict=True)}
        tower_bytes = tower.nbytes + PASS_ROW_BYTES * max(span.rows for span in spans)
        return expanded + tokens[copied:], PromptImages(spans, family.rules, tower_bytes), growth

    def _encode(self, image: Image) -> mx.array:
        with self._lock, self._explained():
            self._tower = self._tower or Tower(self.require(), self._backend)
        return self._tower.encode(image)


def _row_ids(tower: StoredTower, image: Image, rows: int) -> list[int]:
    """They depend on all that the embeddings do, so the prompt cache needs no other key."""
    stream = hashlib.shake_128(tower.digest + image.digest).digest(4 * rows)
    return (FIRST_IMAGE_ID + np.frombuffer(stream, "<u4") % (IMAGE_ID_LIMIT - FIRST_IMAGE_ID)).tolist()
