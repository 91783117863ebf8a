import pytest


@pytest.fixture(autouse=True)
def own_store(tmp_path, monkeypatch):
    """A server with `tmp_path` as its XDG_CACHE_HOME has the same."""
    monkeypatch.setattr("mlxspec._tools.learn.store.folder", lambda: tmp_path / "mlxspec" / "learning")
