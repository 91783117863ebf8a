"""The `mlxspec` command. Each command imports the engine when it runs, so that help and usage errors are quick."""

import logging
import os
import signal
import sys
from importlib import import_module

from .._errors import GpuTimeoutError, MlxspecError, as_flag, brief, is_gpu_timeout, log
from .._signals import ending_signals
from . import terminal

# These parse their own arguments, since typer and the pydantic that it imports would double their time.
QUICK = {"list": "listing", "rm": "remove"}


def _dispatch(arguments: list[str]) -> None:
    chosen = next((argument for argument in arguments if not argument.startswith("-")), None)
    if chosen in QUICK and chosen == arguments[0]:
        import_module(f".{QUICK[chosen]}", __package__).main(arguments[1:])
        sys.exit(0)
    from .commands import application, in_our_spelling

    application(chosen)(in_our_spelling(arguments), prog_name="mlxspec")


def run(arguments: list[str]) -> None:
    """Run one command, and exit with its status."""
    handler, level = terminal.Notices(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        _dispatch(arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except MlxspecError as error:
        sys.exit(_failed(error.spelled(as_flag)))
    except OSError as error:
        sys.exit(_failed(f"{brief(error)}. Check the path, its permissions and the free disk space."))
    except (MemoryError, RuntimeError) as error:
        if is_gpu_timeout(error):
            sys.exit(_failed(str(GpuTimeoutError())))
        text = str(error).lower()
        if isinstance(error, MemoryError) or any(word in text for word in ("malloc", "memory", "bad_alloc")):
            sys.exit(_failed("Out of memory. Use fewer bits, --kv-bits, or a smaller --prefill-step-size."))
        if "[write]" in text:
            sys.exit(_failed(f"{brief(error)}. Check the free disk space."))
        raise
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _failed(message: str) -> int:
    terminal.say(message, "error", "red")
    return 1


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch, which we never use, is absent
    # Without this, macOS lets wired memory go after a few idle seconds. MLX reads it when it first opens the GPU.
    os.environ.setdefault("MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "1000")
    # Apple's driver then gives a job on the GPU longer before it is stopped for keeping the display waiting.
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    for ending in ending_signals():
        signal.signal(ending, lambda number, _: sys.exit(128 + number))  # so that staged files are removed
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a locale may lack a character
    run(sys.argv[1:])
