"""`mlxspec train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from .._config import LoadConfig
from . import flags, terminal

SHARED = ("model", "any_tokenizer", "untuned", "dtype", "backend", "adapter_path", "trust_remote_code")


@flags.with_flags(flags.only(flags.MODELS, *SHARED))
def train(
    config: LoadConfig,
    output: Annotated[Path, Option("--output", "-o", help="Folder to write the drafter to.")] = Path("draft_head"),
    method: Annotated[
        str | None, Option(help="The kind of a new head: mtp (the default), eagle3, medusa or dflash.")
    ] = None,
    draft_model: Annotated[
        str | None, Option("--draft-model", "-md", help="Any drafter to tune, or a model for its own MTP head.")
    ] = None,
    minutes: Annotated[float, Option(help="Time to spend in all, over however many sittings.")] = 60,
    prompts: Annotated[Path | None, Option(help="Your own prompts: JSON, CSV, YAML or one on each line.")] = None,
    head_bits: Annotated[
        int | None, Option(help="Bits for the head: 8 for a new one, and otherwise as it loads. 16 is unquantized.")
    ] = None,
) -> None:
    """Tune a drafter to a model, or train a new head. If it is interrupted, the same command resumes it."""
    from .._tools.train.train import train as run

    config = config.updated(draft_model=draft_model, head_bits=head_bits)
    run(config, method, Path(os.path.expanduser(output)), minutes, prompts, terminal.errors.print)
