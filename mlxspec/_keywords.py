"""The keywords of Python's calls, typed so that an editor can complete and check them.

They are the fields of `Options`, which describes and validates them, and the few that only Python has.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from pydantic import BaseModel

from ._options import Method

F = TypeVar("F", bound=Callable[..., Any])


class ReplyKeywords(TypedDict, total=False):
    """`load` takes these too, as the engine's defaults."""

    num_draft_tokens: int | None
    max_draft_tokens: int | None
    tree_nodes: int | None
    prediction: str | None
    cache_salt: str | None

    system_prompt: str | None
    ignore_chat_template: bool | None
    chat_template_config: dict[str, Any] | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    extra_eos_token: str | int | Sequence[str | int] | None
    json_schema: dict[str, Any] | type[BaseModel] | None
    thinking: bool | None
    thinking_budget: int | None
    logprobs: int | bool | None

    sampling: Literal["greedy", "model"] | None
    temperature: float | None
    temp: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    temperature_first: bool | None
    min_tokens_to_keep: int | None
    xtc_probability: float | None
    xtc_threshold: float | None
    seed: int | None
    repetition_penalty: float | None
    repetition_context_size: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None

    prefill_step_size: int | None
    kv_bits: Literal[2, 3, 4, 5, 6, 8] | None
    kv_group_size: Literal[32, 64, 128] | None
    quantized_kv_start: int | None


class CallKeywords(ReplyKeywords, total=False):
    method: Method | None
    images: Sequence[Any] | None  # Each is a path, a file's bytes or a Pillow image.
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


def listing_keywords(method: F) -> F:
    """Spell out `**options` in a method's signature, for `help` and for notebooks, which read no annotations."""
    signature = inspect.signature(method)
    *own, rest = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in CallKeywords.__annotations__.items()
    ]
    method.__signature__ = signature.replace(parameters=[*own, *keywords, rest])  # type: ignore[attr-defined]
    return method
