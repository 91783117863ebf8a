"""Named set-ups, from benchmarks/cases.

A case gives `model`, and may give `draft_model`, `other_drafters` to compare with it, `head_from` (the repository
that has the model's MTP head), `convert_to_bits`, and figures that others have `published`.
"""

import tomllib
from typing import Any

from ..._checkpoint import language_model
from ..._drafters.mtp import files as mtp_files
from ..._errors import MlxspecError
from ..._machine import data_folder
from ..._progress import Progress
from ..._resolve import hub, inventory
from ..._resolve.convert.add_head import add_head
from ..._resolve.convert.convert import convert
from ..._resolve.convert.tensors import Quantization

FOLDER = data_folder("benchmarks") / "cases"


def read(name: str) -> dict[str, Any]:
    known = {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}
    if name not in known:
        raise MlxspecError(f"There is no case {name!r}. There are: {', '.join(known)}.")
    return tomllib.loads(known[name].read_text(encoding="utf-8"))


def prepare(case: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Fetch or convert what the case needs. Returns its `model` and `draft_model`."""
    names = {key: case.get(key) for key in ("model", "draft_model")}
    if bits := case.get("convert_to_bits"):
        names = {key: name and _converted(name, bits, progress) for key, name in names.items()}
    if source := case.get("head_from"):
        model = case["model"]
        folder = hub.fetch(model)
        if not mtp_files.find(folder, model, language_model.read_config(folder, model)):
            add_head(model, source, None, progress)
    return names


def _converted(name: str, bits: int, progress: Progress) -> str:
    folder = inventory.converted_folder(name, bits)
    if not folder.exists():
        convert(name, folder, Quantization(64, bits), None, None, False, progress)
    return str(folder)
