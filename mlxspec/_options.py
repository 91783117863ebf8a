"""The settings of one reply. Each field is a command-line flag and a keyword argument."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from ._errors import MlxspecError

MAX_DRAFT_TOKENS = 64
METHODS = (
    "auto",
    "none",
    "draft-model",
    "ngram",
    "suffix",
    "mtp",
    "assistant",
    "eagle",
    "eagle3",
    "peagle",
    "medusa",
    "dflash",
)

# Numeric fields: their kind, their least value and their greatest.
RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, math.inf),
    "num_draft_tokens": (Integral, 0, MAX_DRAFT_TOKENS),
    "max_draft_tokens": (Integral, 0, MAX_DRAFT_TOKENS),
    "tree_nodes": (Integral, 0, MAX_DRAFT_TOKENS),
    "temp": (Real, 0, 1000),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, 0, math.inf),
    "min_p": (Real, 0, 1),
    "seed": (Integral, 0, 2**64 - 1),
    "repetition_penalty": (Real, 0, 1000),
    "presence_penalty": (Real, -1000, 1000),
    "frequency_penalty": (Real, -1000, 1000),
    "prefill_step_size": (Integral, 1, math.inf),
    "quantized_kv_start": (Integral, 0, math.inf),
}
CHOICES: dict[str, tuple[Any, ...]] = {
    "method": METHODS,
    "kv_bits": (2, 3, 4, 5, 6, 8),
    "kv_group_size": (32, 64, 128),
    "ignore_chat_template": (False, True),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    method: str = "auto"
    num_draft_tokens: int | None = None
    max_draft_tokens: int | None = None
    tree_nodes: int = 0
    max_tokens: int | None = None
    temp: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: Sequence[str] = ()
    extra_eos_token: Sequence[str | int] = ()
    system_prompt: str | None = None
    ignore_chat_template: bool = False
    chat_template_config: dict[str, Any] | None = None
    prefill_step_size: int = 2048
    kv_bits: int | None = None
    kv_group_size: int = 64
    quantized_kv_start: int = 5000

    def updated(self, changes: dict[str, Any]) -> "Options":
        """A copy with `changes`, each checked. None means the default."""
        names = [field.name for field in fields(self)]
        for name in changes:
            if name not in names:
                close = difflib.get_close_matches(name, names, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(names)}."
                raise MlxspecError(f"Unknown option {name!r}. {hint}")
        options = replace(self, **{name: _checked(name, value) for name, value in changes.items()})
        for name in ("num_draft_tokens", "tree_nodes"):
            if options.max_draft_tokens is not None and (getattr(options, name) or 0) > options.max_draft_tokens:
                raise MlxspecError(f"{flag(name)} is more than --max-draft-tokens. Leave out one of the two.")
        return options


def _checked(name: str, value: Any) -> Any:
    if value is None or (name == "max_tokens" and value == -1):  # mlx-lm's spelling of "no limit"
        return getattr(Options, name)
    if name in RANGES:
        kind, least, most = RANGES[name]
        number: Any = value
        if isinstance(value, kind) and not isinstance(value, bool) and least <= number <= most:
            return int(number) if kind is Integral else float(number)
        wanted = "a whole number" if kind is Integral else "a number"
        wanted += f" of at least {least}" if most == math.inf else f" from {least} to {most}"
    elif name in CHOICES:
        if value in CHOICES[name]:
            return CHOICES[name][CHOICES[name].index(value)]
        wanted = "one of " + ", ".join(map(str, CHOICES[name]))
    elif name in ("stop", "extra_eos_token"):
        items = tuple(value) if isinstance(value, list | tuple | set) else (value,)
        if all(isinstance(item, str if name == "stop" else str | int) and item != "" for item in items):
            return items
        wanted = "text that is not empty, or a list of such"
    elif isinstance(value, dict if name == "chat_template_config" else str):
        return value
    else:
        wanted = "a JSON object" if name == "chat_template_config" else "text"
    raise MlxspecError(f"{flag(name)} must be {wanted}, not {value!r}.")
