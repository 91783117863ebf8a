"""What earlier releases stored still opens. Each has a folder here, and common/ has what they wrote alike.

Calibrations and bench logs are identified by a hash of the machine and of a subject: the settings and the weights.
The release recorded each subject, and these tests hash it with this machine's description as the release did. That
gives the identity that the release would have written here, whichever machine made the stored files.
"""

import hashlib
import itertools
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.models.cache import make_prompt_cache
from support import releases

import mlxspec
from mlxspec._api import load_core
from mlxspec._engine.prompt_cache import block_file
from mlxspec._model import verdicts

FOLDER = Path(__file__).parent
RELEASES = ["af9650d", "932f3be"]
newest_only = pytest.mark.parametrize("files", RELEASES[-1:], indirect=True)


def stored(name):
    return json.loads(Path(name).read_text())


def missing(released, current):
    return sorted(set(released) - set(current))


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@pytest.fixture(params=RELEASES)
def files(request, tmp_path, monkeypatch):
    """Makes a copy of one release's files the working folder."""
    for part in ("common", request.param):
        shutil.copytree(FOLDER / part, tmp_path / "files", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "files")


@pytest.fixture
def machine(cli, files):
    """This machine, described with the release's keys in the release's order."""
    described = cli(*releases.BENCH, "--log", "another.jsonl", "--methods", "ngram", "-m", 2).json()["machine"]
    return {key: described[key] for key in stored("bench.json")["machine"]}


@newest_only
def test_a_conversion_gives_the_same_reply_and_drafts_with_its_head(files):
    engine = mlxspec.load("converted", backend="stock", max_tokens=24, method="mtp", num_draft_tokens=2)
    result = engine.generate(releases.PROMPT)
    assert result.tokens == stored("expected.json")["reply"] and result.drafted > 0


@newest_only
@pytest.mark.parametrize("command", releases.REPORTS)
def test_json_output_keeps_its_keys(cli, files, command):
    current = cli(*releases.REPORTS[command]).json()
    assert missing(releases.key_paths(stored(f"{command}.json")), releases.key_paths(current)) == []


def test_a_trained_head_drafts_for_its_own_target_only(cli, files):
    command = ["generate", *releases.LLAMA, "-m", 8, "--json"]
    drafted = cli(*command, "--draft-model", "trained", "--num-draft-tokens", 2).json()
    assert drafted["method"] == "mtp" and drafted["drafted"] > 0
    assert drafted["tokens"] == cli(*command, "--method", "none").json()["tokens"]

    weights = mx.load(str(FOLDER / "common" / "llama" / "model.safetensors"))
    weights["model.norm.weight"] *= 2
    mx.save_safetensors("llama/model.safetensors", weights)
    cli(*command, "--draft-model", "trained").refused("another model")


def test_an_interrupted_training_run_with_no_time_left_gives_the_released_head(cli, files):
    outcome = cli(*releases.TRAIN, "--minutes", 0.001)
    assert outcome.status == 0, outcome.err
    training = json.loads(Path("resumed/config.json").read_text())["training"]
    for key in ("steps", "answer_tokens"):
        assert training[key] == stored("trained/config.json")["training"][key]
    tensors = mx.load("resumed/model.safetensors")
    for name, expected in mx.load("trained/model.safetensors").items():
        assert mx.allclose(tensors[name], expected, atol=1e-3), name


def test_an_interrupted_training_run_goes_on_learning(cli, files, ticking):
    outcome = cli(*releases.TRAIN, "--minutes", 0.6)
    assert outcome.status == 0, outcome.err
    training = json.loads(Path("resumed/config.json").read_text())["training"]
    before = stored("trained/config.json")["training"]
    assert training["answer_tokens"] == before["answer_tokens"]
    assert training["steps"] > before["steps"]


@newest_only
def test_an_interrupted_run_from_a_head_keeps_its_answers_and_the_matrices_that_it_trained(cli, files, monkeypatch):
    state = mx.load("continued.training/state.safetensors")
    mx.eval(state)
    scores = itertools.count()  # The newest weights then do best.
    monkeypatch.setattr("mlxspec._tools.train.tuning.TuningLearner.acceptance", lambda _: [next(scores)])
    outcome = cli(*releases.TUNE, "--minutes", 0.001)
    assert outcome.status == 0 and "Answering" not in outcome.err, outcome.err
    assert stored("continued/config.json")["training"]["kept_step"] == 3

    head = load_core("llama", draft_model="continued", backend="stock").methods[0].network
    for path, layer in head.named_modules():
        if "weight" in layer:
            weight = state[f"weight.{path}.weight"]
            expected = mx.quantize(weight, 64, 8)[0] if "scales" in layer else weight.astype(mx.float16)
            assert mx.array_equal(layer.weight, expected), path


def test_a_calibration_is_found_and_built_on(cli, machine, calibrations):
    subject = stored("expected.json")["calibration_subject"]
    name = digest([machine["chip"], machine["cores"], version("mlx"), subject])[:16]
    path = Path(shutil.copy("calibration.json", calibrations / f"{name}.json"))
    outcome = cli("generate", *releases.HYBRID, "-m", 3)
    assert outcome.status == 0 and "damaged" not in outcome.err
    assert list(calibrations.glob("*.json")) == [path]
    assert path.read_bytes() != Path("calibration.json").read_bytes()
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
    subject = stored("expected.json")["bench_subject"]
    assert json.loads(header)["subject"] == digest([released["machine"], *subject])
    header = json.loads(header) | {"subject": digest([machine, *subject])}
    log.write_text("\n".join([json.dumps(header), *runs]))

    report = cli(*releases.BENCH, "--with-prompts", "--report", "report.html").json()
    assert missing(releases.key_paths(released), releases.key_paths(report)) == []
    for table in ("rows", "totals"):
        for row, expected in zip(report[table], released[table], strict=True):
            assert {key: row[key] for key in expected} == expected
    assert "<svg" in Path("report.html").read_text()


@newest_only
def test_cache_blocks_hold_the_rows_that_mlx_lm_computes_and_can_be_cleared(cli, files):
    paths = list(Path("prompts").glob("*/*"))
    header, arrays = min(map(block_file.read, paths), key=lambda block: block[0]["start"])
    model, _ = mlx_lm.load("llama")
    cache = make_prompt_cache(model)
    model(mx.array([releases.CACHED[:-1]]), cache)
    assert header["tokens"] == releases.CACHED
    for index, layer in enumerate(cache):
        for part, expected in zip(("keys", "values"), layer.state, strict=False):
            assert mx.allclose(arrays.pop(f"target.{index}.{part}"), expected[:, :, : layer.offset], atol=1e-4)
    assert arrays == {}

    command = ["cache", "--prompt-cache-dir", "prompts", "--json"]
    (listed,) = cli(*command).json()["prompt_cache"]
    assert listed["model"] == "llama" and listed["bytes"] >= sum(path.stat().st_size for path in paths)
    assert cli(*command, "clear").json()["prompt_cache"] == []


@newest_only
def test_a_verdict_reads_as_what_the_probe_finds_today(files):
    target = load_core("converted", backend="stock", method="none").target
    verdict = verdicts.read(Path("verdict.json"))
    assert (verdict.capabilities, verdict.turned_off) == (target.capabilities, target.turned_off)
