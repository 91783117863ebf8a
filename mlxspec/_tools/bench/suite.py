"""The prompts of a benchmark, as tokens."""

import random
from dataclasses import dataclass
from pathlib import Path

from ..._engine.core import EngineCore
from ..._errors import MlxspecError
from ..._machine import data_folder
from ..prompt_sets.entry import Entry
from ..prompt_sets.read import read_entries
from ..prompt_sets.tokens import EntryEncoder

BUILT_IN = data_folder("benchmarks") / "workloads.jsonl"
MAX_PROMPTS = 10_000
PADDING_VOCABULARY = 8000


@dataclass(frozen=True)
class Task:
    number: int
    category: str
    text: str
    context: int  # This is the length that the prompt was padded to, or 0.
    tokens: list[int]


def read(path: Path | None, categories: list[str]) -> list[Entry]:
    entries = read_entries(path or BUILT_IN)
    known = dict.fromkeys(entry.category for entry in entries)
    if unknown := [name for name in categories if name not in known]:
        raise MlxspecError(f"No prompt has the category {unknown[0]!r}. There are: {', '.join(known)}.")
    if len(entries) > MAX_PROMPTS:
        raise MlxspecError(f"{path} has {len(entries):,} prompts, and the limit is {MAX_PROMPTS:,}. Use a part of it.")
    return [entry for entry in entries if not categories or entry.category in categories]


def tasks(core: EngineCore, entries: list[Entry], contexts: list[int]) -> list[Task]:
    if max(contexts) >= core.context_length:
        raise MlxspecError(f"--contexts has {max(contexts)}, and this model holds {core.context_length}. Use less.")
    encode = EntryEncoder(core, core.context_length)
    prompts = [encode(entry) for entry in entries]
    return [
        Task(number, entry.category, entry.text, context, _padded(core, tokens, context))
        for context in contexts
        for number, (entry, tokens) in enumerate(zip(entries, prompts, strict=True), 1)
    ]


def _padded(core: EngineCore, tokens: list[int], length: int) -> list[int]:
    """The padding is random words, before the prompt. Repeated text would flatter the lookup."""
    if length <= len(tokens):
        return tokens
    tokenizer = core.tokenizer
    candidates = range(min(core.known_ids, PADDING_VOCABULARY))
    words = [token for token in candidates if tokenizer.decode([token]).strip().isalpha()]
    # A BOS token stays first, unless it is also what opens a message and a role's name follows it.
    keeps_first = tokens[0] == tokenizer.bos_token_id and not tokenizer.decode(tokens[1:2]).isalpha()
    start = 1 if keeps_first else 0
    return tokens[:start] + random.Random(0).choices(words, k=length - len(tokens)) + tokens[start:]
