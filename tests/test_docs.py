"""The manual's links lead somewhere, and its commands and Python examples run.

They run as they are written, in a new folder and home. A stand-in for the Hub has a tiny model for each known name.
"""

import io
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import pytest
import typer
from markdown_it import MarkdownIt
from support import ROOT, hub_stand_in, manual
from support.seeing import needs_the_extra
from support.tiny import seeing

import mlxspec
from mlxspec._cli import commands
from mlxspec._machine import cache_folder
from mlxspec._resolve import catalogue
from mlxspec._tools.check import machine, tiny_models
from mlxspec._tools.launch.agents import AGENTS
from mlxspec._tools.train import fit

PAGES = [page for name in ("README.md", "CHANGELOG.md", "docs/*.md", "models/*/README.md") for page in ROOT.glob(name)]
SOURCES = ("mlxspec/**/*.py", "benchmarks/**/*.py", "scripts/*.py", "tests/**/*.py", "models/*.toml", "pyproject.toml")
LOCAL_SERVER = re.compile(r"(127\.0\.0\.1|localhost):\d+")

# A command may use these programs as they are. One that is named nowhere in this file fails the test.
PLAIN_PROGRAMS = {"cat", "curl", "echo", "head", "jq", "printf"}
# These are not run, for these reasons. A script or a test that they name must exist, and mlxspec's flags must parse.
NOT_RUN = {
    **dict.fromkeys(("uv", "pip", "git", "cd", "source", "playwright"), "It installs, or sets up a checkout."),
    **dict.fromkeys(("pytest", "ruff", "mypy", "biome"), "It checks the checkout, as CI does."),
    **dict.fromkeys(("mlxspec launch", *AGENTS), "It needs a real agent."),
    "python": "The scripts take minutes, on real weights.",
    "mlx.launch": "It needs several Macs.",
}
# These are added to a command, and override its own.
SHORTER = {
    "bench": ["--max-tokens", "4", "--repeats", "1"],
    "check": ["--max-tokens", "8"],
    "train": ["--minutes", "0.05"],
}


@cache
def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def links(page):
    for token in tokens(page):
        if token.type in ("link_open", "image"):
            yield token.attrs.get("href", token.attrs.get("src"))
        elif token.type.startswith("html"):
            yield from re.findall(r'(?:href|src)="(.*?)"', token.content)


def anchors(page):
    """As GitHub makes them."""
    found = set()
    for index, token in enumerate(tokens(page)):
        if token.type == "heading_open":
            title = "".join(part.content for part in tokens(page)[index + 1].children)
            stem = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(next(name for n in range(99) if (name := f"{stem}-{n}" if n else stem) not in found))
    return found


def resolves(page, link):
    address = urlsplit(link)
    target = page.parent / unquote(address.path) if address.path else page
    if address.scheme:
        return True
    is_there = target.exists() and target.resolve().is_relative_to(ROOT.resolve())
    return is_there and (not address.fragment or unquote(address.fragment) in anchors(target))


def examples(page):
    """A block in another shell's name is one too, so that it fails and is not passed over."""
    languages = ("sh", "python", "bash", "shell", "zsh", "console", "py")
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def command_lines(block):
    """Yields the words of each. It goes on after a backslash, and within quotes."""
    text = ""
    for line in block.replace("\\\n", "").splitlines(keepends=True):
        text += line
        lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        with suppress(ValueError):
            words, text = list(lexer), ""
            yield from filter(None, split(words, "&&"))
    assert not text, f"A quote is not closed: {text}"


def split(words, separator):
    if separator not in words:
        return [words]
    index = words.index(separator)
    return [words[:index], *split(words[index + 1 :], separator)]


def take(words, flag):
    """Removes a flag or a redirection, and returns its value."""
    if flag not in words:
        return None
    index = words.index(flag)
    del words[index]
    return words.pop(index)


def unwrapped(words):
    """The command that `./uv run` or `python -m` starts."""
    words = [words[0].removeprefix("./"), *words[1:]]
    if words[:2] == ["uv", "run"]:
        while take(words, "--extra"):
            pass
        return unwrapped(words[2:])
    return words[2:] if words[:3] == ["python", "-m", "mlxspec"] else words


def check_without_running(program, *arguments):
    for argument in arguments:
        if argument.startswith(("benchmarks/", "scripts/", "tests/")):
            assert (ROOT / argument.partition("::")[0]).exists(), f"There is no {argument}."
    if program == "mlx.launch":
        program, *arguments = arguments[arguments.index("mlxspec") :]
    if program == "mlxspec":
        name, *flags = arguments
        command = typer.main.get_command(commands.application(name)).commands[name]
        given = command.make_context(name, commands.in_our_spelling(flags)).params
        assert name != "launch" or given["agent"] in AGENTS
        models = given["model"] or ()
        for model in [models] if isinstance(models, str) else models:
            assert catalogue.by_short_name(model) or catalogue.by_name(model) or Path(model).exists(), model


