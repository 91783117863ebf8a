"""Atomic writes and locks."""

import os

import pytest

import mlxspec
from mlxspec._files import replacing, staged
from mlxspec._tools.train.workspace import Workspace


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["report.html"]


def test_a_refused_second_writer_leaves_the_first_ones_work_alone(tmp_path):
    with staged(tmp_path / "out") as first:
        first.write_text("first")
        with pytest.raises(mlxspec.MlxspecError, match="Another run"), staged(tmp_path / "out"):
            pass
    assert (tmp_path / "out").read_text() == "first"
    assert os.listdir(tmp_path) == ["out"]


def test_a_destination_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(mlxspec.MlxspecError, match=r"Cannot write to .*file"), staged(tmp_path / "file" / "out"):
        pass


def test_a_training_workspace_has_one_run_at_a_time(tmp_path):
    recipe = {"--model": "a model", "--method": "mtp"}
    first = Workspace(tmp_path / "head", recipe)
    with pytest.raises(mlxspec.MlxspecError, match="Another run"):
        Workspace(tmp_path / "head", recipe)
    first.close()
    Workspace(tmp_path / "head", recipe).close()
