"""What tuning changes in a drafter: a gain and a shift for each group of a matrix's weights, and a gain for each norm.

A quantized group has a scale and a bias already, and these take up the change. So a tuned drafter has the shapes, the
bits and the speed of its base, and nothing is rounded a second time.

A difference has the tensors PATH.gains and PATH.shifts. Any other has the name of a parameter, and first replaces that.
"""

import math

import mlx.core as mx
import mlx.nn as nn

from .._views import view
from .heads.head import Tensors
from .heads.quantize import GROUP_SIZE

Layers = dict[str, nn.Module]
STEPS = 127  # A stored gain or shift is a whole number of steps, up to this many either way.
SMALLEST_STEP = 2**-11
RANGE_IN_UNITS = 4  # A shift counts in this share of its group's range, which is about one standard deviation.


def is_affine(layer: nn.Module) -> bool:
    return "scales" in layer and layer.mode == "affine"


def can_change(layer: nn.Module) -> bool:
    if not isinstance(layer.get("weight"), mx.array):
        return False
    return (is_affine(layer) or "scales" not in layer) and layer.weight.ndim <= 2


def _groups(layer: nn.Module) -> tuple[int, ...]:
    """The shape of a layer's gains."""
    if is_affine(layer):
        return layer.scales.shape
    if layer.weight.ndim == 1:
        return layer.weight.shape
    rows, width = layer.weight.shape
    return rows, width // math.gcd(width, GROUP_SIZE)


def nothing(layers: Layers) -> Tensors:
    """Returns the difference that leaves these layers as they are."""
    gains = {f"{path}.gains": mx.zeros(_groups(layer)) for path, layer in layers.items()}
    shifts = {f"{path}.shifts": mx.zeros(_groups(layer)) for path, layer in layers.items() if layer.weight.ndim == 2}
    return gains | shifts


def paths(difference: Tensors) -> list[str]:
    return [name.removesuffix(".gains") for name in difference if name.endswith(".gains")]


def _changed_layer(layer: nn.Module, gains: mx.array, shifts: mx.array | None) -> Tensors:
    factors = 1 + gains.astype(mx.float32)
    if shifts is None:
        return {"weight": layer.weight * factors}
    if is_affine(layer):
        scales = layer.scales.astype(mx.float32)
        unit = scales.abs() * ((2**layer.bits - 1) / RANGE_IN_UNITS)
        return {"scales": scales * factors, "biases": layer.biases * factors + shifts * unit}
    groups = layer.weight.astype(mx.float32).reshape(*gains.shape, -1)
    unit = (groups.max(-1) - groups.min(-1)) / RANGE_IN_UNITS
    return {"weight": (groups * factors[..., None] + (shifts * unit)[..., None]).flatten(1)}


def changed(base: Layers, difference: Tensors, as_stored: bool = True) -> list[tuple[str, mx.array]]:
    """Returns the parameters that differ from the base's, in their own types if `as_stored`, or else in float32."""
    found = []
    for path in paths(difference):
        layer = base[path]
        for name, x in _changed_layer(layer, difference[f"{path}.gains"], difference.get(f"{path}.shifts")).items():
            found.append((f"{path}.{name}", x.astype(layer[name].dtype) if as_stored else x))
    return found


def replacements(difference: Tensors) -> Tensors:
    return {name: x for name, x in difference.items() if not name.endswith((".gains", ".shifts"))}


def replacing(base: nn.Module, weights: Tensors) -> Tensors:
    """Returns the difference that gives `base` these unquantized parameters, rounded as its own are."""
    layers = dict(base.named_modules())
    found: Tensors = {}
    for name, x in weights.items():
        path, _, kind = name.rpartition(".")
        layer = layers[path]
        own = {kind: x}
        if kind == "weight" and "scales" in layer:
            quantized = mx.quantize(x, layer.group_size, layer.bits, layer.mode)
            own = dict(zip(("weight", "scales", "biases"), quantized, strict=False))
        found |= {f"{path}.{kind}".lstrip("."): x.astype(layer[kind].dtype) for kind, x in own.items()}
    return found


def rounded(learned: Tensors) -> Tensors:
    """Gives each tensor of gains or shifts a few values. Its step is a power of 2, so rounding again is free."""

    def on_steps(x: mx.array) -> mx.array:
        step = 2 ** mx.ceil(mx.log2(mx.maximum(x.abs().max() / STEPS, SMALLEST_STEP)))
        return (mx.round(x / step) * step).astype(mx.float16)

    return {name: on_steps(x) for name, x in learned.items()}


def applied(base: nn.Module, difference: Tensors) -> nn.Module:
    """Returns a view of `base` with the difference in it."""
    tuned = view(base)
    tuned.load_weights(list(replacements(difference).items()), strict=False)
    tuned.load_weights(changed(dict(tuned.named_modules()), difference), strict=False)
    return tuned
