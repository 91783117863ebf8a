"""Reading a checkpoint's files, with an error that says what is wrong with them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from .._errors import MlxspecError, brief
from . import layout

LENGTH_BYTES = 8  # A safetensors file starts with the length of its header, in this many bytes.
MAX_HEADER_BYTES = 100_000_000  # The format allows no more.
# Weights that mlxspec writes in a layout of its own carry their version in this metadata key.
FORMAT_KEY = "mlxspec_format"
FORMAT_VERSION = 1
GGUF_REMEDY = "MLX needs safetensors: use the original Hugging Face repository or an mlx-community conversion."


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise MlxspecError(f"Cannot read {path}: {brief(error)}. Fix the file or download it again.") from error
    if not isinstance(value, dict):
        raise MlxspecError(f"{path} does not hold a JSON object. Fix the file or download it again.")
    return value


def read_config(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        if any(folder.glob("*.gguf")) or "gguf" in Path(name).name.lower():
            raise MlxspecError(f"{name} holds GGUF files. {GGUF_REMEDY}")
        raise MlxspecError(f"{name} has no config.json. Give the folder of a model, or finish its download.")
    config = read_json(folder / "config.json")
    if not isinstance(config.get("text_config") or {}, dict):
        raise MlxspecError(f"In {folder / 'config.json'}, text_config is not an object. Restore the original file.")
    return config


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class SafetensorsHeader:
    """The Hub client has a parser too, but importing it takes longer than all the rest of `mlxspec list`."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]

    @classmethod
    def parse(cls, data: bytes) -> "SafetensorsHeader":
        entries = json.loads(data)
        metadata = dict(entries.pop("__metadata__", None) or {})  # MLX writes null where there is none.
        tensors = {
            name: StoredTensor(entry["dtype"], list(entry["shape"]), tuple(entry["data_offsets"]))
            for name, entry in entries.items()
        }
        return cls(tensors, metadata)


def header(path: Path) -> SafetensorsHeader:
    """Returns a safetensors file's header, after checking that the file is as long as the header says."""
    try:
        with path.open("rb") as file:
            start = file.read(LENGTH_BYTES)
            length = int.from_bytes(start, "little")
            data = file.read(length) if length <= MAX_HEADER_BYTES else b""
        if start == b"version ":
            raise MlxspecError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        if start.startswith(b"GGUF"):
            raise MlxspecError(f"{path} is a GGUF file. {GGUF_REMEDY}")
        parsed = SafetensorsHeader.parse(data)
        data_bytes = max((tensor.data_offsets[1] for tensor in parsed.tensors.values()), default=0)
        expected = LENGTH_BYTES + length + data_bytes
        actual = path.stat().st_size
    except MlxspecError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise MlxspecError(f"{path} is damaged or incomplete. Delete it and download it again.") from error
    if actual < expected:
        raise MlxspecError(f"{path} is incomplete: {actual:,} of {expected:,} bytes. Delete it and download it again.")
    version = str(parsed.metadata.get(FORMAT_KEY, FORMAT_VERSION))
    if not version.isdecimal() or int(version) > FORMAT_VERSION:
        raise MlxspecError(f"{path} is in format {version}, from a newer mlxspec. Upgrade mlxspec.")
    return parsed


def weight_map(folder: Path) -> dict[str, str]:
    """Returns the file of each tensor according to the folder's index, if it has one."""
    listed = read_json(folder / layout.INDEX).get("weight_map") if (folder / layout.INDEX).exists() else None
    return {tensor: str(shard) for tensor, shard in listed.items()} if isinstance(listed, dict) else {}


def weight_files(folder: Path) -> list[Path]:
    """Returns the files of a model's weights that are there, unchecked."""
    return [folder / name for name in layout.weight_files(layout.names_in(folder), weight_map(folder))]


def side_files(folder: Path) -> list[Path]:
    return [folder / name for name in layout.side_files(layout.names_in(folder))]


def shards(folder: Path, name: str) -> list[Path]:
    """Returns the files of a model's weights, after checking that all are present and complete."""
    found = weight_files(folder)
    listed = layout.indexed_shards(weight_map(folder))
    present = {path.name for path in found}
    # Some conversions keep the original's index beside shards with other names; mlx-lm never reads it.
    if (missing := listed - present) and (listed & present or not present):
        raise MlxspecError(f"{name} is only partly there: {min(missing)} is missing. Finish the download.")
    if not found:
        raise MlxspecError(_why_no_weights(folder, name))
    for path in found:
        header(path)
    return found


def _why_no_weights(folder: Path, name: str) -> str:
    if any(folder.glob("*.gguf")):
        return f"{name} holds only GGUF files. {GGUF_REMEDY}"
    others = layout.matching(layout.names_in(folder), ["*.safetensors", "*.bin", "*.pth", "*.npz", "*.onnx"])
    if others := [other for other in others if not other.startswith(("mtp", "training_args"))]:
        return (
            f"{name} has its weights in {others[0]}, a layout that mlx-lm does not read. Use a copy of the model "
            "with model*.safetensors files, as transformers saves it."
        )
    return f"{name} has no model*.safetensors weights. Finish the download, or use a safetensors copy of the model."


def is_complete(folder: Path) -> bool:
    """Whether a folder has a config and all of its weights."""
    try:
        shards(folder, str(folder))
    except MlxspecError:
        return False
    return (folder / "config.json").exists()


def read_tensors(path: Path) -> dict[str, mx.array]:
    """Returns lazy tensors, each of which is read from disk when it is first evaluated."""
    header(path)
    try:
        return mx.load(str(path), format="safetensors")  # type: ignore[return-value]
    except (RuntimeError, ValueError) as error:
        raise MlxspecError(f"Cannot read {path}: {brief(error)}. Download it again.") from error
