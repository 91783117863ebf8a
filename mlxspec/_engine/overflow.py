"""Taking back our own cast to float16 from a model that overflows it, and remembering that."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from .. import _machine
from .._backends.base import read_weights
from .._checkpoint import language_model
from .._config import LoadConfig
from .._errors import log
from .._files import write_text
from .resolved import Resolved

VERSION = 1
TRIAL_TOKENS = list(range(8))


def folder() -> Path:
    return _machine.cache_folder() / "overflows"


def _note(model: Path, config: LoadConfig) -> tuple[Path, str]:
    """Returns the file that says that these weights overflow, and its text."""
    adapter = config.adapter_path and str(Path(config.adapter_path).resolve())
    text = json.dumps({"version": VERSION, "model": str(model.resolve()), "adapter": adapter})
    return folder() / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.json", text


def is_remembered(model: Path, config: LoadConfig) -> bool:
    path, _ = _note(model, config)
    return path.is_file()


def shows_at_once(network: nn.Module) -> bool:
    """The largest activations are usually the first token's, so most overflows show on any text."""
    return not mx.isfinite(network(mx.array([TRIAL_TOKENS])).max(axis=-1)).all().item()


def take_back_cast(network: nn.Module, resolved: Resolved) -> None:
    """Reads the 16-bit weights again, since the cast lost some of their range. Quantized weights stay in memory."""
    config = resolved.config
    log.warning(
        f"{resolved.name} overflows float16, which mlxspec chose because this chip is faster in it. "
        "It is reloaded as published, and will be loaded so from now on."
    )
    with suppress(OSError):  # Without a cache folder, each run finds out for itself.
        write_text(*_note(resolved.folder, config))
    published = language_model.open_folder(
        resolved.folder, resolved.name, config.trust_remote_code, config.adapter_path
    ).network
    stored = dict(tree_flatten(published.parameters()))
    cast = [path for path, array in dict(tree_flatten(network.parameters())).items() if array.dtype == mx.float16]
    network.update(tree_unflatten([(path, stored[path]) for path in cast]))
    read_weights(network)
