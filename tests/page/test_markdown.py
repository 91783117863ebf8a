"""The trees that the page builds a reply from."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlxspec._serve.page.markdown import render

PIECES = ["\n", "\n\n", "word", " ", "    ", "# ", "- ", "1", ". ", "> ", "```", "**", "`", "|a|b|\n", "|-|-|\n", "---"]
PIECES += ["$$", "\\[", "\\]", "[a]: http://b", "[a]"]


def blocks(source):
    return render(source)["blocks"]


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2:]))


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=25))
@example(["1", ". ", "word", "\n\n", "1", ". ", "word"])
@example(["word", "\n", "$$", "\n", "- ", "word", "\n", "$$"])
def test_rendering_only_the_unsettled_end_gives_what_rendering_the_whole_does(pieces):
    settled, rest = [], ""
    for count, piece in enumerate(pieces, 1):
        rest += piece
        rendered = render(rest)
        assert settled + rendered["blocks"] == blocks("".join(pieces[:count]))
        settled += rendered["blocks"][: rendered["settled"]]
        rest = rest.split("\n", rendered["lines"])[-1]


def test_blocks_before_the_last_are_settled():
    rendered = render("One\n\n```\nTwo\n\n```\n\nThree\nand")
    assert (rendered["settled"], rendered["lines"]) == (2, 7)


@pytest.mark.parametrize("language", ["python", "console", "pycon", "diff", "unknown", ""])
def test_highlighting_keeps_every_character(language):
    code = "\n$ ls <a>\n>>> x = 'é'\t# &amp;\n-last"
    [block] = blocks(f"```{language}\n{code}\n```")
    assert text_of(block) == code


@pytest.mark.parametrize("text", ["List<String> and <b>x</b>", "It costs $5, or $10 with tax.", "Use $HOME/$USER."])
def test_what_only_looks_like_markup_stays_as_it_is(text):
    assert blocks(text) == [["p", {}, text]]


@pytest.mark.parametrize("source", ["$x^2$", "\\(x^2\\)", "$$x^2$$", "So:\n\\[\nx^2\n\\]"])
def test_each_way_to_write_a_formula_is_typeset(source):
    assert str(["msup", {}, ["mi", {}, "x"], ["mn", {}, "2"]]) in str(blocks(source))


def test_a_formula_that_cannot_be_typeset_is_shown_as_written():
    assert blocks("\\(\\frac{\\)") == [["p", {}, ["code", {}, "\\frac{"]]]


def test_only_links_to_the_web_and_to_mail_are_links():
    source = "[a](HTTPS://b.test) [c](/page/state) [d](ssh://e) ![f](data:image/png;base64,AA==)"
    [[_, _, link, *rest]] = blocks(source)
    assert (link, "".join(rest)) == (["a", {"href": "HTTPS://b.test"}, "a"], " c d Image: f")
