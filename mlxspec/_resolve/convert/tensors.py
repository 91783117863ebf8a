"""Quantizing and saving lazy tensors within bounded memory."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..._checkpoint.layout import INDEX
from ..._drafters.heads.head import Tensors, parameters
from ..._errors import MlxspecError
from ..._model.parts import cast
from ..._progress import Progress
from ..._quantization import BITS, UNQUANTIZED, Quantization

MIN_SHARD_BYTES = 2**28
MAX_SHARD_BYTES = 2**31
# These small matrices decide which experts or clusters run. Quantizing them saves nothing.
ROUTERS = ("mlp.gate.weight", "shared_expert_gate.weight", "centroids.weight")


def head_quantization(head_bits: int | None, trunk: Quantization | None) -> Quantization | None:
    """The head is quantized like its target, unless it is given a bit width of its own."""
    if head_bits is None:
        return trunk
    if head_bits == UNQUANTIZED:
        return None
    if head_bits not in BITS:
        raise MlxspecError(f"--head-bits must be one of {', '.join(map(str, BITS))}, or 16 for none; not {head_bits}.")
    return Quantization(trunk.group_size if trunk and trunk.mode == "affine" else 64, head_bits)


def require_requantizable(head: Tensors | None, head_bits: int | None) -> None:
    if head_bits is not None and (not head or any(name.endswith(".scales") for name in head)):
        problem = "the head is quantized already" if head else "there is no head"
        raise MlxspecError(f"--head-bits cannot apply: {problem}. Use the original checkpoint, or leave it out.")


def shrink_head(tensors: Tensors, dtype: Any, quantization: Quantization | None) -> Tensors:
    """Casts a head's tensors to `dtype`, unless that is None, and quantizes its matrices."""
    result = cast(tensors, dtype) if dtype else dict(tensors)
    if quantization is None:
        return result
    for name, tensor in list(result.items()):
        is_matrix = name.endswith(".weight") and tensor.ndim > 1 and mx.issubdtype(tensor.dtype, mx.floating)
        if is_matrix and tensor.shape[-1] % quantization.group_size == 0 and not name.endswith(ROUTERS):
            parts = mx.quantize(tensor, **vars(quantization))  # Only the affine mode has biases.
            stem = name.removesuffix("weight")
            result |= {stem + key: part for key, part in zip(("weight", "scales", "biases"), parts, strict=False)}
    return result


def dequantized(network: nn.Module, dtype: Any) -> Tensors:
    """Returns a network's tensors as floats. mlx-lm's own function misses the projections of latent attention."""
    tensors = parameters(network)
    for path, layer in network.named_modules():
        if "scales" not in layer or not hasattr(layer, "bits"):
            continue
        if "global_scale" in layer:
            raise MlxspecError(f"{path} has a global NVFP4 scale, which --dequantize cannot undo. Use the original.")
        scales = tensors.pop(f"{path}.scales")
        biases = tensors.pop(f"{path}.biases", None)
        weight = mx.dequantize(layer.weight, scales, biases, layer.group_size, layer.bits, layer.mode)
        tensors[f"{path}.weight"] = weight.astype(dtype) if dtype else weight
    return tensors


def total_bytes(tensors: Tensors) -> int:
    return sum(x.nbytes for x in tensors.values())


def _group_into_shards(tensors: Tensors) -> list[list[str]]:
    limit = min(max(total_bytes(tensors) // 8, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
    groups: list[list[str]] = []
    size = 0
    for name in tensors:
        if not groups or size + tensors[name].nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += tensors[name].nbytes
    return groups


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def by_layer(tensors: Tensors) -> dict[str, list[mx.array]]:
    layers = defaultdict(list)
    for name, tensor in tensors.items():
        layers[_layer(name)].append(tensor)
    return layers


def save_shards(
    folder: Path, tensors: Tensors, sources: dict[str, list[mx.array]], progress: Progress, metadata: dict[str, str]
) -> None:
    """Saves and empties `tensors`. If nothing else refers to them, memory holds one shard and one source tensor.

    A layer's `sources` are read before anything is computed from them, since macOS stops a GPU that waits for a disk.
    """
    groups = _group_into_shards(tensors)
    total = total_bytes(tensors)
    done = 0
    weight_map: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        shard = {}
        for name in names:
            mx.eval(sources.pop(_layer(name), []))
            shard[name] = tensors.pop(name)
            mx.eval(shard[name])
            mx.clear_cache()
            done += shard[name].nbytes
            progress(done, total)
        mx.save_safetensors(str(folder / file), shard, {"format": "mlx", **metadata})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
    (folder / INDEX).write_text(json.dumps(index, indent=4))
