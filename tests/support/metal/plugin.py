"""The pytest plugin. It is loaded before conftest.py, because it must act before MLX and mlx-lm start."""

import os
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--metal-stand-in",
        action="store_true",
        help="take the code paths of a Mac, with custom Metal kernels compiled by g++ (Linux only)",
    )


def pytest_load_initial_conftests(early_config):
    # On an M5, MLX multiplies float32 matrices in TF32 by default, which is coarser than the tests' float32 bounds.
    os.environ["MLX_ENABLE_TF32"] = "0"
    if not early_config.known_args_namespace.metal_stand_in:
        return
    if sys.platform != "linux":
        raise pytest.UsageError("--metal-stand-in is for Linux. On a Mac, leave it out: the tests then use Metal.")
    from . import mac

    mac.install()
    here = Path(__file__).parent
    folders = [here / "startup", here.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, folders))


@pytest.fixture(autouse=True)
def small_timed_matrices(request, monkeypatch):
    """On a Mac `check` times matrices of a 27B's size, which would take MLX's CPU back end many minutes."""
    if request.config.getoption("--metal-stand-in"):
        for name, value in {"WIDTH": 128, "INNER": 256, "PAIRS": 1, "REPEATS": 1}.items():
            monkeypatch.setattr(f"mlxspec._tools.check.row_costs.{name}", value)


@pytest.fixture(autouse=True)
def kernels_stay_in_bounds(request):
    yield
    if request.config.getoption("--metal-stand-in"):
        from . import build

        assert not build.primitive().take_overruns(), "These kernels wrote outside an output."
