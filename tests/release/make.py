"""Writes surface.json and files/ with the released code: python tests/released/make.py CHECKOUT_OF_af9650d

Only this script uses that commit's private names. Run it again only to pin more, never to make a test pass.
"""

import contextlib
import dataclasses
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

HERE = Path(__file__).resolve().parent
CHECKOUT = Path(sys.argv[1]).resolve()
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests")]
os.environ["PYTHONPATH"] = str(CHECKOUT)

import surface  # noqa: E402
from support import tiny  # noqa: E402

import mlxspec  # noqa: E402
from mlxspec import _engine, _options  # noqa: E402
from mlxspec._cli.app import run  # noqa: E402
from mlxspec._tools.bench import runs  # noqa: E402
from mlxspec._tools.train import collect, fit, workspace  # noqa: E402


def cli(*arguments, status=0):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        try:
            run(list(arguments))
        except SystemExit as ended:
            assert ended.code == status, arguments
    return printed.getvalue()


def write_models(scratch):
    sizes = {"intermediate_size": 64, "num_attention_heads": 1}
    delta_net = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
    source = tiny.write("qwen3_5", scratch / "source", **sizes, **delta_net)
    cli("convert", "--hf-path", str(source), "--mlx-path", "converted", "-q")
    tiny.write("llama", "llama", hidden_size=16, intermediate_size=32, head_dim=8)
    Path("prompts.txt").write_text("one two three, one two\nfour five\n")


def write_training():
    """Interrupts a run, and then finishes a copy of it with no time left for another step."""
    step = fit.Trainer.step

    def interrupted_step(trainer, *arguments):
        if trainer.steps == 3:
            raise KeyboardInterrupt
        step(trainer, *arguments)

    with (
        mock.patch.object(workspace, "time", SimpleNamespace(monotonic=itertools.count().__next__)),
        mock.patch.multiple(collect, BATCH=4, ANSWER_TOKENS=24),
        mock.patch.object(fit.Trainer, "step", interrupted_step),
    ):
        cli(*surface.TRAIN, "--minutes", "0.6", status=130)
    shutil.copytree("resumed.training", "trained.training")
    cli(*surface.TRAIN, "--minutes", "0.001", "--output", "trained")


def write_calibration(cache):
    """Returns what its file name is a hash of, besides the machine."""
    with mock.patch.object(_engine, "Calibration", wraps=_engine.Calibration) as spy:
        cli("generate", *surface.HYBRID, "--prompt", surface.PROMPT, "-m", "200")
    (written,) = (cache / "mlxspec" / "calibration").iterdir()
    shutil.copy(written, "calibration.json")
    return spy.call_args.args[1]


def write_reports():
    """Returns what the bench log's identity is a hash of, besides the machine."""
    for name, command in surface.REPORTS.items():
        Path(f"{name}.json").write_text(cli(*command))
    with mock.patch.object(runs, "Log", wraps=runs.Log) as spy:
        Path("bench.json").write_text(cli(*surface.BENCH))
    return spy.call_args.args[1][1:]


def seeded_replies():
    engine = mlxspec.load("converted", backend="stock", method="none", max_tokens=24)
    return {name: engine.generate(surface.PROMPT, **options).tokens for name, options in surface.SAMPLING.items()}


def main(scratch):
    commit = subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], text=True)
    assert commit.startswith("af9650d") and Path(mlxspec.__file__).is_relative_to(CHECKOUT)
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    files = scratch / "files"
    files.mkdir()
    os.chdir(files)
    write_models(scratch)
    write_training()
    pinned = {
        "calibration_subject": write_calibration(scratch / "cache"),
        "bench_subject": write_reports(),
        "flags": surface.flags(),
        "names": mlxspec.__all__,
        "signatures": surface.signatures(),
        "keywords": dataclasses.asdict(_options.Options()),
        "methods": _options.METHODS,
        "fields": {"Result": surface.fields(mlxspec.Result), "Chunk": surface.fields(mlxspec.Chunk)},
        "replies": seeded_replies(),
    }
    shutil.rmtree(HERE / "files", ignore_errors=True)
    shutil.copytree(files, HERE / "files")
    with surface.serving(files) as client:
        pinned["http"] = {name: surface.reply_shape(client, *request) for name, request in surface.REQUESTS.items()}
        pinned["metrics"] = surface.metrics(client)
    (HERE / "surface.json").write_text(json.dumps(pinned, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
