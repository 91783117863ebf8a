"""The HTTP application. It hands requests to the worker's thread, and their events back to the client."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeVar
from urllib.parse import unquote

import numpy as np
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._engine.core import EngineCore
from .._errors import ContextLengthError, MlxspecError, OptionError, brief, log
from . import streaming
from .anthropic import MessagesBody, MessagesWriter
from .chat_request import ChatRequest, ContextRefusal, Json, Refusal
from .choices import each_choice, joined
from .embedding_queue import EmbeddingJob
from .fields import SAMPLING_HEADER, set_option
from .guard import Guard, read_body
from .models import Loaded, ServedModel
from .names import FALLBACK_HEADER, ModelNames, root
from .openai_chat import ChatBody, ChatWriter, CompletionBody, CompletionWriter
from .openai_embeddings import EmbeddingsBody
from .openai_responses import ResponsesBody
from .pace import Pace
from .page import routes as page
from .page.chat import PageBody, PageWriter, WatchedReply
from .pending import CANCELLED, HUNG_UP, PendingReply, hung_up, while_connected
from .protocol import Body, Writer
from .responses_writer import ResponsesWriter
from .served_reply import ServedReply, count_tokens, open_reply, spelling
from .streaming import Events, streamed_reply, whole_reply
from .worker import Worker, failure

T = TypeVar("T")
MAX_REMEMBERED_NOTICES = 1000
MAX_NOTICES_A_REQUEST = 20


@dataclass(frozen=True)
class Protocol:
    body: type[Body]
    writer: type[Writer]
    open: Callable[[EngineCore, ChatRequest], ServedReply] = open_reply


PROTOCOLS = {
    "/v1/chat/completions": Protocol(ChatBody, ChatWriter),
    "/chat/completions": Protocol(ChatBody, ChatWriter),  # mlx_lm.server has this too.
    "/v1/completions": Protocol(CompletionBody, CompletionWriter),
    "/v1/fim/completions": Protocol(CompletionBody, ChatWriter),  # This is Mistral's form, which editors know.
    "/v1/responses": Protocol(ResponsesBody, ResponsesWriter),
    "/v1/messages": Protocol(MessagesBody, MessagesWriter),
}


class Service:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.pool = worker.pool
        self.started = int(time.time())
        self.pace = Pace()
        self.pending: dict[str, PendingReply] = {}
        # Parsing, templates, tokens and grammars would block the event loop.
        # Bodies have their own thread, since a request gets no keep-alive until it is known to want a stream.
        self._bodies = ThreadPoolExecutor(1, "bodies")
        self._prompts = ThreadPoolExecutor(1, "prompts")
        self._texts = ThreadPoolExecutor(1, "texts")  # No chat waits while a library is tokenized.
        self._notice_once = lru_cache(MAX_REMEMBERED_NOTICES)(log.info)

    async def answer(self, protocol: Protocol, request: Request) -> Response:
        arrival = time.monotonic()
        body, ask = await self._read(protocol.body, request)
        model = self._find(body, request)
        replies = [self._begin(protocol, model, body, own, request) for own in each_choice(ask, bool(body.stream))]
        if not body.stream:
            with ExitStack() as running:
                for _, pending in replies:
                    running.enter_context(pending)
                answers = [await whole_reply(writer, pending.events) for writer, pending in replies]
            return Response(json.dumps(joined(answers, ask.replies_each)), media_type="application/json")
        ((writer, pending),) = replies
        # Clients understand a refusal best by its status, so the stream begins only once it has to.
        with suppress(TimeoutError):
            await asyncio.wait_for(pending.settled.wait(), arrival + streaming.KEEP_ALIVE_SECONDS - time.monotonic())
        if pending.refusal and not (isinstance(pending.refusal, ContextRefusal) and writer.STREAMS_CONTEXT_ERROR):
            raise pending.refusal
        stream = self._stream(request, writer, pending, seconds_waited=time.monotonic() - arrival)
        return StreamingResponse(stream, media_type="text/event-stream", headers={"cache-control": "no-cache"})

    def _begin(
        self, protocol: Protocol, model: ServedModel, body: Body, ask: ChatRequest, request: Request
    ) -> tuple[Writer, PendingReply]:
        writer = protocol.writer(body, ask, self.pool.id_of(model), _no_spelling)
        pending = PendingReply(request, model, partial(self._submit, protocol, model, writer))
        pending.list_in(self.pending)
        return writer, pending

    async def _submit(self, protocol: Protocol, model: ServedModel, writer: Writer, events: Events) -> ServedReply:
        loaded = await self._acquire(model)
        with ExitStack() as until_submitted:
            until_submitted.callback(self.pool.release, model)
            with _naming_fields(writer.body, writer.request, loaded):
                reply = await _run_in(self._prompts, protocol.open, loaded.core, writer.request)
            writer.spelling = partial(spelling, loaded.core)
            writer.prompt_tokens = len(reply.request.prompt)
            loop = asyncio.get_running_loop()
            reply.pace = self.pace
            reply.deliver = lambda event: loop.call_soon_threadsafe(events.put_nowait, event)
            self.worker.submit(reply, model)
            until_submitted.pop_all()
        return reply

    async def _stream(
        self, request: Request, writer: Writer, pending: PendingReply, seconds_waited: float
    ) -> AsyncIterator[bytes]:
        with pending:
            async for data in streamed_reply(writer, pending.events, seconds_waited):
                yield data
        if pending.refusal:
            self._record(request, pending.refusal)

    async def embed(self, request: Request) -> Response:
        if self.worker.embeddings is None:
            message = "This server has no embedding model. Start it with one, as in --embedding-model all-minilm-l6-v2."
            raise Refusal(404, message, "model")
        stored = self.worker.embeddings.embedder.stored
        body = await _run_in(self._bodies, EmbeddingsBody.parse, await read_body(request))
        self._notice(body.notices)
        job = await while_connected(request, _run_in(self._texts, body.job, stored))
        embeddings = await while_connected(request, self._embeddings(job))
        self.worker.metrics.requests.labels("embedded").inc()
        answer = body.answer(ModelNames([stored.name]).ids[0], embeddings, sum(map(len, job.texts)))
        return StreamingResponse(answer, media_type="application/json")

    async def _embeddings(self, job: EmbeddingJob) -> list[np.ndarray]:
        """Cancelling this cancels the job."""
        self.worker.embed(job)
        try:
            return await asyncio.wrap_future(job.future)
        except MlxspecError:
            raise
        except Exception as error:
            raise failure(error) from error

    async def count_message_tokens(self, request: Request) -> Json:
        return {"input_tokens": await self._count(MessagesBody, request)}

    async def count_response_tokens(self, request: Request) -> Json:
        return {"object": "response.input_tokens", "input_tokens": await self._count(ResponsesBody, request)}

    async def model(self, name: str = "") -> Json:
        named = [entry for entry in self._embedding_entries() if entry["id"] == name]
        return named[0] if named else self._chat_entry(self.pool.find(name))

    def _chat_entry(self, model: ServedModel) -> Json:
        inputs = ["text", "image"] if model.can_see else ["text"]
        return self._entry(self.pool.id_of(model), model.name, min(model.context_length, 2**31 - 1), inputs, "text")

    def _embedding_entries(self) -> list[Json]:
        if self.worker.embeddings is None:
            return []
        stored = self.worker.embeddings.embedder.stored
        return [self._entry(ModelNames([stored.name]).ids[0], stored.name, stored.max_tokens, ["text"], "embeddings")]

    def _entry(self, name: str, given: str, context: int, inputs: list[str], output: str) -> Json:
        """One entry in a shape that both protocols' clients read."""
        return {
            "id": name,
            "object": "model",
            "created": self.started,
            "owned_by": "mlxspec",
            "root": root(given),
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started)),
            "lifecycle": "active",
            # These are vLLM's, Anthropic's and OpenRouter's names for one figure.
            "max_model_len": context,
            "max_input_tokens": context,
            "context_length": context,
            # This is OpenRouter's form.
            "architecture": {"input_modalities": inputs, "output_modalities": [output]},
        }

    async def models(self) -> Json:
        entries = [self._chat_entry(model) for model in self.pool.models] + self._embedding_entries()
        names = [entry["id"] for entry in entries]
        return {"object": "list", "data": entries, "has_more": False, "first_id": names[0], "last_id": names[-1]}

    async def health(self) -> Json:
        return {"status": "ok"}

    async def metrics(self) -> Response:
        return Response(generate_latest(self.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            routes = f"POST to {', '.join(PROTOCOLS)} or /v1/embeddings, or GET /, /v1/models, /health or /metrics"
            refusal = Refusal(error.status_code, f"{error.detail}. {routes}.")
        elif isinstance(error, ClientDisconnect):
            refusal = hung_up()
        else:
            refusal = Refusal.of(error)
        self._record(request, refusal)
        speaks_anthropic = request.url.path.startswith("/v1/messages")
        body = (MessagesWriter if speaks_anthropic else Writer).error(refusal)
        return JSONResponse(body, refusal.status, {"retry-after": "1"} if refusal.status == 429 else None)

    def _record(self, request: Request, refusal: Refusal) -> None:
        """A hang-up, a cancellation and a failure are not refusals."""
        if refusal.status in (HUNG_UP, CANCELLED, 500):
            return
        self.worker.metrics.requests.labels("refused").inc()
        field = f" for {refusal.field!r}" if refusal.field else ""
        log.warning(f"refused {request.method} {request.url.path[:80]} with {refusal.status}{field}: {brief(refusal)}.")

    async def _read(self, kind: type[Body], request: Request) -> tuple[Body, ChatRequest]:
        body, ask = await _run_in(self._bodies, kind.parse, await read_body(request))
        set_option(ask, SAMPLING_HEADER, "sampling", request.headers.get(SAMPLING_HEADER))
        self._notice(ask.notices)
        return body, ask

    def _notice(self, notices: list[str]) -> None:
        for notice in list(dict.fromkeys(notices))[:MAX_NOTICES_A_REQUEST]:
            self._notice_once(notice)

    def _find(self, body: Body, request: Request) -> ServedModel:
        return self.pool.find(body.model or "", unquote(request.headers.get(FALLBACK_HEADER, "")))

    async def _count(self, kind: type[Body], request: Request) -> int:
        body, ask = await self._read(kind, request)
        model = self._find(body, request)
        loaded = await while_connected(request, self._acquire(model))
        try:
            with _naming_fields(body, ask, loaded):
                return await _run_in(self._prompts, count_tokens, loaded.core, ask)
        finally:
            self.pool.release(model)

    async def _acquire(self, model: ServedModel) -> Loaded:
        future = self.worker.acquire(model)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.pool.withdraw(future, model)
            raise


async def _run_in(executor: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(executor, work, *arguments)


def _no_spelling(token: int) -> Json:
    raise AssertionError("A writer gets no token before its model is loaded.")


@contextmanager
def _naming_fields(body: Body, ask: ChatRequest, loaded: Loaded) -> Iterator[None]:
    """Turns the engine's errors into refusals that name the JSON field that the client typed."""

    def spell(option: str) -> str:
        return ask.option_fields.get(option, option)

    try:
        yield
    except Refusal:
        raise
    except ContextLengthError as error:
        message = f"{error} {loaded.core.context_note}".rstrip()
        raise ContextRefusal(message, body.PROMPT_FIELD, error.limit, error.tokens) from error
    except OptionError as error:
        raise Refusal(400, error.spelled(spell), spell(error.option)) from error
    except MlxspecError as error:
        raise Refusal(400, str(error), body.PROMPT_FIELD) from error


def application(worker: Worker, guard: Guard) -> FastAPI:
    service = Service(worker)

    async def admit(request: Request) -> None:
        guard.admit(request)

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])
    for path, protocol in PROTOCOLS.items():
        app.post(path)(_endpoint(service, protocol))
    app.post("/v1/embeddings")(service.embed)
    app.post("/v1/messages/count_tokens")(service.count_message_tokens)
    app.post("/v1/responses/input_tokens")(service.count_response_tokens)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.get("/health")(service.health)
    app.get("/metrics")(service.metrics)
    app.post("/page/chat")(_endpoint(service, Protocol(PageBody, PageWriter, WatchedReply.open)))
    app.include_router(page.router(worker, service.pace, service.pending))
    for kind in (MlxspecError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, service.refuse)
    if guard.origins:
        app.add_middleware(CORSMiddleware, allow_origins=guard.origins, allow_methods=["*"], allow_headers=["*"])
    return app


def _endpoint(service: Service, protocol: Protocol) -> Callable[[Request], Any]:
    async def answer(request: Request) -> Response:
        return await service.answer(protocol, request)

    return answer
