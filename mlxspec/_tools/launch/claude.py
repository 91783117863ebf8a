"""Claude Code. Managed settings win over --settings, which wins over its other files, and they over the environment."""

import json
import os
import plistlib
from argparse import ArgumentError, ArgumentParser
from pathlib import Path
from typing import Any

from ..._decoding import decode
from ..._errors import MlxspecError, brief
from .setup import MANAGED_PREFERENCES, TIMEOUT_MS, AgentSetup, Endpoint, NotLocalError, Session

CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")
# Each of these would put some of the conversation into telemetry.
LOGGED = ("USER_PROMPTS", "ASSISTANT_RESPONSES", "SYSTEM_PROMPTS", "TOOL_CONTENT", "TOOL_DETAILS", "RAW_API_BODIES")
OFF = ("", "0", "false", "no", "off")
MANAGED_FOLDERS = (Path("/Library/Application Support/ClaudeCode"), Path("/etc/claude-code"))
PROFILE = "com.anthropic.claudecode.plist"


def configure(session: Session) -> AgentSetup:
    endpoint = session.endpoint
    routing = _routing(endpoint)
    for path in _managed_files():
        _require_local(endpoint, routing, path)
    typed, arguments = _typed_settings(session.arguments)
    # A background session belongs to a service that outlives these settings.
    pinned = routing | _identity(endpoint) | endpoint.without_proxy | {"CLAUDE_CODE_DISABLE_AGENT_VIEW": "1"}
    environment = _tuning(endpoint) | typed.get("env", {}) | pinned
    settings = session.write_json("settings.json", typed | {"env": environment})
    # With this, Claude Code takes no provider from any settings, even those that reach it while it runs.
    return AgentSetup(environment | {"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1"}, ["--settings", settings, *arguments])


def _routing(endpoint: Endpoint) -> dict[str, str]:
    """The variables that decide who gets the conversation."""
    switches = [f"CLAUDE_CODE_USE_{cloud}" for cloud in CLOUDS] + [f"OTEL_LOG_{part}" for part in LOGGED]
    return {"ANTHROPIC_BASE_URL": endpoint.url, "ANTHROPIC_UNIX_SOCKET": ""} | dict.fromkeys(switches, "0")


def _identity(endpoint: Endpoint) -> dict[str, str]:
    return {
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_CUSTOM_HEADERS": "\n".join(f"{name}: {value}" for name, value in endpoint.headers.items()),
    }


def _tuning(endpoint: Endpoint) -> dict[str, str]:
    roles = ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
    roles += [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    return dict.fromkeys(roles, endpoint.model) | {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.output_tokens),
        "API_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def _managed_files() -> list[Path]:
    """The files of an administrator, a device profile, and the last copy of an organization's own settings."""
    home = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    paths = [home / "remote-settings.json", MANAGED_PREFERENCES / PROFILE, *MANAGED_PREFERENCES.glob(f"*/{PROFILE}")]
    for folder in MANAGED_FOLDERS:
        paths += [folder / "managed-settings.json", *folder.glob("managed-settings.d/[!.]*.json")]
    return [path for path in paths if os.path.exists(path)]


def _require_local(endpoint: Endpoint, routing: dict[str, str], path: Path) -> None:
    try:
        data = path.read_bytes()
        settings = plistlib.loads(data) if path.name == PROFILE else json.loads(data.strip() or "{}")
        variables = _variables(settings)
    except Exception as error:  # A damaged property list raises errors of many kinds.
        raise NotLocalError(f"The managed settings in {path} cannot be read: {brief(error)}. Repair them.") from error
    for name, ours in routing.items():
        if variables.get(name, ours).lower() not in (ours, *OFF):
            raise NotLocalError(f"The managed settings in {path} set {name}. Ask your administrator to leave it unset.")
    endpoint.require_no_proxy(variables, path)


def _typed_settings(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The user's own --settings, which would replace ours, and the other arguments."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--settings", default="{}")
    try:
        known, others = parser.parse_known_args(arguments)
        given = known.settings
        settings = json.loads(given if given.lstrip().startswith("{") else decode(Path(given).read_bytes()))
        return settings | {"env": _variables(settings)}, others
    except (ArgumentError, OSError, ValueError, AttributeError) as error:
        raise MlxspecError(f"--settings must be a JSON object, or a file that holds one: {brief(error)}.") from error


def _variables(settings: Any) -> dict[str, str]:
    return {name: str(value) for name, value in (settings.get("env") or {}).items()}
