"""The prompts that the target answers: the user's own, or ones made from templates."""

import random
import re
import tomllib
from collections.abc import Callable
from pathlib import Path

from ..._errors import MlxspecError, log
from ..prompt_sets.entry import Entry

# A batch has one kind of prompt, so that its rows have similar lengths.
ROTATION = ("prose", "code", "chat", "story", "about_prose", "other", "chat", "story", "prose", "code", "about_code")
NUMBERS = {"k": (2, 9), "n": (10, 60), "m": (61, 400)}
QUOTED_CHARACTERS = 600
MAX_REFUSALS_SHOWN = 5


class BuiltIn:
    """Fills in the templates of prompts.toml. Some of them quote the target's earlier answers."""

    def __init__(self) -> None:
        self.templates = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
        self.quotable: dict[str, list[str]] = {"prose": [], "code": []}

    def batch(self, number: int, size: int) -> list[str]:
        rng = random.Random(number)
        kind = ROTATION[number % len(ROTATION)]
        quoted = kind.removeprefix("about_")
        if quoted in self.quotable and not self.quotable[quoted]:  # The target has written nothing to quote yet.
            kind = quoted

        def value(match: re.Match[str]) -> str:
            if match[1] in NUMBERS:
                return str(rng.randint(*NUMBERS[match[1]]))
            return rng.choice(self.quotable.get(match[1]) or self.templates["lists"][match[1]])

        return [re.sub(r"\{(\w+)\}", value, rng.choice(self.templates[kind])) for _ in range(size)]

    def answered(self, number: int, answers: list[str]) -> None:
        kind = ROTATION[number % len(ROTATION)]
        if kind == "prose":
            self.quotable[kind] = [_whole_lines(text, ".") for text in answers]
        elif kind == "code":
            blocks = (re.search(r"```.*?(?=\n```|\Z)", text, re.DOTALL) for text in answers)
            self.quotable[kind] = [_whole_lines(block[0], "\n").rstrip() + "\n```" for block in blocks if block]


def _whole_lines(text: str, ending: str) -> str:
    return text if len(text) <= QUOTED_CHARACTERS else text[: text.rfind(ending, 0, QUOTED_CHARACTERS) + 1]


class Given:
    """Cycles through the user's prompts. Sampling gives other answers in each epoch."""

    def __init__(self, entries: list[Entry], encode: Callable[[Entry], list[int]]) -> None:
        self._entries = entries
        self._encode = encode
        self.refusals: dict[int, MlxspecError] = {}

    def batch(self, number: int, size: int) -> list[list[int]]:
        return [self._first_usable(number * size + row) for row in range(size)]

    def _first_usable(self, start: int) -> list[int]:
        """A prompt that the chat template refuses may come up hours into a run, so the next one takes its place."""
        known = len(self.refusals)
        for position in range(start, start + len(self._entries)):
            index = position % len(self._entries)
            if index in self.refusals:
                continue
            try:
                tokens = self._encode(self._entries[index])
            except MlxspecError as error:
                self.refusals[index] = error
                continue
            if len(self.refusals) > known:
                for refusal in list(self.refusals.values())[known:MAX_REFUSALS_SHOWN]:
                    log.warning(f"Skipping a prompt. {refusal}")
            return tokens
        raise MlxspecError(f"The model takes none of the prompts. {self.refusals[0]}")
