"""Turns the bytes that a user saved or piped in into text."""

from ._errors import MlxspecError, log

LEGACY = "windows-1252"
ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be", LEGACY)


def decode(data: bytes, what: str) -> str:
    """Reads what a byte-order mark says, or else UTF-8, or else Windows-1252. `what` names the source in messages."""
    # This is imported here so that `mlxspec --help` does not wait for it. Statistical detectors, such as chardet
    # and charset-normalizer, refuse or misread some short texts in valid UTF-8.
    from bs4 import UnicodeDammit

    if not data:
        return ""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", LEGACY])
    text = decoded.unicode_markup or ""
    if "\0" in text:
        raise MlxspecError(f"There are NUL bytes in {what}, so it is not UTF-8 text. Save it as UTF-8.")
    if text and (decoded.original_encoding not in ENCODINGS or decoded.contains_replacement_characters):
        raise MlxspecError(f"Cannot read {what} as UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    if decoded.original_encoding == LEGACY:
        log.warning(f"Reading {what} as Windows-1252, since it is not valid UTF-8. If that is wrong, save it as UTF-8.")
    return text
