"""An embedding model with its weights loaded, on the back end that the text model runs on."""

import gc
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from .._backends.base import Backend, PrefillShape
from .._checkpoint import files
from .._errors import MlxspecError, brief
from .._model.config import Config
from .._views import Bindings, watch
from .._vision.tower import load_tensors
from .stored import ENCODERS, StoredEmbedder

FLOAT_BYTES = 4
WINDOW_MASK_BYTES = 20  # ModernBERT takes about this much for each pair of tokens, to make its masks.


def _with_flat_rope(config: Config) -> Config:
    """transformers 5 moved the rotary settings into `rope_parameters`, where mlx-vlm's encoders do not look."""
    rope = config.get("rope_parameters")
    if not rope:
        return config
    if config["model_type"] != "modernbert":
        return config | {"rope_theta": rope["rope_theta"], "rope_scaling": rope}
    whole, sliding = rope["full_attention"], rope["sliding_attention"]
    return config | {"global_rope_theta": whole["rope_theta"], "local_rope_theta": sliding["rope_theta"]}


def _build(stored: StoredEmbedder) -> nn.Module:
    module = import_module(f"mlx_vlm.models.{ENCODERS[stored.config['model_type']]}")
    network = module.Model(module.ModelConfig.from_dict(_with_flat_rope(stored.config)))
    if stored.config["model_type"] == "modernbert":
        for layer in network.layers:
            layer.mlp.act = nn.GELU()  # mlx-vlm has the tanh form, and the model was trained with the exact one.
    tensors = {name: x for shard in stored.shards for name, x in files.read_tensors(shard).items()}
    load_tensors(network, network.sanitize(tensors))
    return network


class Embedder:
    def __init__(self, stored: StoredEmbedder, backend: Backend) -> None:
        """No weights are read before `load`."""
        self.stored = stored
        self.weight_bytes = sum(shard.stat().st_size for shard in stored.shards)  # Loading makes this exact.
        self._backend = backend
        self._network: Any = None
        self._layer_outputs: deque[mx.array] = deque()

    @property
    def is_loaded(self) -> bool:
        return self._network is not None

    def load(self) -> None:
        """A short text is embedded too, so that a model that cannot be used is found out at once."""
        backend = self._backend
        try:
            network = _build(self.stored)
            backend.load(network)
            backend.bind(network)
            Bindings({"scaled_dot_product_attention": lambda _: backend.attend}).apply(network)
            for layer in network.layers:
                watch(layer, lambda _, output: self._layer_outputs.append(output))
            self._network = network
            list(self.embed(np.zeros((1, 2), np.int32), self.stored.width))
        except (ValueError, TypeError, LookupError, ArithmeticError, NotImplementedError) as error:
            raise MlxspecError(
                f"Cannot embed with {self.stored.name}: {brief(error)}. Download it again, or use another model."
            ) from error
        self.weight_bytes = sum(x.nbytes for x in dict(tree_flatten(network.parameters())).values())

    def unload(self) -> None:
        self._network = None
        self._layer_outputs.clear()
        gc.collect()
        mx.clear_cache()

    def pass_bytes(self, texts: int, length: int) -> int:
        """An estimate of the memory that one layer takes for so many texts of this length."""
        config = self.stored.config
        heads = config["num_attention_heads"]
        shape = PrefillShape(heads, config.get("head_dim") or self.stored.width // heads, FLOAT_BYTES, False)
        masks = WINDOW_MASK_BYTES if config["model_type"] == "modernbert" else 0
        row = FLOAT_BYTES * (8 * self.stored.width + 4 * config["intermediate_size"])
        return texts * length * (row + length * (self._backend.score_bytes(shape) + masks))

    def embed(self, tokens: np.ndarray, dimensions: int) -> Iterator[np.ndarray | None]:
        """Yields None after each layer, and then the embeddings [texts, dimensions] of tokens [texts, length].

        The texts have one length, so none is padded. One pass must end or be dropped before the next begins.
        """
        self._layer_outputs.clear()
        embeddings = self._lazy_embeddings(mx.array(tokens), dimensions)
        while self._layer_outputs:
            mx.eval(self._layer_outputs.popleft())
            yield None
        result = np.array(embeddings)
        if not np.isfinite(result).all():
            raise ArithmeticError("an embedding is not finite, as happens when float16 weights overflow")
        yield result

    def _lazy_embeddings(self, tokens: mx.array, dimensions: int) -> mx.array:
        from mlx_vlm.models.pooling import normalize_embeddings, pool_by_config

        # Qwen3's own stack needs no mask array, which for a long text would take gigabytes.
        is_causal = self.stored.config["model_type"] == "qwen3"
        states = self._network.model(tokens) if is_causal else self._network(tokens).last_hidden_state
        pooled = pool_by_config(states.astype(mx.float32), mx.ones_like(tokens), self.stored.pooling)[:, :dimensions]
        return normalize_embeddings(pooled) if self.stored.normalizes else pooled
