"""The parts of a conversation that are not text. An image goes to a model that sees, and the rest is left out.

Clients send their whole history with every request, so what cannot be read becomes a placeholder there. If it has come
since the last reply, a plain question is refused. An agent, which always offers tools, could never go on after that,
so its reply says what it was written without.
"""

import re
from dataclasses import dataclass
from typing import Any

from .._chat import images
from .._errors import MlxspecError, log
from .._vision.image import Image, ImageAllowance, ImageError
from .._vision.sight import Sight
from .chat_request import Attachment, ChatRequest, Json, Refusal

NOTE = "[This reply was written without the {}. {}]\n\n"
# It is taken out of earlier replies again, since the model did not write it.
EARLIER_NOTE = re.compile(r"\A\[This reply was written without the .{1,1000}?\](\n\n|\s*\Z)")
PLAIN_NAMES = dict.fromkeys(images.IMAGE_PARTS, "image") | {
    "input_audio": "audio",
    "input_file": "file",
    "video_url": "video",
}


@dataclass(frozen=True)
class Unread:
    name: str
    reason: str  # This is one or two sentences, with the remedy.

    @property
    def note(self) -> str:
        return NOTE.format(self.name, self.reason)


def image_in(part: Json) -> Image:
    """It takes only inline data, in each protocol's form and in MCP's."""
    match part:
        case {"source": {"data": str(data)}} | {"data": str(data)}:
            return Image.from_base64(data)
        case {"image_url": str(url) | {"url": str(url)}} | {"source": {"url": str(url)}}:
            return Image.from_url(url)
    raise ImageError("The image has no inline data. Send it in base64.")


def read(ask: ChatRequest, sight: Sight) -> tuple[Any, Unread | None]:
    """The prompt with its images as parts, and the first recent attachment that the model does not get."""
    if not ask.attachments:
        return ask.prompt, None
    found = _each_read(ask.attachments, sight)
    roles = [message["role"] for message in ask.prompt]
    last_reply = max((index for index, role in enumerate(roles[:-1]) if role == "assistant"), default=-1)
    recent = [
        (attachment, unread)
        for attachment, unread in zip(ask.attachments, found, strict=True)
        if isinstance(unread, Unread) and attachment.message > last_reply
    ]
    for attachment, unread in recent:
        if roles[attachment.message : attachment.message + 1] == ["user"] and not ask.tools:
            raise Refusal(400, unread.reason, attachment.field)

    def part(number: int) -> Json:
        each = found[number]
        return images.as_part(each if isinstance(each, Image) else f"[{each.name} omitted: this model cannot read it]")

    if recent:
        log.warning(f"A prompt goes without its {recent[0][1].name}. {recent[0][1].reason}")
    return images.as_parts(ask.prompt, part), recent[0][1] if recent else None


def _each_read(attachments: list[Attachment], sight: Sight) -> list[Image | Unread]:
    blindness = None
    if any(attachment.kind in images.IMAGE_PARTS for attachment in attachments):
        try:
            sight.require()
        except MlxspecError as error:
            blindness = Unread("image", str(error))
    allowance = ImageAllowance()

    def one(attachment: Attachment) -> Image | Unread:
        kind = attachment.kind
        if kind not in images.IMAGE_PARTS:
            return Unread(PLAIN_NAMES.get(kind, kind), f"Content of type {kind!r} is not supported. Send text.")
        if blindness:
            return blindness
        try:
            image = image_in(attachment.part)
            allowance.spend(image)
            sight.grid(image)
        except ImageError as error:
            return Unread("image", str(error))
        return image

    return list(map(one, attachments))
