"""`mlxspec serve`."""

import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import Option

from .._config import LoadConfig
from .._decoding import decode
from .._errors import MlxspecError, as_flag, log
from . import flags, mlx_lm_flags
from .flags import Learn

if TYPE_CHECKING:
    from .._embedding.embedder import Embedder
    from .._engine.core import EngineCore
    from .._engine.resolved import Resolved

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def _size(flag: str, text: str | None) -> int | None:
    try:
        return TypeAdapter(ByteSize | None).validate_python(text)
    except ValidationError as error:
        raise MlxspecError(f"{flag} must be a size such as 500MB or 8GB, not {text!r}.") from error


def _template(given: str) -> str:
    """The text of --chat-template, which may name a file."""
    text = decode(Path(given).read_bytes()) if os.path.isfile(given) else given
    if "messages" not in text or "{" not in text:
        raise MlxspecError("--chat-template is neither a Jinja template that uses `messages` nor the path of one.")
    return text


def _mention_sampling(core: "EngineCore") -> None:
    """Most agents send no temperature, so the model's own values decide their replies."""
    if core.defaults.sampling == "greedy":
        return
    typed = core.defaults.model_fields_set
    settings = [f"{as_flag(name)} {value}" for name, value in core.recommended_sampling.items() if name not in typed]
    if settings:
        log.info(f"Unless a request says otherwise, sampling is the model's own: {' '.join(settings)}.")


def _open(resolved: "Resolved", chat_template: str, plain_if_none: bool, learn: bool) -> "EngineCore":
    from .._engine.opening import open_core

    core = open_core(resolved)
    if chat_template:
        core = replace(core, chat_template=chat_template)
    elif plain_if_none:
        core = mlx_lm_flags.with_default_template(core)
    core.settle_sampling()
    _mention_sampling(core)
    if not core.target.capabilities.batching:
        log.info(f"Requests take turns, so many are no faster than one: {core.target.capabilities.batching.reason}.")
    if not core.prompts.template.family.is_native:
        log.info("This model has no form of tool call that mlxspec knows, so the system prompt teaches it one.")
    if learn:
        from .._tools.learn.learner import start_learning

        start_learning(core)
    return core


def _embedder(name: str, config: LoadConfig) -> "Embedder":
    from .._backends import choose, require_known
    from .._embedding.embedder import Embedder
    from .._resolve.embedding_model import resolve_embedder

    require_known(config.backend)
    return Embedder(resolve_embedder(name), choose(config.backend))


def _unnamed_model() -> str:
    """mlx-lm's default is taken if it is on disk, or nothing else is. Ranks must agree, whatever their disks hold."""
    from .._engine.distributed import sharded
    from .._resolve import listing

    on_disk = None if sharded.group() else listing.likeliest_model(preferred=flags.DEFAULT_MODEL)
    model = on_disk or flags.DEFAULT_MODEL
    log.info(f"No model was named, so {model} is served. `mlxspec serve MODEL` serves another.")
    return model


def _each_models_config(config: LoadConfig, models: list[str], drafters: list[str]) -> list[LoadConfig]:
    """Drafters go with the models in order. An adapter is the first model's."""
    if len(models) == 1:
        drafters = drafters[-1:]  # As with any flag, the last one counts.
    if len(drafters) > len(models):
        raise MlxspecError("There are more --draft-model flags than --model flags. Give one for each model, or auto.")
    each: list[LoadConfig] = []
    for model, drafter in zip_longest(models, drafters):
        own = config.updated(model=model, draft_model=None if drafter == "auto" else drafter)
        each.append(own.updated(adapter_path=None) if each else own)
    return each


