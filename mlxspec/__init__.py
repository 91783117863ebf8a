"""Lossless speculative decoding on MLX. Only the names in `__all__` are public."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import events
    from ._api import Engine, load
    from ._chat.result import Chunk, Result, ToolCall
    from ._errors import MlxspecError, SchemaMismatchError

__version__ = "0.1.0"
__all__ = ["Chunk", "Engine", "MlxspecError", "Result", "SchemaMismatchError", "ToolCall", "events", "load"]

# Importing mlx-lm takes seconds, which `mlxspec --help` and a mistyped flag should not wait for.
_HOMES = {
    **dict.fromkeys(("Chunk", "Result", "ToolCall"), "_chat.result"),
    **dict.fromkeys(("MlxspecError", "SchemaMismatchError"), "_errors"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mlxspec' has no attribute {name!r}")
    if name == "events":
        return _import_module(".events", __name__)
    return getattr(_import_module(f".{_HOMES.get(name, '_api')}", __name__), name)
