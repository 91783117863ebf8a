"""`mlxspec generate`."""

import dataclasses
import json
import sys
from collections import deque
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from .._errors import MlxspecError
from .._text.decoding import decode
from .._text.prompt import MAX_CHARACTERS
from . import flags, terminal

if TYPE_CHECKING:
    from .._engine.core import EngineCore

Colour = Annotated[bool, Option("--color", "--colour", help="Show accepted draft tokens in green.")]


@flags.with_flags(flags.MODELS, flags.REPLY, flags.CACHE)
def generate(
    settings: dict[str, Any],
    prompt: Annotated[str, Option("--prompt", "-p", help="The prompt; - reads standard input.")] = "hello",
    ignore_chat_template: Annotated[bool, Option("--ignore-chat-template", help="Use the prompt as it is.")] = False,
    colour: Colour = False,
    as_json: flags.Json = False,
) -> None:
    """Answer one prompt."""
    from .._engine import sharded
    from .._engine.conversation import Conversation
    from .._engine.load import load_core

    ranks = sharded.group()
    settings["ignore_chat_template"] = ignore_chat_template
    if ranks and ranks.rank() > 0:  # The first rank has the prompt and the terminal.
        conversation = Conversation(sharded.load_shard(settings, ranks))
        try:
            chunks = conversation.stream([0])
        except RuntimeError:  # The first rank has refused the prompt and left, and has said why.
            raise Exit(1) from None
        deque(chunks, maxlen=0)
        return
    text = read_prompt(prompt)
    answer(sharded.load_shard(settings, ranks) if ranks else load_core(**settings), text, colour, as_json)


def read_prompt(prompt: str) -> str:
    """The text that a prompt on the command line stands for. Its escapes are read as mlx-lm reads them."""
    return _standard_input() if prompt == "-" else prompt.replace("\\n", "\n").replace("\\t", "\t")


def answer(core: "EngineCore", text: str, colour: bool = False, as_json: bool = False) -> None:
    """Stream a loaded model's reply to standard output, and its figures to standard error."""
    from .._engine.conversation import Conversation

    with terminal.progress_bar("Reading the prompt") as progress:
        for chunk in Conversation(core).stream(text, progress):
            if not as_json:
                terminal.show(chunk, colour)
    assert chunk.result is not None
    print(json.dumps(dataclasses.asdict(chunk.result)) if as_json else "", flush=True)
    terminal.summarise(chunk.result)


def _standard_input() -> str:
    data = sys.stdin.buffer.read(MAX_CHARACTERS + 1)
    if len(data) > MAX_CHARACTERS:
        raise MlxspecError(f"Standard input has more than {MAX_CHARACTERS:,} bytes. Shorten the prompt.")
    text = decode(data, "standard input")
    if not text:
        raise MlxspecError("Standard input is empty. Pipe the prompt in, or give it after --prompt.")
    return text