class Reader:
    """Tries a page's examples in order, and agrees to every download. A server runs until the next one is started."""

    def __init__(self, cli, monkeypatch):
        self.cli = cli
        self.monkeypatch = monkeypatch
        self.namespace = {"__name__": "__main__"}
        self.server = ExitStack()
        self.address = None
        self.unwritten = set()  # Commands that were not run would have written these, so none that reads one can run.

    def read(self, page):
        with self.server:
            for block in examples(page):
                assert block.info in ("sh", "python"), f"Mark the block in line {block.map[0] + 1} as sh or python."
                if block.info == "python":
                    source = "\n" * (block.map[0] + 1) + self.with_our_server(block.content)
                    exec(compile(source, page, "exec"), self.namespace)
                    continue
                for words in command_lines(block.content):
                    piped = ""
                    for stage in split(words, "|"):
                        piped = self.run(stage, piped)

    def run(self, words, piped):
        """Returns the command's output."""
        words = [os.path.expandvars(os.path.expanduser(word)) for word in words]
        if source := take(words, "<"):
            piped = Path(source).read_text()
        destination = take(words, ">")
        while words and (setting := re.fullmatch(r"(\w+)=(.*)", words[0])):
            self.monkeypatch.setenv(*setting.groups())
            del words[0]
        output = self.run_program(unwrapped(words), piped) if words else ""
        if destination:
            Path(destination).write_text(output)
        return output

    def run_program(self, words, piped):
        program, *arguments = words
        reads_unwritten = any(argument.partition("/")[0] in self.unwritten for argument in arguments)
        if program in NOT_RUN or " ".join(words[:2]) in NOT_RUN or reads_unwritten:
            check_without_running(*words)
            self.unwritten.add(take(arguments, "--output"))
            return ""
        if words[:2] == ["mlxspec", "serve"]:
            self.serve(arguments)
            return ""
        if program == "mlxspec":
            self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
            if arguments[0] == "bench" and not {"--prompts", "--categories"}.intersection(arguments):
                arguments += ["--prompts", "prompts.jsonl"]  # The built-in suite is far longer.
            outcome = self.cli(*arguments, *SHORTER.get(arguments[0], ()))
            assert outcome.status == 0, f"{shlex.join(words)}\n{outcome.out}{outcome.err}"
            return outcome.out
        assert program in PLAIN_PROGRAMS, f"This test does not know how to try {shlex.join(words)}"
        if program == "curl":
            assert LOCAL_SERVER.search(" ".join(words)), "An example may call only mlxspec's server."
            words = [*map(self.with_our_server, words), "--fail-with-body"]
        done = subprocess.run(words, input=piped, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{shlex.join(words)}\n{done.stdout}{done.stderr}"
        return done.stdout

    def serve(self, arguments):
        self.server.close()
        self.address = self.server.enter_context(manual.serving(arguments))
        headers = {"Authorization": f"Bearer {take(list(arguments), '--api-key')}"}
        assert httpx.get(f"http://{self.address}/v1/models", headers=headers, timeout=60).json()["data"]

    def with_our_server(self, text):
        assert "://" not in re.sub(f"http://{LOCAL_SERVER.pattern}", "", text), "An example may call no other host."
        if LOCAL_SERVER.search(text) and not self.address:
            self.serve(["serve", "qwen3.5-4b"])
        return LOCAL_SERVER.sub(lambda _: self.address, text)


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    return manual.repositories(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def reader(repositories, cli, ticking, tmp_path, monkeypatch):
    kernels = cache_folder()
    with hub_stand_in.serving(monkeypatch, tmp_path) as hub:
        hub.repos = repositories
        monkeypatch.delenv("XDG_CACHE_HOME")  # `cache clear` must not find the user's.
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("mlxspec._backends.cpu.build.cache_folder", lambda: kernels)
        monkeypatch.setattr("mlxspec._cli.questions.consents", lambda question, by_default: True)
        monkeypatch.setattr(fit, "REPORTS", 1)
        monkeypatch.setattr(machine, "DTYPES", dict([*machine.DTYPES.items()][:1]))
        monkeypatch.setattr(tiny_models, "CONFIGS", dict([*tiny_models.CONFIGS.items()][:1]))
        monkeypatch.chdir(tmp_path)
        Path("notes.txt").write_text("The ferry leaves at nine.\n")
        Path("prompts.jsonl").write_text('{"prompt": "Name a river."}\n{"prompt": "Name a lake."}\n')
        seeing.picture(0).save("photo.png")
        yield Reader(cli, monkeypatch)


def each(pages):
    return pytest.mark.parametrize("page", [pytest.param(p, id=str(p.relative_to(ROOT))) for p in sorted(pages)])


@each(PAGES)
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_pages_that_the_code_mentions_exist():
    mentions = {
        (str(path.relative_to(ROOT)), link)
        for pattern in SOURCES
        for path in ROOT.glob(pattern)
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(encoding="utf-8"))
    }
    assert mentions and {(path, link) for path, link in mentions if not resolves(ROOT / "README.md", link)} == set()


@needs_the_extra
@each(filter(examples, PAGES))
def test_examples_run(page, reader):
    reader.read(page)


def tool_loop_ends_with_an_object(folder, monkeypatch):
    (script,) = [block.content for block in examples(ROOT / "docs/python.md") if "smollm3-3b" in block.content]
    assert len(script.splitlines()) < 25
    monkeypatch.setattr(mlxspec, "load", lambda _, load=mlxspec.load, **options: load(folder, **options))
    exec(script, namespace := {"__name__": "__main__"})
    assert [message["role"] for message in namespace["messages"]] == ["user", "assistant", "tool"]
    assert isinstance(namespace["weather"], namespace["Weather"])
    return namespace["weather"]


def test_the_tool_loop_is_a_short_script_of_its_own(repositories, monkeypatch):
    tool_loop_ends_with_an_object(repositories["HuggingFaceTB/SmolLM3-3B"], monkeypatch)


@pytest.mark.real
def test_the_tool_loop_runs_on_the_real_smollm3(request, monkeypatch):
    folder = request.config.getoption("--smollm3") or pytest.skip("needs --smollm3")
    weather = tool_loop_ends_with_an_object(folder, monkeypatch)
    assert (weather.city, weather.temperature_celsius, weather.sky.lower()) == ("Oslo", 23, "sunny")
