"""`mlxspec run`."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .._config import LoadConfig
from .._errors import MlxspecError
from . import chat, flags, generate, terminal

if TYPE_CHECKING:
    from .._resolve.route import Route


@flags.with_flags(flags.without(flags.MODELS, "model"), flags.CONVERSATION, flags.CACHE)
def run(
    config: LoadConfig,
    model: Annotated[str, Argument(help="A short name such as qwen3.6-27b, a Hub id or a folder.")],
    prompt: Annotated[str | None, Argument(help="Answer this and exit; - reads standard input.")] = None,
    image: generate.Images = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Download without asking.")] = False,
    colour: generate.Colour = False,
    as_json: flags.Json = False,
) -> None:
    """Choose a quantization and a drafter for this machine, fetch what is missing, and chat."""
    if as_json and prompt is None:
        raise MlxspecError("--json needs a prompt. Give one after the model's name.")
    text = None if prompt is None else generate.read_prompt(prompt)
    images = generate.read_images(image)
    from .._engine.opening import open_core
    from .._resolve.route import resolve

    core = open_core(resolve(config.updated(model=model), partial(_ask, yes=yes)))
    core.settle_sampling()
    if text is None:
        chat.converse(core, colour, images)
    elif as_json:
        generate.answer(core, text, images, as_json=True)
    else:
        chat.answer_once(core, text, colour, images)


def _ask(route: "Route", yes: bool) -> bool:
    from .._resolve.route import size_in_words

    lines = [f"{route.summary}."]
    for step in route.steps:
        lines.append(
            f"  {step.what}: {size_in_words(step.download_bytes)}" if step.download_bytes else f"  {step.what}"
        )
    if route.download_bytes:
        lines.append(f"{size_in_words(route.download_bytes)} to download in all.")
    terminal.errors.print(terminal.inert("\n".join(lines)))
    return yes or not route.download_bytes or _consents()


def _consents() -> bool:
    """Return alone means yes only on a terminal. A script has to say so."""
    terminal.errors.print("Download? [Y/n] ", end="")
    line = sys.stdin.buffer.readline() if sys.stdin else b""
    is_typed = line.endswith(b"\n") and sys.stdin.isatty()
    if not is_typed:
        terminal.errors.print()
    answer = line.strip().lower()
    return answer in (b"y", b"yes") or (is_typed and not answer)
