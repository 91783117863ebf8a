"""Codex. Only managed settings win over --config, and its own .env file wins over the environment."""

import json
import os
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from ..._errors import brief
from .setup import (
    PROVIDER,
    REPORT_SECONDS,
    TIMEOUT_MS,
    AgentSetup,
    NotLocalError,
    Session,
    require_in_force,
    require_unmanaged,
)

MANAGED_FOLDER = Path("/etc/codex")
KEY_VARIABLE = "MLXSPEC_API_KEY"


def configure(session: Session) -> AgentSetup:
    endpoint = session.endpoint
    provider = f"model_providers.{PROVIDER}"
    # Subagents, reviews and memories may name another model, but they keep the session's provider.
    routing = {
        "model_provider": PROVIDER,
        f"{provider}.base_url": f"{endpoint.url}/v1",
        # Its logs and traces hold prompts, commands and their output.
        "otel.exporter": "none",
        "otel.trace_exporter": "none",
    }
    settings = routing | {
        "model": endpoint.model,
        "review_model": endpoint.model,
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - endpoint.output_tokens,
        "web_search": "disabled",
        f"{provider}.name": PROVIDER,
        f"{provider}.wire_api": "responses",
        f"{provider}.env_key": KEY_VARIABLE,
        f"{provider}.stream_idle_timeout_ms": TIMEOUT_MS,
        **{f"{provider}.http_headers.{name}": value for name, value in endpoint.headers.items()},
    }
    # Codex reads each value as TOML, whose strings and integers are written as JSON's are.
    flags = [f"--config={key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    environment = {KEY_VARIABLE: endpoint.api_key} | endpoint.without_proxy
    home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    endpoint.require_no_proxy(_variables(home / ".env"), home / ".env")
    if reported := _reported_settings([session.program, *flags], environment):
        require_in_force("Codex", routing, reported)
    else:
        require_unmanaged("Codex", "codex app-server", [home, MANAGED_FOLDER])
    return AgentSetup(environment, [*flags, *session.arguments])


def _variables(path: Path) -> dict[str, str | None]:
    try:
        return dotenv_values(path)
    except (OSError, ValueError) as error:
        raise NotLocalError(f"{path} cannot be read: {brief(error)}. Repair it.") from error


def _reported_settings(command: list[str], environment: dict[str, str]) -> Any:
    """What Codex's app server makes of every layer, an organization's included. It is None if there is no answer."""
    requests = [
        {"id": "hello", "method": "initialize", "params": {"clientInfo": {"name": "mlxspec", "version": "1"}}},
        {"method": "initialized"},
        {"id": "settings", "method": "config/read", "params": {"cwd": os.getcwd()}},
    ]
    with (
        suppress(OSError, ValueError),
        subprocess.Popen(
            [*command, "app-server"],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process,
    ):
        assert process.stdin and process.stdout
        deadline = threading.Timer(REPORT_SECONDS, process.terminate)
        deadline.start()
        try:
            # It stops at the end of its input, even with requests unanswered, so that stays open.
            process.stdin.write("".join(json.dumps(request) + "\n" for request in requests).encode())
            process.stdin.flush()
            for message in map(json.loads, process.stdout):
                if message.get("id") == "settings":
                    return message.get("result", {}).get("config")
        finally:
            deadline.cancel()
            process.terminate()
    return None
