"""`mlxspec cache`."""

import json
from collections import Counter
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Argument, Option

from .._errors import MlxspecError, log
from . import flags, terminal


class Action(StrEnum):
    show = "show"
    clear = "clear"


def cache(
    action: Annotated[
        Action, Argument(help="clear removes the cached prompts and all that --learn has kept, and nothing else.")
    ] = Action.show,
    prompt_cache_dir: Annotated[Path | None, Option(help="The folder that was given to serve.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Show what mlxspec has stored, or remove the prompts and conversations that it keeps on disk."""
    from .. import _machine
    from .._engine.prompt_cache.folder import CacheFolder, default_path
    from .._tools.learn.store import LearningStore

    folder = CacheFolder((prompt_cache_dir or default_path()).expanduser())
    learning = LearningStore()
    if action is Action.clear:
        before = sum(file.nbytes for file in folder.files())
        folder.clear()
        log.info(f"Removed {decimal(before)} of cached prompts from {folder.path}.")
        if prompt_cache_dir is None and (before := _bytes_under(learning.path)):
            learning.clear()
            log.info(f"Removed {decimal(before)} of conversations and what was learned from them from {learning.path}.")

    models: Counter[Path] = Counter()
    for file in folder.files():
        models[file.path.parent] += file.nbytes
    prompts: list[dict[str, Any]] = [
        {"model": path.name.rpartition("-")[0], "bytes": nbytes, "path": str(path)}
        for path, nbytes in models.most_common()
    ]
    others: list[dict[str, Any]] = [
        {"name": path.name, "bytes": _bytes_under(path), "path": str(path)}
        for path in sorted(_machine.cache_folder().glob("*"))
        if path != default_path() and prompt_cache_dir is None
    ]
    kept = []
    try:
        kept = learning.models() if prompt_cache_dir is None else []
    except MlxspecError as error:
        log.warning(error)
    if as_json:
        conversations = [model._asdict() for model in kept]
        print(json.dumps({"version": 1, "prompt_cache": prompts, "conversations": conversations, "other": others}))
        return
    rows = [[f"prompts for {entry['model']}", decimal(entry["bytes"]), entry["path"]] for entry in prompts]
    rows = rows or [["prompts", decimal(0), str(folder.path)]]
    for model, count, nbytes in kept:
        rows.append([f"conversations with {Path(model).name}: {count:,}", decimal(nbytes), str(learning.path)])
    rows += [[entry["name"], decimal(entry["bytes"]), entry["path"]] for entry in others]
    terminal.table("Stored by mlxspec", ["What", "Size", "Where"], rows)


def _bytes_under(top: Path) -> int:
    total = 0
    for path in (top, *top.rglob("*")):
        with suppress(OSError):
            total += path.stat().st_size if path.is_file() else 0
    return total
