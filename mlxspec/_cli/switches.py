"""Flags of the commands that must start quickly. `flags` has the rest, and takes longer to import."""

from typing import Annotated

from typer import Option

Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Go ahead without asking.")]
Learn = Annotated[
    bool, Option("--learn", help="Keep conversations on disk, and tune the drafter on them while idle and plugged in.")
]
