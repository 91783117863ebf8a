"""Has this process choose as it would on a named Mac. Whichever back end is here does the work."""

from mlxspec import _machine
from mlxspec._engine import overflow
from mlxspec._resolve.fit import chips

SAFE_IN_FLOAT16 = chips.SAFE_IN_FLOAT16


def pretend(monkeypatch, tmp_path, chip, usable=20e9):
    """`usable` is the GPU's limit, in bytes."""
    monkeypatch.setattr(_machine, "chip", lambda: f"Apple {chip}")
    monkeypatch.setattr(_machine, "memory", lambda: 32 * 2**30)
    monkeypatch.setattr(_machine, "gpu_memory", lambda: int(usable))
    monkeypatch.setattr(_machine.mx, "set_wired_limit", lambda limit: 0)
    monkeypatch.setattr(chips, "SAFE_IN_FLOAT16", SAFE_IN_FLOAT16)
    monkeypatch.setattr(overflow, "folder", lambda: tmp_path / "overflows")
