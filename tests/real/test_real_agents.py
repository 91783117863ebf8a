"""The real coding agents, through `mlxspec launch`. Run with `--agents FOLDER`, which holds their commands.

Each runs with an empty home and environment, in a network namespace that has only loopback. That needs Linux.
"""

import base64
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
from support import ROOT
from support.tiny import coder

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "AIDER_ANALYTICS": "false",
    "AIDER_CHECK_UPDATE": "false",
    "HF_HUB_OFFLINE": "1",
}
# These arguments have each agent answer without asking for permission. The question follows them.
UNATTENDED = {
    "claude": ["--allowedTools=Bash", "-p"],
    "codex": ["exec", "--skip-git-repo-check", "-s", "danger-full-access", "-c", "analytics.enabled=false"],
    "opencode": ["run"],
    "aider": ["--no-git", "--yes-always", "--no-show-release-notes", "--no-pretty", "hello.txt", "-m"],
}
# Each of these has the name of its shell tool, and of that tool's argument.
SHELLS = {"claude": ("Bash", "command"), "codex": ("exec_command", "cmd"), "opencode": ("bash", "command")}
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def model(tmp_path):
    """Writes the scripted model, whose tokenizer is trained on English like the agents' prompts."""
    corpus = [page.read_text() for page in sorted((ROOT / "docs").glob("*.md"))]
    return partial(coder.write_coder, tmp_path / "scripted", corpus)


@pytest.fixture
def launch(request, tmp_path, project):
    if not (commands := request.config.getoption("--agents")):
        pytest.skip("needs --agents")
    home = tmp_path / "home"
    home.mkdir()
    path = [os.path.abspath(commands), os.path.dirname(shutil.which("node")), "/usr/bin", "/bin", "/usr/sbin", "/sbin"]
    environment = NO_TELEMETRY | {"HOME": str(home), "PATH": os.pathsep.join(path), "PYTHONPATH": str(ROOT)}

    def run(agent, model, *passed_on):
        command = [sys.executable, "-m", "mlxspec", "launch", agent, "--model", model, "--backend", "stock"]
        done = subprocess.run(
            [*ISOLATED, "timeout", "150", *command, *UNATTENDED[agent], *passed_on, "Prove it."],
            env=environment,
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        done.log = (home / ".cache" / "mlxspec" / "logs" / f"{agent}.log").read_text()
        print(done.stdout, done.stderr, done.log)
        assert "prompt of" in done.log and "ERROR" not in done.log
        return done

    return run


def shell_call(agent, command):
    tool, key = SHELLS[agent]
    return tool, {key: command} | ({"description": "Prove it"} if agent == "opencode" else {})


def assert_proved(done):
    assert done.returncode == 0
    assert done.stdout.strip().endswith(coder.SUCCESS)
    assert "refused" not in done.log
    prompt, cached = map(int, re.findall(r"prompt of (\d+) tokens \((\d+) cached", done.log)[-1])
    assert cached > 0.95 * prompt


@pytest.mark.parametrize("agent", SHELLS)
def test_an_agent_runs_a_tool_and_answers(launch, model, agent):
    assert_proved(launch(agent, model(*shell_call(agent, coder.COMMAND))))


def test_aider_edits_a_file(launch, model, project):
    assert launch("aider", model("unused", {"as": "aider makes no calls"})).returncode == 0
    assert (project / "hello.txt").read_text() == "Hello from the script.\n"


@pytest.mark.parametrize(("agent", "tool", "key"), [("claude", "Read", "file_path"), ("codex", "view_image", "path")])
def test_a_conversation_goes_on_after_a_picture(launch, model, project, agent, tool, key):
    picture = project / "pixel.png"
    picture.write_bytes(base64.b64decode(PIXEL))
    assert_proved(launch(agent, model(tool, {key: str(picture)}, proof="image omitted")))


def test_claude_code_loads_a_deferred_tool(launch, model):
    assert_proved(launch("claude", model("ToolSearch", {"query": "select:CronList"}, proof="You can now call")))


def test_codex_runs_a_tool_of_a_namespace(launch, model):
    assert_proved(launch("codex", model("goals__create_goal", {"objective": coder.PROOF})))


def test_codex_runs_a_custom_tool(launch, model):
    """Codex offers one only to a model whose name it knows."""
    script = model("exec", {"input": 'text("proof-" + 6 * 7)'})
    assert_proved(launch("codex", script, "-m", "gpt-6-sol"))


@pytest.mark.parametrize("agent", SHELLS)
def test_no_agent_runs_an_unfinished_call(launch, model, project, agent):
    done = launch(agent, model(*shell_call(agent, "touch ran"), finishes_call=False))
    assert done.returncode in (0, 1)
    assert not (project / "ran").exists()


@pytest.fixture
def overflowing(model, project):
    """Writes a model that calls a tool until the results fill its context, sooner than an agent expects."""
    # This character takes three tokens, where agents reckon with less than one.
    line = f"{coder.AGAIN} " + "\u9f98" * 100 + "\n"
    (project / "first").write_text(line * 55)
    (project / "second").write_text(line * 120)
    return lambda agent: model(*shell_call(agent, "cat first && mv second first"))


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_compacts_in_time_for_the_context_that_it_was_given(launch, overflowing, agent):
    done = launch(agent, overflowing(agent))
    assert "refused" not in done.log
    assert done.stdout.strip().endswith(coder.COMPACTED)


@pytest.mark.parametrize(
    ("agent", "overrating"),
    [("claude", ["--settings", '{"env": {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "400000"}}']), ("opencode", [])],
)
def test_an_agent_compacts_when_the_server_reports_a_full_context(launch, overflowing, agent, overrating):
    done = launch(agent, overflowing(agent), *overrating)
    assert re.search(f"refused .* {coder.CONTEXT}", done.log)
    assert done.stdout.strip().endswith(coder.COMPACTED)


def test_codex_recognizes_a_full_context(launch, overflowing):
    """It compacts only by its own count. Here it stops, and tells the user why."""
    overrating = ["-c", "model_context_window=400000", "-c", "model_auto_compact_token_limit=300000"]
    assert "ran out of room" in launch("codex", overflowing("codex"), *overrating).stderr
