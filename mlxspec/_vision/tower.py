"""A tower with its weights loaded, on the back end that the text model runs on."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import infer_quant_config

from .._backends.base import Backend
from .._views import view
from .image import Image
from .stored import StoredTower


def build(stored: StoredTower) -> nn.Module:
    """The tower with lazy weights."""
    family = stored.family
    network = view(family.build())
    renamed = {family.tensor_prefix.sub("", name, count=1): x for name, x in stored.tensors().items()}
    load_tensors(network, family.sanitized(network, renamed))
    return network


def load_tensors(network: nn.Module, tensors: dict[str, mx.array]) -> None:
    """A network takes only the tensors that it has a place for, and needs all of those. They may be quantized."""

    def quantization(path: str, layer: nn.Module) -> bool | dict:
        return f"{path}.scales" in tensors and infer_quant_config(path, layer, tensors)

    nn.quantize(network, class_predicate=quantization)
    wanted = dict(tree_flatten(network.parameters()))
    network.load_weights([(name, x) for name, x in tensors.items() if name in wanted])


class Tower:
    def __init__(self, stored: StoredTower, backend: Backend) -> None:
        self._family = stored.family
        self._network = build(stored)
        backend.load(self._network)
        backend.bind(self._network)
        self._family.bind(self._network, backend)
        arrays = dict(tree_flatten(self._network.parameters())).values()
        self._dtype = max((x for x in arrays if mx.issubdtype(x.dtype, mx.floating)), key=lambda x: x.size).dtype

    def encode(self, image: Image) -> mx.array:
        """The embeddings [rows, width]. They are evaluated, so that the memory of one image's pass is free again."""
        embeddings = self._family.embed(self._network, image.decoded(), self._dtype)
        mx.eval(embeddings)
        mx.clear_cache()
        return embeddings
