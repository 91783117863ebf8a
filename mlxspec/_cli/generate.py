"""`mlxspec generate`."""

import dataclasses
import json
import logging
import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from .._chat.images import question
from .._config import LoadConfig
from .._decoding import decode
from .._errors import MlxspecError, log, silenced
from .._options import MAX_PREDICTION, Options
from .._vision.image import Image
from . import documents, flags, mlx_lm_flags, terminal

if TYPE_CHECKING:
    from .._chat.prompt import PromptInput
    from .._engine.cache_file import CacheFile
    from .._engine.conversation import Conversation
    from .._engine.core import EngineCore

NO = ("false", "f", "no", "off", "0")
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}
Colour = Annotated[bool, Option("--color", "--colour", help="Show accepted draft tokens in green.")]
Images = Annotated[list[Path] | None, Option("--image", help="A picture for the prompt. Repeat it for several.")]
Prediction = Annotated[str | None, Option("--prediction", help=Options.model_fields["prediction"].description)]
PredictionFile = Annotated[Path | None, Option("--prediction-file", help="A file that holds the prediction.")]


@flags.with_flags(flags.MODELS, flags.REPLY, flags.CACHE)
def generate(
    config: LoadConfig,
    prompt: Annotated[str, Option("--prompt", "-p", help="The prompt; - reads standard input.")] = "hello",
    image: Images = None,
    prefill_response: Annotated[str | None, Option(help="The start of the reply, which the model continues.")] = None,
    prompt_cache_file: Annotated[
        Path | None, Option(help="A file from mlx_lm.cache_prompt, whose text the prompt continues.")
    ] = None,
    ignore_chat_template: Annotated[bool, Option("--ignore-chat-template", help="Use the prompt as it is.")] = False,
    use_default_chat_template: mlx_lm_flags.DefaultTemplate = False,
    verbose: Annotated[str, Option(metavar="True|False", help="With False, print no figures or notes.")] = "True",
    prediction: Prediction = None,
    prediction_file: PredictionFile = None,
    colour: Colour = False,
    as_json: flags.Json = False,
    max_kv_size: mlx_lm_flags.MaxKVSize = None,
    quantize_activations: mlx_lm_flags.QuantizeActivations = False,
) -> None:
    """Answer one prompt."""
    from .._engine.cache_file import CacheFile, CacheFileConversation
    from .._engine.conversation import Conversation
    from .._engine.distributed import sharded
    from .._engine.opening import open_core
    from .._resolve.route import resolve

    quiet = verbose.lower() in NO
    if quiet:
        log.setLevel(logging.WARNING)
    ranks = sharded.group()
    if ranks and prompt_cache_file:
        raise MlxspecError("--prompt-cache-file cannot be split between ranks. Run it without mlx.launch.")
    config = config.updated(ignore_chat_template=ignore_chat_template)
    if ranks and ranks.rank() > 0:  # The first rank has the prompt and the terminal.
        with silenced():
            core = open_core(resolve(config, ranks=ranks))
        _follow(Conversation(core))
        return

    if prediction is not None and prediction_file:
        raise MlxspecError("There are both --prediction and --prediction-file. Leave out one of the two.")
    prediction = _read_prediction(prediction_file) if prediction_file else _unescaped(prediction or "")
    config = config.updated(prediction=prediction)
    text = documents.standard_input() if prompt == "-" else _unescaped(prompt)
    if prompt != "-" and documents.is_waiting():
        log.warning("Standard input is not read. Give --prompt -, or `mlxspec run MODEL QUESTION` to send both.")
    images = read_images(image)
    if images and (prompt_cache_file or ignore_chat_template):
        raise MlxspecError("--image cannot go with --prompt-cache-file or --ignore-chat-template. Leave that out.")
    request = _asking(text, images)
    if prefill_response is not None:
        if ignore_chat_template:
            raise MlxspecError("--prefill-response needs the chat template. Without it, add the text to the prompt.")
        request = [question(*images, text), {"role": "assistant", "content": prefill_response}]
        config = config.updated(chat_template_config=(config.options.chat_template_config or {}) | CONTINUED)
    file = CacheFile.read(prompt_cache_file.expanduser()) if prompt_cache_file else None
    if file:
        config = config.updated(model=_model_for(file, config.model))
    resolved = resolve(config, ranks=ranks)
    # A file does not name its tokens, so they could not be read again if our cast overflowed.
    core = open_core(dataclasses.replace(resolved, dtype=config.dtype) if file else resolved)
    if use_default_chat_template:
        core = mlx_lm_flags.with_default_template(core)
    _reply(CacheFileConversation(core, file) if file else Conversation(core), request, colour, as_json, quiet)


def _follow(conversation: "Conversation") -> None:
    try:
        chunks = conversation.stream("?")  # The first rank sends its tokens. Text makes the reply end as it does there.
    except RuntimeError:  # The first rank has refused the prompt and left, and has said why.
        raise Exit(1) from None
    deque(chunks, maxlen=0)


def _model_for(file: "CacheFile", given: str) -> str:
    """As in mlx-lm, the file names its model, and no other may be given."""
    if os.path.realpath(given) == os.path.realpath(file.model):
        return given
    if given != flags.DEFAULT_MODEL:
        raise MlxspecError(f"{file.path} was made with {file.model}, not {given}. Leave out --model.")
    log.info(f"Using {file.model}, which {file.path} was made with.")
    return file.model


def read_images(paths: list[Path] | None) -> list[Image]:
    """They are checked here, before a model is loaded for them."""
    images = [Image.from_file(path) for path in paths or []]
    for image in images:
        image.check()
    return images


def _asking(text: str, images: Sequence[Image]) -> "PromptInput":
    return [question(*images, text)] if images else text


def _unescaped(text: str) -> str:
    """Escapes are read as mlx-lm reads them."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _read_prediction(path: Path) -> str:
    """Models write plain newlines, whichever the file has."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_PREDICTION + 1)
    except OSError as error:
        raise MlxspecError(f"Cannot read --prediction-file {path}: {error.strerror}. Check its path.") from error
    if len(data) > MAX_PREDICTION:
        raise MlxspecError(f"--prediction-file {path} has more than {MAX_PREDICTION:,} bytes. Shorten it.")
    return decode(data).replace("\r\n", "\n").replace("\r", "\n")


def answer(core: "EngineCore", text: str, images: Sequence[Image], colour: bool = False, as_json: bool = False) -> None:
    """Stream a loaded model's reply to standard output, and its figures to standard error."""
    from .._engine.conversation import Conversation

    _reply(Conversation(core), _asking(text, images), colour, as_json)


def _reply(
    conversation: "Conversation", prompt: "PromptInput", colour: bool, as_json: bool, quiet: bool = False
) -> None:
    with terminal.progress_bar("Reading the prompt") as progress:
        for chunk in conversation.stream(prompt) if quiet else conversation.stream(prompt, progress):
            if not as_json:
                terminal.show(chunk, colour)
    assert chunk.result is not None
    print(json.dumps(dataclasses.asdict(chunk.result)) if as_json else "", flush=True)
    if not quiet:
        terminal.summarise(chunk.result)
