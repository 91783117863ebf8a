"""What the tests of images share."""

import base64
import io
import json

import pytest

from mlxspec._vision import extra
from support.tiny import seeing

needs_the_extra = pytest.mark.skipif(not extra.is_installed(), reason="images need the extra `vision`")


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def checkpoints(tmp_path_factory):
    """A function that gives a tiny checkpoint that sees, written once. Do not change it."""
    made = {}

    def get(name, **options):
        key = name, json.dumps(options, sort_keys=True)
        if key not in made:
            made[key] = seeing.write(name, tmp_path_factory.mktemp("model") / name, **options)
        return made[key]

    return get


def encoded(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def in_base64(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else encoded(picture)).decode()


def data_url(picture):
    return f"data:image/png;base64,{in_base64(picture)}"


def user(*parts):
    """A user's message. A part that is not text is an image."""
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in parts
    ]
    return {"role": "user", "content": content}


def count_encodings(monkeypatch):
    """Returns a list that gets the digest of each image that a tower runs on."""
    from mlxspec._vision.tower import Tower

    seen, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda self, image: seen.append(image.digest) or encode(self, image))
    return seen


class Chat:
    """How a protocol's client asks about images. The others differ from this one where they say so."""

    route = "/v1/chat/completions"
    text_type = "text"

    def image(self, picture):
        return {"type": "image_url", "image_url": {"url": data_url(picture)}}

    def question(self, picture, text):
        return {"role": "user", "content": [self.image(picture), {"type": self.text_type, "text": text}]}

    def tool_loop(self, part):
        call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "c1", "content": [part]}
        return [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": [call]}, result]

    def body(self, messages, max_tokens):
        return {"messages": messages, "max_tokens": max_tokens}

    def answer(self, reply):
        return reply["choices"][0]["message"]["content"]


class Responses(Chat):
    route = "/v1/responses"
    text_type = "input_text"

    def image(self, picture):
        return {"type": "input_image", "image_url": data_url(picture)}

    def tool_loop(self, part):
        call = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c1", "output": [part]}
        return [{"role": "user", "content": "Look."}, call, result]

    def body(self, messages, max_tokens):
        return {"input": messages, "max_output_tokens": max_tokens}

    def answer(self, reply):
        return reply["output"][-1]["content"][0]["text"]


class Messages(Chat):
    route = "/v1/messages"

    def image(self, picture):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(picture)}}

    def tool_loop(self, part):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "read", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": [part]}]}
        return [{"role": "user", "content": "Look."}, call, result]

    def answer(self, reply):
        return reply["content"][-1]["text"]


PROTOCOLS = {"chat": Chat(), "responses": Responses(), "messages": Messages()}
