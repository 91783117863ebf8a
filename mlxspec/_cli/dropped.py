"""Finds the images that were dropped into a chat, which a terminal types out as their paths."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

SUFFIX = r"\.(?:png|jpe?g|webp|gif|hei[cf]|avif|bmp|tiff?)"
START = r"(?:file://|~|\.\.?)?/"
# Terminals quote a path, or put a backslash before its spaces. The narrow space in a Mac's screenshots gets neither.
PATH = re.compile(
    rf"(?<![^ \t\n])(?:(['\"])(?P<quoted>{START}[^\n]{{0,1024}}?{SUFFIX})\1"
    rf"|(?P<bare>{START}(?:\\.|[^ \t\n\\]){{0,1024}}{SUFFIX})(?=[?,.:;!]*(?![^ \t\n])))",
    re.IGNORECASE,
)


def _path(found: re.Match[str]) -> str:
    text = found["quoted"].replace("'\\''", "'") if found["quoted"] else re.sub(r"\\(.)", r"\1", found["bare"])
    return unquote(text.removeprefix("file://")) if text.startswith("file://") else os.path.expanduser(text)


def split(turn: str) -> list[str | Path]:
    """The turn's texts and image files, in order. A path with no file stays text, as does one in backticks."""
    parts: list[str | Path] = []
    copied = 0
    for found in PATH.finditer(turn):
        if os.path.isfile(path := _path(found)):
            parts += [turn[copied : found.start()].strip(), Path(path)]
            copied = found.end()
    return [part for part in (*parts, turn[copied:].strip()) if part] if parts else [turn]
