"""The sampling that a model's publisher recommends."""

from pathlib import Path
from typing import Any

from .._errors import OptionError
from .._options import RECOMMENDED, Options
from . import files


def recommended_sampling(folder: Path | None) -> dict[str, Any]:
    """Options, of which there are none if the model recommends greedy decoding or says nothing."""
    if folder is None or not (path := folder / "generation_config.json").exists():
        return {}
    config = files.read_json(path)
    found = {option: config[key] for option, key in RECOMMENDED.items() if config.get(key) is not None}
    if config.get("do_sample") is False:
        found = {option: value for option, value in found.items() if option.endswith("_penalty")}
    elif config.get("do_sample"):
        found.setdefault("temp", 1.0)
    if found.get("top_k") == -1:  # Some publishers spell "keep all" this way.
        del found["top_k"]
    if found.get("repetition_penalty") == 1:
        del found["repetition_penalty"]
    try:
        Options().updated(found)
    except OptionError as error:
        problem = f"in {path}, {error.spelled(RECOMMENDED.__getitem__)}"
        raise OptionError("sampling", f"is model, but {problem} Correct it there, or choose greedy.") from None
    return found
