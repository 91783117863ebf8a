"""`mlxspec run` and `mlxspec pull`."""

import shlex
from functools import partial
from typing import Annotated

from typer import Argument, Option

from .._config import LoadConfig
from .._errors import MlxspecError, log
from . import chat, documents, flags, generate, questions, saved_chats
from .flags import Json, Learn, Yes

MODEL_HELP = "A short name such as qwen3.6-27b, a Hub id or a folder."
SHARED = [*flags.without(flags.MODELS, "model"), *flags.CONVERSATION, *flags.CACHE]


@flags.with_flags(flags.foremost(SHARED, "system_prompt", "thinking", "temp", "max_tokens"))
def run(
    config: LoadConfig,
    model: Annotated[str | None, Argument(help=MODEL_HELP)] = None,
    prompt: Annotated[list[str] | None, Argument(help="Answer this and exit. Piped text comes before it.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the last chat, and by default its model.")] = False,
    image: generate.Images = None,
    learn: Learn = False,
    yes: Yes = False,
    colour: generate.Colour = False,
    as_json: Json = False,
) -> None:
    """Choose a quantization and a drafter for this machine, fetch what is missing, and chat."""
    if as_json and (resume or not prompt):
        raise MlxspecError("--json needs a prompt, and no --resume. Give one after the model's name.")
    resumed = saved_chats.last() if resume else None
    if model is None and resumed is None:
        raise MlxspecError("Name a model, as in `mlxspec run qwen3.5-4b`. `mlxspec plan` says which suit this machine.")
    config = config.updated(model=resumed.model if resumed and model is None else model)
    text = _question(prompt) if prompt else None
    images = generate.read_images(image)
    from .._resolve.route import resolve

    resolved = resolve(config, partial(questions.agrees_to, yes=yes))
    if text is None or resumed:
        chat.converse(resolved, colour, images, resumed, text, learn=learn)
    elif as_json:
        generate.answer(chat.opened(resolved, learn), text, images, as_json=True)
    else:
        chat.answer_once(chat.opened(resolved, learn), text, colour, images)


def _question(words: list[str]) -> str:
    if words == ["-"]:
        return documents.standard_input()
    return "\n\n".join(filter(None, [documents.piped(), " ".join(words)]))


@flags.with_flags(flags.only(flags.MODELS, "draft_model", "method", "backend", "trust_remote_code"))
def pull(config: LoadConfig, model: Annotated[str, Argument(help=MODEL_HELP)], yes: Yes = False) -> None:
    """Fetch what `run` would, or an embedding model, so that it then needs no network."""
    from .._resolve.embedding_model import means_embedder, resolve_embedder
    from .._resolve.route import resolve

    ask = partial(questions.agrees_to, yes=yes)
    if means_embedder(model):
        resolve_embedder(model, ask)
        log.info(f"It is on disk. To serve it: {shlex.join(['mlxspec', 'serve', '--embedding-model', model])}")
    else:
        resolve(config.updated(model=model), ask)
        log.info(f"It is on disk. To chat: {shlex.join(['mlxspec', 'run', model])}")
