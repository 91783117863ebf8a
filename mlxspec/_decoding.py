"""Turns the bytes that a user saved or piped in into text."""


def decode(data: bytes) -> str:
    """Reads what a byte-order mark says, or else UTF-8, or else Windows-1252."""
    # This is imported here so that `mlxspec --help` does not wait for it. Statistical detectors, such as chardet
    # and charset-normalizer, refuse or misread some short texts in valid UTF-8.
    from bs4 import UnicodeDammit

    if not data:  # The library would log that it could not decode it.
        return ""
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
