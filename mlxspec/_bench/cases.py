"""Named set-ups, from benchmarks/cases."""

import tomllib
from typing import Any

from .._checkpoint import hub, language_model
from .._convert.add_head import add_head
from .._convert.convert import convert
from .._convert.tensors import Quantization
from .._errors import MlxspecError
from .._heads import mtp_files
from .._machine import cache_folder, data_folder
from .._progress import Progress

FOLDER = data_folder("benchmarks") / "cases"


def read(name: str) -> dict[str, Any]:
    known = {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}
    if name not in known:
        raise MlxspecError(f"There is no case {name!r}. There are: {', '.join(known)}.")
    return tomllib.loads(known[name].read_text(encoding="utf-8"))


def prepare(case: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Fetch or convert what the case needs. Returns its `model` and `draft_model`."""
    names = {key: case.get(key) for key in ("model", "draft_model")}
    for key, name in names.items():
        if name and (bits := case.get("convert_to_bits")):
            folder = cache_folder() / "models" / f"{name.rpartition('/')[2]}-{bits}bit"
            if not folder.exists():
                convert(name, folder, Quantization(64, bits), None, None, False, progress)
            names[key] = str(folder)
    if source := case.get("head_from"):
        folder = hub.fetch(model := case["model"])
        if not mtp_files.find(folder, model, language_model.read_config(folder, model)):
            add_head(model, source, None, progress)
    return names
