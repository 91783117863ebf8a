"""The settings that a chat keeps, and that /set changes."""

import json
from contextlib import suppress
from typing import Any

from .._errors import MlxspecError
from .._options import RECOMMENDED, Options
from . import flags

# An end token belongs to one model, and a chat may move to another.
NAMES = [flag.name for flag in flags.without(flags.CONVERSATION, "extra_eos_token")]
OLLAMA_NAMES = {
    "system": "system_prompt",
    "temperature": "temp",
    "think": "thinking",
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_context_size",
}


def typed(options: Options) -> dict[str, Any]:
    """Returns those that were given as flags."""
    usual = Options(sampling="model")
    given = {name: getattr(options, name) for name in NAMES if name in options.model_fields_set}
    return {name: value for name, value in given.items() if name in RECOMMENDED or value != getattr(usual, name)}


def name_of(word: str) -> str:
    name = word.lower().removeprefix("--").replace("-", "_")
    name = OLLAMA_NAMES.get(name, name)
    if name not in NAMES:
        raise MlxspecError(f"{word} is not a setting. The settings are: {', '.join(NAMES)}.")
    return name


def value_of(name: str, text: str) -> Any:
    """Text needs no quotes. `off` turns off whatever can be."""
    if text == "off" and name != "thinking":
        return -1 if name == "max_tokens" else Options.model_fields[name].default
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if name not in ("system_prompt", "stop") or isinstance(value, str):
            return value
    return text
