"""`mlxspec run`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from .._errors import MlxspecError
from . import chat, flags, generate, terminal

if TYPE_CHECKING:
    from .._resolve.route import Route

REPLY = [flag.replace(default="model") if flag.name == "sampling" else flag for flag in flags.REPLY]


@flags.with_flags(flags.without(flags.MODELS, "model"), REPLY, flags.CACHE)
def run(
    settings: dict[str, Any],
    model: Annotated[str, Argument(help="A short name such as qwen3.6-27b, a Hub id or a folder.")],
    prompt: Annotated[str | None, Argument(help="Answer this and exit; - reads standard input.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Download without asking.")] = False,
    dtype: Annotated[
        Literal["float16", "bfloat16"] | None, Option(help="The 16-bit float type. By default, the faster one here.")
    ] = None,
    colour: generate.Colour = False,
    as_json: flags.Json = False,
) -> None:
    """Choose a quantization and a drafter for this machine, fetch what is missing, and chat."""
    if as_json and prompt is None:
        raise MlxspecError("--json needs a prompt. Give one after the model's name.")
    text = None if prompt is None else generate.read_prompt(prompt)
    from .._checkpoint.generation_config import recommended_sampling
    from .._engine.load import load_core
    from .._resolve import catalogue
    from .._resolve.route import choose

    # An original's id names the model, and not a wish for its unquantized weights.
    entry = catalogue.by_id(model)
    route = choose(settings | {"model": catalogue.short_name(entry) if entry else model, "dtype": dtype})
    _announce(route)
    if route.download_bytes and not yes:
        _require_consent()
    settings = route.follow()
    if not recommended_sampling(route.target.folder):
        settings["sampling"] = "greedy"  # That is this model's own sampling, and needs no warning.
    core = load_core(**settings)
    if text is None:
        chat.converse(core, colour)
    elif as_json:
        generate.answer(core, text, as_json=True)
    else:
        chat.answer_once(core, text, colour)


def _announce(route: "Route") -> None:
    from .._resolve.route import size_in_words

    lines = [f"{route.summary()}."]
    for step in route.steps:
        lines.append(
            f"  {step.what}: {size_in_words(step.download_bytes)}" if step.download_bytes else f"  {step.what}"
        )
    if route.download_bytes:
        lines.append(f"{size_in_words(route.download_bytes)} to download in all.")
    terminal.errors.print(terminal.inert("\n".join(lines)))


def _require_consent() -> None:
    """Return alone means yes only on a terminal. A script has to say so."""
    terminal.errors.print("Download? [Y/n] ", end="")
    line = sys.stdin.buffer.readline() if sys.stdin else b""
    is_typed = line.endswith(b"\n") and sys.stdin.isatty()
    if not is_typed:
        terminal.errors.print()
    answer = line.strip().lower()
    if answer not in (b"y", b"yes") and not (is_typed and not answer):
        raise MlxspecError("No weights were downloaded. Answer y, or pass --yes.")
