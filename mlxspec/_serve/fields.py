"""The fields at the top of a request that every route treats alike: options, hints, and what must be refused."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from .._errors import OptionError
from .._options import Options
from .chat_request import ChatRequest, Json, Refusal

# This header sets the option `sampling`. Agents can be told to send a header, but not a field.
SAMPLING_HEADER = "X-Mlxspec-Sampling"

# Each JSON field, with the option that it sets. `Options` alone declares types and ranges. Of two spellings in one
# request, the later one here wins.
OPTIONS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "min_tokens_to_keep": "min_tokens_to_keep",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "seed": "seed",
    "repeat_penalty": "repetition_penalty",
    "repetition_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_context_size",
    "repetition_context_size": "repetition_context_size",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "n_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "stop": "stop",
    "stop_sequences": "stop",
    "logit_bias": "logit_bias",
    "prediction": "prediction",
    "cache_salt": "cache_salt",
    "guided_json": "json_schema",
    "json_schema": "json_schema",
    "reasoning_budget": "thinking_budget",
    "thinking_budget_tokens": "thinking_budget",
    "thinking_token_budget": "thinking_budget",
    "thinking_budget": "thinking_budget",
}

# These are known not to change the answer, so they need no notice.
HINTS = {
    "cache_control",
    "cache_prompt",
    "client_metadata",
    "context_management",
    "diagnostics",
    "inference_geo",
    "keep_alive",
    "max_tool_calls",
    "metadata",
    "num_draft_tokens",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "speed",
    "store",
    "stream_options",
    "usage",
    "user",
}

LEAVE_OUT = "Leave it out."
SEND_HISTORY = "Nothing is stored here, so send the whole conversation."
USE_SCHEMA = "Give a JSON schema as the format of the response."
WHOLE_REPLY = "This penalty counts the whole reply, so leave it out."
USE_FLAG = "Give it as a flag of `mlxspec serve`."
# These would change the answer, and the server cannot honour them. Each has the values at which it does nothing,
# and a remedy. Null always does nothing.
REFUSED: dict[str, tuple[list[Any], str]] = {
    "n": ([1], "Send several requests at once: they are batched."),
    "best_of": ([1], LEAVE_OUT),
    "echo": ([False], LEAVE_OUT),
    "suffix": ([""], "Write the model's own fill-in-the-middle prompt."),
    "modalities": ([["text"]], LEAVE_OUT),
    "audio": ([], LEAVE_OUT),
    "functions": ([[]], "Send them as tools."),
    "function_call": (["auto", "none"], "Use tool_choice."),
    "previous_response_id": ([""], SEND_HISTORY),
    "conversation": ([], SEND_HISTORY),
    "prompt": ([], "Only /v1/completions takes it."),
    "background": ([False], LEAVE_OUT),
    "adapters": ([], USE_FLAG),
    "draft_model": (["default_model"], USE_FLAG),
    "chat_template": ([""], USE_FLAG),
    "role_mapping": ([], LEAVE_OUT),
    "presence_context_size": ([0], WHOLE_REPLY),
    "frequency_context_size": ([0], WHOLE_REPLY),
    "typical_p": ([1], LEAVE_OUT),
    "mirostat": ([0], LEAVE_OUT),
    "dry_multiplier": ([0], LEAVE_OUT),
    "top_n_sigma": ([-1, 0], LEAVE_OUT),
    "top_a": ([0], LEAVE_OUT),
    "include_stop_str_in_output": ([False], LEAVE_OUT),
    "use_beam_search": ([False], LEAVE_OUT),
    "min_tokens": ([0], LEAVE_OUT),
    "ignore_eos": ([False], "Forbid the end tokens with logit_bias."),
    "stop_token_ids": ([[]], "Use stop."),
    "bad_words": ([[]], "Use logit_bias."),
    "allowed_token_ids": ([[]], "Use logit_bias."),
    "grammar": ([""], USE_SCHEMA),
    "guided_choice": ([], USE_SCHEMA),
    "guided_grammar": ([], USE_SCHEMA),
    "guided_regex": ([], USE_SCHEMA),
    "structured_outputs": ([], USE_SCHEMA),
}


def apply_fields(request: ChatRequest, fields: Json) -> None:
    """`fields` are those that the route does not declare itself. Clients add new ones with every release."""
    given = {field: value for field, value in fields.items() if value is not None}
    for field, value in given.items():
        if field in REFUSED:
            harmless, remedy = REFUSED[field]
            if value not in harmless:
                raise Refusal(400, f"This server cannot honour the parameter {field!r}. {remedy}", field)
        elif field not in OPTIONS and field not in HINTS:
            request.notices.append(f"The field {field[:80]!r} is not known here, and is ignored.")
    for field, name in OPTIONS.items():
        if field in given:
            set_option(request, field, name, given[field])
    if request.options.get("top_p") == 0:
        request.options["top_k"] = 1
    if given.get("repeat_last_n") == 0:  # For llama.cpp and Ollama that is no token, and for mlx-lm all of them.
        request.options["repetition_penalty"] = 1.0


def set_option(request: ChatRequest, field: str, name: str, value: Any) -> None:
    """Checks `value` as the option `name`. An error names `field`, which is what the client typed."""
    value = _as_other_servers_mean_it(name, value)
    if value is None:
        return
    # Clients send 5.0 or "5" for 5. If even that fails, the strict check below gives the reason.
    with suppress(ValidationError):
        value = getattr(Options.model_validate({name: value}, strict=False), name)
    try:
        Options().updated({name: value})
    except OptionError as error:
        raise Refusal(400, f"{field} {error.reason}", field) from error
    request.options[name] = value
    request.option_fields[name] = field


def _as_other_servers_mean_it(name: str, value: Any) -> Any:
    """None leaves the option to the server."""
    match name, value:
        case "top_k", -1:
            return 0
        case "seed", int() if value != -1:
            return value % 2**64
        case "repetition_penalty", 0:
            return 1.0
        case ("max_tokens" | "thinking_budget" | "seed", -1) | ("stop" | "logit_bias", "" | []):
            return None
        case "logit_bias", list():
            with suppress(TypeError, ValueError):
                return dict(value)
    return value
