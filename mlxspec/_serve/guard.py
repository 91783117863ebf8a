"""Who may call the server, and how much they may send."""

import hmac
import ipaddress
from dataclasses import dataclass

from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from .chat_request import Refusal

MAX_BODY = 64_000_000  # An agent sends all of its screenshots with each request.

STATIC = "/static/"  # The page's files are under this path. They hold no data, and so need no key.
KEYLESS = ("/", "/health")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def is_loopback(name: str) -> bool:
    return ipaddress.ip_address(name).is_loopback if _is_address(name) else name == "localhost"


def _name(host: str) -> str:
    """A Host header without its port."""
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


@dataclass(frozen=True)
class Guard:
    host: str
    api_key: str | None = None
    origins: tuple[str, ...] = ()

    def admit(self, request: Request) -> None:
        origin = request.headers.get("origin")
        host = request.headers.get("host", "localhost").lower()
        path = request.scope["path"]
        if origin and origin not in self.origins and "*" not in self.origins and not self._is_own(origin, host):
            shown = repr(origin[:200])
            message = f"Web pages from {shown} may not call the server. To let them, add {shown} to --allowed-origins."
            raise Refusal(403, message, "origin")
        if self.api_key is None:
            self._check_host(_name(host))
        elif path not in KEYLESS and not path.startswith(STATIC):
            _check_key(request, self.api_key)

    def _is_own(self, origin: str, host: str) -> bool:
        """Anyone can point a name of theirs at this machine, so without a key no name from the DNS counts."""
        name = _name(host)
        is_unforgeable = _is_address(name) or name == "localhost" or name.endswith(".local")
        return origin in (f"http://{host}", f"https://{host}") and (is_unforgeable or self.api_key is not None)

    def _check_host(self, name: str) -> None:
        """A page whose own name has been pointed at this machine is not cross-origin, but its name shows."""
        if is_loopback(self.host) and not is_loopback(name) and name != "host.docker.internal":
            message = "Without --api-key the server answers only as localhost. Use that name, or a key."
            raise Refusal(403, message, "host")


def _check_key(request: Request, api_key: str) -> None:
    given = [request.headers.get("x-api-key", "")]
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        given.append(token)
    if not any(hmac.compare_digest(key.encode("latin-1"), api_key.encode()) for key in given):
        raise Refusal(401, "The API key is missing or wrong. Send the one given as --api-key.", "authorization")


async def read_body(request: Request) -> bytes:
    """The limit wraps only this read. Around the whole application, it would answer in plain text."""
    body = b""

    async def read(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal body
        body = await Request(scope, receive).body()

    async def refuse(_: Message) -> None:
        raise Refusal(413, f"A request may have {MAX_BODY:,} bytes. Shorten it, or leave out its images.", "body")

    await RequestBodyLimitMiddleware(read, MAX_BODY)(request.scope, request.receive, refuse)
    return body
