"""Finding the server that is running, or starting one for as long as the agent runs."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from ..._errors import MlxspecError, log

POLL_SECONDS = 0.2
CONNECT_SECONDS = 2
ANSWER_SECONDS = 10
# A server may write its prompt cache to disk as it stops.
STOP_SECONDS = 60
ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    api_key: str | None

    @property
    def client_host(self) -> str:
        return ANY_ADDRESS.get(self.host, self.host)

    @property
    def url(self) -> str:
        host = self.client_host
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    def listens(self) -> bool:
        """A port that is bound while the model loads refuses a connection on Linux, and may ignore one on a Mac."""
        try:
            socket.create_connection((self.client_host, self.port), CONNECT_SECONDS).close()
        except (OSError, UnicodeError):
            return False
        return True


@dataclass(frozen=True)
class Served:
    model: str
    context: int
    root: str  # This is a folder's whole path, or else the model's name.
    can_see: bool = False

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Served":
        """From an entry of /v1/models."""
        can_see = "image" in entry.get("architecture", {}).get("input_modalities", [])
        return cls(entry["id"], entry["max_model_len"], entry.get("root", entry["id"]), can_see)

    def is_model(self, name: str) -> bool:
        """Whether `name` is this model's id, or any path to its folder."""
        return name == self.model or os.path.realpath(os.path.expanduser(name)) == os.path.realpath(self.root)


class PortTakenError(MlxspecError):
    """Another program answers on the port."""


def free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])


def find(address: Address) -> list[Served]:
    """The models that the server at `address` offers. There are none if nothing listens there."""
    if not address.listens():
        return []
    headers = {b"x-api-key": address.api_key.encode()} if address.api_key else {}
    stranger = PortTakenError(f"What answers at {address.url} is not an mlxspec server. Choose another --port.")
    try:
        reply = httpx.get(f"{address.url}/v1/models", headers=headers, trust_env=False, timeout=ANSWER_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise stranger from error
    if reply.status_code == 401:
        raise MlxspecError(f"The server at {address.url} needs its key. Give --api-key, or choose another --port.")
    with suppress(ValueError, LookupError, TypeError):
        entries = reply.json()["data"]
        if entries[0]["owned_by"] == "mlxspec":
            return list(map(Served.of, entries))
    raise stranger


@contextmanager
def started(address: Address, flags: list[str], log_file: Path) -> Iterator[Served]:
    """Runs `mlxspec serve` with `flags`. It reports to the terminal while it loads, and to `log_file` afterwards."""
    # With -P, a file in the user's project cannot stand in for a module that the server imports.
    command = [sys.executable, "-P", "-m", "mlxspec._cli.launched", str(log_file), "serve", *flags]
    # In a session of its own, the server does not get the Ctrl-C that is meant for the agent.
    process = subprocess.Popen(
        [*command, f"--host={address.host}", f"--port={address.port}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )
    assert process.stdin is not None
    try:
        process.stdin.write(json.dumps(address.api_key).encode() + b"\n")
        while not (served := find(address)):
            if process.poll() is not None:
                raise MlxspecError(f"The server ended with status {process.returncode} before it was ready. See above.")
            time.sleep(POLL_SECONDS)
        process.stdin.write(b"ready\n")
        log.info(f"The server's log goes on in {log_file}")
        yield served[0]
        if process.poll() is not None:
            log.warning(f"The server ended before the agent did, with status {process.returncode}. See {log_file}")
    finally:
        stop(process)
        process.stdin.close()


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
