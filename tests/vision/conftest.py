import pytest
from support import seeing


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    return seeing.checkpoints(tmp_path_factory)


@pytest.fixture
def encodings(monkeypatch):
    return seeing.count_encodings(monkeypatch)
