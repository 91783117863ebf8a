"""Starting and stopping. The main thread runs the worker, and another runs the HTTP server."""

import asyncio
import signal
import socket
import threading
from collections.abc import Callable

import mlx.core as mx
import uvicorn

from .._embedding.embedder import Embedder
from .._engine.distributed.lockstep import Follower, Leader
from .._errors import MlxspecError, brief, log
from .._machine import wired_memory
from .._signals import ending_signals
from .chat_request import Refusal
from .guard import Guard, is_loopback
from .models import ServedModel
from .routes import application
from .worker import ServerLimits, Worker

# This is how long the last messages have to reach their clients.
GRACE_SECONDS = 3


class HttpServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Clients that are slow to send or read are hung up on. uvicorn would cancel their tasks, with tracebacks."""
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def bind(host: str, port: int) -> socket.socket:
    """Call this before the model loads, so that a port in use is a quick error. The socket does not listen yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise MlxspecError(f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port.") from error
    return bound


def serve(
    models: list[ServedModel],
    bound: socket.socket,
    guard: Guard,
    limits: ServerLimits,
    embedder: Embedder | None = None,
) -> None:
    """Serve until Ctrl-C, SIGTERM or the closing of the terminal."""
    host, port = bound.getsockname()[:2]
    if not is_loopback(host) and guard.api_key is None:
        log.warning(f"Anyone who can reach {host} can use this server. Add --api-key.")
    worker = _start_worker(models, limits, embedder)
    config = uvicorn.Config(application(worker, guard), log_level="error", lifespan="off")
    server = HttpServer(config)

    def stop(*_: object) -> None:
        worker.stopping = True

    def run_http() -> None:
        try:
            server.run([bound])
        finally:
            stop()

    for number in (signal.SIGINT, *ending_signals()):
        signal.signal(number, stop)
    bound.listen(config.backlog)
    thread = threading.Thread(target=run_http, name="http", daemon=True)
    thread.start()
    shown_host = f"[{host}]" if ":" in host else host
    url = f"http://{shown_host}:{port}"
    log.info(f"Serving {', '.join(model.name for model in models)} at {url}")
    log.info(f"Open that address in a browser to chat. The base URL for OpenAI clients is {url}/v1")
    if embedder:
        log.info(f"Embedding with {embedder.stored.name}, for texts of up to {embedder.stored.max_tokens:,} tokens.")

    def last_words() -> None:
        worker.abandon(Refusal(500, "The server has failed, and is exiting. See its log."))
        server.should_exit = True
        thread.join(2 * GRACE_SECONDS)

    _watch_ranks(worker, last_words)
    try:
        worker.run()
    except Exception as error:
        last_words()
        raise MlxspecError(f"The server cannot go on: {brief(error)}. Start it again.") from error
    finally:
        server.should_exit = True
        thread.join(2 * GRACE_SECONDS)


def follow(model: ServedModel, limits: ServerLimits) -> None:
    """Run a shard for the first rank, which has the socket, until that one stops."""
    worker = _start_worker([model], limits)
    (scheduler,) = worker.pool.schedulers
    assert isinstance(scheduler, Follower)
    for number in (signal.SIGINT, *ending_signals()):
        signal.signal(number, lambda *_: None)  # The watchdog hears of it.
    scheduler.watchdog.start()
    try:
        with wired_memory():
            scheduler.follow()
    except RuntimeError as error:
        raise MlxspecError(f"This rank cannot go on: {brief(error)}. Start the server again.") from error
    scheduler.close()


def _start_worker(models: list[ServedModel], limits: ServerLimits, embedder: Embedder | None = None) -> Worker:
    worker = Worker(models, limits, embedder)
    mx.set_cache_limit(worker.memory.freed_buffer_bytes)
    return worker


def _watch_ranks(worker: Worker, last_words: Callable[[], None]) -> None:
    for scheduler in worker.pool.schedulers:
        if isinstance(scheduler, Leader):
            scheduler.watchdog.start(last_words)
