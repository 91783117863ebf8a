"""Flags of the commands that must start quickly. `flags` has the rest, and takes longer to import."""

from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Go ahead without asking.")]
