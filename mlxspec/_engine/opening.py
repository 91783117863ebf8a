"""Opens an engine from what a name was resolved to. It reads only this machine's files, and chooses nothing.

Configs, tensor names and the pairing are checked before any weight is read, so that those errors come quickly. What
needs the model to run is checked straight afterwards, and not left for the first request.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice

import mlx.core as mx

from .. import _backends as backends
from .._checkpoint import language_model
from .._checkpoint.language_model import LanguageModel
from .._config import LoadConfig
from .._decode import vocabulary
from .._decode.draft import DrafterSpec
from .._drafters.loading import LocalDrafter, OpenedDrafter, open_drafter
from .._drafters.registry import LOOKUPS
from .._errors import MlxspecError, OptionError, brief, is_gpu_timeout, log
from .._model.model import FINAL, Model
from .._model.parts import recast
from . import overflow
from .core import EngineCore
from .distributed import sharded
from .resolved import Resolved


def open_core(resolved: Resolved) -> EngineCore:
    config = resolved.config
    if resolved.is_cast_by_us and overflow.is_remembered(resolved.folder, config):  # A server opens a model again.
        resolved = replace(resolved, dtype=None)
    source = open_target(resolved)
    drafters = _opened_drafters(resolved, source)
    first = list(islice(drafters, 1))
    if resolved.dtype:
        recast(source.network, getattr(mx, resolved.dtype))
    if resolved.is_cast_by_us and overflow.shows_at_once(source.network):
        overflow.take_back_cast(source.network, resolved)
    target = _made_ready(source, config)
    methods = _methods(chain(first, drafters), target, config) if _can_draft(target, config) else []
    _require_settings_apply(methods, config)
    if source.ranks:
        target.tap(FINAL)
    if config.max_context and config.max_context > target.context_length:
        log.warning(
            f"This model was made for a context of {target.context_length} tokens, and may write badly past it."
        )
    context_length = config.max_context or target.context_length
    known_ids = vocabulary.known_ids(source.tokenizer)
    core = EngineCore(resolved, target, source, methods, config.options, context_length, known_ids)
    core.require_possible(config.options)
    return core


def open_target(resolved: Resolved) -> LanguageModel:
    """Its weights are not read yet."""
    config = resolved.config
    source = resolved.target
    if not isinstance(source, LanguageModel):
        source = language_model.open_folder(source, resolved.name, config.trust_remote_code, config.adapter_path)
    if resolved.ranks:
        sharded.shard(source, resolved.ranks)
    return source


def with_drafter(core: EngineCore, drafter: LocalDrafter | None, config: LoadConfig) -> EngineCore:
    """Return a core that shares this one's target and has another drafter, or with None, only lookup."""
    if not (rollback := core.target.capabilities.rollback):
        raise MlxspecError(f"Nothing can draft for this model: {rollback.reason}. Use --method none.")
    methods = [open_drafter(drafter, core.source, config).finish(core.target)] if drafter else []
    methods += [method for method in core.methods if method.is_lookup]
    return replace(core, methods=methods, defaults=core.defaults.updated({"method": config.method}))


@contextmanager
def passing_over(drafter: str, config: LoadConfig) -> Iterator[None]:
    """Turns the failure of a drafter that we chose into a warning. Of one that the user chose, it stays an error."""
    try:
        yield
    except MlxspecError as error:
        if not config.leaves_drafter_open or isinstance(error, OptionError):
            raise
        log.warning(f"Going on without {drafter}, which cannot be used. {error}")


def _opened_drafters(resolved: Resolved, source: LanguageModel) -> Iterator[OpenedDrafter]:
    for drafter in resolved.drafters:
        with passing_over(drafter.name, resolved.config):
            yield open_drafter(drafter, source, resolved.config)


def _methods(drafters: Iterator[OpenedDrafter], target: Model, config: LoadConfig) -> list[DrafterSpec]:
    """Returns the first drafter that runs, and the lookups."""
    lookups = [lookup() for lookup in LOOKUPS.values()]
    for drafter in drafters:
        with passing_over(f"the {drafter.method} drafter", config):
            return [drafter.finish(target), *lookups]
    return lookups


def _made_ready(source: LanguageModel, config: LoadConfig) -> Model:
    try:
        backend = backends.choose(config.backend)
        return Model(source.network, source.config, backend, owns_weights=source.folder is not None)
    except MlxspecError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        if is_gpu_timeout(error):
            raise
        raise MlxspecError(
            f"{source.name} does not run as a text model: {brief(error)}. Check config.json, or try --backend stock."
        ) from error


def _can_draft(target: Model, config: LoadConfig) -> bool:
    rollback, replay = target.capabilities.rollback, target.capabilities.replay
    if not rollback and config.method != "none":
        problem = f"Nothing can draft for this model: {rollback.reason}."
        if not config.leaves_drafter_open:
            raise OptionError("method", f"must be none, with no {{}}. {problem}", "draft_model")
        log.warning(f"{problem} Decoding plainly. --method none hides this notice.")
    elif not replay and config.method != "none":
        log.info(f"Drafting gains less on this model: {replay.reason}.")
    return bool(rollback)


def _require_settings_apply(methods: list[DrafterSpec], config: LoadConfig) -> None:
    with_weights = [method.name for method in methods if not method.is_lookup]
    if config.draft_vocab and not with_weights:
        raise OptionError("draft_vocab", "applies to a draft model or a head, and none is in use. Leave it out.")
    if config.head_bits and with_weights in ([], ["draft-model"]):
        log.warning("--head-bits applies to a draft head, and none is in use. Leave it out.")
