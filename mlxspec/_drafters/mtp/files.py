"""Where MTP heads are kept: in the target's shards, in a side file, or in a repository of their own."""

import json
import re
from pathlib import Path

import mlx.core as mx

from ..._checkpoint import files
from ..._checkpoint.layout import SIDE_FILE
from ..._model.config import Config
from ..heads.head import HeadCheckpoint, Tensors
from ..heads.identity import FINGERPRINT_KEY, fingerprint
from .layout import is_head_tensor
from .network import FAMILIES
from .norms import MEANS_KEY, means

FINAL_NORM = re.compile(r"(model\.language_model|language_model\.model|model)\.norm\.weight")


def find(folder: Path, name: str, config: Config, added: Path | None = None) -> HeadCheckpoint | None:
    """Returns the head that comes with a model. Only tensors count, since a config may declare a lost head.

    `added` is where `add-head` would have put one, if not in the folder.
    """
    if config.get("model_type") not in FAMILIES:
        return None
    # What `add-head` wrote comes first, since it may be the replacement for a head that cannot be used.
    added = added or folder / SIDE_FILE
    if added.exists():
        return HeadCheckpoint.read(str(added), config, [added])
    if paths := files.side_files(folder):
        return HeadCheckpoint.read(str(paths[0]), config, paths)
    shards = files.weight_files(folder)
    inside = HeadCheckpoint.read(name, config, shards, is_head_tensor(config))
    if not inside.tensors:
        return None
    # As in mlx-lm, a Qwen checkpoint is an original if its convolutions are not yet transposed.
    entries = (item for shard in shards for item in files.header(shard).tensors.items())
    inside.original = any(key.endswith("conv1d.weight") and entry.shape[-1] != 1 for key, entry in entries)
    return inside


def note_target(stored: HeadCheckpoint, paths: list[Path], config: Config) -> None:
    """Records which model a head came with, from that model's own files."""
    for norm in HeadCheckpoint.read(stored.where, config, paths, FINAL_NORM.fullmatch).tensors.values():
        norm = norm.astype(mx.float32)
        if stored.original and FAMILIES[config["model_type"]].norms_less_one:
            norm = norm + 1
        stored.metadata[FINGERPRINT_KEY] = json.dumps(fingerprint(norm))


def describe(head: Tensors, final_norm: mx.array) -> dict[str, str]:
    """Returns metadata by which a later load checks the head's target, and that its norms were not shifted since."""
    return {FINGERPRINT_KEY: json.dumps(fingerprint(final_norm)), MEANS_KEY: json.dumps(means(head))}


def save(path: Path, tensors: Tensors, description: dict[str, str]) -> None:
    """Writes format 1, which has Qwen's tensor names for every family, and norm weights as they are used."""
    for tensor in tensors.values():
        mx.eval(tensor)
    metadata = {"format": "mlx", files.FORMAT_KEY: str(files.FORMAT_VERSION), **description}
    mx.save_safetensors(str(path), {f"mtp.{name}": tensor for name, tensor in tensors.items()}, metadata)
