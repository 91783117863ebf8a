"""Which of a repository's files make a model. It works on names, so a folder and the Hub follow the same rules."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # sentence-transformers writes this beside an embedding model.
POOLING = "*_Pooling/config.json"  # This says how an embedding model pools its states.
# With its weights, these files make a model. Its code is downloaded only when the user trusts it.
CONFIG_AND_TOKENIZER = [
    "*.json",
    "*.model",
    "*.tiktoken",
    "*.txt",
    "*.jinja",
    "tokenizer*.jsonl",
    "additional_chat_templates/*.jinja",
    POOLING,
]
CODE = ["*.py"]
SHARDS = "model*.safetensors"
SIDE_FILE = "mtp.safetensors"  # mlx-lm loads only model*.safetensors, so it never sees the head that we write here.
SIDE_FILES = ["mtp*.safetensors", "mtp/*.safetensors", "*/mtp*.safetensors"]
TOWER_FILE = "vision.safetensors"  # The same holds for the vision tower that we write here.
TOWER_FILES = ["*vision*.safetensors", "*/*vision*.safetensors"]
# transformers names a copy of the weights in another float type like model.fp16.safetensors.
VARIANT = re.compile(r"model(-\d+-of-\d+)?\.(?!safetensors)\w+(-\d+-of-\d+)?\.safetensors")
# Draft heads that are stored among a target's tensors have names like these.
HEAD_TENSOR = re.compile(r"(.*\.)?(mtp|mtp_layers|medusa_head)\.")


def names_in(folder: Path) -> list[str]:
    """Returns the relative paths of what is in a folder and in those directly below it."""
    return [os.path.relpath(path, folder) for pattern in ("*", "*/*") for path in folder.glob(pattern)]


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Matches as a shell does: a star never crosses a slash, and hidden files and folders are passed over."""
    paths = [PurePosixPath("/", name) for name in names]
    visible = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    return sorted({str(path)[1:] for pattern in patterns for path in visible if path.match(f"/{pattern}")})


def indexed_shards(weight_map: Mapping[str, str]) -> set[str]:
    """Returns the files in which an index puts the target's own tensors."""
    shards = {shard for tensor, shard in weight_map.items() if not HEAD_TENSOR.match(tensor)}
    # Some tools index a vision tower in a file of its own, which mlx-lm does not load.
    return set(matching(shards, [SHARDS]) or matching(shards, ["*.safetensors"]))


def weight_files(names: Collection[str], weight_map: Mapping[str, str]) -> list[str]:
    """Returns the files that hold a model's weights. `weight_map` is from its index, if it has one."""
    indexed = indexed_shards(weight_map)
    found = matching(names, [SHARDS])
    if not found:
        return sorted(indexed.intersection(names))
    return [name for name in found if name in indexed or not VARIANT.fullmatch(name)] or found


def side_files(names: Collection[str]) -> list[str]:
    """Returns the files of an MTP head that is kept beside a model's shards."""
    # A folder below with weights of its own holds another quantization, and the head there is that one's.
    other_models = {os.path.dirname(name) for name in matching(names, [f"*/{SHARDS}"])} - {"mtp"}
    for pattern in SIDE_FILES:
        if found := [name for name in matching(names, [pattern]) if os.path.dirname(name) not in other_models]:
            return [name for name in found if os.path.dirname(name) == os.path.dirname(found[0])]
    return []
