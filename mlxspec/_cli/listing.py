"""`mlxspec list`."""

import json
from typing import Any

from rich.filesize import decimal

from . import flags, terminal


def list_models(as_json: flags.Json = False) -> None:
    """Show the models on disk, each with its drafter or the command that gets one."""
    from .._resolve import listing

    report = listing.report()
    if as_json:
        print(json.dumps(report))
        return
    if report["models"]:
        rows = [
            [*_cells(model), "yes" if model["can_see"] else "no", _drafter(model["drafter"])]
            for model in report["models"]
        ]
        terminal.table("Models on disk", ["Model", "Bits", "Size", "Where", "Images", "Drafter"], rows)
    else:
        print("There are no models on disk yet. `mlxspec plan` says what is worth running on this machine.")
    if report["heads"]:
        terminal.table("Draft heads on disk", ["Head", "Bits", "Size", "Where"], [*map(_cells, report["heads"])])
    if report["gguf"]:
        print(f"LM Studio's GGUF models ({len(report['gguf'])}) are left out, since MLX needs safetensors.")


def _cells(row: dict[str, Any]) -> list[str]:
    return [row["name"], str(row["bits"] or "other"), decimal(row["bytes"]), row["store"]]


def _drafter(drafter: dict[str, Any]) -> str:
    if drafter["command"]:
        return f"to get one: {drafter['command']}"
    return f"{drafter['method']}: {drafter['id'] or 'its own head'}"
