"""Images in a conversation.

While a conversation is reshaped, each image is a mark in its message's text, so whatever joins or moves text takes
the images along. The marks become parts again just before the chat template is applied.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from .._errors import MlxspecError, OptionError
from .._vision.image import Image
from .tools import Json

# Nobody can type a mark, and digits come through every change of the text.
MARK = str(10**24 + secrets.randbelow(10**24))
NUMBERED_MARK = re.compile(rf"{MARK}(\d{{9}})")
IMAGE_PARTS = ("image", "image_url", "input_image")
MOVED = "[The image follows.]"


def mark(number: int) -> str:
    return f"{MARK}{number:09}"


def numbers(messages: list[Json]) -> list[int]:
    """The numbers of the marks, in their order."""
    return [int(number) for message in messages for number in NUMBERED_MARK.findall(message["content"])]


def as_part(given: str | Image) -> Json:
    return {"type": "text", "text": given} if isinstance(given, str) else {"type": "image", "image": given}


def question(*parts: str | Image) -> Json:
    """A user's message."""
    is_text = len(parts) == 1 and isinstance(parts[0], str)
    return {"role": "user", "content": parts[0] if is_text else list(map(as_part, parts))}


def attached(text: Any, images: Any) -> list[Json]:
    """A question about images, which come before it, as the families' publishers advise."""
    if not isinstance(text, str):
        raise OptionError("images", "go with a prompt that is text. In messages, give each image as a content part.")
    if isinstance(images, str | bytes | bytearray) or not isinstance(images, Iterable):
        images = [images]
    return [question(*map(Image.of, images), text)]


def _parts(message: Json) -> list[Any]:
    content = message.get("content")
    return list(content) if isinstance(content, list | tuple) else [content or ""]


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def _image_in(part: Mapping[str, Any]) -> Image:
    """Messages often come from others, so text in one never names a file. A `pathlib.Path` may."""
    given = part.get("image", part.get("image_url"))
    if isinstance(given, Mapping):
        given = given.get("url")
    return Image.from_url(given) if isinstance(given, str) else Image.of(given)


def _is_plain_text(part: Any) -> bool:
    if isinstance(part, Mapping):
        return part.keys() <= {"type", "text"} and isinstance(part.get("text"), str)
    return isinstance(part, str)


def joined(texts: Iterable[str]) -> str:
    """A message's parts as one text. Two texts get a line break between them, and an image gets none."""
    pieces: list[str] = []
    for text in filter(None, texts):
        touches_image = not pieces or text.startswith(MARK) or NUMBERED_MARK.fullmatch(pieces[-1][-len(mark(0)) :])
        pieces += [text] if touches_image else ["\n", text]
    return "".join(pieces)


def marked(messages: list[Json]) -> tuple[list[Json], list[Image]]:
    """The messages with text for their content, and the images that its marks number.

    Some templates have kinds of part of their own. Messages with those, and with no image, stay as they are.
    """
    parts = [part for message in messages for part in _parts(message)]
    if not any(map(_is_image, parts)) and not all(map(_is_plain_text, parts)):
        return messages, []
    images: list[Image] = []

    def as_text(part: Any) -> str:
        if _is_image(part):
            images.append(_image_in(part))
            return mark(len(images) - 1)
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise MlxspecError("A part of a message is neither text nor an image. Give it a type and its content.")
        return text

    return [message | {"content": joined(map(as_text, _parts(message)))} for message in messages], images


def as_parts(messages: list[Json], part: Callable[[int], Json] = lambda _: {"type": "image"}) -> list[Json]:
    """Undo `marked`, in the messages that have a mark. `part` makes the part for a mark's number."""

    def parts(text: str) -> list[Json]:
        pieces = enumerate(NUMBERED_MARK.split(text))  # Texts and numbers take turns.
        return [part(int(piece)) if at % 2 else as_part(piece) for at, piece in pieces if piece]

    return [each | {"content": parts(each["content"])} if MARK in each["content"] else each for each in messages]


def moved_to_user(messages: list[Json], roles: Collection[str]) -> list[Json]:
    """The images in messages of these roles open the next user message. After a tool's result, one is added."""
    result: list[Json] = []
    waiting = ""
    for message in messages:
        if waiting and message["role"] == "user":
            message = message | {"content": waiting + message["content"]}
            waiting = ""
        elif waiting and result[-1]["role"] == "tool" and message["role"] != "tool":
            result.append({"role": "user", "content": waiting})
            waiting = ""
        if message["role"] in roles and MARK in message["content"]:
            waiting += "".join(map(mark, numbers([message])))
            message = message | {"content": NUMBERED_MARK.sub(MOVED, message["content"])}
        result.append(message)
    return [*result, {"role": "user", "content": waiting}] if waiting else result
