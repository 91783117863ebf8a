import gc
import io
import json
import logging
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import settings
from support import tiny
from support.clock import ClockedController
from support.oracles import BACKENDS, reference
from support.tiny import language

from mlxspec._cli.app import run
from mlxspec._control import calibration
from mlxspec._resolve.fit import chips
from mlxspec._tools.train import collect, workspace

ON_A_REAL_MAC = sys.platform == "darwin"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--configs", help="a folder of publishers' config files to build at full size")
    parser.addoption("--templates", help="a folder of publishers' chat templates")
    parser.addoption("--requests", help="a folder of request bodies recorded from coding agents")
    parser.addoption("--agents", help="a folder with the claude, codex, opencode and aider commands")
    parser.addoption("--smollm3", help="a folder with HuggingFaceTB/SmolLM3-3B, converted to 4 bits")


def pytest_configure():
    """MLX wakes its CPU thread for every operation. On Linux, this keeps each wake-up from preempting Python."""
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True)
def calibrations(tmp_path_factory, monkeypatch):
    """Each test starts with nothing learned, and leaves nothing in the user's cache. Rounds cost what they hold."""
    monkeypatch.setattr("mlxspec._engine.core.Controller", ClockedController)
    folder = tmp_path_factory.mktemp("calibrations")
    monkeypatch.setattr(calibration, "folder", lambda: folder)
    return folder


@pytest.fixture(autouse=True)
def nothing_trained(calibrations, monkeypatch):
    """Tests share checkpoints, so what one trains must not be found by the next."""
    monkeypatch.setattr("mlxspec._drafters.trained.folder", lambda: calibrations.with_suffix(".trained"))


@pytest.fixture(autouse=True)
def no_chats_and_no_input(calibrations, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(calibrations.with_suffix(".data")))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))


@pytest.fixture(autouse=True, scope="session")
def probed_once(tmp_path_factory):
    """Tests share the probe's verdicts with each other, but not with the user."""
    folder = tmp_path_factory.mktemp("probes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlxspec._model.verdicts.folder", lambda: folder)
        yield


@pytest.fixture(autouse=True, scope="session")
def conversions_unlisted():
    """`list` shows what `convert` wrote. Tests share such folders, and the user must not see them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlxspec._resolve.conversions.notes_folder", lambda: Path(os.devnull))
        yield


@pytest.fixture(autouse=True)
def no_unasked_cast(monkeypatch):
    """On an M1 or M2, bfloat16 checkpoints would run in float16, and their oracles would not."""
    if ON_A_REAL_MAC:
        monkeypatch.setattr(chips, "SAFE_IN_FLOAT16", ())


@pytest.fixture(autouse=True)
def repeatable_weights():
    """MLX seeds itself from the clock, and new layers draw their weights from that."""
    mx.random.seed(0)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny checkpoint, written once. With `bits`, it is quantized by `mlxspec convert`. Do not change it."""
    made = {}

    def get(name, bits=None, **options):
        key = name, bits, json.dumps(options, sort_keys=True)
        if key not in made:
            folder = made[key] = tmp_path_factory.mktemp("model") / name
            if bits:
                with pytest.raises(SystemExit, match="0"):
                    source = str(get(name, **options))
                    run(["convert", "--hf-path", source, "--mlx-path", str(folder), "-q", "--q-bits", str(bits)])
            else:
                tiny.write(name, folder, **options)
        return made[key]

    return get


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        """One short error on standard error, with all of `words` in it."""
        lines = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.status, self.out, len(lines)) == (1, "", 1), self.err
        assert all(word in lines[0] for word in words), lines[0]


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. An exception that would have been a traceback fails the test."""

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            run([str(argument) for argument in arguments])
        return Outcome(ended.value.code, *capsys.readouterr())

    return call


@pytest.fixture(autouse=True)
def compiling(request, monkeypatch):
    """On a CPU, MLX runs a C++ compiler for each new fused operation, which takes far longer than a tiny model.

    So `mx.compile` is off there, in a test and in the processes that it starts, unless the test is marked `compiled`.
    """
    if ON_A_REAL_MAC or request.node.get_closest_marker("compiled") or request.node.get_closest_marker("real"):
        mx.enable_compile()
    else:
        monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
        mx.disable_compile()


def pytest_collection_finish():
    """The collector would otherwise walk all imported modules again and again."""
    gc.freeze()


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.INFO, "mlxspec")
    return caplog


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def ticking(monkeypatch):
    """A clock that moves one second whenever it is read, so that a time budget is a number of steps."""
    clock = iter(range(10**9))
    monkeypatch.setattr(workspace, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(collect, "BATCH", 4)
    monkeypatch.setattr(collect, "ANSWER_TOKENS", 24)


@pytest.fixture
def speaker(tmp_path):
    """A model that speaks the synthetic language, with prompts that cover it."""
    trained = {name: x.astype(np.float32) for name, x in reference("trained").items() if not name.startswith("mtp.")}
    folder = tiny.write("qwen3_5", tmp_path / "model", edit=lambda _: trained, **language.SIZES)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    prompts = [bytes(language.text(a, b, 4)).decode() for a in language.LETTERS for b in language.LETTERS]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    return ["train", "--model", folder, "--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "head"]
