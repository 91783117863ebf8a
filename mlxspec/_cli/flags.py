"""Flags that several commands share, declared once."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from .._errors import MlxspecError
from .._options import MAX_DRAFT_TOKENS, METHODS, Options

DEFAULT_MODEL = "mlx-community/Llama-3.2-3B-Instruct-4bit"  # mlx-lm's


def _flags(panel: str, *rows: tuple[Any, ...]) -> list[inspect.Parameter]:
    """Each row is (name, type, help, other spellings...)."""
    defaults = vars(Options()) | {"model": DEFAULT_MODEL, "backend": "auto", "trust_remote_code": False}
    defaults["any_tokenizer"] = False
    return [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None if defaults.get(name) == () else defaults.get(name),
            annotation=Annotated[kind, Option("--" + name.replace("_", "-"), *short, help=text, rich_help_panel=panel)],
        )
        for name, kind, text, *short in rows
    ]


MODELS = _flags(
    "Models",
    ("model", str, "Hub id or folder of the target."),
    ("draft_model", str | None, "Hub id or folder of any drafter; its kind is detected.", "-md"),
    ("method", str, f"How to draft: {', '.join(METHODS)}."),
    ("num_draft_tokens", int | None, f"Draft exactly this deep (at most {MAX_DRAFT_TOKENS}), and never back off."),
    ("max_draft_tokens", int | None, "The most guesses that the engine may choose to draft in a round."),
    ("tree_nodes", int, "Draft a tree of this many guesses instead of a chain."),
    ("draft_vocab", int | None, "Let the drafter score only this many frequent tokens, and the prompt's."),
    ("any_tokenizer", bool, "Accept a draft model with another tokenizer."),
    ("backend", str, "auto, or stock for MLX's own operations only."),
    ("adapter_path", str | None, "Folder of LoRA adapters for the target."),
    ("trust_remote_code", bool, "Allow code that comes with a checkpoint to run."),
)
REPLY = _flags(
    "Reply",
    ("system_prompt", str | None, "System message for the chat template."),
    ("max_tokens", int | None, "Longest reply. By default it runs to its end or the context limit.", "-m"),
    ("stop", list[str] | None, "End the reply before this text. Repeatable."),
    ("extra_eos_token", list[str] | None, "More tokens that end the reply."),
    ("chat_template_config", str | None, "JSON object of settings for the chat template.", "--chat-template-args"),
) + _flags(
    "Sampling",
    ("temp", float, "Temperature; 0 is greedy."),
    ("top_p", float, "Keep the likeliest tokens that add up to this probability."),
    ("top_k", int, "Keep this many of the likeliest tokens; 0 keeps all."),
    ("min_p", float, "Drop tokens less likely than this share of the best."),
    ("seed", int | None, "Gives one text, whatever the drafter and depth."),
    ("repetition_penalty", float | None, "Divides the logits of the last 20 tokens."),
    ("presence_penalty", float | None, "Subtracted from the logits of the last 20 tokens."),
    ("frequency_penalty", float | None, "The same, for each time that they occur."),
)
CACHE = _flags(
    "Cache",
    ("prefill_step_size", int, "Prompt tokens per pass."),
    ("kv_bits", int | None, "Quantize the key/value cache to this many bits."),
    ("kv_group_size", int, "Group size for --kv-bits."),
    ("quantized_kv_start", int, "Position from which --kv-bits applies."),
)


def only(group: list[inspect.Parameter], *names: str) -> list[inspect.Parameter]:
    return [parameter for parameter in group if parameter.name in names]


def without(group: list[inspect.Parameter], *names: str) -> list[inspect.Parameter]:
    return [parameter for parameter in group if parameter.name not in names]


Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]


def with_flags(*groups: list[inspect.Parameter]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds shared flags to a command, whose first argument receives them as keywords for `load`."""
    shared = [parameter for group in groups for parameter in group]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            settings = {parameter.name: given.pop(parameter.name) for parameter in shared}
            if settings.get("chat_template_config") is not None:
                settings["chat_template_config"] = _json(settings["chat_template_config"])
            Options().updated({key: value for key, value in settings.items() if hasattr(Options, key)})
            command(settings, **given)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise MlxspecError(
            f"--chat-template-config is not JSON ({error}). Write it like '{{\"enable_thinking\": false}}'."
        ) from error


def spread_lists(arguments: list[str]) -> list[str]:
    """mlx-lm takes `--extra-eos-token a b`; our parser wants the flag before each value."""
    result: list[str] = []
    for argument in arguments:
        if result[-2:-1] == ["--extra-eos-token"] and not argument.startswith("-"):
            result.append("--extra-eos-token")
        result.append(argument)
    return result
