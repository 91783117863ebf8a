"""`--image`, and files that are dropped into a chat."""

import io
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.seeing import needs_the_extra
from support.tiny import seeing

import mlxspec
from mlxspec._cli import dropped
from mlxspec._vision.image import Image

pytestmark = needs_the_extra
SCREENSHOT = "Screenshot 2026-01-05 at 9.41.03\u202fAM.png"


@pytest.fixture
def pictures(tmp_path):
    paths = [tmp_path / SCREENSHOT, tmp_path / "b.JPG"]
    for seed, path in enumerate(paths):
        seeing.picture(seed).save(path)
    return paths


@pytest.fixture
def typing(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_generate_and_run_give_pythons_reply(cli, seer, pictures):
    folder = seer("gemma4_dense")
    expected = mlxspec.load(folder).generate("Which?", images=pictures, max_tokens=8)
    flags = ["--image", pictures[0], "--image", pictures[1], "-m", 8, "--json"]
    for command in (["generate", "--model", folder, "-p", "Which?"], ["run", folder, "Which?"]):
        found = cli(*command, *flags).json()
        assert (found["tokens"], found["prompt_tokens"]) == (expected.tokens, expected.prompt_tokens)


def test_a_bad_image_is_refused_before_a_model_is_looked_for(cli, pictures, tmp_path):
    cli("run", "nobody/nothing", "Which?", "--image", tmp_path / "none.png").refused("none.png", "No such file")
    pictures[1].write_text("<html>")
    cli("generate", "--model", "nobody/nothing", "--image", pictures[1]).refused("b.JPG", "not a picture")


def test_a_text_model_refuses_an_image(cli, checkpoint, pictures):
    cli("generate", "--model", checkpoint("llama"), "--image", pictures[0]).refused("cannot see images")


def test_a_chat_shows_the_model_its_first_image_and_each_dropped_one_once(cli, seer, pictures, typing, encodings):
    typing(f"What is it?\nAnd {shlex.quote(str(pictures[0]))}?\nSure?\n".replace("'?", "' ?"))
    outcome = cli("run", seer("gemma4_dense"), "--image", pictures[1], "-m", 3)
    assert outcome.status == 0 and f"Added the image {SCREENSHOT}" in outcome.err
    assert encodings == [Image.from_file(path).digest for path in reversed(pictures)]


def test_a_text_model_gets_a_dropped_path_as_text(cli, checkpoint, pictures, typing):
    typing(f"Resize {pictures[1]}\n")
    outcome = cli("chat", "--model", checkpoint("llama"), "-m", 3)
    assert outcome.status == 0 and "gets only the path" in outcome.err and "error" not in outcome.err


def with_backslashes(path):
    return "".join(f"\\{letter}" if letter in " '\"()&\\" else letter for letter in str(path))


@given(
    st.text(" a.'\"()&\\é\u202f%", min_size=1, max_size=6),
    st.sampled_from([with_backslashes, lambda path: "'" + str(path).replace("'", "'\\''") + "'", Path.as_uri]),
)
def test_a_path_is_found_however_a_terminal_spells_it(tmp_path_factory, stem, spell):
    path = tmp_path_factory.getbasetemp() / f"dropped {stem}.png"
    path.touch()
    assert dropped.split(f"What's in {spell(path)} and {spell(path)} ") == ["What's in", path, "and", path]


def test_only_a_path_to_an_image_that_exists_is_taken(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert dropped.split("Is it ~/b.JPG?") == ["Is it", pictures[1], "?"]
    for turn in (f"Use `{pictures[1]}`", f" {tmp_path}/none.png ", "b.JPG", f"{pictures[1]}.bak"):
        assert dropped.split(turn) == [turn]


def test_text_alone_imports_nothing_for_images(seer):
    code = "import sys, mlxspec; engine = mlxspec.load(sys.argv[1]); engine.generate('Hello', max_tokens=2); "
    code += "print({'mlx_vlm', 'pillow_heif'} & sys.modules.keys(), engine._core.sight._found)"
    done = subprocess.run([sys.executable, "-c", code, seer("smolvlm")], capture_output=True, text=True)
    assert done.stdout == "set() None\n", done.stderr
