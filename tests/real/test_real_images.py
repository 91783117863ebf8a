"""The real SmolVLM, on drawn pictures."""

import pytest
from support.seeing import PROTOCOLS, needs_the_extra
from support.servers import serving

import mlxspec

pytestmark = [pytest.mark.real, needs_the_extra]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image in one sentence."


def drawn(shape, colour):
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (512, 512), "white")
    getattr(ImageDraw.Draw(picture), shape)((110, 110, 400, 400), fill=colour)
    return picture


def test_python_names_what_is_drawn_with_the_same_tokens_under_each_drafter(published, converted):
    drafter = converted("HuggingFaceTB/SmolLM2-135M-Instruct")
    engine = mlxspec.load(published(SMOLVLM), draft_model=drafter, max_tokens=24)
    picture = drawn("rectangle", "blue")
    plain = engine.generate(QUESTION, images=[picture], method="none")
    assert "blue" in plain.answer and "square" in plain.answer
    for method in ("ngram", "draft-model"):
        result = engine.generate(QUESTION, images=[picture], method=method, num_draft_tokens=3)
        assert result.tokens == plain.tokens
    assert result.accepted


def test_the_terminal_reads_print_with_a_conversion(converted, cli, tmp_path):
    from PIL import Image, ImageDraw, ImageFont

    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).text((60, 200), "HELLO 42", fill="black", font=ImageFont.load_default(80))
    picture.save(tmp_path / "print.jpg")
    outcome = cli("run", converted(SMOLVLM), "What does the text say?", "--image", tmp_path / "print.jpg", "-m", 16)
    assert "hello" in outcome.out.lower() and "42" in outcome.out


def test_each_protocol_names_what_is_drawn(published, tmp_path):
    with serving(published(SMOLVLM), tmp_path, "--sampling", "greedy") as server:
        for protocol in PROTOCOLS.values():
            body = protocol.body([protocol.question(drawn("ellipse", "red"), QUESTION)], 24)
            answer = protocol.answer(server.http.post(protocol.route, json=body, timeout=300).json())
            assert "red" in answer and "circle" in answer
