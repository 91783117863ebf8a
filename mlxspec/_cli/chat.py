"""`mlxspec chat`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._config import LoadConfig
from .._errors import MlxspecError
from . import flags, generate, mlx_lm_flags, terminal
from .generate import Colour

if TYPE_CHECKING:
    from .._engine.core import EngineCore
    from .._vision.image import Image


@flags.with_flags(flags.MODELS, flags.CONVERSATION, flags.CACHE)
def chat(
    config: LoadConfig,
    use_default_chat_template: mlx_lm_flags.DefaultTemplate = False,
    colour: Colour = False,
    max_kv_size: mlx_lm_flags.MaxKVSize = None,
    pipeline: mlx_lm_flags.Pipeline = False,
) -> None:
    """Hold a conversation that keeps its cache between turns."""
    from .._engine.opening import open_core
    from .._resolve.route import resolve

    core = open_core(resolve(config))
    core.settle_sampling()
    converse(mlx_lm_flags.with_default_template(core) if use_default_chat_template else core, colour)


def converse(core: "EngineCore", colour: bool = False, images: Sequence["Image"] = ()) -> None:
    """Chat with a loaded model until the user leaves. `images` go with the first question."""
    from .._machine import wired_memory
    from .chat_session import ChatSession

    if not core.prompts.has_template:
        raise MlxspecError("This model has no chat template. Use `mlxspec generate`, or an instruction-tuned model.")
    for image in images:
        core.sight.grid(image)
    with wired_memory():  # Wiring the weights again would delay every reply.
        ChatSession(core, colour, images).run()


def answer_once(core: "EngineCore", text: str, colour: bool = False, images: Sequence["Image"] = ()) -> None:
    """Answer one prompt: on a terminal as a chat does, and elsewhere as `generate` does."""
    from .chat_session import ChatSession

    if terminal.can_redraw() and core.prompts.has_template:
        ChatSession(core, colour, images).answer(text)
    else:
        generate.answer(core, text, images, colour)
