"""`mlxspec list`."""

import json
import shlex
from argparse import ArgumentParser
from typing import Any

from rich.filesize import decimal

from .._resolve import listing
from . import terminal


def main(arguments: list[str]) -> None:
    about = "Show the models on disk, each with its drafter or the command that gets one."
    parser = ArgumentParser("mlxspec list", description=about, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of text.")
    as_json = parser.parse_args(arguments).json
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
    if trained := report["trained"]:
        terminal.table("Drafters trained here", ["Drafter", "Kind", "Size", "For"], [*map(_trained, trained)])
    if embedders := report["embedding_models"]:
        terminal.table("Embedding models on disk", ["Model", "Bits", "Size", "Where"], [*map(_cells, embedders)])
    if report["total_bytes"]:
        print(f"{decimal(report['total_bytes'])} in all.")
    for row in report["models"]:
        if row["replaced_by"]:
            command = shlex.join(["mlxspec", "rm", row["name"]])
            spare = f"{row['name']} is no longer needed, since {row['replaced_by']} runs without it."
            print(terminal.inert(f"{spare} To free {decimal(row['bytes'])}: {command}"))
    if report["gguf"]:
        print(f"LM Studio's GGUF models ({len(report['gguf'])}) are left out, since MLX needs safetensors.")


def _cells(row: dict[str, Any]) -> list[str]:
    return [row["name"], str(row["bits"] or "other"), decimal(row["bytes"]), row["store"]]


def _trained(row: dict[str, Any]) -> list[str]:
    return [row["path"], f"{'tuned' if row['tuned'] else 'new'} {row['method']}", decimal(row["bytes"]), row["target"]]


def _drafter(drafter: dict[str, Any]) -> str:
    if drafter["command"]:
        return f"to get one: {drafter['command']}"
    return f"{drafter['method']}: {drafter['id'] or 'its own head'}{', tuned' if drafter.get('tuned') else ''}"
