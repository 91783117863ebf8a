"""The flags of mlx-lm that we refuse, each with its reason and a remedy, and its default chat template."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from .._errors import MlxspecError

if TYPE_CHECKING:
    from .._engine.core import EngineCore

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
DefaultTemplate = Annotated[
    bool, Option("--use-default-chat-template", help="Give a model without a chat template a plain one.")
]


def with_default_template(core: "EngineCore") -> "EngineCore":
    return core if core.prompts.has_template else replace(core, chat_template=PLAIN_TEMPLATE)


def _refused(*spellings: str, because: str) -> Any:
    def refuse(value: Any) -> None:
        if value:
            raise MlxspecError(f"{spellings[0]} is not supported: {because}")

    return Option(*spellings, hidden=True, is_eager=True, callback=refuse)


MaxKVSize = Annotated[
    str | None,
    _refused(
        "--max-kv-size",
        because="it makes the model forget earlier tokens, which changes the text. "
        "To save memory, use --kv-bits 8 or --max-context.",
    ),
]
QuantizeActivations = Annotated[
    bool,
    _refused(
        "--quantize-activations",
        "-qa",
        because="mlxspec quantizes only weights and the KV cache. Leave it out, and the same model runs as it is.",
    ),
]
Pipeline = Annotated[
    bool,
    _refused(
        "--pipeline",
        because="mlxspec splits a model only by tensor parallelism. Run generate or serve under mlx.launch without it.",
    ),
]
