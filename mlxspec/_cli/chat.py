"""`mlxspec chat`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._config import LoadConfig
from .._errors import MlxspecError
from . import flags, generate, mlx_lm_flags, terminal
from .generate import Colour

if TYPE_CHECKING:
    from .._engine.core import EngineCore
    from .._engine.resolved import Resolved
    from .._vision.image import Image
    from .saved_chats import Chat


@flags.with_flags(flags.MODELS, flags.CONVERSATION, flags.CACHE)
def chat(
    config: LoadConfig,
    use_default_chat_template: mlx_lm_flags.DefaultTemplate = False,
    colour: Colour = False,
    max_kv_size: mlx_lm_flags.MaxKVSize = None,
    pipeline: mlx_lm_flags.Pipeline = False,
) -> None:
    """Hold a conversation that keeps its cache between turns."""
    from .._resolve.route import resolve

    converse(resolve(config), colour, plain_if_none=use_default_chat_template)


def opened(resolved: "Resolved", learn: bool = False) -> "EngineCore":
    from .._engine.opening import open_core

    core = open_core(resolved)
    core.settle_sampling()
    if learn:
        from .._tools.learn.learner import start_learning

        start_learning(core)
    return core


def converse(
    resolved: "Resolved",
    colour: bool = False,
    images: Sequence["Image"] = (),
    resumed: "Chat | None" = None,
    question: str | None = None,
    plain_if_none: bool = False,
    learn: bool = False,
) -> None:
    """Chat until the user leaves, or only answer `question`. `images` go with the first question."""
    from .._machine import wired_memory
    from .chat_session import ChatSession

    def open_for_chat(resolved: "Resolved") -> "EngineCore":
        core = mlx_lm_flags.with_default_template(opened(resolved)) if plain_if_none else opened(resolved, learn)
        if not core.prompts.has_template:
            raise MlxspecError("This model has no chat template. Use `mlxspec generate`, or an instruction-tuned one.")
        return core

    # Only the session holds the model, so that it can free that for another.
    session = ChatSession(open_for_chat(resolved), colour, images, open_for_chat, learns=learn)
    if resumed:
        session.go_on_with(resumed.model_copy(update={"settings": resumed.settings | session.chat.settings}))
    with wired_memory():  # Wiring the weights again would delay every reply.
        if question is None:
            session.run()
        else:
            session.answer(question)


def answer_once(core: "EngineCore", text: str, colour: bool = False, images: Sequence["Image"] = ()) -> None:
    """Answer one prompt: on a terminal as a chat does, and elsewhere as `generate` does."""
    from .chat_session import ChatSession

    if terminal.can_redraw() and core.prompts.has_template:
        ChatSession(core, colour, images, is_kept=False).answer(text)
    else:
        generate.answer(core, text, images, colour)
