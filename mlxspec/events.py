"""The types of `Chunk.events`. A reply is a series of these, whichever way it was asked for."""

from ._chat.events import CallDelta, CallDropped, CallEnd, CallStart, End, Event, Reasoning, Text
from ._decode.reply import Token, TokenOrigin

__all__ = [
    "CallDelta",
    "CallDropped",
    "CallEnd",
    "CallStart",
    "End",
    "Event",
    "Reasoning",
    "Text",
    "Token",
    "TokenOrigin",
]
