"""The settings of one reply, declared once. Flags, keyword arguments and request bodies all derive from them."""

import difflib
import reprlib
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, field_validator

from ._errors import MlxspecError, OptionError, brief

MAX_DRAFT_TOKENS = 64
MAX_LOGPROBS = 20
MAX_SALT = 1024  # In characters.
MAX_PREDICTION = 1_000_000  # In characters.
# A model's generation_config.json can recommend these options, under these keys.
RECOMMENDED = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
WHOLE_CONTEXT = -1

Method = Literal[
    "auto",
    "none",
    "draft-model",
    "ngram",
    "suffix",
    "mtp",
    "assistant",
    "eagle",
    "eagle3",
    "peagle",
    "medusa",
    "dflash",
    "dflash2",
    "dspark",
]
METHODS: tuple[str, ...] = get_args(Method)
Text = Annotated[str, Field(min_length=1)]
TokenId = Annotated[int, Field(strict=False, ge=0)]  # The keys of a JSON object are strings.
Bias = Annotated[float, Field(allow_inf_nan=False)]


class Options(BaseModel):
    """Each field's description is its flag's help."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")

    method: Method = Field(default="auto", description=f"How to draft: {', '.join(METHODS)}.")
    num_draft_tokens: int | None = Field(
        default=None,
        ge=0,
        le=MAX_DRAFT_TOKENS,
        description=f"Draft exactly this deep (at most {MAX_DRAFT_TOKENS}), and never back off.",
    )
    max_draft_tokens: int | None = Field(
        default=None, ge=0, le=MAX_DRAFT_TOKENS, description="The most tokens that the engine may draft in a round."
    )
    tree_nodes: int = Field(
        default=0, ge=0, le=MAX_DRAFT_TOKENS, description="Draft a tree of this many tokens instead of a chain."
    )
    prediction: str | None = Field(
        default=None,
        max_length=MAX_PREDICTION,
        description="Text that the reply is expected to resemble, such as a file before an edit. It only adds speed.",
    )
    cache_salt: str = Field(
        default="",
        max_length=MAX_SALT,
        description="Requests with different salts share no cached prompt, and no earlier reply to draft from.",
    )

    system_prompt: str | None = Field(default=None, description="System message for the chat template.")
    ignore_chat_template: bool = Field(default=False, description="Use the prompt as it is.")
    chat_template_config: dict[str, Any] | None = Field(
        default=None, description="JSON object of settings for the chat template."
    )
    max_tokens: int | None = Field(
        default=None, ge=1, description="Longest reply. By default it runs to its end or the context limit."
    )
    stop: tuple[Text, ...] = Field(
        default=(), fail_fast=True, description="End the reply before this text. Repeatable."
    )
    extra_eos_token: tuple[Text | int, ...] = Field(default=(), description="More tokens that end the reply.")
    json_schema: dict[str, Any] | type[BaseModel] | None = Field(
        default=None, description="A JSON Schema, or a pydantic class, that the answer must fit."
    )
    thinking: bool | None = Field(
        default=None, strict=False, description="Whether the model reasons before it answers."
    )
    thinking_budget: int | None = Field(
        default=None, ge=0, description="The most tokens of reasoning. After them the model is made to answer."
    )
    logprobs: int | None = Field(
        default=None,
        ge=0,
        le=MAX_LOGPROBS,
        description="Report each token's log-probability, with this many of the likeliest alternatives.",
    )

    sampling: Literal["greedy", "model"] = Field(
        default="greedy", description="With model, sampling's defaults come from generation_config.json."
    )
    temp: float = Field(default=0.0, ge=0, le=1000, description="Temperature; 0 is greedy.")
    top_p: float = Field(
        default=1.0, ge=0, le=1, description="Keep the likeliest tokens that add up to this probability."
    )
    top_k: int = Field(default=0, ge=0, description="Keep this many of the likeliest tokens; 0 keeps all.")
    min_p: float = Field(default=0.0, ge=0, le=1, description="Drop tokens less likely than this share of the best.")
    temperature_first: bool = Field(
        default=False, description="Use transformers' order and not mlx-lm's: temperature, top-k, top-p and min-p."
    )
    min_tokens_to_keep: int = Field(default=1, ge=1, description="Min-p keeps at least this many tokens.")
    xtc_probability: float = Field(
        default=0.0, ge=0, le=1, description="How often XTC removes the likeliest tokens, to vary the text."
    )
    xtc_threshold: float = Field(
        default=0.1, ge=0, le=0.5, description="XTC removes the tokens above this probability, but for the last."
    )
    seed: int | None = Field(
        default=None, ge=0, le=2**64 - 1, description="Gives one text, whatever the drafter and depth. -1 is random."
    )
    repetition_penalty: float | None = Field(
        default=None, ge=0, le=1000, description="Divides the logits of recent tokens, the prompt's included."
    )
    repetition_context_size: int = Field(
        default=20, ge=WHOLE_CONTEXT, description="How many tokens that penalty looks back on; -1 or 0 is all of them."
    )
    presence_penalty: float | None = Field(
        default=None, ge=-1000, le=1000, description="Subtracted from the logits of tokens that the reply has."
    )
    frequency_penalty: float | None = Field(
        default=None, ge=-1000, le=1000, description="The same, for each time that they occur."
    )
    logit_bias: Annotated[dict[TokenId, Bias], Field(fail_fast=True)] | None = Field(
        default=None, description="Added to the logits of these token ids."
    )

    prefill_step_size: int = Field(default=2048, ge=1, description="Prompt tokens per pass.")
    kv_bits: Literal[2, 3, 4, 5, 6, 8] | None = Field(
        default=None, description="Quantize the KV cache to this many bits."
    )
    kv_group_size: Literal[32, 64, 128] = Field(default=64, description="Group size for --kv-bits.")
    quantized_kv_start: int = Field(default=5000, ge=0, description="Position from which --kv-bits applies.")

    @field_validator("*", mode="before")
    @classmethod
    def _python_numbers(cls, value: Any) -> Any:
        """Accept NumPy's numbers as well as Python's."""
        if isinstance(value, bool) or not isinstance(value, Real):
            return value
        return int(value) if isinstance(value, Integral) else float(value)

    @field_validator("stop", "extra_eos_token", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> tuple[Any, ...]:
        return tuple(value) if isinstance(value, list | tuple | set) else (value,)

    @field_validator("max_tokens", "seed", mode="before")
    @classmethod
    def _minus_one(cls, value: Any) -> Any:
        """mlx-lm spells "no limit" as -1, and llama.cpp "no seed"."""
        return None if isinstance(value, Real) and value == -1 else value

    @field_validator("logprobs", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        """True asks for log-probabilities without alternatives, as it does over HTTP."""
        if isinstance(value, bool):
            return 0 if value else None
        return value

    @field_validator("prediction", mode="before")
    @classmethod
    def _predicted_text(cls, value: Any) -> Any:
        """OpenAI wraps the text in an object, and may split it into parts."""
        content = value.get("content", value) if isinstance(value, dict) and value.get("type") == "content" else value
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str | None):
            raise ValueError('It should be text, or {"type": "content", "content": ...} with text or text parts')
        return content and content.encode(errors="replace").decode()  # No tokenizer takes half of a surrogate pair.

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        if self.json_schema is None or isinstance(self.json_schema, dict):
            return self.json_schema
        try:
            return self.json_schema.model_json_schema()
        except PydanticUserError as error:
            raise OptionError("json_schema", f"has no JSON Schema: {brief(error, 160)}. Use plainer types.") from error

    @property
    def thinking_is_off(self) -> bool:
        """The template's own variable is the more exact, and wins."""
        is_switched_on = (self.chat_template_config or {}).get("enable_thinking") is True
        return self.thinking_budget == 0 or (self.thinking is False and not is_switched_on)

    @property
    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def with_recommended(self, recommended: dict[str, Any]) -> "Options":
        """Return a copy with a model's own values for the options that nobody has set, as transformers means them."""
        taken = {name: value for name, value in recommended.items() if name not in self.model_fields_set}
        if taken.keys() & {"temp", "top_k", "top_p", "min_p"}:
            taken["temperature_first"] = True
        if "repetition_penalty" in taken:
            taken["repetition_context_size"] = WHOLE_CONTEXT
        return Options().updated(taken | self._given)

    def updated(self, changes: dict[str, Any]) -> "Options":
        """Return a copy with checked changes. None turns off what can be off, and leaves the rest as it is."""
        spellings = {}
        if (temperature := changes.get("temperature")) is not None:
            if changes.get("temp") is not None:
                raise OptionError("temperature", "and {} are one setting. Leave out one of the two.", "temp")
            changes = changes | {"temp": temperature}
            spellings["temp"] = "temperature"
        changes = {name: value for name, value in changes.items() if name != "temperature"}
        for name in changes:
            _require_known(name)
        given = {name: value for name, value in changes.items() if value is not None or _can_be_off(name)}
        try:
            options = Options(**(self._given | given))
        except ValidationError as error:
            problem = error.errors()[0]
            _, should, wanted = problem["msg"].partition("should")
            reason = f"{should}{wanted}, not {reprlib.repr(problem['input'])}."
            name = str(problem["loc"][0])
            raise OptionError(spellings.get(name, name), reason) from None
        cap = options.max_draft_tokens
        for name in ("num_draft_tokens", "tree_nodes"):
            if cap is not None and (getattr(options, name) or 0) > cap:
                raise OptionError(name, "is more than {}. Leave out one of the two.", "max_draft_tokens")
        return options


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _can_be_off(name: str) -> bool:
    """A caller who passes on `max_tokens=None` has not asked to lift the limit. That is -1."""
    return Options.model_fields[name].default is None and name != "max_tokens"


def _require_known(name: str) -> None:
    names = [*Options.model_fields, "temperature"]
    if name not in names:
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(names)}."
        raise MlxspecError(f"Unknown option {name!r}. {hint}")
