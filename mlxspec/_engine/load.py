"""`mlxspec.load`.

Settings, configs, tensor names and the pairing are checked before any weight is read, so that those errors come
quickly. What needs the model to run is checked straight afterwards, and not left for the first request.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from .. import _backends as backends
from .. import _machine
from .._checkpoint import language_model
from .._checkpoint.language_model import LanguageModel
from .._decode import vocabulary
from .._drafters import pairing
from .._drafters.loading import DraftConfig
from .._drafters.registry import LOOKUPS, format_of
from .._errors import MlxspecError, OptionError, brief, log
from .._model.model import Model
from .._model.parts import recast, weight_bytes
from .._options import Options
from .._quantization import BITS
from .._resolve import hub, route
from .core import EngineCore
from .engine import Engine

HEAD_BITS = (*BITS, 16)  # Sixteen leaves a head as it was published.
FLOATS = {"float16": mx.float16, "bfloat16": mx.bfloat16}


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
    max_context: int | None = None,
    dtype: str | None = None,
    **defaults: Any,
) -> Engine:
    """Load a target and its drafter.

    `model` and `draft_model` are each a short name, a folder, a Hub id, or the (model, tokenizer) pair that
    `mlx_lm.load` returned, which is left unchanged. A short name brings its drafter with it. `dtype` casts the target's
    16-bit weights to "float16" or "bfloat16". Other keywords become the defaults of `generate` and `stream`.
    """
    options = Options().updated({"method": method, **defaults})
    backends.require_known(backend)
    _require_count("draft_vocab", draft_vocab, least=1)
    _require_count("max_context", max_context, least=2)
    if head_bits not in (None, *HEAD_BITS):
        raise OptionError("head_bits", f"should be one of {', '.join(map(str, HEAD_BITS))}, not {head_bits!r}.")
    if dtype not in (None, *FLOATS):
        raise OptionError("dtype", f"should be {' or '.join(FLOATS)}, not {dtype!r}.")
    chosen = route.resolved(
        {"model": model, "draft_model": draft_model, "dtype": dtype, "method": options.method, "backend": backend}
        | {"max_context": max_context, "prefill_step_size": options.prefill_step_size}
        | {"trust_remote_code": trust_remote_code}
    )
    draft_model = chosen["draft_model"]
    target = _open_target(chosen["model"], tokenizer, adapter_path, trust_remote_code)
    if chosen["dtype"]:
        recast(target.network, FLOATS[chosen["dtype"]])
    draft_config = DraftConfig(options.method, draft_vocab, any_tokenizer, trust_remote_code, head_bits)
    try:
        candidates = pairing.choose(target, draft_model, draft_config)
    except MlxspecError as error:
        if options.method != "auto" or draft_model is not None or isinstance(error, OptionError):
            raise
        log.warning(f"Drafting by text lookup only, since the model's own head cannot be used. {error}")
        candidates = []
    if draft_vocab and not candidates:
        raise OptionError("draft_vocab", "applies to a draft model or a head, and none is in use. Leave it out.")
    size = weight_bytes(target.network) + sum(weight_bytes(candidate.network) for candidate in candidates)
    _require_memory(size, target.name)
    if (limit := _machine.gpu_memory()) and size > 0.9 * limit:
        log.warning(
            f"The weights take {size / 1e9:.1f} GB and macOS keeps at most {limit / 1e9:.1f} GB resident for the "
            "GPU, so this may be very slow. Use fewer bits, or raise iogpu.wired_limit_mb with sysctl."
        )

    try:
        ready = Model(target.network, target.config, backends.choose(backend))
    except MlxspecError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise MlxspecError(
            f"{target.name} does not run as a text model: {brief(error)}. Check config.json, or try --backend stock."
        ) from error
    rollback = ready.capabilities.rollback
    if not rollback and options.method != "none":
        problem = f"Nothing can draft for this model: {rollback.reason}."
        if options.method != "auto" or draft_model is not None:
            raise OptionError("method", f"must be none, with no {{}}. {problem}", "draft_model")
        log.warning(f"{problem} Decoding plainly. --method none hides this notice.")
    elif not ready.capabilities.replay and options.method != "none":
        log.info(f"Drafting gains less on this model: {ready.capabilities.replay.reason}.")
    methods = []
    if rollback:
        methods = [*(candidate.finish(ready) for candidate in candidates), *(lookup() for lookup in LOOKUPS.values())]
    if max_context and max_context > ready.context_length:
        log.warning(f"This model was made for {ready.context_length} tokens of context, and may write badly past them.")
    context_length = max_context or ready.context_length
    core = EngineCore(ready, target, methods, options, context_length, vocabulary.known_ids(target.tokenizer))
    core.require_possible(options)
    return Engine(core)


def load_core(*arguments: Any, **settings: Any) -> EngineCore:
    """Load as `load` does, for the commands, which work with the core itself."""
    return load(*arguments, **settings)._core


def with_drafter(core: EngineCore, draft_model: Any, draft_config: DraftConfig) -> EngineCore:
    """Return a core that shares this one's target and has another drafter, or with None, the target's own."""
    draft_model = route.resolved({"draft_model": draft_model})["draft_model"]
    candidates = pairing.choose(core.source, draft_model, draft_config)
    lookups = [method for method in core.methods if method.is_lookup]
    if not lookups:
        reason = core.target.capabilities.rollback.reason
        raise MlxspecError(f"Nothing can draft for this model: {reason}. Use --method none.")
    methods = [*(candidate.finish(core.target) for candidate in candidates), *lookups]
    return replace(core, methods=methods, defaults=core.defaults.updated({"method": draft_config.method}))


def _require_count(option: str, value: Any, least: int) -> None:
    if value is not None and (not isinstance(value, int) or value < least):
        raise OptionError(option, f"should be a whole number of at least {least}, not {value!r}.")


def _open_target(model: Any, tokenizer: Any, adapter_path: Any, trust_remote_code: bool) -> LanguageModel:
    if isinstance(model, LanguageModel):
        return model
    if not isinstance(model, str | os.PathLike):
        if adapter_path is not None:
            raise MlxspecError("adapter_path needs a folder or a Hub id. Give it to mlx_lm.load instead.")
        return language_model.from_objects(*(model[:2] if isinstance(model, tuple) else (model, tokenizer)))
    if tokenizer is not None:
        raise MlxspecError("The second argument is a loaded model's tokenizer. Name a drafter with draft_model=.")
    name = os.fspath(model)
    folder = fetch_target(name, trust_remote_code)
    return language_model.open_folder(folder, hub.known_as(name), trust_remote_code, adapter_path)


def fetch_target(name: str, trust_remote_code: bool) -> Path:
    """Return a target's folder. What could not be loaded is refused before it is downloaded."""

    def check(folder: Path, size: int) -> None:
        config = language_model.read_config(folder, name)
        if format_of(config):
            raise OptionError("model", f"{name} is a draft head. Name its target, and give it as {{}}.", "draft_model")
        language_model.require_supported(config, name, trust_remote_code)
        _require_memory(size, name)

    return hub.fetch(name, check, trust_remote_code)


def _require_memory(size: int, name: str) -> None:
    if size > _machine.memory():
        raise MlxspecError(
            f"{name} needs {size / 1e9:.1f} GB for its weights, and this machine has "
            f"{_machine.memory_in_words(_machine.memory())} of memory. "
            "Use a smaller model, or fewer bits: mlxspec convert -q."
        )
