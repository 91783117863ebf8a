"""An image as the user gave it, and the limits on those of one prompt."""

import base64
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from .._errors import MlxspecError, brief
from . import extra

MAX_BYTES = 32 * 10**6
MAX_PIXELS = 80 * 10**6
MAX_IMAGES = 200  # This and the next are for a whole prompt, in which an agent sends every screenshot again.
MAX_TOTAL_PIXELS = 10**9
KNOWN_SIZES = 4096

_sizes: dict[bytes, tuple[int, int]] = {}  # These images have been decoded whole before. The keys are digests.


class ImageError(MlxspecError):
    """One image cannot be used. A conversation may go on without it."""


class Image:
    """It holds a file's bytes, which are decoded only when a method needs that."""

    def __init__(self, data: bytes, name: str = "The image") -> None:
        """`name` starts the sentence of an error."""
        if len(data) > MAX_BYTES:
            raise ImageError(f"{name} has more than {MAX_BYTES // 10**6} MB. Scale it down, or save it as a JPEG.")
        self.data = data
        self.name = name

    @classmethod
    def from_base64(cls, text: str, name: str = "The image") -> "Image":
        try:
            data = base64.b64decode("".join(text.split()) + "==", altchars=b"-_")
        except ValueError as error:
            raise ImageError(f"{name} is not valid base64. Encode the file's bytes again.") from error
        return cls(data, name)

    @classmethod
    def from_url(cls, url: str, name: str = "The image") -> "Image":
        """Only a data URL is taken, so that a message can never make us open a file or an address."""
        head, _, text = url.partition(",")
        if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
            raise ImageError(f"{name} is a path or a link, which is never opened. Send it as data:image/png;base64,...")
        return cls.from_base64(text, name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Image":
        try:
            with open(os.path.expanduser(path), "rb") as file:
                data = file.read(MAX_BYTES + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or brief(error)
            raise ImageError(f"Cannot read the image {str(path)[:200]}: {reason}. Give the path of a file.") from error
        return cls(data, os.fspath(path))

    @classmethod
    def of(cls, given: Any) -> "Image":
        """From what Python's users may give: a path, a file's bytes, a data URL or a Pillow image."""
        if isinstance(given, Image):
            return given
        if isinstance(given, str) and given.startswith("data:"):
            return cls.from_url(given)
        if isinstance(given, str | os.PathLike):
            return cls.from_file(given)
        if isinstance(given, bytes | bytearray | memoryview):
            return cls(bytes(given))
        pixels = _pixels()
        if not isinstance(given, pixels.Picture):
            raise ImageError(f"An image must be a path, bytes or a Pillow image, not {type(given).__name__}.")
        image = cls(b"")
        with image._explained():
            image._require_small(given.width, given.height)
            image.data = pixels.as_file(given)  # The limit on bytes is not for a file of our own making.
        return image

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    @cached_property
    def area(self) -> int:
        """Its pixels, according to its header."""
        with self._explained():
            width, height = _pixels().opened(self.data).size
        self._require_small(width, height)
        return width * height

    def check(self) -> tuple[int, int]:
        """Decode it once, so that damage shows before a reply begins. Returns its height and width when upright."""
        if (size := _sizes.get(self.digest)) is None:
            picture = self.decoded()
            if len(_sizes) >= KNOWN_SIZES:
                _sizes.clear()
            size = _sizes[self.digest] = picture.height, picture.width
        return size

    def decoded(self) -> Any:
        """A Pillow image in RGB."""
        with self._explained():
            picture = _pixels().opened(self.data)
            self._require_small(*picture.size)
            return _pixels().as_it_looks(picture)

    def _require_small(self, width: int, height: int) -> None:
        if width * height > MAX_PIXELS:
            raise self._too_large()

    def _too_large(self) -> ImageError:
        return ImageError(f"{self.name} has more than {MAX_PIXELS // 10**6} million pixels. Scale it down.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        pixels = _pixels()
        try:
            yield
        except ImageError:
            raise
        except pixels.FarTooLargeError as error:
            raise self._too_large() from error
        except pixels.NotAnImageError as error:
            raise ImageError(f"{self.name} is damaged, or not a picture. Use {pixels.FORMATS_IN_WORDS}.") from error
        except Exception as error:  # A decoder can raise anything.
            raise ImageError(f"{self.name} is damaged: {brief(error, 120)}. Save it again.") from error


def _pixels() -> Any:
    extra.require()
    from . import pixels

    return pixels


class ImageAllowance:
    """Counts one prompt's images against the limits, by their headers."""

    def __init__(self) -> None:
        self._images = 0
        self._area = 0

    def spend(self, image: Image) -> None:
        self._images += 1
        if self._images > MAX_IMAGES:
            raise MlxspecError(f"The prompt has more than {MAX_IMAGES} images. Leave out the earlier ones.")
        self._area += image.area
        if self._area > MAX_TOTAL_PIXELS:
            raise MlxspecError(
                f"The prompt's images have more than {MAX_TOTAL_PIXELS // 10**6:,} million pixels in all. "
                "Scale them down, or leave out the earlier ones."
            )
