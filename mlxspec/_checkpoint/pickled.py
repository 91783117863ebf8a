"""Reads PyTorch's pickled state dicts without PyTorch, and without running anything that they name.

A pickle can call only what `find_class` hands it. Here that is a few functions of our own that
record where a tensor lies; any other name is refused.
"""

import io
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from .._errors import MlxspecError, brief

PATTERNS = ["pytorch_model*.bin", "medusa_lm_head.pt"]
# bfloat16 is read as its bits, since NumPy lacks it. float64 is left out, since Metal lacks it.
STORAGES = {"Float": "<f4", "Half": "<f2", "BFloat16": "<u2", "Long": "<i8", "Int": "<i4", "Bool": "?", "Byte": "u1"}
MAX_PICKLE_BYTES = 50_000_000


@dataclass(frozen=True)
class _Tensor:
    kind: str
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, data: bytes) -> mx.array:
        import numpy as np  # `mlxspec list` needs only the files' names, and should not wait for this.

        flat = np.frombuffer(data, STORAGES[self.kind])
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        size = int(np.prod(self.shape, dtype=object))
        if min(self.offset, *self.shape, *self.strides, 0) < 0 or size > flat.size or (size and last >= flat.size):
            raise ValueError("a tensor lies outside its storage")
        strides = [stride * flat.itemsize for stride in self.strides]
        values = mx.array(np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, strides).copy())
        return values.view(mx.bfloat16) if self.kind == "BFloat16" else values


class _StateDict(dict):
    """Unlike a plain dict, it can take the `_metadata` attribute that PyTorch stores."""


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.removesuffix("Storage") in STORAGES:
            return name.removesuffix("Storage")
        # These are made afresh for each use, so that a pickle that sets their attributes harms nothing.
        allowed: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda: _StateDict(),
            "torch._utils._rebuild_tensor_v2": lambda storage, *layout: _Tensor(*storage, *layout[:3]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, and only plain tensors are read")
        return allowed[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        return pid[1], pid[2]


def _read_archive(path: Path) -> dict[str, mx.array]:
    with zipfile.ZipFile(path) as archive:
        if any(entry.file_size > path.stat().st_size + MAX_PICKLE_BYTES for entry in archive.infolist()):
            raise ValueError("it is compressed, which PyTorch's files never are")
        index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        tensors = _TensorUnpickler(io.BytesIO(archive.read(index))).load()
        folder = index.removesuffix(".pkl")
        return {name: tensor.read(archive.read(f"{folder}/{tensor.key}")) for name, tensor in tensors.items()}


def read_tensors(path: Path) -> dict[str, mx.array]:
    try:
        return _read_archive(path)
    except Exception as error:  # A damaged pickle can raise anything.
        raise MlxspecError(
            f"Cannot read {path}: {brief(error)}. Download it again, or use a safetensors copy of the head."
        ) from error
