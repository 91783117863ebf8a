"""What is known when an agent is set up, what comes of that, and the parts that the agents' set-ups share."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..._errors import MlxspecError
from ..._serve.fields import SAMPLING_HEADER
from ..._serve.names import FALLBACK_HEADER
from .server import Address

# A long prompt can take many minutes to prefill, and an agent that gives up only sends it again.
TIMEOUT_SECONDS = 3600
TIMEOUT_MS = 1000 * TIMEOUT_SECONDS
MAX_OUTPUT_TOKENS = 32_000
REPORT_SECONDS = 60  # An agent gets this long to report its settings.
PROVIDER = "mlxspec"
NO_PROXY = ("no_proxy", "NO_PROXY")
MANAGED_PREFERENCES = Path("/Library/Managed Preferences")  # macOS keeps an organization's profiles here.


@dataclass(frozen=True)
class Endpoint:
    """A running server, as an agent needs to know it."""

    address: Address
    model: str
    context: int
    sampling: str  # This is a value of --sampling.
    can_see: bool = False

    @property
    def url(self) -> str:
        return self.address.url

    @property
    def api_key(self) -> str:
        return self.address.api_key or "none"

    @property
    def output_tokens(self) -> int:
        """Agents set this much of the context aside for a reply, so it must leave room for the history."""
        return min(MAX_OUTPUT_TOKENS, self.context // 4)

    @property
    def headers(self) -> dict[str, str]:
        """These are not flags of the server, since it may have been running."""
        return {SAMPLING_HEADER: self.sampling, FALLBACK_HEADER: quote(self.model)}

    @property
    def without_proxy(self) -> dict[str, str]:
        """The variables that keep a proxy from getting the requests for this server."""
        listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        hosts = listed if listed == "*" else ",".join(filter(None, [listed, self.address.client_host]))
        return dict.fromkeys(NO_PROXY, hosts)

    def require_no_proxy(self, variables: Mapping[str, Any], source: Path) -> None:
        """`variables` are those that a file will set over ours."""
        host = self.address.client_host
        for name in NO_PROXY:
            listed = variables.get(name)
            if listed not in (None, "*") and host not in str(listed).replace(",", " ").split():
                raise NotLocalError(f"{source} sets {name} without {host}, so a proxy would get them. Add it there.")


@dataclass(frozen=True)
class Session:
    endpoint: Endpoint
    program: str
    arguments: list[str]  # The user typed these for the agent.
    folder: Path  # It is private and temporary, for settings that an agent reads only from a file.

    def write_json(self, name: str, value: Any) -> str:
        path = self.folder / name
        path.write_text(json.dumps(value), encoding="utf-8")
        return str(path)


@dataclass(frozen=True)
class AgentSetup:
    environment: dict[str, str]
    arguments: list[str]


class NotLocalError(MlxspecError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The agent was not started, as your prompts might not stay with the local server. {reason}")


def require_in_force(title: str, ours: Mapping[str, Any], reported: Any) -> None:
    """`ours` has dotted keys, and `reported` is the nested settings that the agent says it would run with."""
    for key, wanted in ours.items():
        found = reported
        for step in key.split("."):
            found = found.get(step) if isinstance(found, dict) else None
        if found not in (None, wanted):
            raise NotLocalError(
                f"Managed settings of {title} set {key}, and win over ours. Ask your administrator to leave it unset."
            )


def require_unmanaged(title: str, command: str, sources: Iterable[Path]) -> None:
    """An agent that cannot report its settings is safe only if it has nowhere to get managed ones from."""
    if any(os.path.exists(source) for source in [*sources, MANAGED_PREFERENCES]):
        raise NotLocalError(f"{title} did not report its settings. Run `{command}` to see why, or update it.")
