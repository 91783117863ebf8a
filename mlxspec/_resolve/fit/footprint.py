"""A model's memory. mlx-lm's own network and caches are built lazily, which allocates nothing, and measured."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import CacheList, KVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear

from ..._backends.base import CPU_PREFILL_STEP, MAX_SCORE_BYTES, Backend, PrefillShape
from ..._backends.metal import MetalBackend
from ..._checkpoint import files
from ..._checkpoint.language_model import stock_classes
from ..._drafters.heads.autoregressive import LANES
from ..._drafters.heads.head import Tensors, parameters
from ..._drafters.mtp import layout as mtp_layout
from ..._drafters.mtp.network import FAMILIES, MTPHead
from ..._errors import MlxspecError, brief
from ..._model import parts, ternary
from ..._model.config import Config, attention_heads, context_length, text_config
from ..._model.kv import spare_rows
from ..._quantization import UNQUANTIZED, Quantization
from ..._vision import families
from ..._vision.families import VisionFamily
from ..convert.tensors import shrink_head, total_bytes
from .chips import Machine
from .dispatch import Matrix

KV_GROUP_SIZE = 64
MAX_LAYERS = 1000


@dataclass(frozen=True)
class Weights:
    nbytes: int
    matrices: Counter[Matrix]  # A pass multiplies by each of these so many times.


@dataclass(frozen=True)
class AttentionLayer:
    numbers: int  # The KV cache holds this many numbers for each token.
    kv_heads: int
    head_size: int
    window: int | None

    def visible(self, tokens: int) -> int:
        return min(tokens, self.window or tokens)


@dataclass(frozen=True)
class DrafterMemory:
    weights: int = 0
    token_bytes: int = 0  # The drafter's KV cache grows by this much for each token, up to its window.
    window: int | None = None
    has_lanes: bool = False  # It keeps several copies of its KV cache while it drafts.

    def cache_bytes(self, tokens: int) -> int:
        rows = min(tokens, self.window or tokens)
        return (rows + spare_rows(rows)) * self.token_bytes


class _CountedExperts(SwitchLinear):
    """Notes how many experts a row is sent to, which configs state under many names."""

    active = 1

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        self.active = indices.size  # The pass that measures a network has one row.
        return super().__call__(x, indices, sorted_indices)


def _leaves(caches: Any) -> list[Any]:
    return [leaf for cache in caches for leaf in (_leaves(cache.caches) if type(cache) is CacheList else [cache])]


def vision_bytes(config: Config) -> int:
    """Roughly what the vision tower takes. Conversions keep it in 16 bits."""
    vision = config.get("vision_config") or {}
    width = vision.get("hidden_size", 0)
    depth = vision.get("depth") or vision.get("num_hidden_layers", 0)
    mlp_matrices = (families.of(config) or VisionFamily).mlp_matrices
    return 2 * depth * width * (4 * width + mlp_matrices * vision.get("intermediate_size", 4 * width))


def with_float_layers(config: Config, folder: Path | None) -> Config:
    """Adds what only the weights show: that they are float32, and each layer that a conversion left unquantized."""
    if not (folder and files.is_complete(folder)):
        return config
    names = {name: x.dtype for shard in files.weight_files(folder) for name, x in files.header(shard).tensors.items()}
    if {"F16", "BF16"}.isdisjoint(names.values()):
        config = config | {"dtype": "float32"}
    if not isinstance(config.get("quantization"), dict):
        return config
    layers = {name.removesuffix(".weight") for name in names if name.endswith(".weight")}
    floats = {layer: False for layer in layers if f"{layer}.scales" not in names}
    return config | {"quantization": floats | config["quantization"]}


class Footprint:
    def __init__(self, config: Config, name: str, machine: Machine) -> None:
        self.config = config
        self.text = text_config(config)
        self.machine = machine
        stated = self.text.get("dtype") or self.text.get("torch_dtype")
        self.dtype = mx.float32 if stated == "float32" else mx.bfloat16
        self.activation_bytes = 4 if machine.cpu_kernels else self.dtype.size
        try:
            self.network, caches = self._run_lazily()
            self.context_length = context_length(vars(getattr(self.network, "args", self)) | config)
        except Exception as error:  # A broken config can fail anywhere in a model's constructor.
            raise MlxspecError(f"The config.json of {name} is broken: {brief(error)}. Download it again.") from error
        self.layers = len(self.network.layers)
        self.width = self.text.get("hidden_size") or self.text.get("n_embd", 0)
        self.query_heads = attention_heads(config) or 1
        experts = [module for module in self.network.modules() if type(module) is _CountedExperts]
        self.active_experts = max((module.active for module in experts), default=0)
        self.quantizable = any(type(cache) is KVCache for cache in caches)
        self.attention: list[AttentionLayer] = []
        self.states: list[int] = []  # The bytes of each recurrent layer's state.
        for cache in _leaves(caches):
            self._measure(cache)
        self.embedding: nn.Module | None = None
        self.output: nn.Module | None = None
        with suppress(MlxspecError):
            self.embedding = parts.embedding(self.network)
            self.output = parts.output_layer(self.network)
        self.head: nn.Module | None = None
        if mtp_layout.declares_head(config):
            with suppress(ValueError, TypeError, LookupError):
                self.head = MTPHead(FAMILIES[config["model_type"]], config)

    def _run_lazily(self) -> tuple[nn.Module, list[Any]]:
        if self.text.get("num_hidden_layers", 0) > MAX_LAYERS:
            raise ValueError(f"it has more than {MAX_LAYERS} layers")
        config = ternary.as_qwen(self.config)
        network_class, args_class = stock_classes(config)
        network = network_class(args_class.from_dict(config))
        network.set_dtype(self.dtype)
        for module in network.modules():
            if type(module) is SwitchLinear:
                module.__class__ = _CountedExperts
        caches = make_prompt_cache(network)
        network(mx.array([[0]]), cache=caches)
        return network, caches

    def _measure(self, cache: Any) -> None:
        if getattr(cache, "keys", None) is None:
            self.states.append(cache.nbytes)
            return
        _, kv_heads, rows, head_size = cache.keys.shape
        window = cache.max_size if isinstance(cache, RotatingKVCache) else None
        numbers = (cache.keys.size + cache.values.size) // rows
        self.attention.append(AttentionLayer(numbers, kv_heads, head_size, window))

    def weights(self, network: nn.Module, quantization: Quantization | None) -> Weights:
        """Of the target or of its head. A pass reads only one row of an embedding that is not also the output."""
        unread = None if self.embedding is self.output else self.embedding
        matrices = Counter(
            self.matrix(module, quantization, path)
            for path, module in network.named_modules()
            if hasattr(module, "to_quantized") and module is not unread
        )
        nbytes = sum(total_bytes(self._stored(name, x, quantization)) for name, x in parameters(network).items())
        return Weights(nbytes, matrices)

    def _quantization_of(self, path: str, usual: Quantization | None) -> Quantization | None:
        """A mixed conversion has an entry for each layer that differs from the rest."""
        entry = (self.config.get("quantization") or {}).get(path, True) if usual else False
        if isinstance(entry, dict):
            return Quantization.checked(entry.get("group_size"), entry.get("bits"), entry.get("mode", "affine"))
        return usual if entry else None

    def _stored(self, name: str, tensor: mx.array, quantization: Quantization | None) -> Tensors:
        return shrink_head({name: tensor}, self.dtype, self._quantization_of(name.rpartition(".")[0], quantization))

    def matrix(self, layer: nn.Module, quantization: Quantization | None, path: str = "") -> Matrix:
        stored = self._stored(f"{path}.weight", layer.weight, quantization)
        routed = isinstance(layer, SwitchLinear)
        share = self.active_experts / layer.weight.shape[0] if routed else 1
        inputs = layer.weight.shape[-1]
        quantized = self._quantization_of(path, quantization) if len(stored) > 1 else None
        return Matrix(
            inputs=inputs,
            outputs=int(share * layer.weight.size / inputs),
            bits=quantized.bits if quantized else UNQUANTIZED,
            nbytes=share * total_bytes(stored),
            routed=routed,
            affine=not quantized or quantized.mode == "affine",
        )

    @property
    def layer_token_bytes(self) -> int:
        """What a token takes in the KV cache of one more layer like the target's, which is what a head has."""
        full = [layer.numbers for layer in self.attention if layer.window is None]
        return max(full, default=0) * self.activation_bytes

    def cache_bytes(self, drafter: DrafterMemory, tokens: int, kv_bits: int | None = None) -> int:
        number_bytes: float = self.dtype.size
        if kv_bits and self.quantizable:
            number_bytes = kv_bits / 8 + 2 * self.activation_bytes / KV_GROUP_SIZE
        # A recurrent layer also keeps its state from before the pass, to roll back from.
        total: float = 2 * sum(self.states) + drafter.cache_bytes(tokens)
        for layer in self.attention:
            if layer.window is None:
                total += (tokens + spare_rows(tokens)) * layer.numbers * number_bytes
            else:
                rows = layer.visible(tokens) + spare_rows(0)
                total += rows * layer.numbers * self.dtype.size
        return int(total)

    def _score_bytes(self, layer: AttentionLayer, tokens: int, rows: int) -> int:
        """One layer's attention scores for a prefill chunk. The back end shrinks long contexts' chunks to a tile."""
        if self.machine.cpu_kernels:
            return 0
        backend = Backend() if self.machine.on_cpu else MetalBackend()
        shape = PrefillShape(self.query_heads, layer.head_size, self.activation_bytes, self.active_experts > 0)
        row_bytes = backend.score_bytes(shape) * layer.visible(tokens)
        fewest_rows = backend.prefill_rows(shape, MAX_SCORE_BYTES, rows)
        return min(rows * row_bytes, max(MAX_SCORE_BYTES, fewest_rows * row_bytes))

    def _attention_bytes(self, layer: AttentionLayer, tokens: int, rows: int, kv_bits: int | None) -> int:
        # A prefill chunk attends to an unquantized copy of a quantized cache.
        is_quantized = kv_bits and self.quantizable and layer.window is None
        copy = tokens * layer.numbers * self.activation_bytes if is_quantized else 0
        return self._score_bytes(layer, tokens, rows) + copy

    def pass_bytes(self, drafter: DrafterMemory, tokens: int, chunk: int, kv_bits: int | None = None) -> int:
        """Besides the caches: what the pass over a prefill chunk holds at once, or later the head's lanes."""
        rows = min(tokens, chunk, CPU_PREFILL_STEP if self.machine.cpu_kernels else chunk)
        inner = self.text.get("intermediate_size") or 4 * self.width
        inner = inner if isinstance(inner, int) else max(inner)
        mlp_row = (8 * inner + 12 * self.width) * self.activation_bytes
        mixer_row = 4 * self.width * self.activation_bytes
        if self.machine.on_cpu:
            # Without Metal's kernel a recurrent layer runs token by token, and the states of a chunk pile up.
            mixer_row += max(self.states, default=0)
        kinds = set(self.attention)
        attention = max((self._attention_bytes(layer, tokens, rows, kv_bits) for layer in kinds), default=0)
        # A sliding window holds the chunk's rows besides its own.
        beyond_windows = sum(min(rows, tokens - layer.visible(tokens)) * layer.numbers for layer in self.attention)
        prefill = rows * max(mlp_row, mixer_row) + attention + beyond_windows * self.dtype.size
        lanes = (LANES - 1) * drafter.cache_bytes(tokens) if drafter.has_lanes else 0
        return max(prefill, lanes)
