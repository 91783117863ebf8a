"""Fixtures for tests on real weights. A model that cannot be had skips the test, with the reason."""

from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from mlxspec._cli.app import run
from mlxspec._errors import brief

WANTED = ["model*.safetensors", "*.json", "*.txt", "*.jinja", "*.model"]
OTHER_FORMATS = ["onnx/*", "openvino/*", "runs/*"]


def pytest_addoption(parser):
    parser.addoption(
        "--models", type=Path, help="a folder of published models, each as NAME or OWNER/NAME, to use before the Hub"
    )


def find(repo, models):
    """Returns the folder of a Hub id: the one under `models` if there is one, and otherwise a download."""
    if models is not None:
        if not models.is_dir():
            pytest.fail(f"--models: there is no folder {models}", pytrace=False)
        for folder in (models / repo, models / Path(repo).name):
            if folder.is_dir():
                return folder.resolve()
    try:
        return Path(snapshot_download(repo, allow_patterns=WANTED, ignore_patterns=OTHER_FORMATS))
    except Exception as error:  # The HTTP client's exceptions differ between releases of the Hub client.
        pytest.skip(f"the Hub did not supply {repo}, and --models does not hold it: {brief(error, 120)}")


@pytest.fixture(scope="session")
def published(request):
    """`published("owner/name")` is the folder of that model as its publisher has it. Do not change it."""
    return cache(lambda repo: find(repo, request.config.getoption("--models")))


@pytest.fixture(scope="session")
def converted(published, tmp_path_factory):
    """`converted("owner/name")` is the folder of what `mlxspec convert -q` makes of that model. Do not change it."""

    @cache
    def get(repo):
        source = published(repo)
        folder = tmp_path_factory.mktemp("converted") / f"{Path(repo).name}-4bit"
        with pytest.raises(SystemExit, match="0"):
            run(["convert", "--hf-path", str(source), "--mlx-path", str(folder), "-q"])
        return folder

    return get
