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
    # These are OpenAI's and Anthropic's.
    *("access_programs", "background_options", "billing_policy", "cache_control", "client_metadata"),
    *("context_management", "diagnostics", "fallback_credit_token", "fallbacks", "image", "inference_geo"),
    *("max_tool_calls", "metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("safety_identifier", "server_timeout_minutes", "service_tier", "speed", "storage_routing", "store"),
    *("stream_options", "user"),
    # These are other servers'. The last few only tune samplers that are refused unless they are off.
    *("cache_prompt", "id_slot", "keep_alive", "num_draft_tokens", "priority", "request_id", "usage"),
    *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers", "dynatemp_exponent"),
    *("mirostat_eta", "mirostat_tau"),
}

LEAVE_OUT = "Leave it out."
SEND_HISTORY = "Nothing is stored here, so send the whole conversation."
USE_SCHEMA = "Give a JSON schema as the format of the response."
USE_TOOLS = "This server runs no tools. Declare them in tools, and run them yourself."
USE_PROMPT = "Ask for it in the prompt."
OTHER_ROUTE = "It belongs to another route, so use this route's own field."
WHOLE_REPLY = "This penalty counts the whole reply, so leave it out."
USE_FLAG = "Give it as a flag of `mlxspec serve`."
# These would change the answer, and the server cannot honour them. Each has the values at which it does nothing,
# and a remedy. Null always does nothing.
REFUSED: dict[str, tuple[list[Any], str]] = {
    "n": ([1], "Send several requests at once: they are batched."),
    "best_of": ([1], LEAVE_OUT),
    "echo": ([False], LEAVE_OUT),
    "suffix": ([""], "Only /v1/completions takes it."),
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
    **dict.fromkeys(("structural_tag", "regex", "ebnf", "format"), ([""], USE_SCHEMA)),
    # These are services of OpenAI's and Anthropic's own.
    "thread": ([], SEND_HISTORY),
    "resumption": ([{"type": "disabled"}], SEND_HISTORY),
    "compaction": ([], USE_PROMPT),
    "verbosity": (["medium"], USE_PROMPT),
    "reasoning.mode": (["standard"], LEAVE_OUT),
    "reasoning.experimental": ([{}], LEAVE_OUT),
    "output_config.task_budget": ([], "Use max_tokens."),
    "moderation": ([], LEAVE_OUT),
    "multi_agent": ([{"enabled": False}], LEAVE_OUT),
    **dict.fromkeys(("mcp_servers", "container", "web_search_options", "plugins"), ([[]], USE_TOOLS)),
    # These are more of llama.cpp's, vLLM's, transformers' and Ollama's.
    **dict.fromkeys(("dynatemp_range", "n_indent", "min_new_tokens", "no_repeat_ngram_size"), ([0], LEAVE_OUT)),
    **dict.fromkeys(("typ_p", "tfs_z", "length_penalty", "num_beams", "n_cmpl"), ([1], LEAVE_OUT)),
    **dict.fromkeys(("t_max_predict_ms", "adaptive_target"), ([-1, 0], LEAVE_OUT)),
    **dict.fromkeys(("skip_special_tokens", "include_reasoning"), ([True], LEAVE_OUT)),
    **dict.fromkeys(("samplers", "logits_processors", "vllm_xargs", "repetition_detection"), ([[], {}], LEAVE_OUT)),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds", "prompt_logprobs"), ([], LEAVE_OUT)),
    **dict.fromkeys(("documents", "images", "image_data"), ([[]], "Put them in a message.")),
    **dict.fromkeys(("lora", "lora_path"), ([[]], USE_FLAG)),
    "min_keep": ([0, 1], "Use min_tokens_to_keep."),
    "n_probs": ([0], "Use logprobs."),
    "do_sample": ([], "Use temperature."),
    "reasoning_format": (["auto", "deepseek"], LEAVE_OUT),
    "reasoning_budget_message": ([""], LEAVE_OUT),
    "options": ([{}], "Give each option as a field of the request."),
    # A route that has one of these declares it, and then it never comes here.
    **dict.fromkeys(("messages", "input", "system", "instructions", "tools"), (["", []], OTHER_ROUTE)),
    **dict.fromkeys(("response_format", "output_format"), ([{"type": "text"}], OTHER_ROUTE)),
    **dict.fromkeys(("text", "output_config"), ([{}], OTHER_ROUTE)),
    "tool_choice": (["auto", "none"], OTHER_ROUTE),
    "continue_final_message": ([False], OTHER_ROUTE),
}


def apply_fields(request: ChatRequest, fields: Json) -> None:
    """`fields` are those that the route does not declare itself. Clients add new ones with every release."""
    given = {field: value for field, value in fields.items() if value is not None}
    for field, value in given.items():
        if field in REFUSED:
            refuse_if_set(field, value)
        elif field not in OPTIONS and field not in HINTS:
            request.notices.append(unknown_field(field))
    for field, name in OPTIONS.items():
        if field in given:
            set_option(request, field, name, given[field])
    if request.options.get("top_p") == 0:
        request.options["top_k"] = 1
    if given.get("repeat_last_n") == 0:  # For llama.cpp and Ollama that is no token, and for mlx-lm all of them.
        request.options["repetition_penalty"] = 1.0


def unknown_field(field: str) -> str:
    return f"The field {field[:80]!r} is not known here, and is ignored."


def refuse_if_set(field: str, value: Any) -> None:
    harmless, remedy = REFUSED[field]
    if value is not None and value not in harmless:
        raise Refusal(400, f"This server cannot honour the parameter {field!r}. {remedy}", field)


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
