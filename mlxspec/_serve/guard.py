"""Who may call the server, and how much they may send."""

import hmac
import ipaddress
from dataclasses import dataclass

from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from .chat_request import Refusal

MAX_BODY = 64_000_000  # An agent sends all of its screenshots with each request.


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Guard:
    host: str
    api_key: str | None = None
    origins: tuple[str, ...] = ()

    def admit(self, request: Request) -> None:
        origin = request.headers.get("origin")
        if origin and origin not in self.origins and "*" not in self.origins:
            shown = repr(origin[:200])
            message = f"Web pages from {shown} may not call the server. To let them, add {shown} to --allowed-origins."
            raise Refusal(403, message, "origin")
        if self.api_key is None:
            self._check_host(request.headers.get("host", "localhost").lower())
        elif request.url.path != "/health":
            _check_key(request, self.api_key)

    def _check_host(self, header: str) -> None:
        """A page whose own name has been pointed at this machine is not cross-origin, but its name shows."""
        name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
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
