"""Images as users really have them, and those that are refused."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.seeing import data_url, encoded, in_base64, needs_the_extra, user
from support.tiny import seeing

import mlxspec
from mlxspec._vision import extra
from mlxspec._vision import image as images
from mlxspec._vision.image import Image, ImageError

pytestmark = needs_the_extra
RED, GREEN, BLUE, WHITE, GREY = (200, 30, 30), (30, 160, 30), (30, 30, 200), (255, 255, 255), (120, 120, 120)
ORIENTATION = 274


@pytest.fixture(scope="module")
def pillow():
    from PIL import Image

    from mlxspec._vision import pixels  # noqa: F401  # It lets Pillow write HEIC.

    return Image


def flag(pillow, colours=(RED, GREEN, BLUE, WHITE)):
    """It is 96 wide and 64 high, with a colour in each quarter."""
    return pillow.fromarray(np.array(colours, np.uint8).reshape(2, 2, -1).repeat(32, axis=0).repeat(48, axis=1))


def assert_looks(data, colours=(RED, GREEN, BLUE, WHITE), within=8):
    image = Image.of(data)
    assert image.check() == (64, 96)
    seen = np.asarray(image.decoded())[16::32, 24::48].reshape(4, 3)
    np.testing.assert_allclose(seen, colours, atol=within)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "HEIF", "AVIF", "BMP", "TIFF"])
def test_each_format_is_read(pillow, kind):
    assert_looks(encoded(flag(pillow), kind))


@pytest.mark.parametrize("kind", ["JPEG", "HEIF", "PNG", "WEBP"])
def test_a_phones_photo_is_turned_upright(pillow, kind):
    exif = pillow.Exif()
    exif[ORIENTATION] = 6  # A viewer turns it a quarter clockwise.
    data = encoded(flag(pillow).rotate(90, expand=True), kind, exif=exif.tobytes())
    assert_looks(data)
    assert_looks(pillow.open(io.BytesIO(data)))


def test_transparency_is_put_on_white(pillow):
    layers = flag(pillow, [(*RED, 255), (0, 0, 0, 0), (0, 0, 0, 135), (*BLUE, 255)])
    assert_looks(encoded(layers), [RED, WHITE, GREY, BLUE])
    assert_looks(layers, [RED, WHITE, GREY, BLUE])
    indexed = flag(pillow, [RED, (0, 0, 0), GREEN, BLUE]).quantize()
    for kind in ("PNG", "GIF"):
        assert_looks(encoded(indexed, kind, transparency=indexed.getpixel((90, 0))), [RED, WHITE, GREEN, BLUE])


def test_grey_and_cmyk_keep_their_look(pillow):
    greys = [(level,) * 3 for level in (0, 80, 160, 255)]
    grey = flag(pillow, greys).convert("L")
    assert_looks(encoded(grey, "JPEG"), greys)
    assert_looks(encoded(pillow.fromarray(np.asarray(grey).astype(np.uint16) * 257)), greys)
    assert_looks(encoded(flag(pillow).convert("CMYK"), "JPEG"))


def test_a_colour_profile_is_heeded_unless_it_is_damaged(pillow):
    from PIL import ImageCms

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    assert_looks(encoded(flag(pillow, [BLUE, GREEN, RED, WHITE]), icc_profile=swapped))
    assert_looks(encoded(flag(pillow), icc_profile=srgb[:200]))


def test_an_animation_gives_its_first_frame(pillow):
    assert_looks(encoded(flag(pillow), "GIF", save_all=True, append_images=[flag(pillow, [GREY] * 4)]))


def test_base64_may_be_wrapped_unpadded_or_made_for_urls(pillow):
    data = encoded(seeing.picture(1))
    text = in_base64(data)
    for variant in (text[:76] + "\r\n" + text[76:], text.rstrip("="), text.replace("+", "-").replace("/", "_")):
        assert Image.from_url(f"data:image/png;base64,{variant}").data == data


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "TIFF"]), st.data())
def test_a_damaged_file_is_read_or_refused_but_nothing_else(pillow, kind, draws):
    data = bytearray(encoded(flag(pillow), kind))
    data[draws.draw(st.integers(0, len(data) - 1))] = draws.draw(st.integers(0, 255))
    try:
        assert Image(bytes(data[: draws.draw(st.integers(0, 2 * len(data)))])).decoded().mode == "RGB"
    except ImageError as error:
        assert str(error).startswith("The image ")


def claiming(width, height):
    """A PNG's header, with no pixels behind it."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


