"""What all heads share: their checkpoint, and loading it strictly into a network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import infer_quant_config

from ..._checkpoint import files
from ..._errors import MlxspecError, WrongTargetError
from ..._model.config import Config

Tensors = dict[str, mx.array]
OTHER_MODEL = "It was made for another model, or is damaged: use the head published for this target."


@dataclass
class HeadCheckpoint:
    """A head's tensors under the names in its files, still lazy."""

    where: str
    config: Config
    tensors: Tensors
    metadata: dict[str, str] = field(default_factory=dict)
    original: bool = False  # This is true if the tensors are known to be as their publisher wrote them.

    @classmethod
    def read(
        cls, where: str, config: Config, paths: list[Path], keep: Callable[[str], object] = bool
    ) -> "HeadCheckpoint":
        stored = cls(where, config, {})
        for path in paths:
            header = files.header(path)
            if any(keep(name) for name in header.tensors):
                stored.tensors |= {name: x for name, x in files.read_tensors(path).items() if keep(name)}
                stored.metadata |= header.metadata
        return stored


def parameters(network: nn.Module) -> Tensors:
    return dict(tree_flatten(network.parameters()))


def misfit(
    where: str,
    tensor: str,
    problem: str,
    remedy: str = "Download or convert the head again.",
    error: type[MlxspecError] = MlxspecError,
) -> MlxspecError:
    return error(f"The draft head in {where}: tensor {tensor} {problem}. {remedy}")


def wrong_target(where: str, tensor: str, problem: str) -> MlxspecError:
    return misfit(where, tensor, problem, OTHER_MODEL, WrongTargetError)


def fill(network: nn.Module, tensors: Tensors, where: str, spell: Callable[[str], str] = str) -> None:
    """Loads `tensors`, quantized or not. An error names the tensor at fault as its file does, through `spell`."""

    def quantization(path: str, layer: nn.Module) -> bool | dict:
        weight = tensors.get(f"{path}.weight")
        if weight is None or weight.dtype != mx.uint32 or not hasattr(layer, "to_quantized"):
            return False
        if f"{path}.scales" not in tensors:
            raise misfit(where, spell(f"{path}.scales"), "is missing, though its weight is quantized")
        try:
            setting = infer_quant_config(path, layer, tensors)
            mx.quantize(layer.weight, **setting)  # MLX is lazy, so this only checks the setting.
        except (ValueError, ZeroDivisionError, IndexError):
            raise wrong_target(
                where, spell(f"{path}.weight"), f"cannot be a quantized {layer.weight.shape} matrix"
            ) from None
        return setting

    if packed := sorted(name for name in tensors if name.endswith((".qweight", ".weight_packed"))):
        remedy = "`mlxspec add-head` fetches the unquantized head from the original repository."
        raise misfit(where, spell(packed[0]), "is packed by AWQ, GPTQ or the like, which heads cannot be", remedy)
    nn.quantize(network, class_predicate=quantization)
    expected = parameters(network)
    for name, wanted in expected.items():
        if name not in tensors:
            raise misfit(where, spell(name), "is missing")
        if tensors[name].shape != wanted.shape:
            raise wrong_target(where, spell(name), f"has shape {tensors[name].shape}, and {wanted.shape} is needed")
        if mx.issubdtype(wanted.dtype, mx.floating) and not mx.issubdtype(tensors[name].dtype, mx.floating):
            raise misfit(where, spell(name), "holds integers or FP8 codes, with no scales to read them by")
    if unused := sorted(tensors.keys() - expected.keys()):
        raise wrong_target(where, spell(unused[0]), "has no place in this kind of head")
    network.load_weights(list(tensors.items()))
