"""Runs a grammar over a model's tokens, through llguidance."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..._decode.vocabulary import Spelling
from ..._errors import MlxspecError, brief

SPECIAL = b"\xff"  # llguidance matches no text with a token that starts with this byte.
QUOTED_SOURCE = re.compile(r" *\d+ \||<state>|<grammar>")
POSITION = re.compile(r"at \d+\(\d+\): ")
# These are a few times llguidance's own limits. An object's optional keys are about four items each.
LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=500_000, initial_lexer_fuel=2_000_000, step_lexer_fuel=1_000_000
)


class GrammarVocabulary:
    """The tokens as llguidance reads them.

    Its own reading of a tokenizer makes every marker a special token, which no pattern can match. Here the markers of
    a reply are text, so that one grammar suits a family whichever of them its tokenizer has as tokens.
    """

    bos_token_id = None

    def __init__(self, spelling: Spelling, size: int, known_ids: int, ends: Collection[int], special: Collection[int]):
        """`size` is the model's vocabulary. No grammar allows the `special` tokens."""
        self.size = size
        self.eos_token_id = min(ends)
        self._spelling = spelling
        self.tokens = [spelling.token_bytes(token) for token in range(known_ids)] + [b""] * (size - known_ids)
        for token in {*ends, *special}:
            self.tokens[token] = SPECIAL + self.tokens[token]
        self._tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(ends))

    def __call__(self, data: bytes) -> list[int]:
        """llguidance calls this to tokenize the text that a grammar leaves no choice about."""
        tokens = self._spelling.encode(data.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return self._longest_first(data)  # The tokenizer normalises this text, or adds a space after a marker.

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.tokens)}

    def _longest_first(self, data: bytes) -> list[int]:
        tokens = []
        while data:
            length = next((length for length in range(min(len(data), 64), 1, -1) if data[:length] in self._ids), 1)
            tokens.append(self._ids.get(data[:length], self.eos_token_id))
            data = data[length:]
        return tokens

    def matcher(self, sources: Iterator[str]) -> "Matcher":
        return Matcher(partial(LLMatcher, self._tokenizer, log_level=0, limits=LIMITS), sources, self.size)


class Matcher:
    """llguidance limits its work for each token, so it can give up on a grammar anywhere in a reply.

    The reply then goes on under the next of `sources`, each of which allows all that the one before it does.
    """

    def __init__(self, compiler: Callable[[str], LLMatcher], sources: Iterator[str], size: int) -> None:
        self._compiler = compiler
        self._sources = sources
        self._size = size
        self._tokens: list[int] = []
        self._matcher = compiler(next(sources))
        self.allowed([])  # Some faults of a grammar show only here.
        if self.problem:
            raise MlxspecError(f"No grammar can be made for this request's tools: {self.problem}. Send fewer.")

    @property
    def problem(self) -> str | None:
        """llguidance's objection, without the grammar's source that it quotes."""
        if not self._matcher.is_error():
            return None
        lines = self._matcher.get_error().splitlines()
        reason = " ".join(takewhile(lambda line: not QUOTED_SOURCE.match(line), lines))
        return brief(ValueError(POSITION.sub("", reason)))

    def allowed(self, tokens: list[int]) -> np.ndarray | None:
        """[vocabulary]: what may come after these further tokens, or None if they are not legal themselves."""
        while True:
            row = self._allowed(tokens)
            if not self._matcher.is_error():
                return row
            if not self._loosen():
                return None

    def advance(self, tokens: list[int]) -> None:
        self._tokens += tokens
        self._matcher.consume_tokens(tokens)
        while self._matcher.is_error() and self._loosen():
            pass

    def _allowed(self, tokens: list[int]) -> np.ndarray | None:
        matcher = self._matcher
        if matcher.is_error() or (tokens and matcher.validate_tokens(tokens) < len(tokens)):
            return None
        matcher.consume_tokens(tokens)
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if tokens:  # A copy of the matcher would cost more with every token of the reply.
            matcher.rollback(len(tokens))
        return bits[: self._size].astype(bool)

    def _loosen(self) -> bool:
        """Returns whether there was another grammar."""
        source = next(self._sources, None)
        if source is not None:
            self._matcher = self._compiler(source)
            self._matcher.consume_tokens(self._tokens)
        return source is not None