@pytest.fixture(scope="module")
def engine(seer):
    return mlxspec.load(seer("qwen3_5"), max_tokens=4)


REFUSED = {
    "not a picture": lambda: [b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 10 10\n"],
    "damaged": lambda: [encoded(seeing.picture(1))[:-200]],
    "more than 32 MB": lambda: [bytes(images.MAX_BYTES + 1)],
    "more than 80 million pixels": lambda: [claiming(10_000, 10_000)],
    "80 million pixels. Scale": lambda: [claiming(60_000, 60_000)],
    "1,000 million pixels in all": lambda: [claiming(8000, 9000)] * 14,
    "more than 200 images": lambda: [encoded(seeing.picture(1))] * 201,
    "Crop it": lambda: [seeing.picture(1, 2, 600)],
    "No such file": lambda: ["missing.png"],
    "not int": lambda: [7],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("words", REFUSED)
def test_a_bad_image_is_refused_before_the_reply_begins(engine, words):
    with pytest.raises(mlxspec.MlxspecError, match=words):
        engine.stream("What is it?", images=REFUSED[words]())


def test_paths_bytes_pillow_and_parts_give_one_reply(engine, tmp_path):
    def scores(prompt="What?", **options):
        engine.clear_cache()
        return engine.generate(prompt, logprobs=0, max_tokens=1, **options).logprobs

    picture = seeing.picture(1)
    picture.save(path := tmp_path / "a.png")
    url = {"type": "image_url", "image_url": {"url": data_url(picture)}}
    found = [scores(images=given) for given in ([path], str(path), [encoded(picture)], [picture])]
    found.append(scores([{"role": "user", "content": [url, {"type": "text", "text": "What?"}]}]))
    assert found == [scores([user(path, "What?")])] * 5
    assert found[0] != scores(images=[seeing.picture(2)])


def test_text_in_a_message_never_names_a_file(engine, tmp_path):
    seeing.picture(1).save(path := tmp_path / "a.png")
    for part in ({"type": "image", "image": str(path)}, {"type": "image_url", "image_url": {"url": path.as_uri()}}):
        with pytest.raises(mlxspec.MlxspecError, match="never opened"):
            engine.generate([{"role": "user", "content": [part]}])


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "smolvlm"])
def test_an_image_of_any_size_fills_the_rows_that_were_counted_for_it(seer, name):
    core = mlxspec.load(seer(name), method="none")._core
    for height, width in [(1, 1), (3, 3), (3, 200), (130, 4), (33, 47)]:
        (span,) = core.encode([user(seeing.picture(1, height, width))], core.defaults).images.spans
        assert span.encode().shape == (span.rows, seeing.WIDTH)


def test_a_large_image_is_scaled_down_and_counts_against_the_context(seer):
    engine = mlxspec.load(seer("qwen3_5"), max_context=3000)
    large = seeing.picture(1, 900, 1600)
    (span,) = engine._core.encode([user(large)], engine._core.defaults).images.spans
    assert (span.height, span.width) == (33, 60)
    with pytest.raises(mlxspec.MlxspecError, match="context holds 3000"):
        engine.stream("Which?", images=[large, large])


def test_a_text_model_says_that_it_cannot_see(checkpoint):
    with pytest.raises(mlxspec.MlxspecError, match=r"cannot see images\. Use a model that sees"):
        mlxspec.load(checkpoint("llama")).stream("What?", images=[seeing.picture(1)])


def test_without_the_extra_the_error_gives_the_command(seer, monkeypatch):
    data = encoded(seeing.picture(1))
    monkeypatch.setattr(extra, "MODULES", ("not_installed",))
    with pytest.raises(mlxspec.MlxspecError, match=r"pip install .*'mlxspec\[vision\]'"):
        mlxspec.load(seer("qwen3_5")).stream("What?", images=[data])
