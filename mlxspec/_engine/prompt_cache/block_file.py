"""The file that holds one block on the disk.

It has a line with the format's name and version, a line of JSON, the arrays' bytes in the JSON's order, and a
checksum of all that. Reading and writing do no MLX work on the arrays' values, so a thread can write them.
"""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import mlx.core as mx
import numpy as np
import xxhash

from ..._files import replacing
from .tree import Arrays

VERSION = 1
MAGIC = f"mlxspec prompt cache {VERSION}\n".encode()
MAX_HEADER_BYTES = 1_000_000
CHECKSUM_BYTES = 16
TYPES = {str(dtype): dtype for dtype in vars(mx).values() if isinstance(dtype, mx.Dtype)}
# Whatever is wrong with a file, reading it raises one of these.
UNREADABLE = (OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError)

Header = dict[str, Any]


def write(path: Path, header: Header, arrays: Arrays) -> None:
    """The arrays must be evaluated and contiguous."""
    layout = [[name, str(array.dtype), array.shape] for name, array in arrays.items()]
    parts: list[Any] = [MAGIC, json.dumps(header | {"arrays": layout}).encode() + b"\n"]
    parts += [array for array in arrays.values() if array.size]
    checksum = xxhash.xxh3_128()
    with replacing(path) as temporary, open(temporary, "wb", opener=_private) as file:
        for part in parts:
            checksum.update(part)
            file.write(part)
        file.write(checksum.digest())


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _header_line(file: BinaryIO) -> bytes:
    if file.read(len(MAGIC)) != MAGIC:
        raise ValueError("it is not a block of this version")
    return file.readline(MAX_HEADER_BYTES)


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        return dict(json.loads(_header_line(file)))


def read(path: Path) -> tuple[Header, Arrays]:
    with path.open("rb") as file:
        line = _header_line(file)
        data = np.fromfile(file, np.uint8)
    checksum = xxhash.xxh3_128(MAGIC + line)
    checksum.update(data[:-CHECKSUM_BYTES].data)
    if checksum.digest() != data[-CHECKSUM_BYTES:].tobytes():
        raise ValueError("its checksum is wrong")
    header = json.loads(line)
    arrays = {}
    start = 0
    for name, type_name, shape in header["arrays"]:
        dtype = TYPES[type_name]
        end = start + math.prod(shape) * dtype.size
        arrays[name] = mx.array(data[start:end]).view(dtype).reshape(shape) if end > start else mx.zeros(shape, dtype)
        start = end
    return header, arrays
