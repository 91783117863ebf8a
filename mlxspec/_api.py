"""The public way to an engine."""

import os
from typing import Any

from ._config import LoadConfig
from ._engine.core import EngineCore
from ._engine.engine import Engine
from ._engine.opening import open_core
from ._errors import MlxspecError
from ._resolve.route import resolve


def load(
    model: Any,
    tokenizer: Any = None,
    *,
    draft_model: Any = None,
    method: str = "auto",
    draft_vocab: int | None = None,
    any_tokenizer: bool = False,
    backend: str = "auto",
    adapter_path: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    head_bits: int | None = None,
    untuned: bool = False,
    max_context: int | None = None,
    dtype: str | None = None,
    **defaults: Any,
) -> Engine:
    """Load a target and its drafter.

    `model` and `draft_model` are each a short name, a folder, a Hub id, or the (model, tokenizer) pair that
    `mlx_lm.load` returned, which is left unchanged. A known model brings its drafter with it. `dtype` casts the
    target's 16-bit weights to "float16" or "bfloat16". Other keywords become the defaults of `generate` and `stream`.
    """
    if tokenizer is not None and isinstance(model, str | os.PathLike):
        raise MlxspecError("The second argument is a loaded model's tokenizer. Name a drafter with draft_model=.")
    config = LoadConfig(
        model=model if tokenizer is None or isinstance(model, tuple) else (model, tokenizer),
        draft_model=draft_model,
        draft_vocab=draft_vocab,
        any_tokenizer=any_tokenizer,
        head_bits=head_bits,
        untuned=untuned,
        backend=backend,
        adapter_path=adapter_path,
        trust_remote_code=trust_remote_code,
        max_context=max_context,
        dtype=dtype,
    )
    return Engine(open_core(resolve(config.updated(method=method, **defaults))))


def load_core(model: Any, **keywords: Any) -> EngineCore:
    """Load as `load` does, for benchmarks and tests, which work with the core itself."""
    return open_core(resolve(LoadConfig(model).updated(**keywords)))
