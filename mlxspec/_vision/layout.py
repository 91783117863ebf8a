"""Which models have a vision tower, and where their files keep it. It imports no network's code."""

import re
from pathlib import Path

from .._checkpoint import files, layout
from .._model.config import Config

# This matches the start of each of a tower's tensors, in the original and in conversions. What is left after it is the
# tensor's name in what its family builds.
TENSOR_PREFIXES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), re.compile(r"(model\.(language_model\.)?)?visual\.|vision_tower\.")),
    "gemma4": re.compile(r"(model\.)?(?=(vision_tower|embed_vision)\.)"),
    "gemma4_unified": re.compile(r"(model\.)?(?=(vision_embedder|embed_vision)\.)"),
    **dict.fromkeys(("idefics3", "smolvlm"), re.compile(r"(model\.)?(?=(vision_model|connector)\.)")),
}
# A conversion's config.json stays as mlx-lm writes it, with no vision_config, so that other programs still take it for
# a text model. The side file has those settings under this key of its metadata.
SETTINGS_KEY = "vision"


def is_of_a_family(config: Config) -> bool:
    return str(config.get("model_type")) in TENSOR_PREFIXES


def possible_files(folder: Path) -> list[Path]:
    side_files = layout.matching(layout.names_in(folder), layout.TOWER_FILES)
    return files.weight_files(folder) + [folder / name for name in side_files]


def has_tower(folder: Path, config: Config) -> bool:
    if not is_of_a_family(config):
        return False
    is_described = isinstance(config.get("vision_config"), dict)
    headers = map(files.header, possible_files(folder))
    prefix = TENSOR_PREFIXES[config["model_type"]]
    return any((is_described or SETTINGS_KEY in x.metadata) and any(map(prefix.match, x.tensors)) for x in headers)
