"""Writing files and folders so that an interruption leaves nothing half-written."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ._errors import MlxspecError

if TYPE_CHECKING:
    from filelock import BaseFileLock


def require_absent(destination: Path) -> None:
    if os.path.lexists(destination):
        raise MlxspecError(f"{destination} already exists, and is never overwritten. Remove it or choose another path.")


def acquire_lock(path: Path, if_held: str) -> "BaseFileLock":
    """Takes a lock between processes without waiting. `if_held` is the error's message when another has it."""
    from filelock import FileLock, Timeout  # It brings asyncio, which `mlxspec list` should not wait for.

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path)
        lock.acquire(blocking=False)
    except Timeout:
        raise MlxspecError(if_held) from None
    except OSError as error:
        raise MlxspecError(f"Cannot write to {path.parent.parent}: {error.strerror}. Choose another path.") from error
    return lock


@contextmanager
def replacing(destination: Path) -> Iterator[Path]:
    """Yields a hidden path beside `destination`, which replaces it atomically if the block ends without an error."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, because `mx.save_safetensors` appends its own to any other name.
    temporary = destination.with_name(f".{os.getpid()}.{threading.get_ident()}.{destination.name}")
    try:
        yield temporary
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(destination: Path, text: str) -> None:
    with replacing(destination) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields a path for a new file or folder, which becomes `destination` if the block ends without an error.

    The work happens in a hidden folder beside the destination. If a killed run left that behind, it is
    cleared; a lock tells it from the folder of a run that is still going.
    """
    require_absent(destination)
    stage = destination.absolute().with_name(f".{destination.name}.partial")
    temporary = stage / destination.name
    lock = acquire_lock(
        stage / f"{destination.name}.lock",
        if_held=f"Another run is writing {destination}. Wait for it, or choose another path.",
    )
    try:
        shutil.rmtree(temporary, ignore_errors=True)
        temporary.unlink(missing_ok=True)
        yield temporary
        require_absent(destination)
        temporary.rename(destination)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        lock.release()
