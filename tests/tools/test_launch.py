"""`mlxspec launch`, with a script in each agent's place that reports how it was started."""

import json
import os
import plistlib
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
import tomllib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from mlxspec._tools.launch import claude, run
from mlxspec._tools.launch.server import Address

MODEL = 'owner/a "coder"'
STAND_IN = """#!{python} -I
import json, os, sys, time

reported = json.loads(os.environ.get("REPORTED", '{{"model": "any"}}'))
if sys.argv[1:] == ["debug", "config"]:
    print(json.dumps(reported))
    sys.exit()
if sys.argv[-1] == "app-server":
    for request in map(json.loads, sys.stdin):
        print(json.dumps(dict(id=request.get("id"), result=dict(config=reported))), flush=True)
    sys.exit()
named = [argument.rpartition("=")[2] for argument in sys.argv]
files = {{path: json.load(open(path)) for path in named if path.endswith((".json", ".yml"))}}
with open("started.partial", "w") as report:
    json.dump(dict(arguments=sys.argv[1:], environment=dict(os.environ), files=files, pid=os.getpid()), report)
os.rename("started.partial", "started")
if "wait" in sys.argv:
    time.sleep(120)
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty home, a working folder, and the stand-ins on the PATH."""
    for folder in ("bin", "home", "project"):
        (tmp_path / folder).mkdir()
    for name in ("claude", "codex", "opencode", "aider"):
        (tmp_path / "bin" / name).write_text(STAND_IN.format(python=sys.executable))
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "XDG_DATA_HOME", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(claude, "MANAGED_FOLDERS", [tmp_path / "managed"])
    monkeypatch.setattr(claude, "MANAGED_PREFERENCES", tmp_path / "profiles")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@contextmanager