@flags.with_flags(
    flags.without(flags.MODELS, "model", "draft_model"),
    flags.without(flags.CONVERSATION, "system_prompt", "stop", "seed"),
    flags.CACHE,
)
def serve(
    config: LoadConfig,
    model: Annotated[
        list[str] | None,
        Option(help="Short name, Hub id or folder; by default, one on disk. Repeat it to serve several, on demand."),
    ] = None,
    draft_model: Annotated[
        list[str] | None, Option("--draft-model", "-md", help="A drafter for each --model, in order, or auto.")
    ] = None,
    embedding_model: Annotated[
        str | None, Option(help="Also answer /v1/embeddings, with a model such as all-minilm-l6-v2.")
    ] = None,
    learn: Learn = False,
    host: Annotated[str, Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="Port to listen on; 0 picks a free one.")] = 8080,
    api_key: Annotated[str | None, Option(help="Require this key, but for /health and the page's own files.")] = None,
    allowed_origins: Annotated[str, Option(help="Origins of web pages that may call it, with commas.")] = "",
    decode_concurrency: Annotated[int, Option(min=1, max=256, help="Requests served at once.")] = 32,
    prompt_concurrency: Annotated[int, Option(min=1, help="Of those, how many may be in prefill.")] = 8,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait for a place.")] = 64,
    prompt_cache_size: Annotated[int, Option(min=0, help="Conversations that the prompt cache keeps.")] = 10,
    prompt_cache_bytes: Annotated[
        str | None, Option(help="Memory for them, such as 8GB. By default, half of what the weights leave.")
    ] = None,
    prompt_cache_dir: Annotated[
        Path | None, Option(help="Keep the prompt cache in this folder too, so that it survives a restart.")
    ] = None,
    prompt_cache_disk_bytes: Annotated[
        str | None, Option(help="The most that all models may keep in that folder. By default, 10GB.")
    ] = None,
    memory_limit: Annotated[
        str | None, Option(help="The most memory to use, such as 48GB. By default, what the machine can keep resident.")
    ] = None,
    idle_unload: Annotated[
        float | None, Option(min=0, help="Unload a model that has not been used for this many seconds.")
    ] = None,
    chat_template: Annotated[str, Option(help="A Jinja template, or its file, to use in place of the model's.")] = "",
    use_default_chat_template: mlx_lm_flags.DefaultTemplate = False,
    log_level: Annotated[str, Option(help=f"One of {', '.join(LEVELS)}.")] = "INFO",
    pipeline: mlx_lm_flags.Pipeline = False,
) -> None:
    """Serve the OpenAI and Anthropic protocols. The reply and sampling flags are defaults for requests."""
    if log_level.upper() not in LEVELS:
        raise MlxspecError(f"--log-level must be one of {', '.join(LEVELS)}, not {log_level!r}.")
    if api_key == "":
        raise MlxspecError("--api-key is empty. Give a key, or leave the flag out.")
    cache_bytes = _size("--prompt-cache-bytes", prompt_cache_bytes)
    disk_bytes = _size("--prompt-cache-disk-bytes", prompt_cache_disk_bytes)
    memory = _size("--memory-limit", memory_limit)
    if disk_bytes is not None and prompt_cache_dir is None:
        raise MlxspecError("--prompt-cache-disk-bytes needs a folder. Give one as --prompt-cache-dir.")
    chat_template = _template(chat_template) if chat_template else ""
    model = list(dict.fromkeys(model or [_unnamed_model()]))
    each = _each_models_config(config, model, draft_model or [])
    log.setLevel(log_level.upper())
    from .._engine.batching import CacheSettings
    from .._engine.distributed import sharded
    from .._engine.prompt_cache.folder import DEFAULT_BYTES, CacheFolder
    from .._resolve.route import resolve
    from .._serve import server
    from .._serve.guard import Guard
    from .._serve.models import ServedModel
    from .._serve.worker import ServerLimits

    ranks = sharded.group()
    if ranks and (len(each) > 1 or idle_unload is not None):
        raise MlxspecError("Under mlx.launch, one model stays loaded. Give one --model, and no --idle-unload.")
    if ranks and embedding_model is not None:
        raise MlxspecError("Under mlx.launch there is no --embedding-model. Give it to a server on one machine.")
    folder = None
    if prompt_cache_dir is not None and disk_bytes != 0:
        folder = CacheFolder(prompt_cache_dir.expanduser(), disk_bytes or DEFAULT_BYTES)
        folder.create()
    cache = CacheSettings(prompt_cache_size, cache_bytes, folder)
    limits = ServerLimits(decode_concurrency, prompt_concurrency, max_queue, cache, memory, idle_unload)

    def served(config: LoadConfig) -> ServedModel:
        resolved = resolve(config, ranks=ranks)
        template = chat_template if config is each[0] else ""
        load = partial(_open, resolved, template, use_default_chat_template, learn)
        return ServedModel.on_disk(config.model, load, resolved.folder, resolved.can_see)

    if ranks and ranks.rank() > 0:
        log.setLevel("ERROR")
        server.follow(served(each[0]), limits)
        return
    with closing(server.bind(host, port)) as bound:
        # Every model is fetched and checked now, so that no request waits for a download or finds a typo.
        embedder = None if embedding_model is None else _embedder(embedding_model, config)
        models = [served(own) for own in each]
        origins = tuple(origin.strip().rstrip("/") for origin in allowed_origins.split(",") if origin.strip())
        server.serve(models, bound, Guard(bound.getsockname()[0], api_key, origins), limits, embedder)
