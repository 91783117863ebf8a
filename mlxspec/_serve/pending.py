"""A request from its arrival to the end of its answer. Once its client has left, nothing more is done for it."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

from starlette.requests import Request

from .._errors import MlxspecError
from .chat_request import Refusal, new_id
from .models import ServedModel
from .served_reply import ServedReply
from .streaming import Events
from .worker import failure

T = TypeVar("T")
Submit = Callable[[Events], Coroutine[Any, Any, ServedReply]]
HUNG_UP = 499  # This is nginx's status for a client that left. Nobody receives it.
CANCELLED = 410  # Clients do not send a request again after this status.


def hung_up() -> Refusal:
    return Refusal(HUNG_UP, "The client hung up.")


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Does `work`, but cancels it and raises a refusal if the client hangs up."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    # The watcher runs first, so that no work starts for a client that has left already.
    watcher = asyncio.create_task(watch())
    task = asyncio.create_task(work)
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise hung_up() from None
        raise
    finally:
        watcher.cancel()


class PendingReply:
    """Has a reply submitted in the background, so that a stream can begin meanwhile. Leaving it cancels the reply."""

    def __init__(self, request: Request, model: ServedModel, submit: Submit) -> None:
        self.id = new_id("request")
        self.route = request.url.path
        self.model = model
        self.arrival = time.monotonic()
        self.reply: ServedReply | None = None
        self.events: Events = asyncio.Queue()
        self.refusal: Refusal | None = None  # Whatever ended it before the worker did. It is the last event too.
        self.settled = asyncio.Event()  # This is set once the reply has been submitted or refused.
        self._task = asyncio.create_task(self._run(request, submit))

    async def _run(self, request: Request, submit: Submit) -> None:
        async def keep_submitted() -> None:
            reply = self.reply = await submit(self.events)
            self.settled.set()
            try:
                await asyncio.Future()
            finally:
                reply.cancelled = True

        try:
            await while_connected(request, keep_submitted())
        except MlxspecError as error:
            self._refuse(Refusal.of(error))
        except Exception as error:  # Nothing awaits this task, so its client would otherwise wait for ever.
            self._refuse(failure(error))

    def list_in(self, pending: dict[str, "PendingReply"]) -> None:
        """It is there, by its id, until it has ended."""
        pending[self.id] = self
        self._task.add_done_callback(lambda _: pending.pop(self.id))

    def cancel(self) -> None:
        """End it for someone other than its client, and tell the client so."""
        self._task.cancel()
        self._refuse(Refusal(CANCELLED, "The request was cancelled on the server's page."))

    def _refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal
        self.events.put_nowait(refusal)
        self.settled.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._task.cancel()