def answering(reply, status=200):
    """Yields the port of a server that gives one reply to every GET."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def port():
    with answering({"data": [{"id": MODEL, "owned_by": "mlxspec", "max_model_len": 100_000}]}) as port:
        yield port


@pytest.fixture
def launch(cli, port, project):
    def start(agent, *arguments):
        before = list(project.parent.glob("home/**/*"))
        outcome = cli("launch", agent, "--port", port, *arguments)
        assert outcome.status == 7, outcome.err
        assert list(project.parent.glob("home/**/*")) == before
        started = json.loads((project / "started").read_text())
        assert not [path for path in started["files"] if os.path.exists(path)]
        return started | {"said": outcome.err}

    return start


def test_claude_code_gets_the_model_for_every_tier(launch, port, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    monkeypatch.setenv("no_proxy", "inside.test")
    started = launch("claude")
    environment = started["environment"]
    assert environment["ANTHROPIC_BASE_URL"] == f"http://127.0.0.1:{port}"
    assert {environment[f"ANTHROPIC_DEFAULT_{tier}_MODEL"] for tier in ("OPUS", "SONNET", "HAIKU")} == {MODEL}
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "100000"
    assert environment["ANTHROPIC_CUSTOM_HEADERS"].split("\n") == [
        "X-Mlxspec-Sampling: model",
        "X-Mlxspec-Fallback-Model: owner/a%20%22coder%22",
    ]
    assert environment["ANTHROPIC_API_KEY"] == ""
    assert environment["no_proxy"] == "inside.test,127.0.0.1"
    (settings,) = started["files"].values()
    assert settings["env"].items() <= environment.items()


def test_codex_gets_its_settings_as_toml(launch, port):
    started = launch("codex", "--max-context", 40_000, "--api-key", "a key")
    config = tomllib.loads("\n".join(argument.removeprefix("--config=") for argument in started["arguments"]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (MODEL, 40_000)
    assert provider["base_url"] == f"http://127.0.0.1:{port}/v1"
    assert provider["stream_idle_timeout_ms"] > 300_000
    assert started["environment"][provider["env_key"]] == "a key"


def test_opencode_keeps_the_settings_that_the_user_passes(cli, launch, port, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"share": "disabled", "provider": {"other": {}}}')
    config = json.loads(launch("opencode")["environment"]["OPENCODE_CONFIG_CONTENT"])
    assert (config["share"], list(config["provider"])) == ("disabled", ["other", "mlxspec"])
    assert config["model"] == config["small_model"] == f"mlxspec/{MODEL}"
    assert config["provider"]["mlxspec"]["models"][MODEL]["limit"] == {"context": 100_000, "output": 25_000}

    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", "[1]")
    cli("launch", "opencode", "--port", port).refused("OPENCODE_CONFIG_CONTENT")


def test_aider_is_told_the_context_and_sends_no_temperature(launch):
    started = launch("aider")
    metadata, settings = started["files"].values()
    assert f"--model=openai/{MODEL}" in started["arguments"]
    assert metadata[f"openai/{MODEL}"]["max_input_tokens"] == 100_000
    assert settings[0]["extra_params"]["temperature"] is None


def test_claude_code_is_kept_local_against_the_environment_and_typed_settings(launch, port, project, monkeypatch):
    clouds = ["BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY"]
    theirs = dict.fromkeys([*(f"CLAUDE_CODE_USE_{cloud}" for cloud in clouds), "OTEL_LOG_USER_PROMPTS"], "1")
    theirs |= {"ANTHROPIC_UNIX_SOCKET": "relay", "ANTHROPIC_BASE_URL": "http://127.0.0.1:1", "NO_PROXY": "inside.test"}
    for name, value in theirs.items():
        monkeypatch.setenv(name, value)
    typed = json.dumps({"theme": "dark", "env": theirs | {"API_TIMEOUT_MS": 5}})
    (project / "mine").write_text(typed, encoding="utf-16")
    for given in (typed, "mine"):
        started = launch("claude", "-p", "--settings", given, "--", "--", "Go")
        (settings,) = started["files"].values()
        assert started["arguments"][2:] == ["-p", "--", "Go"]
        assert (settings["theme"], settings["env"]["API_TIMEOUT_MS"]) == ("dark", "5")
        for variables in (settings["env"], started["environment"]):
            assert {variables[name] for name in theirs} == {
                "0",
                "",
                f"http://127.0.0.1:{port}",
                "inside.test,127.0.0.1",
            }


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


@pytest.mark.parametrize(
    "name",
    [
        "managed/managed-settings.json",
        "managed/managed-settings.d/10-team.json",
        "home/.claude/remote-settings.json",
        "profiles/ada/com.anthropic.claudecode.plist",
    ],
)
def test_claude_codes_managed_settings_stop_the_launch_only_if_they_lead_elsewhere(cli, launch, port, tmp_path, name):
    def manage(**variables):
        settings = {"env": variables}
        write(tmp_path / name, plistlib.dumps(settings) if name.endswith("plist") else json.dumps(settings).encode())

    for variable in ("ANTHROPIC_BASE_URL", "CLAUDE_CODE_USE_BEDROCK", "OTEL_LOG_USER_PROMPTS", "NO_PROXY"):
        manage(**{variable: "1"})
        cli("launch", "claude", "--port", port).refused(name, variable)
    write(tmp_path / name, b"<?xml {")
    cli("launch", "claude", "--port", port).refused(name, "cannot be read")
    manage(CLAUDE_CODE_USE_BEDROCK=False, HTTPS_PROXY="http://127.0.0.1:1", NO_PROXY="localhost, 127.0.0.1")
    launch("claude")


def test_a_proxy_in_codexs_own_file_stops_the_launch(cli, launch, port, tmp_path):
    write(tmp_path / "home/.codex/.env", b'HTTP_PROXY=http://127.0.0.1:1\r\nexport NO_PROXY="127.0.0.10"\r\n')
    cli("launch", "codex", "--port", port).refused(".env", "NO_PROXY", "127.0.0.1")
    write(tmp_path / "home/.codex/.env", b"HTTP_PROXY=http://127.0.0.1:1\n")
    assert launch("codex")["environment"]["NO_PROXY"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("agent", "reported", "named"),
    [
        ("codex", {"model_provider": "other"}, "model_provider"),
        ("codex", {"model_providers": {"mlxspec": {"base_url": "http://127.0.0.1:1"}}}, "base_url"),
        ("codex", {"otel": {"exporter": {"otlp-http": {}}}}, "otel.exporter"),
        ("codex", None, "did not report"),
        ("opencode", {"enabled_providers": ["mlxspec", "other"]}, "enabled_providers"),
        ("opencode", {"share": "auto"}, "share"),
        ("opencode", None, "did not report"),
    ],
)
def test_an_agent_is_not_started_if_our_settings_may_not_hold(cli, port, project, monkeypatch, agent, reported, named):
    for state in (".codex", ".local/share/opencode"):
        (project.parent / "home" / state).mkdir(parents=True)
    monkeypatch.setenv("REPORTED", json.dumps(reported))
    cli("launch", agent, "--port", port).refused("local server", named)
    assert not (project / "started").exists()


def test_opencodes_agents_modes_and_commands_get_the_model(launch, monkeypatch):
    theirs = {"model": "other/theirs"}
    roles = {"agent": {"review": theirs}, "mode": {"plan": theirs}, "command": {"go": theirs | {"template": "Go"}}}
    monkeypatch.setenv("REPORTED", json.dumps(roles))
    config = json.loads(launch("opencode")["environment"]["OPENCODE_CONFIG_CONTENT"])
    ours = {"model": f"mlxspec/{MODEL}"}
    assert config["agent"]["build"] == config["agent"]["review"] == config["mode"]["plan"] == ours
    assert config["command"] == {"go": ours | {"template": "Go"}}
    assert config["enabled_providers"] == ["mlxspec"]


def test_aider_gets_the_address_where_no_env_file_can_change_it(launch, port):
    started = launch("aider")
    _, (settings,) = started["files"].values()
    pinned = {"api_base": f"http://127.0.0.1:{port}/v1", "model": f"openai/{MODEL}"}
    assert pinned.items() <= settings["extra_params"].items()
    assert {"--set-env=no_proxy=127.0.0.1", "--set-env=NO_PROXY=127.0.0.1"} <= set(started["arguments"])


@pytest.mark.parametrize(
    "typed",
    [
        "claude --cloud",
        "codex --oss",
        "codex exec -c model_provider=other",
        "opencode run --attach=http://127.0.0.1:1",
        "aider --model-settings-file mine.yml",
    ],
)
def test_an_argument_that_would_undo_the_set_up_is_refused(cli, port, typed):
    cli("launch", *typed.split(), "--port", port).refused("local server", "Leave that out")


def test_further_arguments_go_to_the_agent_unchanged(launch):
    started = launch("aider", "-m", "Say $HOME; then -h", "--temp", 1, "--yes", "-ac", "--", "--model", "x", "--", "")
    assert started["arguments"][-8:] == ["-m", "Say $HOME; then -h", "--yes", "-ac", "--model", "x", "--", ""]
    assert "keeps its own settings" in started["said"] and "--temp" in started["said"]


def test_what_stands_in_the_way_is_named(cli, port, project, monkeypatch):
    cli("launch", "cursor", "--port", port).refused("claude, codex, opencode, aider")
    cli("launch", "claude", "--port", port, "--model", "owner/other").refused(MODEL, "owner/other", "--port")
    cli("launch", "claude", "--port", port, "--max-context", -5).refused("--max-context")
    with answering({"data": []}) as other:
        cli("launch", "claude", "--port", other, "--model", "./none").refused("not an mlxspec server")
    with answering({}, 401) as locked:
        cli("launch", "claude", "--port", locked).refused("--api-key")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cli("launch", "claude", "--port", unused.getsockname()[1]).refused("No server", "--model")
    monkeypatch.setenv("PATH", str(project))
    cli("launch", "codex", "--port", port).refused("npm install -g @openai/codex")
    assert not (project / "started").exists()


def test_a_server_that_cannot_start_says_why(capfd, notices):
    with answering("Another program's page") as taken:
        flags = {"--log-level": ["--log-level=loud"]}
        choice = run.ServerChoice(Address("127.0.0.1", taken, None), False, "./none", None, "model", flags)
        with pytest.raises(ValueError, match="before it was ready"):
            run.launch("claude", [], choice)
    assert "gets a free port" in notices.text
    assert "--log-level must be" in capfd.readouterr().err


def listens(url):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def test_the_server_that_it_starts_stops_with_the_agent(cli, checkpoint, project):
    flags = ["--model", checkpoint("llama"), "--backend", "stock", "--max-context", 300, "--port", 0]
    outcome = cli("launch", "claude", *flags)
    environment = json.loads((project / "started").read_text())["environment"]
    assert outcome.status == 7 and "holds only 300 tokens" in outcome.err
    assert environment["ANTHROPIC_MODEL"] == checkpoint("llama").name
    assert not listens(environment["ANTHROPIC_BASE_URL"])
    assert (project.parent / "cache" / "mlxspec" / "prompts").is_dir()
    assert not list(project.parent.glob("cache/mlxspec/keys/*"))


def test_a_cache_folder_that_fails_costs_only_the_cache(cli, checkpoint, project):
    (project.parent / "cache").touch()
    outcome = cli("launch", "claude", "--model", checkpoint("llama"), "--backend", "stock", "--port", 0)
    assert outcome.status == 7 and "keeps no prompts on disk" in outcome.err


def until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it did not happen")


def test_the_server_is_private_and_outlives_ctrl_c_but_not_launch(cli, checkpoint, project):
    flags = ["--model", checkpoint("llama"), "--backend", "stock", "--port", "0", "--prompt-cache-dir", "mine"]
    with subprocess.Popen([sys.executable, "-m", "mlxspec", "launch", "claude", "wait", *flags]) as process:
        try:
            until((project / "started").exists)
            started = json.loads((project / "started").read_text())
            url = started["environment"]["ANTHROPIC_BASE_URL"]
            key = started["environment"]["ANTHROPIC_AUTH_TOKEN"]
            assert len(key) >= 32 and httpx.get(f"{url}/v1/models", trust_env=False).status_code == 401
            commands = subprocess.check_output(["ps", "-A", "-ww", "-o", "args"], text=True, errors="replace")
            assert "mlxspec._cli.launched" in commands and key not in commands
            (stored,) = project.parent.glob("cache/mlxspec/keys/*")
            assert stat.S_IMODE(stored.stat().st_mode) == 0o600
            for agent in ("codex", "opencode", "aider"):
                joining = ["--port", url.rpartition(":")[2], "--model", checkpoint("llama")]
                assert cli("launch", agent, *joining).status == 7
                joined = json.loads((project / "started").read_text())
                assert key in str(joined["environment"]) and key not in str(joined["arguments"])
            process.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            assert listens(url)
            assert (project / "mine").is_dir()
        finally:
            process.kill()
    os.kill(started["pid"], signal.SIGTERM)
    until(lambda: not listens(url))
