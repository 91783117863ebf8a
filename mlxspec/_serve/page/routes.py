"""The page's files, and the routes that give it the server's state and render its Markdown."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, ValidationError

from ..chat_request import Refusal
from ..guard import STATIC, read_body
from ..pace import Pace
from ..pending import PendingReply
from ..protocol import Items
from ..worker import Worker
from . import markdown
from .state import state

FILES = Path(__file__).parent / "static"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Only the page's own files load. With Trusted Types and no policy, no string can become HTML or a script.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
    "trusted-types 'none'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-cache",
}
MAX_TEXTS = 20
MAX_CHARACTERS = 200_000


class Texts(BaseModel):
    texts: Annotated[Items[Annotated[str, Field(max_length=MAX_CHARACTERS)]], Field(max_length=MAX_TEXTS)]


def router(worker: Worker, pace: Pace, pending: dict[str, PendingReply]) -> APIRouter:
    """`pending` has the server's unfinished requests, by their ids."""
    routes = APIRouter()
    files = {path.name: path for path in FILES.iterdir() if path.suffix in MEDIA_TYPES}
    renderer = ThreadPoolExecutor(1, "markdown")

    @routes.get("/")
    async def index() -> Response:
        return await static("index.html")

    @routes.get(STATIC + "{name}")
    async def static(name: str) -> Response:
        if name not in files:
            raise Refusal(404, "The page has no such file. Reload it.")
        return Response(files[name].read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[files[name].suffix])

    @routes.get("/page/state")
    async def server_state() -> Response:
        return JSONResponse(state(worker, pace, pending.values()), headers={"cache-control": "no-store"})

    @routes.post("/page/requests/{identity}/cancel")
    async def cancel(identity: str) -> Response:
        """A request that has ended meanwhile is no error."""
        if identity in pending:
            pending[identity].cancel()
        return JSONResponse({})

    @routes.post("/page/markdown")
    async def render(request: Request) -> Response:
        rendered = await asyncio.get_running_loop().run_in_executor(renderer, _render, await read_body(request))
        return Response(rendered, media_type="application/json")

    return routes


def _render(body: bytes) -> str:
    limits = f"Send at most {MAX_TEXTS} texts of {MAX_CHARACTERS:,} characters, as a list under the key texts."
    try:
        texts = Texts.model_validate_json(body).texts
    except ValidationError as error:
        raise Refusal(400, f"The Markdown cannot be read. {limits}", "texts") from error
    return f"[{','.join(map(_rendered, texts))}]"


def _rendered(text: str) -> str:
    try:
        return json.dumps(markdown.render(text))
    except RecursionError:  # Emphasis can be nested without limit.
        return json.dumps(markdown.as_it_is(text))
