"""Named set-ups, from benchmarks/cases.

A case gives `model`, and may give `draft_model` or `method`, `other_drafters` to compare with that, and figures that
others have `published`.
"""

import tomllib
from typing import Any

from ..._errors import MlxspecError
from ..._machine import data_folder

SETTINGS = ("model", "draft_model", "method")
FOLDER = data_folder("benchmarks") / "cases"


def read(name: str) -> dict[str, Any]:
    known = {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}
    if name not in known:
        raise MlxspecError(f"There is no case {name!r}. There are: {', '.join(known)}.")
    return tomllib.loads(known[name].read_text(encoding="utf-8"))
