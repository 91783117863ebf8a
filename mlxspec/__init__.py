"""Lossless speculative decoding on MLX. Only the names in `__all__` are public."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._decode.reply import Chunk, Result
    from ._engine.engine import Engine
    from ._engine.load import load
    from ._errors import MlxspecError

__version__ = "0.1.0"
__all__ = ["Chunk", "Engine", "MlxspecError", "Result", "load"]

# Importing mlx-lm takes seconds, which `mlxspec --help` and a mistyped flag should not wait for.
_HOMES = {"Chunk": "_decode.reply", "Result": "_decode.reply", "Engine": "_engine.engine", "MlxspecError": "_errors"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mlxspec' has no attribute {name!r}")
    return getattr(_import_module(f".{_HOMES.get(name, '_engine.load')}", __name__), name)
