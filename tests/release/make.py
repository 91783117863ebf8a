"""Writes 932f3be/ with that commit's code: python tests/release/make.py CHECKOUT_OF_932f3be

What is the same as in common/ is left out. This script uses that commit's private names.
Adapt it for each new release, and never run it to make a test pass.
"""

import contextlib
import filecmp
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

RELEASE = "932f3be"
HERE = Path(__file__).resolve().parent
CHECKOUT = Path(sys.argv[1]).resolve()
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests"), str(HERE.parent / "support")]

import releases  # noqa: E402
import tiny  # noqa: E402
from mlxspec._bench import runs  # noqa: E402
from mlxspec._prompt_cache.folder import CacheFolder  # noqa: E402
from mlxspec._train import collect, trainer, workspace  # noqa: E402

import mlxspec  # noqa: E402
from mlxspec._cli.app import run  # noqa: E402
from mlxspec._engine import batching, core  # noqa: E402
from mlxspec._engine.admission import Limits  # noqa: E402
from mlxspec._engine.memory import MemoryBudget  # noqa: E402


def cli(*arguments, status=0):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        try:
            run(list(arguments))
        except SystemExit as ended:
            assert ended.code == status, arguments
    return printed.getvalue()


def write_conversion(scratch):
    """Returns its greedy reply."""
    sizes = {"intermediate_size": 64, "num_attention_heads": 1}
    delta_net = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
    source = tiny.write("qwen3_5", scratch / "source", **sizes, **delta_net)
    cli("convert", "--hf-path", str(source), "--mlx-path", "converted", "-q")
    return mlxspec.load("converted", backend="stock", method="none").generate(releases.PROMPT, max_tokens=24).tokens


def interrupt_after_three_steps(command, minutes):
    step = trainer.Trainer.step

    def interrupted_step(learner, *arguments):
        if learner.steps == 3:
            raise KeyboardInterrupt
        return step(learner, *arguments)

    with (
        mock.patch.object(workspace, "time", SimpleNamespace(monotonic=itertools.count().__next__)),
        mock.patch.multiple(collect, BATCH=2, ANSWER_TOKENS=12),
        mock.patch.object(trainer.Trainer, "step", interrupted_step),
    ):
        cli(*command, "--minutes", minutes, status=130)


def write_training():
    """Interrupts a run, and finishes a copy of it with no time left. A run from that head is interrupted too."""
    interrupt_after_three_steps(releases.TRAIN, "0.6")
    shutil.copytree("resumed.training", "trained.training")
    cli(*releases.TRAIN, "--minutes", "0.001", "--output", "trained")
    interrupt_after_three_steps(releases.TUNE, "0.6")


def write_calibration(cache):
    """Returns what its file name is a hash of, besides the machine."""
    with mock.patch.object(core, "Calibration", wraps=core.Calibration) as spy:
        cli("generate", *releases.HYBRID, "--prompt", releases.PROMPT, "-m", "200")
    (written,) = (cache / "calibration").iterdir()
    shutil.copy(written, "calibration.json")
    return spy.call_args.args[1]


def write_reports():
    """Returns what the bench log's identity is a hash of, besides the machine."""
    for name, command in releases.REPORTS.items():
        Path(f"{name}.json").write_text(cli(*command))
    with mock.patch.object(runs, "Log", wraps=runs.Log) as spy:
        Path("bench.json").write_text(cli(*releases.BENCH))
    return spy.call_args.args[1][1:]


def write_prompt_cache():
    loaded = mlxspec.load("llama", backend="stock", method="none", max_tokens=1)._core
    settings = batching.CacheSettings(folder=CacheFolder(Path("prompts")))
    scheduler = batching.make_scheduler(loaded, loaded.defaults, Limits(), settings, MemoryBudget())
    scheduler.add(loaded.request(loaded.encode(releases.CACHED, loaded.defaults), loaded.defaults))
    while scheduler.busy:
        scheduler.step()
    scheduler.close()


def main(scratch):
    commit = subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], text=True)
    assert commit.startswith(RELEASE) and Path(mlxspec.__file__).is_relative_to(CHECKOUT)
    os.environ["XDG_CACHE_HOME"] = str(scratch)
    files = shutil.copytree(HERE / "common", scratch / "files", ignore=shutil.ignore_patterns("converted"))
    os.chdir(files)
    reply = write_conversion(scratch)
    (verdict,) = (scratch / "mlxspec/probes").iterdir()
    shutil.copy(verdict, "verdict.json")
    expected = {"calibration_subject": write_calibration(scratch / "mlxspec"), "bench_subject": write_reports()}
    Path("expected.json").write_text(json.dumps(expected | {"reply": reply}) + "\n")
    write_training()
    write_prompt_cache()
    shutil.rmtree(HERE / RELEASE, ignore_errors=True)
    for path in filter(Path.is_file, Path().rglob("[!.]*")):
        common = HERE / "common" / path
        if path.suffix != ".lock" and not (common.exists() and filecmp.cmp(path, common, shallow=False)):
            (HERE / RELEASE / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, HERE / RELEASE / path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
