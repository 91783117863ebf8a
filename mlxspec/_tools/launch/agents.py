"""The coding agents. Each is pointed at a server through its environment and arguments alone."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from . import aider, claude, codex, opencode
from .setup import AgentSetup, NotLocalError, Session


@dataclass(frozen=True)
class Agent:
    title: str
    install: str
    configure: Callable[[Session], AgentSetup]
    ways_out: str  # This is a pattern for the agent's own arguments that would undo the set-up.

    def require_local(self, arguments: list[str]) -> None:
        for argument in arguments:
            if found := re.fullmatch(f"({self.ways_out})(=.*)?", argument):
                raise NotLocalError(
                    f"{found[1]} takes {self.title} past it. Leave that out, or run the agent yourself."
                )


AGENTS = {
    "claude": Agent(
        "Claude Code",
        "npm install -g @anthropic-ai/claude-code",
        claude.configure,
        "--cloud|--remote|--environment|--bg|--background",
    ),
    "codex": Agent(
        "Codex",
        "npm install -g @openai/codex",
        codex.configure,
        r"--oss|--cloud|--remote|(-c|--config=)?(model_providers?|model_providers\.mlxspec(\.base_url)?) *",
    ),
    "opencode": Agent("opencode", "npm install -g opencode-ai", opencode.configure, "attach|--attach"),
    "aider": Agent(
        "aider", "uv tool install --python 3.12 aider-chat", aider.configure, "--model-s[a-z-]*|--no-verify-ssl"
    ),
}
