"""What earlier releases stored still opens.

Calibrations and bench logs are identified by a hash of the machine and of a subject: the settings and the weights.
The release recorded each subject, and these tests hash it with this machine's description as the release did. That
gives the identity that the release would have written here, whichever machine made the stored files.
"""

import hashlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import pytest
from support import surface

import mlxspec

FOLDER = Path(__file__).parent
FILES = FOLDER / "files"
RELEASED = json.loads((FILES / "expected.json").read_text())


def stored(name):
    return json.loads((FILES / name).read_text())


def missing(released, current):
    return sorted(set(released) - set(current))


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Makes a copy of the stored files the working folder."""
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))


@pytest.fixture
def machine(cli, files):
    """This machine, described with the release's keys in the release's order."""
    described = cli(*surface.BENCH, "--log", "another.jsonl", "--methods", "ngram", "-m", 2).json()["machine"]
    return {key: described[key] for key in stored("bench.json")["machine"]}


def test_a_conversion_gives_the_same_reply_and_drafts_with_its_head():
    engine = mlxspec.load(FILES / "converted", backend="stock", max_tokens=24, method="mtp", num_draft_tokens=2)
    result = engine.generate(surface.PROMPT)
    assert result.tokens == RELEASED["reply"] and result.drafted > 0


@pytest.mark.parametrize("command", surface.REPORTS)
def test_json_output_keeps_its_keys(cli, files, command):
    current = cli(*surface.REPORTS[command]).json()
    assert missing(surface.key_paths(stored(f"{command}.json")), surface.key_paths(current)) == []


def test_a_trained_head_drafts_for_its_own_target_only(cli, files):
    command = ["generate", *surface.LLAMA, "-m", 8, "--json"]
    drafted = cli(*command, "--draft-model", "trained", "--num-draft-tokens", 2).json()
    assert drafted["method"] == "mtp" and drafted["drafted"] > 0
    assert drafted["tokens"] == cli(*command, "--method", "none").json()["tokens"]

    weights = mx.load(str(FILES / "llama" / "model.safetensors"))
    weights["model.norm.weight"] *= 2
    mx.save_safetensors("llama/model.safetensors", weights)
    cli(*command, "--draft-model", "trained").refused("another model")


def test_an_interrupted_training_run_with_no_time_left_gives_the_released_head(cli, files):
    outcome = cli(*surface.TRAIN, "--minutes", 0.001)
    assert outcome.status == 0, outcome.err
    training = json.loads(Path("resumed/config.json").read_text())["training"]
    for key in ("steps", "answer_tokens"):
        assert training[key] == stored("trained/config.json")["training"][key]
    tensors = mx.load("resumed/model.safetensors")
    for name, expected in mx.load("trained/model.safetensors").items():
        assert mx.allclose(tensors[name], expected, atol=1e-3), name


def test_an_interrupted_training_run_goes_on_learning(cli, files, ticking):
    outcome = cli(*surface.TRAIN, "--minutes", 0.6)
    assert outcome.status == 0, outcome.err
    training = json.loads(Path("resumed/config.json").read_text())["training"]
    before = stored("trained/config.json")["training"]
    assert training["answer_tokens"] == before["answer_tokens"]
    assert training["steps"] > before["steps"]


def test_a_calibration_is_found_and_built_on(cli, machine, calibrations):
    name = digest([machine["chip"], machine["cores"], version("mlx"), RELEASED["calibration_subject"]])[:16]
    path = Path(shutil.copy("calibration.json", calibrations / f"{name}.json"))
    outcome = cli("generate", *surface.HYBRID, "-m", 3)
    assert outcome.status == 0 and "damaged" not in outcome.err
    assert list(calibrations.glob("*.json")) == [path]
    assert path.read_bytes() != (FILES / "calibration.json").read_bytes()
    # Three tokens could not have gathered these counts afresh.
    before = stored("calibration.json")["odds"]
    after = json.loads(path.read_text())["odds"]
    assert max(trials for _, trials in before.values()) > 5
    for kind, (_, trials) in before.items():
        assert after[kind][1] > 0.9 * trials


def test_a_bench_log_is_resumed_and_gives_the_released_report(cli, machine):
    log = Path("bench.jsonl")
    header, *runs = log.read_text().splitlines()
    released = stored("bench.json")
    assert json.loads(header)["subject"] == digest([released["machine"], *RELEASED["bench_subject"]])
    header = json.loads(header) | {"subject": digest([machine, *RELEASED["bench_subject"]])}
    log.write_text("\n".join([json.dumps(header), *runs]))

    report = cli(*surface.BENCH, "--report", "report.html").json()
    assert missing(surface.key_paths(released), surface.key_paths(report)) == []
    for table in ("rows", "totals"):
        for row, expected in zip(report[table], released[table], strict=True):
            assert {key: row[key] for key in expected} == expected
    assert "<svg" in Path("report.html").read_text()
