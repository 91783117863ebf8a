"""opencode. Only an organization's settings win over those in OPENCODE_CONFIG_CONTENT."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..._errors import MlxspecError
from .setup import (
    PROVIDER,
    REPORT_SECONDS,
    TIMEOUT_MS,
    AgentSetup,
    Endpoint,
    Session,
    require_in_force,
    require_unmanaged,
)

VARIABLE = "OPENCODE_CONFIG_CONTENT"
BUILT_IN_AGENTS = ("build", "plan", "general", "explore", "title", "summary", "compaction")
MANAGED_FOLDERS = (Path("/Library/Application Support/opencode"), Path("/etc/opencode"))


def configure(session: Session) -> AgentSetup:
    endpoint = session.endpoint
    model = f"{PROVIDER}/{endpoint.model}"
    routing = {
        # Whatever still names another provider's model, a plugin or an old session for instance, then fails.
        "enabled_providers": [PROVIDER],
        f"provider.{PROVIDER}.options.baseURL": f"{endpoint.url}/v1",
        "share": "disabled",
        "experimental.openTelemetry": False,
    }
    config = _inline_config()
    _table(config, "provider")[PROVIDER] = _provider(endpoint)
    for key, value in routing.items():
        *tables, name = key.split(".")
        _table(config, *tables)[name] = value
    config["model"] = config["small_model"] = model
    for name in BUILT_IN_AGENTS:
        _table(config, "agent", name)["model"] = model
    if reported := _reported_settings(session, config):
        require_in_force("opencode", routing, reported)
        _redirect_roles(config, reported, model)
    else:
        data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "opencode"
        require_unmanaged("opencode", "opencode debug config", [data, *MANAGED_FOLDERS])
    return AgentSetup(_environment(endpoint, config), session.arguments)


def _provider(endpoint: Endpoint) -> dict[str, Any]:
    model = {
        "name": endpoint.model,
        "tool_call": True,
        "temperature": False,
        "attachment": endpoint.can_see,
        "modalities": {"input": ["text", "image"] if endpoint.can_see else ["text"], "output": ["text"]},
        "limit": {"context": endpoint.context, "output": endpoint.output_tokens},
    }
    options = {
        "apiKey": endpoint.api_key,
        "headers": endpoint.headers,
        "timeout": TIMEOUT_MS,
        "chunkTimeout": TIMEOUT_MS,
    }
    return {"npm": "@ai-sdk/openai-compatible", "name": PROVIDER, "options": options, "models": {endpoint.model: model}}


def _redirect_roles(config: dict[str, Any], reported: dict[str, Any], model: str) -> None:
    """Gives our model to each of the user's agents, modes and commands that names one."""
    for kind in ("agent", "mode", "command"):
        for name, role in reported.get(kind, {}).items():
            if "model" in role:
                # opencode checks each source alone, and takes no command without its template.
                required = {"template": role["template"]} if kind == "command" else {}
                _table(config, kind, name).update(required, model=model)


def _environment(endpoint: Endpoint, config: dict[str, Any]) -> dict[str, str]:
    return {VARIABLE: json.dumps(config)} | endpoint.without_proxy


def _inline_config() -> dict[str, Any]:
    """The settings that the user already passes in the variable that we need too."""
    try:
        return dict(json.loads(os.environ.get(VARIABLE) or "{}"))
    except (ValueError, TypeError) as error:
        raise MlxspecError(f"{VARIABLE} is not a JSON object. Correct it, or unset it.") from error


def _table(config: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        config = config.setdefault(key, {})
        if not isinstance(config, dict):
            raise MlxspecError(f"In {VARIABLE}, {key!r} is not a JSON object. Correct it, or unset the variable.")
    return config


def _reported_settings(session: Session, config: dict[str, Any]) -> Any:
    """What opencode makes of all its sources. It is None if there is no answer."""
    report = session.folder / "report.json"  # opencode may exit before a pipe has taken all of a long report.
    with suppress(OSError, ValueError, subprocess.SubprocessError), report.open("wb") as output:
        subprocess.run(
            [session.program, "debug", "config"],
            env=os.environ | _environment(session.endpoint, config),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            timeout=REPORT_SECONDS,
            check=True,
        )
        return json.loads(report.read_bytes())
    return None
