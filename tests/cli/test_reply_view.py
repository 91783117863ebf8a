"""What a terminal shows of a reply, as a terminal emulator reads it."""

import io
import logging
import re

import pyte
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rich.console import Console

from mlxspec._chat.events import Reasoning, Text
from mlxspec._cli import reply_view
from mlxspec._errors import log

WIDTH = 30
HEIGHT = 8
BLOCKS = [
    "# Title",
    "Some **bold** words that have to be wrapped.",
    "1. one\n2. two\n\n   more of two",
    "- a\n  - b",
    "```python\nx = 1\n\n\ny = 2\n```",
    "| a | b |\n|---|---|\n| 1 | a longer cell |",
    "> quoted",
    "Underlined\n===",
    "日本語の文は、一文字が二列を占めるので、早く折り返される。",
]


@pytest.fixture
def terminal(monkeypatch):
    """Returns a function that streams events, and gives all that was written. It draws after each of them."""
    monkeypatch.setattr(reply_view, "FRAME_SECONDS", 0)
    monkeypatch.setattr(reply_view, "DRAWING_SHARE", float("inf"))

    def stream(events, after_each=lambda output: None):
        output = io.StringIO()
        size = {"width": WIDTH, "height": HEIGHT, "force_terminal": True, "_environ": {"TERM": "xterm"}}
        monkeypatch.setattr(reply_view, "Console", lambda theme: Console(file=output, theme=theme, **size))
        with reply_view.reply_view() as view:
            for event in events:
                view.add(event)
                view.draw()
                after_each(output)
        return output.getvalue()

    return stream


def emulated(output):
    screen = pyte.HistoryScreen(WIDTH, HEIGHT, history=1000)
    pyte.Stream(screen).feed(output.replace("\n", "\r\n"))
    return [*screen.history.top, *(screen.buffer[row] for row in range(HEIGHT))]


def shown(output):
    """The text on the screen, after what has scrolled off it."""
    lines = ("".join(row[column].data for column in range(WIDTH)).rstrip() for row in emulated(output))
    return "\n".join(lines).rstrip()


def words(text):
    return [Text(word) for word in re.findall(r"\s*\S+", text)]


def test_markdown_is_rendered_and_lines_break_between_words(terminal):
    source = (
        "# Plan\n\nSome **bold** words that have to be wrapped.\nA line.\n\n- one\n- two\n\n```python\nif x:\n  y\n```"
    )
    output = terminal(words(source))
    expected = "Plan\n\nSome bold words that have to\nbe wrapped.\nA line.\n\n • one\n • two\n\nif x:\n  y"
    assert shown(output) == expected
    rows = emulated(output)
    assert "".join(rows[2][column].data for column in range(WIDTH) if rows[2][column].bold) == "bold"
    assert rows[9][0].fg != "default" == rows[9][3].fg


def test_reasoning_is_dim_and_not_markdown(terminal):
    output = terminal([Reasoning("Is it"), Reasoning(" *so*?"), Text("Yes.")])
    assert shown(output) == "Is it *so*?\n\nYes."
    assert set(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", output)) == {"Is it", "Is it *so*?"}


def test_code_taller_than_the_screen_is_shown_as_it_comes_and_is_kept_once(terminal):
    code = [f"x{number} = {number}" for number in range(2 * HEIGHT)]
    last_lines = []
    events = [Text("```python"), *(Text("\n" + line) for line in code)]
    output = terminal(events, lambda output: last_lines.append(shown(output.getvalue()).rpartition("\n")[2]))
    assert last_lines[1:] == code
    assert shown(output) == "\n".join(code)


def test_the_screen_does_not_depend_on_how_the_text_was_cut(terminal):
    @settings(max_examples=10)
    @given(st.lists(st.sampled_from(BLOCKS), max_size=4), st.sampled_from(["\n", "\n\n", "\r\n"]), st.integers(1, 9))
    @example(BLOCKS, "\n\n", 7)
    def check(blocks, gap, size):
        text = gap.join(blocks)
        parts = [Text(text[start : start + size]) for start in range(0, len(text), size)]
        assert shown(terminal(parts)) == shown(terminal([Text(text)]))

    check()


@pytest.mark.parametrize("kind", [Text, Reasoning])
@pytest.mark.parametrize(
    "text", ["[red]a[/red] [/b] :smile:", "List<String> a <div>", "<script>\nb", "[1]: http://a.example"]
)
def test_markup_stays_text(terminal, kind, text):
    assert shown(terminal([kind(text)])) == text


@pytest.mark.parametrize("kind", [Text, Reasoning])
@pytest.mark.parametrize("text", ["\x1b]0;t\x07", "\x9b5m", "&#27;[5m", "<http://a/%1b%5b5m>", "[a](http://b)"])
def test_a_reply_cannot_write_an_escape_sequence(terminal, kind, text):
    output = terminal([kind(text)])
    assert re.findall(r"\x1b\]|\x1b\[5m|[\x07\x9b]", output) == []
    assert shown(output)


def test_a_table_loses_no_character(terminal):
    output = terminal([Text(f"| a | b |\n|---|---|\n| {'x' * 40} | {'y' * 40} |")])
    assert (shown(output).count("x"), shown(output).count("y")) == (40, 40)


def test_a_notice_does_not_garble_the_reply(terminal):
    def notice_after_the_first(output):
        if "three" not in output.getvalue():
            handler = logging.StreamHandler(output)
            log.addHandler(handler)
            log.warning("A notice.")
            log.removeHandler(handler)

    output = terminal([Text("one\ntwo"), Text("\nthree")], notice_after_the_first)
    assert shown(output) == "A notice.\none\ntwo\nthree"
