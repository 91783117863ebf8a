"""Asking the user before a download or a removal."""

import sys
from typing import TYPE_CHECKING

from . import terminal

if TYPE_CHECKING:
    from .._resolve.route import Route


def consents(question: str, by_default: bool) -> bool:
    """Return alone means the default only on a terminal. A script has to say yes."""
    terminal.errors.print(f"{question} [{'Y/n' if by_default else 'y/N'}] ", end="")
    line = sys.stdin.buffer.readline() if sys.stdin else b""
    is_typed = line.endswith(b"\n") and sys.stdin.isatty()
    if not is_typed:
        terminal.errors.print()
    answer = line.strip().lower()
    return answer in (b"y", b"yes") or (by_default and is_typed and not answer)


def agrees_to(route: "Route", yes: bool = False) -> bool:
    from .._resolve.route import size_in_words

    lines = [f"{route.summary}."]
    for step in route.steps:
        lines.append(
            f"  {step.what}: {size_in_words(step.download_bytes)}" if step.download_bytes else f"  {step.what}"
        )
    if route.download_bytes:
        lines.append(f"{size_in_words(route.download_bytes)} to download in all.")
    terminal.errors.print(terminal.inert("\n".join(lines)))
    return yes or not route.download_bytes or consents("Download?", by_default=True)
