"""The back end that runs a model on our CPU kernels."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.activations import precise_swiglu, swiglu
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from ..._errors import log
from ..._machine import cores
from ..._views import slots
from ..base import CPU_PREFILL_STEP, Backend, FusedHost, PrefillShape
from . import build, fused, qwen, recurrent
from .fast import Fast
from .gradients import Gradients
from .layers import pack, packable, uncovered


class CPUBackend(Backend):
    """Raises BuildError where the kernels cannot be compiled, or disagree with MLX."""

    name = "cpu-kernels"
    batch_invariant = True
    computes_in_float32 = True
    max_prefill_step = CPU_PREFILL_STEP

    def __init__(self) -> None:
        self.native = build.load()
        self.native.use_threads(cores())
        self.fast = Fast(self.native)
        self.gumbel = self.native.gumbel
        self.softmax = self.native.softmax
        self.argmax = self.native.argmax
        self.logsumexp = self.native.logsumexp
        self.top_k = self.native.top_k
        self.keep_rows = self.native.keep_rows
        self._kernels = self._kernels_by_name()
        self._check()

    def gumbel_at(self, size: int, key: mx.array, places: mx.array) -> mx.array:
        return self.gumbel((size,), key=key)[places]

    def _check(self) -> None:
        layer = nn.QuantizedLinear.__new__(nn.QuantizedLinear)  # Its constructor would use up global random numbers.
        nn.Module.__init__(layer)
        layer.bits = 4
        layer.group_size = 64
        weights, x = mx.split(mx.random.normal((43, 128), key=mx.random.key(0)), [40])
        layer.weight, layer.scales, layer.biases = mx.quantize(weights)
        expected = x @ mx.dequantize(layer.weight, layer.scales, layer.biases).T
        try:
            error = mx.abs(pack(self.native, layer).as_linear(x) - expected).max()
        except TypeError as mismatch:
            raise build.BuildError("nanobind does not match MLX; reinstall mlxspec") from mismatch
        if not error < 0.5:
            raise build.BuildError("they disagree with MLX's own matmul; please report this with your CPU model")

    def bind(self, network: nn.Module) -> None:
        qwen.install(self.native, network)
        super().bind(network)

    def _kernels_by_name(self) -> dict[str, tuple[Any, Any]]:
        """For each global name that has a kernel, its usual meaning and ours."""
        native = self.native
        operations = {"fast": self.fast, "conv1d": partial(recurrent.conv1d, native), "sigmoid": native.sigmoid}
        return {
            "mx": (mx, SimpleNamespace(**vars(mx) | operations)),
            "nn": (nn, SimpleNamespace(**vars(nn) | {"silu": native.silu})),
            "swiglu": (swiglu, native.swiglu),
            "precise_swiglu": (precise_swiglu, lambda _, gate, x: native.swiglu(gate, x)),
            "normalize_qk": (normalize_qk, partial(recurrent.normalize_qk, native)),
            "gated_delta_update": (gated_delta_update, recurrent.DeltaRule(native)),
        }

    def _names(self) -> dict[str, Callable[[Any], Any]]:
        return super()._names() | {name: partial(_in_place_of, *pair) for name, pair in self._kernels.items()}

    def _convert(self, network: nn.Module) -> None:
        """Repack each matrix and make everything else float32, one layer at a time to bound memory.

        Repacking needs room for two more copies, so the largest matrices come first, while little else is in memory.
        """
        slow: set[str] = set()
        # A layer may be used in two places. The emptied original stays here, so that its id is not reused.
        packed: dict[int, tuple[nn.Module, nn.Module]] = {}
        last_bytes = 0
        for parent, key in sorted(slots(network), key=lambda slot: -_matrix_bytes(slot[0][slot[1]])):
            layer = parent[key]
            if id(layer) in packed:
                parent[key] = packed[id(layer)][1]
            elif packable(layer):
                if _matrix_bytes(layer) != last_bytes:
                    last_bytes = _matrix_bytes(layer)
                    mx.clear_cache()  # The buffers that MLX kept are of no use for this size.
                parent[key] = pack(self.native, layer)
                mx.eval(parent[key])
                layer.clear()  # This frees the source weights.
                packed[id(layer)] = layer, parent[key]
            else:
                if name := uncovered(layer):
                    slow.add(name)
                _widen(layer)
        _widen(network)
        if slow:
            log.warning(f"No CPU kernel covers {' or '.join(sorted(slow))}: MLX's own slow code runs them.")

    def fuse(self, network: nn.Module, host: FusedHost) -> bool:
        return fused.install(self.native, network, host)

    def fuse_head(self, head: nn.Module, host: FusedHost) -> bool:
        return fused.install_in_head(self.native, head, host)

    def empty_rows(self, like: mx.array, rows: int) -> mx.array:
        return self.native.empty_rows(like, rows)

    def linear(self, weight: mx.array) -> nn.Module:
        layer = nn.Module()
        layer.weight = weight
        return pack(self.native, layer)

    def training_ops(self) -> Gradients:
        return Gradients(self.native)

    def score_bytes(self, shape: PrefillShape) -> int:
        return 0


def _in_place_of(usual: Any, ours: Any, found: Any) -> Any:
    """A family may use the same name for something of its own."""
    return ours if found is usual else found


def _matrix_bytes(layer: nn.Module) -> int:
    return layer.weight.nbytes if packable(layer) else 0


def _widen(module: nn.Module) -> None:
    for name, value in module.items():
        if isinstance(value, mx.array) and value.dtype in (mx.float16, mx.bfloat16):
            module[name] = value.astype(mx.float32)
