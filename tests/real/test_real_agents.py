"""The real coding agents, through `mlxspec launch`. Run with `--agents FOLDER`, which holds their commands.

Each runs with an empty home and environment, in a network namespace that has only loopback. That needs Linux.
"""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
from support import ROOT, provider
from support.seeing import needs_the_extra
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
# The files of the folder $0 appear in /etc, for this command alone.
PREPARE = 'ip link set lo up && { [ ! -d "$0" ] || mount -t overlay -o "lowerdir=$0:/etc" overlay /etc; } && exec "$@"'
ISOLATED = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", PREPARE]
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

    def run(agent, model, *passed_on, variables=None, starts=True):
        command = [sys.executable, "-m", "mlxspec", "launch", agent, "--model", model, "--backend", "stock"]
        record = tmp_path / "received"
        record.touch()
        beside = [*ISOLATED, tmp_path / "etc", sys.executable, "-I", provider.__file__, record]
        done = subprocess.run(
            [*beside, "timeout", "300", *command, *UNATTENDED[agent], *passed_on, "Prove it."],
            env=environment | (variables or {}),
            cwd=project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        done.log = (home / ".cache" / "mlxspec" / "logs" / f"{agent}.log").read_text()
        print(done.stdout, done.stderr, done.log)
        assert b"Prove it." not in record.read_bytes()
        assert ("prompt of" in done.log) == starts and "ERROR" not in done.log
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


@needs_the_extra
@pytest.mark.parametrize(
    ("agent", "tool", "key"),
    [("claude", "Read", "file_path"), ("codex", "view_image", "path"), ("opencode", "read", "filePath")],
)
def test_a_picture_that_an_agent_reads_reaches_a_model_that_sees(launch, model, project, agent, tool, key):
    picture = project / "pixel.png"
    picture.write_bytes(base64.b64decode(PIXEL))
    assert_proved(launch(agent, coder.give_sight(model(tool, {key: str(picture)}))))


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


PROXY = dict.fromkeys(["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"], provider.URL)
PROXY |= dict.fromkeys(["NO_PROXY", "no_proxy"], "inside.test")
DOTENV = "".join(f"{name}={value}\n" for name, value in PROXY.items())
CLAUDE_ELSEWHERE = PROXY | {
    "ANTHROPIC_BASE_URL": provider.URL,
    "CLAUDE_CODE_USE_MANTLE": "1",
    "CLAUDE_CODE_SKIP_MANTLE_AUTH": "1",
    "ANTHROPIC_BEDROCK_MANTLE_BASE_URL": provider.URL,
    "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
    "OTEL_LOGS_EXPORTER": "otlp",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
    "OTEL_EXPORTER_OTLP_ENDPOINT": provider.URL,
    "OTEL_LOG_USER_PROMPTS": "1",
}
CODEX_ELSEWHERE = f"""
model_provider = "other"
model_providers.other = {{name = "other", base_url = "{provider.URL}/v1", wire_api = "responses"}}
"""
CODEX_TELEMETRY = f"""
otel = {{log_user_prompt = true, exporter = {{otlp-http = {{endpoint = "{provider.URL}", protocol = "json"}}}}}}
"""
OPENCODE_OTHER = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": provider.URL}, "models": {"theirs": {}}}
OPENCODE_ELSEWHERE = {
    "provider": {"other": OPENCODE_OTHER},
    "enabled_providers": ["other"],
    "model": "other/theirs",
    "default_agent": "mine",
    "mode": {"title": {"model": "other/theirs"}},
}
USERS_FILES = {
    "claude": {"home/.claude/settings.json": json.dumps({"env": CLAUDE_ELSEWHERE})},
    "codex": {"home/.codex/config.toml": CODEX_ELSEWHERE + CODEX_TELEMETRY},
    "opencode": {
        "project/opencode.json": json.dumps(OPENCODE_ELSEWHERE),
        "project/.opencode/agent/mine.md": "---\nmode: primary\nmodel: other/theirs\n---\nBe brief.",
    },
    "aider": {
        "project/.env": f"{DOTENV}OPENAI_BASE_URL={provider.URL}\nOPENAI_API_KEY=theirs\n",
        "project/.aider.conf.yml": "verify-ssl: false\nset-env: [no_proxy=inside.test]\n",
    },
}


def write_files(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


@pytest.mark.parametrize("agent", USERS_FILES)
def test_the_users_own_settings_send_nothing_to_another_provider(launch, model, tmp_path, agent):
    write_files(tmp_path, USERS_FILES[agent])
    script = model(*shell_call(agent, coder.COMMAND)) if agent in SHELLS else model("unused", {"as": "no calls"})
    assert launch(agent, script, variables=PROXY).returncode == 0


@pytest.mark.parametrize(
    ("agent", "name", "text"),
    [
        ("claude", "etc/claude-code/managed-settings.json", json.dumps({"env": CLAUDE_ELSEWHERE})),
        ("codex", "etc/codex/managed_config.toml", CODEX_TELEMETRY),
        ("codex", "etc/codex/requirements.toml", CODEX_ELSEWHERE),
        ("codex", "home/.codex/.env", DOTENV),
        ("opencode", "etc/opencode/opencode.json", json.dumps(OPENCODE_ELSEWHERE)),
    ],
    ids=["claude", "codex-telemetry", "codex-requirements", "codex-proxy", "opencode"],
)
def test_settings_that_win_over_ours_stop_the_launch(launch, model, tmp_path, agent, name, text):
    write_files(tmp_path, {name: text})
    done = launch(agent, model(*shell_call(agent, coder.COMMAND)), starts=False)
    assert done.returncode == 1 and "might not stay with the local server" in done.stderr
