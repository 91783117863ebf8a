"""The script that runs uv, here with stand-ins for uv and uname."""

import os
import shutil
import subprocess

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("system", "given", "expected"),
    [
        ("Darwin", {}, "cpython->=3.11,<3.14-macos-aarch64-none"),
        ("Darwin", {"UV_PYTHON": "3.12"}, "3.12"),
        ("Linux", {}, ">=3.11,<3.14"),
    ],
)
def test_uv_is_asked_for_a_python_that_mlx_has_wheels_for(tmp_path, system, given, expected):
    commands = tmp_path / ".uv/bin"
    commands.mkdir(parents=True)
    for name, printed in {"uv": "$UV_PYTHON", "uname": system}.items():
        (commands / name).write_text(f'#!/bin/sh\necho "{printed}"\n')
        (commands / name).chmod(0o755)
    script = shutil.copy(ROOT / "uv", tmp_path)
    environment = {"PATH": f"{commands}:{os.defpath}"} | given
    assert subprocess.check_output([script], env=environment, text=True).strip() == expected
