"""How each coding agent is pointed at a server, through its environment and arguments alone."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._errors import MlxspecError
from ..._serve.fields import SAMPLING_HEADER

# A long prompt can take many minutes to prefill, and an agent that gives up only sends it again.
TIMEOUT_SECONDS = 3600
TIMEOUT_MS = 1000 * TIMEOUT_SECONDS
MAX_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True)
class Endpoint:
    """A running server, as an agent needs to know it."""

    url: str
    api_key: str
    model: str
    context: int
    sampling: str  # This is a value of --sampling. A header carries it, since the server may have been running.

    @property
    def output_tokens(self) -> int:
        """Agents set this much of the context aside for a reply, so it must leave room for the history."""
        return min(MAX_OUTPUT_TOKENS, self.context // 4)


@dataclass(frozen=True)
class AgentSetup:
    environment: dict[str, str]
    arguments: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Agent:
    title: str
    install: str
    # The folder is private and temporary. It is for settings that an agent reads only from a file.
    configure: Callable[[Endpoint, Path], AgentSetup]


def _write_json(path: Path, value: Any) -> str:
    path.write_text(json.dumps(value), encoding="utf-8")
    return str(path)


def _claude(endpoint: Endpoint, folder: Path) -> AgentSetup:
    environment = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_CUSTOM_HEADERS": f"{SAMPLING_HEADER}: {endpoint.sampling}",
        "ANTHROPIC_MODEL": endpoint.model,
        "CLAUDE_CODE_SUBAGENT_MODEL": endpoint.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.output_tokens),
        "API_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"):
        environment[f"ANTHROPIC_DEFAULT_{tier}_MODEL"] = endpoint.model
    for cloud in ("BEDROCK", "VERTEX", "FOUNDRY"):
        environment[f"CLAUDE_CODE_USE_{cloud}"] = "0"
    # The `env` table of the user's settings.json wins over the environment, and --settings wins over both.
    return AgentSetup(environment, ["--settings", _write_json(folder / "settings.json", {"env": environment})])


def _codex(endpoint: Endpoint, folder: Path) -> AgentSetup:
    settings = {
        "model": endpoint.model,
        "model_provider": "mlxspec",
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - endpoint.output_tokens,
        "web_search": "disabled",
        "model_providers.mlxspec.name": "mlxspec",
        "model_providers.mlxspec.base_url": f"{endpoint.url}/v1",
        "model_providers.mlxspec.wire_api": "responses",
        "model_providers.mlxspec.env_key": "MLXSPEC_API_KEY",
        "model_providers.mlxspec.stream_idle_timeout_ms": TIMEOUT_MS,
        f"model_providers.mlxspec.http_headers.{SAMPLING_HEADER}": endpoint.sampling,
    }
    # Codex reads each value as TOML, whose strings and integers are written as JSON's are.
    arguments = [f"--config={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return AgentSetup({"MLXSPEC_API_KEY": endpoint.api_key}, arguments)


def _opencode(endpoint: Endpoint, folder: Path) -> AgentSetup:
    options = {
        "baseURL": f"{endpoint.url}/v1",
        "apiKey": endpoint.api_key,
        "headers": {SAMPLING_HEADER: endpoint.sampling},
        "timeout": TIMEOUT_MS,
        "chunkTimeout": TIMEOUT_MS,
    }
    model = {
        "name": endpoint.model,
        "tool_call": True,
        "temperature": False,
        "limit": {"context": endpoint.context, "output": endpoint.output_tokens},
    }
    provider = {"npm": "@ai-sdk/openai-compatible", "name": "mlxspec", "options": options}
    config = _inline_opencode_config()
    config["provider"] = config.get("provider", {}) | {"mlxspec": provider | {"models": {endpoint.model: model}}}
    config["model"] = config["small_model"] = f"mlxspec/{endpoint.model}"
    return AgentSetup({"OPENCODE_CONFIG_CONTENT": json.dumps(config)})


def _inline_opencode_config() -> dict[str, Any]:
    """The settings that the user already passes in the variable that we need too."""
    try:
        return dict(json.loads(os.environ.get("OPENCODE_CONFIG_CONTENT") or "{}"))
    except (ValueError, TypeError) as error:
        raise MlxspecError("OPENCODE_CONFIG_CONTENT is not a JSON object. Correct it, or unset it.") from error


def _aider(endpoint: Endpoint, folder: Path) -> AgentSetup:
    name = f"openai/{endpoint.model}"
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": endpoint.context,
        "max_output_tokens": endpoint.output_tokens,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
    }
    # Aider asks for temperature 0 unless told otherwise. This entry leaves its other choices for the model alone.
    headers = {SAMPLING_HEADER: endpoint.sampling}
    parameters = {"temperature": None, "api_key": endpoint.api_key, "extra_headers": headers}
    settings = [{"name": "aider/extra_params", "extra_params": parameters}]
    arguments = [
        f"--model={name}",
        f"--weak-model={name}",
        f"--editor-model={name}",
        f"--openai-api-base={endpoint.url}/v1",
        f"--timeout={TIMEOUT_SECONDS}",
        f"--model-metadata-file={_write_json(folder / 'metadata.json', {name: metadata})}",
        f"--model-settings-file={_write_json(folder / 'settings.yml', settings)}",
    ]
    # LiteLLM would otherwise fetch a price list that does not have this model.
    return AgentSetup({"OPENAI_API_KEY": endpoint.api_key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}, arguments)


AGENTS = {
    "claude": Agent("Claude Code", "npm install -g @anthropic-ai/claude-code", _claude),
    "codex": Agent("Codex", "npm install -g @openai/codex", _codex),
    "opencode": Agent("opencode", "npm install -g opencode-ai", _opencode),
    "aider": Agent("aider", "uv tool install --python 3.12 aider-chat", _aider),
}
