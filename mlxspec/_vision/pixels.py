"""Decodes an image so that it looks as it does in a viewer. Import this only once the extra is known to be there."""

import io
import warnings
from contextlib import suppress

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps

pillow_heif.register_heif_opener()

# Pillow knows many more, and some of those run other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "HEIF", "AVIF", "BMP", "TIFF")
FORMATS_IN_WORDS = "PNG, JPEG, WebP, GIF, HEIC, AVIF, BMP or TIFF"
Picture = Image.Image
NotAnImageError = Image.UnidentifiedImageError
FarTooLargeError = Image.DecompressionBombError


def opened(data: bytes) -> Picture:
    """Only the header has been read."""
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of sizes that we refuse anyway.
        return Image.open(io.BytesIO(data), formats=FORMATS)


def as_it_looks(picture: Picture) -> Picture:
    """Upright, in 8-bit sRGB, and on white where it is transparent. An animation gives its first frame."""
    upright = ImageOps.exif_transpose(picture)
    if upright.mode.startswith("I"):  # Pillow would clip these 16 bits, and not scale them.
        upright = Image.fromarray((np.asarray(upright) >> 8).clip(0, 255).astype(np.uint8))
    if not upright.has_transparency_data:
        return _in_srgb(upright)
    layers = upright.convert("RGBA")
    page = Image.new("RGB", upright.size, "white")
    page.paste(_in_srgb(layers), mask=layers)
    return page


def _in_srgb(picture: Picture) -> Picture:
    if profile := picture.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # A viewer also ignores a profile that is damaged, or does not fit.
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
    return picture.convert("RGB")


def as_file(picture: Picture) -> bytes:
    file = io.BytesIO()
    as_it_looks(picture).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()
