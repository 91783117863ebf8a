"""Turns tokens into text as they arrive, holding back only part of a character."""

import codecs

from .vocabulary import Spelling


class Detokenizer:
    """Each token is decoded once, by itself, so its cost does not depend on what came before."""

    def __init__(self, spelling: Spelling, known_ids: int, continues: bool = False) -> None:
        """A text that `continues` another keeps its first space, which some tokenizers drop at the start of a text."""
        self._spelling = spelling
        self._known_ids = known_ids
        self._at_start = not continues
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        if token >= self._known_ids:  # A padding row of the output head has no text.
            return ""
        data = self._spelling.token_bytes(token)
        if self._at_start and self._spelling.drops_space(token):
            data = data[1:]
        self._at_start = False
        return self._characters.decode(data)

    def flush(self) -> str:
        return self._characters.decode(b"", final=True)
