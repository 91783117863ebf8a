"""`mlxspec chat`, from a pipe and through a pseudo-terminal."""

import io
import os
import shutil
import signal
import sys

import pexpect
import pyte
import pytest
from support.tiny.agent import write_agent

import mlxspec
from mlxspec._api import load_core
from mlxspec._cli import terminal
from mlxspec._cli.chat import answer_once
from mlxspec._engine.conversation import Conversation

REASONED = "I should look.</think>\n\nChecking."


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("thinker"))


@pytest.fixture
def piped(cli, monkeypatch):
    def chat(data, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"))
        return cli("chat", *flags)

    return chat


@pytest.fixture
def asked(monkeypatch):
    """The messages that each reply was given."""
    seen = []
    stream = Conversation.stream

    def note(conversation, messages, *arguments, **keywords):
        seen.append(messages)
        return stream(conversation, messages, *arguments, **keywords)

    monkeypatch.setattr(Conversation, "stream", note)
    return seen


def test_chat_keeps_its_cache_and_survives_ctrl_c(checkpoint, piped, monkeypatch):
    show = terminal.show
    shown = []

    def press_ctrl_c_at_the_third_token(chunk, colour):
        show(chunk, colour)
        shown.append(chunk)
        if len(shown) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(terminal, "show", press_ctrl_c_at_the_third_token)
    outcome = piped(b"one\n\ntwo\nr\nthree\nq\nnever\n", "--model", checkpoint("llama"), "-m", 8)
    assert outcome.status == 0 and outcome.err.count("Stopped.") == 1

    engine = mlxspec.load(checkpoint("llama"), max_tokens=8)
    second, third = [chunk.result for chunk in shown if chunk.result]
    said = outcome.out.removesuffix(f"\n{second.text}\n{third.text}\n")
    assert said.startswith("".join(chunk.text for chunk in shown[:3])) and said != outcome.out
    turns = zip(["user", "assistant", "user"], ["one", said, "two"], strict=True)
    assert second.tokens == engine.generate([{"role": role, "content": text} for role, text in turns]).tokens
    assert second.cached_tokens >= len("<user\none>\n<assistant")
    assert third.tokens == engine.generate("three").tokens


@pytest.mark.parametrize("leave", [b"/bye", b"exit", b"q"])
def test_commands_do_not_go_to_the_model(checkpoint, piped, asked, leave):
    turns = b"/help\n/stats\n/think\n/tmp\n/stats\n/clear\n/clear the table\n" + leave + b"\nnever\n"
    outcome = piped(turns, "--model", checkpoint("llama"), "-m", 2)
    assert asked == [[{"role": "user", "content": text}] for text in ("/tmp", "/clear the table")]
    used = len("<user\n/tmp>\n<assistant\n") + 2
    for words in ("/think [on|off]", "no figures", "does not reason", f"Context: {used} of"):
        assert words in outcome.err


@pytest.mark.parametrize(
    "off", [["--thinking", "off"], ["--thinking-budget", 0], ["--chat-template-config", '{"enable_thinking": false}']]
)
def test_think_switches_reasoning_however_it_was_turned_off(thinker, piped, asked, off):
    outcome = piped(b"a\n/think\nb\n/think on\nc\n/think\nd\n", "--model", thinker, "-m", 3, *off)
    assert outcome.out == f"It is sunny.\n{REASONED}\n{REASONED}\nIt is sunny.\n"
    assert asked[2][3] == {"role": "assistant", "content": "Checking.", "reasoning_content": "I should look."}


def test_think_starts_from_the_templates_own_default(thinker, piped, tmp_path):
    folder = shutil.copytree(thinker, tmp_path / "quiet")
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("enable_thinking is false", "not enable_thinking"))
    assert piped(b"a\n/think\nb\n", "--model", folder, "-m", 3).out == f"It is sunny.\n{REASONED}\n"


def test_chat_samples_as_the_model_recommends(thinker, piped, tmp_path):
    def chat(folder, *flags):
        return piped(b"a\n", "--model", folder, "-m", 3, "--seed", 1, *flags)

    folder = shutil.copytree(thinker, tmp_path / "hot")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 99}')
    assert chat(folder).out == chat(thinker, "--temp", 99).out != f"{REASONED}\n"
    greedy = chat(thinker)
    assert chat(folder, "--sampling", "greedy").out == greedy.out == f"{REASONED}\n" and "greedy" not in greedy.err


def test_a_message_that_does_not_fit_is_dropped_and_the_chat_goes_on(checkpoint, piped, asked):
    outcome = piped(b"x" * 99 + b"\nshort\n", "--model", checkpoint("llama"), "-m", 1, "--max-context", 64)
    assert outcome.status == 0 and "/clear starts over" in outcome.err
    assert asked[-1] == [{"role": "user", "content": "short"}]


def test_one_answer_is_rendered_only_on_a_terminal(thinker, capsys, monkeypatch):
    core = load_core(thinker, max_tokens=3)
    answer_once(core, "a")
    assert capsys.readouterr().out == REASONED + "\n"
    monkeypatch.setattr(terminal, "can_redraw", lambda: True)
    answer_once(core, "a")
    assert capsys.readouterr().out.split() == ["I", "should", "look.", "Checking."]


def test_three_lines_pasted_into_a_terminal_are_one_message(thinker, tmp_path):
    screen = pyte.Screen(100, 40)
    emulator = pyte.Stream(screen)
    arguments = ["-m", "mlxspec", "chat", "--model", str(thinker), "-m", "3", "--backend", "stock"]
    settings = os.environ | {"TERM": "xterm", "XDG_CACHE_HOME": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(sys.executable, arguments, env=settings, dimensions=(40, 100), encoding="utf-8") as chat:

        def wait_for(text):
            chat.expect_exact(text, timeout=120)
            emulator.feed(chat.before + text)

        wait_for(">>")
        chat.send("\x1b[200~one\r  two\rq\x1b[201~\r")
        wait_for("length limit")
        wait_for(">>")
        chat.send("/stats\r/nonsense\r/bye\r")
        chat.expect(pexpect.EOF, timeout=120)
        emulator.feed(chat.before)
    assert chat.exitstatus == 0

    lines = [line.rstrip() for line in screen.display]
    lines = lines[lines.index(">> one") :]
    assert lines[:6] == [">> one", "..   two", ".. q", "I should look.", "", "Checking."]
    assert lines[6].startswith("3 tokens, ") and lines[7:9] == ["", ">> /stats"]
    assert lines[9].startswith(f"Prompt: {len('<user.one.  two.q>.<assistant.T')} tokens")
    assert "/nonsense is not a command. /help lists them." in lines
