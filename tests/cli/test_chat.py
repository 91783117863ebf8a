"""`mlxspec chat`, from a pipe and through a pseudo-terminal."""

import io
import os
import re
import shutil
import signal
import sys
import weakref

import pexpect
import pyte
import pytest
from support.tiny.agent import write_agent

import mlxspec
from mlxspec._api import load_core
from mlxspec._chat.images import marked, question
from mlxspec._cli import saved_chats, terminal
from mlxspec._cli.chat import answer_once
from mlxspec._cli.chat_input import Unrecorded
from mlxspec._engine import opening
from mlxspec._engine.conversation import Conversation
from mlxspec._vision.image import Image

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
    outcome = piped(b"one\n/stats\n\ntwo\nr\nthree\nq\nnever\n", "--model", checkpoint("llama"), "-m", 8)
    assert outcome.status == 0 and outcome.err.count("Stopped.") == 1
    assert re.search(r"Stopped.\nPrompt: .*\nReply: [3-7] tokens", outcome.err)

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
    turns = [b"/help", b"/stats", b"/think", b"/etc/hosts is?", b"/stats", b"/clear the table", b"/Sav x y", b"/clear"]
    turns += [b"/set", b"/set colour red", b"/set temp hot", b"/file", b"/file no/such", b"/think hard", b"/load no"]
    turns += [b"/save", b"/save ../x", b"/retry", b'"""/no_think hi"""', leave, b"never"]
    outcome = piped(b"\n".join(turns), "--model", checkpoint("llama"), "-m", 2)
    assert outcome.status == 0
    assert asked == [[{"role": "user", "content": text}] for text in ("/etc/hosts is?", "/no_think hi")]
    used = len("<user\n/etc/hosts is?>\n<assistant\n") + 2
    for words in ("/think [on|off]", "no figures", "does not reason", f"Context: {used} of", "Did you mean /save?"):
        assert words in outcome.err
    assert outcome.err.count("error: ") == 9 and "/clear takes nothing" in outcome.err


def test_settings_and_the_system_prompt_reach_the_next_reply(checkpoint, piped):
    turns = b'/set system """Be\nbrief"""\n/set parameter temperature 2\n/set seed 4\n/set max-tokens 5\na\n'
    outcome = piped(turns + b"/system off\n/set temp 0\n/retry\n", "--model", checkpoint("llama"), "-m", 2)
    engine = mlxspec.load(checkpoint("llama"), max_tokens=5)
    first, second = engine.generate("a", system_prompt="Be\nbrief", temp=2, seed=4), engine.generate("a")
    assert outcome.out == f"{first.text}\n{second.text}\n" and first.text != second.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_goes_with_the_next_question_only(checkpoint, piped, asked, tmp_path, encoding):
    (tmp_path / "Bob's notes.txt").write_bytes("café\r\n2\r\n".encode(encoding))
    (tmp_path / "a.pdf").write_bytes(b"%PDF-1.7")
    turns = f"/file {tmp_path}/a.pdf\n/file {tmp_path}/Bob's notes.txt\nWhat?\nAnd?\n"
    outcome = piped(turns.encode(), "--model", checkpoint("llama"), "-m", 1)
    assert [part["text"] for part in asked[1][0]["content"]] == ["Bob's notes.txt:\n\ncafé\n2\n", "What?"]
    assert asked[1][2]["content"] == "And?" and "a.pdf is not plain text" in outcome.err


def test_a_file_that_does_not_fit_does_not_block_the_chat(checkpoint, piped, asked, tmp_path):
    (tmp_path / "long").write_text("x" * 99)
    piped(f"/file {tmp_path}/long\na\nb\n".encode(), "--model", checkpoint("llama"), "-m", 1, "--max-context", 64)
    assert asked[-1] == [{"role": "user", "content": "b"}]


