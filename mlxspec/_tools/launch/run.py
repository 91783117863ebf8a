"""Runs an agent in the user's terminal, against a server that is found or started for it."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ... import _machine
from ..._engine.prompt_cache import folder
from ..._errors import MlxspecError, log
from ..._files import write_text
from . import keys, server
from .agents import AGENTS
from .server import Address, PortTakenError, Served
from .setup import Endpoint, Session

# An agent's own instructions and tools can take half of this.
SMALL_CONTEXT = 32_768


@dataclass(frozen=True)
class ServerChoice:
    """What the user asked of the server."""

    address: Address
    port_given: bool
    model: str | None
    max_context: int | None
    sampling: str
    flags: dict[str, list[str]]  # This has each other flag of `serve` that was given, with its arguments.


def launch(name: str, arguments: list[str], choice: ServerChoice) -> int:
    """Returns the agent's exit status."""
    agent = AGENTS.get(name)
    if agent is None:
        raise MlxspecError(f"There is no set-up for the agent {name!r}. Choose one of {', '.join(AGENTS)}.")
    agent.require_local(arguments)
    program = shutil.which(name)
    if program is None:
        raise MlxspecError(f"{agent.title} is not installed, or `{name}` is not on the PATH. Run: {agent.install}")
    with tempfile.TemporaryDirectory(prefix="mlxspec-") as scratch, _endpoint(choice, name, Path(scratch)) as endpoint:
        if endpoint.context < SMALL_CONTEXT:
            log.warning(
                f"The context holds only {endpoint.context} tokens, and {agent.title}'s own prompt may fill much of "
                "it. If memory is the limit, use --kv-bits 8 or a smaller model. If not, raise --max-context."
            )
        setup = agent.configure(Session(endpoint, program, arguments, Path(scratch)))
        return _run([program, *setup.arguments], os.environ | setup.environment)


@contextmanager
def _endpoint(choice: ServerChoice, agent: str, scratch: Path) -> Iterator[Endpoint]:
    address = replace(choice.address, api_key=choice.address.api_key or keys.stored(choice.address))
    try:
        running = server.find(address) if address.port else []
    except PortTakenError:
        if choice.port_given or choice.model is None:
            raise
        log.info(f"Another program answers at {address.url}, so the server gets a free port.")
        address = replace(address, port=0)
        running = []
    if running:
        yield _described(_reused(running, choice), address, choice)
        return
    if choice.model is None:
        raise MlxspecError(f"No server is running at {address.url}. Name the model to start one with: --model MODEL.")
    if not address.port:
        address = replace(address, port=server.free_port(address.host))
    address = replace(address, api_key=choice.address.api_key or secrets.token_urlsafe(32))
    flags = _server_flags(choice)
    with server.started(address, flags, _log_file(agent, scratch)) as served, keys.storing(address):
        yield _described(served, address, choice)


def _server_flags(choice: ServerChoice) -> list[str]:
    values = {
        "--model": choice.model,
        "--max-context": choice.max_context,
        "--sampling": choice.sampling,
        "--prompt-cache-dir": None if "--prompt-cache-dir" in choice.flags else _prompt_folder(),
    }
    flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
    return flags + [argument for arguments in choice.flags.values() for argument in arguments]


def _prompt_folder() -> Path | None:
    try:
        folder.CacheFolder(folder.default_path()).create()
    except MlxspecError as error:
        log.warning(f"{error} This session keeps no prompts on disk.")
        return None
    return folder.default_path()


def _log_file(agent: str, scratch: Path) -> Path:
    path = _machine.cache_folder() / "logs" / f"{agent}.log"
    try:
        write_text(path, "")
    except OSError:
        return scratch / path.name
    return path


def _reused(running: list[Served], choice: ServerChoice) -> Served:
    url = choice.address.url
    suitable = [served for served in running if choice.model is None or served.is_model(choice.model)]
    if not suitable:
        raise MlxspecError(
            f"The server at {url} runs {running[0].model}, not {choice.model}. Leave out --model to use it, "
            "or choose another --port."
        )
    log.info(f"Using the server at {url}, which runs {suitable[0].model}.")
    if choice.flags:
        log.warning(f"A running server keeps its own settings. Stop it first to apply {', '.join(choice.flags)}.")
    return suitable[0]


def _described(served: Served, address: Address, choice: ServerChoice) -> Endpoint:
    context = min(served.context, choice.max_context or served.context)
    return Endpoint(address, served.model, context, choice.sampling, served.can_see)


def _run(command: list[str], environment: dict[str, str]) -> int:
    # Ctrl-C is the agent's to handle. It would inherit SIG_IGN, but it does not inherit a handler.
    previous = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        process = subprocess.Popen(command, env=environment)
        try:
            status = process.wait()
        finally:
            server.stop(process)
    finally:
        signal.signal(signal.SIGINT, previous)
    return status if status >= 0 else 128 - status
