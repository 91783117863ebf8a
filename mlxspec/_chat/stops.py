"""Stop strings, matched in text that arrives in parts."""

from collections.abc import Sequence

from .scanner import compiled, literal


class StopStrings:
    """What `add` and `flush` return joins to the text, cut before the first stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.matched: str | None = None
        self.withheld = 0  # This counts the last characters that were given, and have not been returned.
        self._pattern = compiled("|".join(map(literal, stops))) if stops else None
        self._held = ""  # This may be the start of a stop string.

    def add(self, text: str) -> str:
        if self._pattern is None:
            return text
        if self.matched is not None:
            self.withheld += len(text)
            return ""
        text = self._held + text
        found = self._pattern.search(text) or self._pattern.search(text, partial=True)
        cut = found.start() if found else len(text)
        self._held = text[cut:]
        self.withheld = len(self._held)
        if found and not found.partial:
            self.matched = found[0]
            self._held = ""
        return text[:cut]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        self.withheld -= len(held)
        return held
