"""The commands that must start quickly import none of the slow libraries."""

import os
import shutil
import subprocess
import sys

import pytest
from mlx_lm.utils import MODEL_REMAPPING

from mlxspec._checkpoint import idefics3, model_types
from mlxspec._drafters import trained
from mlxspec._drafters.mtp import layout as mtp_layout
from mlxspec._drafters.mtp import network
from mlxspec._vision import families, layout

SLOW = {"mlx_lm", "transformers", "numpy", "pydantic", "mlx.nn", "huggingface_hub.hf_api", "jinja2", "prompt_toolkit"}


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [(["--help"], "add-head"), (["list"], "tuned"), (["rm", "qwen3.6-27b", "--yes", "--force"], "Freed")],
    ids=["help", "list", "rm"],
)
def test_nothing_slow_is_imported(checkpoint, tmp_path, monkeypatch, arguments, shown):
    model = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "mlxspec/models/Qwen3.6-27B-4bit")
    other = shutil.copytree(checkpoint("llama"), tmp_path / ".lmstudio/models/a/b")
    (other / "README.md").write_text("---\nbase_model: Qwen/Qwen3-8B\n---\n")
    shutil.copytree(checkpoint("gemma4_assistant"), tmp_path / ".lmstudio/models/a/head")
    monkeypatch.setattr(trained, "folder", lambda: tmp_path / "mlxspec/trained")
    trained.remember("mtp", shutil.copytree(other, tmp_path / "tuned"), model, model)
    (tmp_path / "hub/models--Qwen--Qwen3.6-27B/snapshots").mkdir(parents=True)
    places = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-X", "importtime", "-m", "mlxspec", *arguments]
    job = subprocess.run(command, env=os.environ | places, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in job.stderr.splitlines()}
    assert job.returncode == 0 and shown in job.stdout and "mlxspec._cli.app" in imported
    assert imported & SLOW == set()


def test_what_list_knows_without_the_networks_agrees_with_them():
    assert {*MODEL_REMAPPING, *idefics3.MODEL_TYPES} == model_types.BORROWERS
    assert model_types.is_runnable({"model_type": "qwen3"}) and not model_types.is_runnable({"model_type": "bert"})
    assert {name for family in families.FAMILIES for name in family.model_types} == layout.TENSOR_PREFIXES.keys()
    assert network.FAMILIES.keys() == mtp_layout.PREFIXES.keys()
