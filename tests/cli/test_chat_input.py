"""How `mlxspec chat` reads the user's turns."""

import io
import os
import select
import sys
import termios

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.history import FileHistory
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from mlxspec._cli.chat_input import Unrecorded, keys_held, read_turns, unquoted

ENTER = "\r"
ALT_ENTER = "\x1b\r"
UP = "\x1b[A"
CTRL_C = "\x03"
CTRL_D = "\x04"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.fixture
def typed(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def turns(*keys):
        with monkeypatch.context() as patch, create_pipe_input() as keyboard:
            patch.setattr(sys.stdin, "isatty", lambda: True)
            patch.setattr(sys.stdout, "isatty", lambda: True)
            keyboard.send_text("".join(keys) + CTRL_D)
            with create_app_session(keyboard, DummyOutput()):
                return list(read_turns())

    return turns


def test_a_paste_is_one_turn_and_keeps_its_indentation(typed):
    code = pasted("\r    a = 1\r\n    b = 2\rq\r")
    assert typed(code, ENTER, " q ", ENTER) == ["    a = 1\n    b = 2\nq", "q"]


def test_a_message_can_be_typed_on_several_lines(typed):
    assert typed("a", ALT_ENTER, "b\\", ENTER, "c", UP, "!", ENTER, "d\n") == ["a\nb!\nc", "d"]


def test_triple_quotes_hold_a_message_open(typed):
    turns = typed('"""', ENTER, "  a", ENTER, "/bye", ENTER, '"""', ENTER, pasted('"""Doc."""\rx'), ENTER)
    assert list(map(unquoted, turns)) == ["  a\n/bye", '"""Doc."""\nx']


def test_the_history_lasts_and_is_private(typed, tmp_path):
    assert list(map(type, typed(pasted("café\r+ 2"), ENTER, " secret", ENTER))) == [str, Unrecorded]
    path = tmp_path / "mlxspec/chat_history"
    assert list(FileHistory(path).load_history_strings()) == ["café\n+ 2"]
    assert path.stat().st_mode & 0o077 == 0


def test_a_history_that_cannot_be_saved_is_named_once(typed, tmp_path, notices):
    (tmp_path / "mlxspec").write_text("")
    assert typed("a", ENTER, "b", ENTER) == ["a", "b"]
    assert notices.text.count("history is not saved") == 1


def test_keys_are_held_without_an_echo_while_a_reply_streams(monkeypatch, capsys):
    keyboard, device = os.openpty()
    with open(keyboard, "r+b", buffering=0) as keys, open(device) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        before = termios.tcgetattr(stdin)
        with keys_held():
            assert capsys.readouterr().out == "\x1b[?2004h"
            keys.write(b"early")
            assert select.select([stdin], [], [], 60)[0] and os.read(device, 5) == b"early"
            assert select.select([keys], [], [], 0)[0] == []
        assert termios.tcgetattr(stdin) == before


def test_ctrl_c_drops_the_line_and_goes_on(typed, capsys):
    assert typed("dropped", CTRL_C, "kept", ENTER) == ["kept"]
    assert "Ctrl-D leaves" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_each_piped_line_is_a_turn(monkeypatch, capsys, encoding):
    data = " café \r\n\nr\nlast".encode(encoding)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert list(read_turns()) == ["café", "", "r", "last"]
    assert capsys.readouterr().out == ""
