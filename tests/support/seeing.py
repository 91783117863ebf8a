"""What the tests of images share."""

import base64
import io
import json

import pytest

from mlxspec._vision import extra
from support.tiny import seeing

needs_the_extra = pytest.mark.skipif(not extra.is_installed(), reason="images need the extra `vision`")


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
