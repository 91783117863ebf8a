"""A reply on its way from the engine's thread to a client, whole or as server-sent events."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable

from fastapi.sse import format_sse_event

from .._chat.events import End
from .._errors import MlxspecError
from .chat_request import Json, Refusal
from .protocol import Writer
from .served_reply import Delivery

# Agents give up on a stream that has no event for a few minutes, and proxies much sooner.
KEEP_ALIVE_SECONDS = 8.0  # This leaves a busy machine some slack within the ten seconds that we promise.

Events = asyncio.Queue[Delivery]


async def whole_reply(writer: Writer, events: Events) -> Json:
    while writer.end is None:
        event = await events.get()
        if isinstance(event, MlxspecError):
            raise event
        list(_messages(writer, event))
    return writer.whole()


async def streamed_reply(writer: Writer, events: Events, seconds_waited: float = 0) -> AsyncIterator[bytes]:
    """Silence is counted from the last message sent, since an event such as hidden reasoning sends none."""
    clock = asyncio.get_running_loop().time
    data = _framed(writer, writer.begin())
    due = clock() + KEEP_ALIVE_SECONDS - seconds_waited
    while True:
        if data:
            yield data
            due = clock() + KEEP_ALIVE_SECONDS
        try:
            async with asyncio.timeout_at(due):
                event = await events.get()
        except TimeoutError:
            data = _framed(writer, writer.keep_alive())
            continue
        data = _framed(writer, _messages(writer, event))
        if isinstance(event, End | MlxspecError):
            break
    yield data
    if not writer.NAMES_EVENTS:
        yield format_sse_event(data_str="[DONE]")


def _messages(writer: Writer, event: Delivery) -> Iterable[Json]:
    if isinstance(event, MlxspecError):
        return [writer.failed(Refusal.of(event))]
    return [event] if isinstance(event, dict) else writer.add(event)


def _framed(writer: Writer, messages: Iterable[Json]) -> bytes:
    return b"".join(
        format_sse_event(event=message["type"] if writer.NAMES_EVENTS else None, data_str=json.dumps(message))
        for message in messages
    )
