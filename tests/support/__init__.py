"""What the tests share: oracles, tiny checkpoints and stand-ins."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
