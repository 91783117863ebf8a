"""What token ids mean."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from .._errors import OptionError

REPLACEMENT = "\ufffd"
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Spelling:
    """Goes between tokens and text in the middle of a text. At its start, many tokenizers add or drop a space."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        """The tokens and text of something to stand before others. A line break merges with little that follows."""
        tokens = self._encode("a\n")
        return tokens, self._decode(tokens)

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        anchor = self._anchor[0]
        tokens = self._encode("a\n" + text)
        return tokens[len(anchor) :] if tokens[: len(anchor)] == anchor else self._encode(text)

    def token_bytes(self, token: int) -> bytes:
        """They may be only part of a character."""
        anchor, before = self._anchor
        text = self._decode([*anchor, token])
        if REPLACEMENT not in text:
            return text[len(before) :].encode()
        piece = self.tokenizer.convert_ids_to_tokens(token)
        if found := BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(found[1])
        if all(symbol in _symbol_bytes() for symbol in piece):
            return bytes(_symbol_bytes()[symbol] for symbol in piece)
        return text[len(before) :].encode()

    def drops_space(self, token: int) -> bool:
        """Whether a text that starts with this token is decoded without the token's first space."""
        return b" " + self._decode([token]).encode() == self.token_bytes(token)


@cache
def _symbol_bytes() -> dict[str, int]:
    """The byte that each character of a byte-level vocabulary stands for."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # Importing it takes too long for --help.

    return {symbol: byte for byte, symbol in bytes_to_unicode().items()}


def known_ids(tokenizer: Any) -> int:
    """One more than the greatest id that has text. An output head may be padded beyond it."""
    return max(tokenizer.get_vocab().values()) + 1


def difference(target: Any, drafter: Any) -> str | None:
    """The first id that means two things, if there is one. Either tokenizer may have extra tokens at its end."""
    ours = {index: text for text, index in target.get_vocab().items()}
    theirs = {index: text for text, index in drafter.get_vocab().items()}
    for index in range(min(max(ours), max(theirs)) + 1):
        if ours.get(index) != theirs.get(index):
            return f"token {index} is {ours.get(index)!r} for the target and {theirs.get(index)!r} for the drafter"
    return None


def end_tokens(tokenizer: Any, extra: Sequence[str | int], vocab_size: int) -> set[int]:
    """The tokenizer's end tokens, and `extra`. As in mlx-lm, a number is a token id."""
    ids = set(tokenizer.eos_token_ids)
    for token in extra:
        if isinstance(token, int) or token.isdecimal():
            index = int(token)
        else:
            index = tokenizer.convert_tokens_to_ids(token)
            if index is None or tokenizer.convert_ids_to_tokens(index) != token:  # It may have given <unk>.
                pieces = tokenizer.encode(token, add_special_tokens=False)
                index = pieces[0] if len(pieces) == 1 else -1
        if not 0 <= index < vocab_size:
            raise OptionError(
                "extra_eos_token", f"{token!r} is not one of this model's tokens. Use {{}} for text.", "stop"
            )
        ids.add(index)
    return ids


def common_prefix_length(ours: list[int], theirs: list[int]) -> int:
    """How many tokens the two lists share from their start."""
    pairs = zip(ours, theirs, strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(ours), len(theirs)))


def common_subsequence_length(ours: list[int], theirs: list[int]) -> int:
    """The most tokens that the two lists share in order, with gaps allowed.

    This is the bit-parallel algorithm: one number holds a row of the usual table, with a zero bit where it rises.
    """
    places: dict[int, int] = {}
    for index, token in enumerate(ours):
        places[token] = places.get(token, 0) | 1 << index
    ones = (1 << len(ours)) - 1
    row = ones
    for token in theirs:
        if matched := row & places.get(token, 0):
            row = ((row + matched) | (row - matched)) & ones
    return len(ours) - row.bit_count()