def test_another_model_takes_over_once_the_first_is_freed(checkpoint, thinker, piped, asked, monkeypatch, tmp_path):
    cores = []
    open_core = opening.open_core

    def open_alone(resolved):
        assert not any(core() for core in cores)
        core = open_core(resolved)
        cores.append(weakref.ref(core))
        return core

    monkeypatch.setattr(opening, "open_core", open_alone)
    broken = shutil.copytree(thinker, tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{")
    turns = f"a\n/model {tmp_path}/absent\n/model {broken}\nb\n/model {thinker}\nc\n"
    outcome = piped(turns.encode(), "--model", checkpoint("llama"), "-m", 3)
    assert outcome.status == 0 and outcome.err.count("error: ") == 2 and len(cores) == 3
    assert outcome.out.endswith(f"{REASONED}\n") and [turn["content"] for turn in asked[2][::2]] == ["a", "b", "c"]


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


def test_piped_text_joins_a_question_that_has_no_quotes(checkpoint, cli, asked, monkeypatch):
    def run(data, *words):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return cli("run", checkpoint("llama"), *words, "-m", 1)

    run("\ufeffone\r\n\ufefftwo\r\n".encode(), "Is", "5", "-", "3", "in", "C:\\new?")
    run(b"", "Alone?")
    run(b"one\n", "-")
    run(b"\x89PNG\0", "What?").refused("--image")
    assert asked == ["one\ntwo\n\nIs 5 - 3 in C:\\new?", "Alone?", "one\n"]
    assert saved_chats.recent() == []


def test_generate_names_piped_text_that_it_leaves_unread(checkpoint, cli, monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, b"next\n")
    os.close(writing)
    with open(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert "Standard input is not read" in cli("generate", checkpoint("llama"), "-m", 1).err
        assert pipe.read() == "next\n"
        assert "Standard input" not in cli("generate", checkpoint("llama"), "-m", 1).err


def test_the_last_chat_is_resumed_from_any_folder(checkpoint, piped, cli, monkeypatch, tmp_path):
    cli("run", "--resume").refused("no chat to resume")
    monkeypatch.chdir(checkpoint("llama").parent)
    flags = ["--model", "llama", "-m", 4, "--system-prompt", "Be brief"]
    whole = piped(b"a\nb\n", *flags).out
    piped(b"other\n/clear\na\n", *flags)
    piped(b"/set temp 1\n", *flags)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"b\n")))
    assert whole.endswith("\n" + cli("run", "--resume").out)
    assert cli("run", checkpoint("llama"), "--resume", "-m", 1, "c").status == 0
    last = saved_chats.last()
    assert [turn["content"] for turn in last.messages[::2]] == ["a", "b", "c"]
    assert last.settings == {"system_prompt": "Be brief", "max_tokens": 1}
    assert all(path.stat().st_mode & 0o077 == 0 for path in [saved_chats.folder(), *saved_chats.folder().rglob("*")])


def test_a_kill_loses_only_the_reply_in_progress(checkpoint, piped, cli, asked, monkeypatch):
    on_disk = []
    monkeypatch.setattr(terminal, "show", lambda *_: on_disk.append(saved_chats.recent()[0].read_bytes()))
    piped(b"a\nb\n", "--model", checkpoint("llama"), "-m", 2)
    saved_chats.recent()[0].write_bytes(on_disk[-1])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"/retry\n")))
    assert "got no reply" in cli("run", "--resume").err
    assert asked[2] == asked[1] and len(asked[2]) == 3


def test_a_named_chat_outlasts_the_recent_ones_and_is_never_overwritten(checkpoint, piped, asked, monkeypatch):
    flags = ["--model", checkpoint("llama"), "-m", 1]
    piped(b"old\n/save my trip\n", *flags)
    outcome = piped(b"/system Hi\nnew\n/save my trip\n", *flags)
    displaced = re.search(r"now, as (\S+)\.", outcome.err)[1]
    assert saved_chats.find(displaced).messages[0]["content"] == "old"
    monkeypatch.setattr(saved_chats, "RECENT_KEPT", 1)
    outcome = piped(b"x\n/load\n/load my trip\n/system\ny\n", *flags)
    assert re.search("my trip +new", outcome.err) and 'system_prompt: "Hi"' in outcome.err
    assert [turn["content"] for turn in asked[-1][::2]] == ["new", "y"] and len(saved_chats.recent()) == 1


def test_a_message_after_a_space_is_in_no_file(checkpoint, piped, asked, monkeypatch):
    monkeypatch.setattr("mlxspec._cli.chat_session.read_turns", lambda *_: ["a", Unrecorded("secret"), "/save x", "b"])
    piped(b"", "--model", checkpoint("llama"), "-m", 1)
    assert len(asked[-1]) == 5 and [turn["content"] for turn in saved_chats.last().messages[::2]] == ["a", "b"]
    assert not any(b"secret" in path.read_bytes() for path in saved_chats.folder().rglob("*.json"))


def test_a_picture_is_saved_whole():
    saved_chats.write(saved_chats.Chat(model="m", messages=[question(Image(b"\xff\0"), "?")]), saved_chats.new_path())
    assert marked(saved_chats.last().messages)[1][0].data == b"\xff\0"


@pytest.mark.parametrize(
    ("stored", "words"),
    [("{", "Mend"), ("[]", "Mend"), ('{"model": "m", "messages": [{}]}', "Mend"), ('{"version": 2}', "newer mlxspec")],
)
def test_a_chat_that_cannot_be_read_is_named_and_left(cli, stored, words):
    path = saved_chats.new_path()
    path.parent.mkdir(parents=True)
    path.write_text(stored)
    cli("run", "--resume").refused(str(path), words)
    assert path.read_text() == stored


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
    assert any(line.startswith("/nonsense is not a command. /help lists them.") for line in lines)
