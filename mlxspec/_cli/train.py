"""`mlxspec train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from .._config import LoadConfig
from . import flags, terminal


@flags.with_flags(flags.only(flags.MODELS, "model", "dtype", "backend", "adapter_path", "trust_remote_code"))
def train(
    config: LoadConfig,
    output: Annotated[Path, Option("--output", "-o", help="Folder to write the head to.")] = Path("draft_head"),
    method: Annotated[
        str | None, Option(help="The kind of a new head: mtp (the default), eagle3, medusa or dflash.")
    ] = None,
    draft_model: Annotated[
        str | None, Option("--draft-model", "-md", help="Hub id or folder of a head to start from, or of its model.")
    ] = None,
    minutes: Annotated[float, Option(help="Time to spend in all, over however many sittings.")] = 60,
    prompts: Annotated[Path | None, Option(help="Your own prompts: JSON, CSV, YAML or one on each line.")] = None,
    head_bits: Annotated[int, Option(help="Bits for the head; 16 leaves it unquantized.")] = 8,
) -> None:
    """Train a draft head for a model. If it is interrupted, the same command resumes it."""
    from .._tools.train.train import train as run

    output = Path(os.path.expanduser(output))
    run(config, method, draft_model, output, minutes, prompts, head_bits, terminal.errors.print)
