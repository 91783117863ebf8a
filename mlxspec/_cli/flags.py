"""Flags that several commands share. Those for a reply take their type, default and help from `Options`."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from typer import Context, Option

from .._config import LoadConfig
from .._errors import MlxspecError, as_flag
from .._options import RECOMMENDED, Options

DEFAULT_MODEL = "mlx-community/Llama-3.2-3B-Instruct-4bit"  # It is mlx-lm's default too.
ALIASES = {"max_tokens": ["-m"]}
# These options are typed on a command line in another form than Python takes them.
TYPED_AS: dict[str, Any] = {
    "method": str,
    "stop": list[str] | None,
    "extra_eos_token": list[str] | None,
    "chat_template_config": str | None,
    "thinking": Literal["on", "off"] | None,
    "kv_bits": int | None,
    "kv_group_size": int,
}


def _flag(panel: str | None, name: str, kind: Any, default: Any, text: str | None, *aliases: str) -> inspect.Parameter:
    annotation = Annotated[kind, Option(as_flag(name), *aliases, help=text, rich_help_panel=panel)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _options(panel: str, *names: str) -> list[inspect.Parameter]:
    """Make the flags for these fields of `Options`."""
    flags = []
    for name in names:
        field = Options.model_fields[name]
        kind = TYPED_AS.get(name, field.annotation)
        default = None if field.default == () else field.default
        flags.append(_flag(panel, name, kind, default, field.description, *ALIASES.get(name, ())))
    return flags


def _following_the_model(flag: inspect.Parameter) -> inspect.Parameter:
    if flag.name == "sampling":
        return flag.replace(default="model")
    if flag.name not in RECOMMENDED:
        return flag
    kind, option = get_args(flag.annotation)
    text = f"{option.help} By default, the model's."
    return _flag(option.rich_help_panel, flag.name, kind | None, None, text, *option.param_decls)


_model = functools.partial(_flag, "Models")
MODELS = [
    _model("model", str, DEFAULT_MODEL, "Short name, Hub id or folder of the target."),
    _model("draft_model", str | None, None, "Hub id or folder of any drafter; its kind is detected.", "-md"),
    *_options("Models", "method", "num_draft_tokens", "max_draft_tokens", "tree_nodes"),
    _model("draft_vocab", int | None, None, "Let the drafter score only this many frequent tokens, and the prompt's."),
    _model("any_tokenizer", bool, False, "Accept a draft model with another tokenizer."),
    _model("head_bits", int | None, None, "Bits for a draft head that was published in 16; 4 unless you say 16."),
    _model("untuned", bool, False, "Use the drafter as it was published, without any tuning for this model."),
    _model("dtype", Literal["float16", "bfloat16"] | None, None, "The 16-bit float type. By default, the faster here."),
    _model("backend", str, "auto", "auto, or stock for MLX's own operations only."),
    _model("adapter_path", str | None, None, "Folder of LoRA adapters for the target."),
    _model("trust_remote_code", bool, False, "Allow code that comes with a checkpoint to run."),
]
REPLY = [
    *_options("Reply", "system_prompt", "max_tokens", "stop", "extra_eos_token", "chat_template_config"),
    *_options("Reply", "thinking", "thinking_budget"),
    *_options("Sampling", "sampling", "temp", "top_p", "top_k", "min_p", "seed"),
    *_options("Sampling", "min_tokens_to_keep", "xtc_probability", "xtc_threshold"),
    *_options("Sampling", "repetition_penalty", "repetition_context_size", "presence_penalty", "frequency_penalty"),
]
# Greedy decoding makes thinking models loop, so the commands that hold conversations follow the model.
CONVERSATION = [_following_the_model(flag) for flag in REPLY]
CACHE = [
    *_options("Cache", "prefill_step_size", "kv_bits", "kv_group_size", "quantized_kv_start"),
    _flag("Cache", "max_context", int | None, None, "The context to allow, in place of the model's own."),
]


def only(group: list[inspect.Parameter], *names: str) -> list[inspect.Parameter]:
    return [parameter for parameter in group if parameter.name in names]


def without(group: list[inspect.Parameter], *names: str) -> list[inspect.Parameter]:
    return [parameter for parameter in group if parameter.name not in names]


def foremost(group: list[inspect.Parameter], *names: str) -> list[inspect.Parameter]:
    """Move these flags to the first panel of a command's help."""
    moved = []
    for flag in only(group, *names):
        kind, option = get_args(flag.annotation)
        moved.append(_flag(None, flag.name, kind, flag.default, option.help, *option.param_decls))
    return moved + without(group, *names)


Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Download without asking.")]
Learn = Annotated[
    bool, Option("--learn", help="Keep conversations on disk, and tune the drafter on them while idle and plugged in.")
]


def with_flags(*groups: list[inspect.Parameter]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add shared flags to a command, whose first argument receives them as a `LoadConfig`."""
    shared = [parameter for group in groups for parameter in group]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(invocation: Context, **given: Any) -> None:
            settings = {parameter.name: given.pop(parameter.name) for parameter in shared}
            if "sampling" in settings:  # A flag's own default must not hide the model's, which a request can ask for.
                untyped = [name for name in (*RECOMMENDED, "repetition_context_size") if not is_typed(invocation, name)]
                settings = {name: value for name, value in settings.items() if name not in untyped}
            if settings.get("chat_template_config") is not None:
                settings["chat_template_config"] = _json(settings["chat_template_config"])
            command(LoadConfig().updated(**settings), **given)

        context = inspect.Parameter("invocation", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Context)
        parameters = [context, *list(inspect.signature(command).parameters.values())[1:], *shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def is_typed(invocation: Context, name: str) -> bool:
    source = invocation.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise MlxspecError(
            f"--chat-template-config is not JSON ({error}). Write it like '{{\"enable_thinking\": false}}'."
        ) from error
