"""Projections that share an input, as one matmul in a verify pass. Metal's kernel for a few rows wants wide matrices.

A stack's weights lie end to end in one array, and each projection keeps a view of its own rows. So a stack takes no
more memory, and plain steps and prompts run mlx-lm's own matmuls on the same bits.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from .._backends.base import Backend
from .._views import view, watch, wrap
from . import context

# Only these very classes are known to be a product and no more. An adapter's layer or a shard's is another.
PLAIN_LINEARS = (nn.Linear, nn.QuantizedLinear)
ALIGNMENT = 16  # A projection's rows must be a multiple of this, so that the next one's view suits a kernel's loads.
HEIGHT_STEP = 128  # The kernels for a few rows take only whole tiles of outputs, so a stack is padded to a multiple.

# For each stack, the pass's last input, and the products of it that no projection has asked for yet.
_waiting: ContextVar[dict["Stack", tuple[mx.array, dict[int, mx.array]]]] = ContextVar("stacked_products")


def sharing() -> AbstractContextManager[object]:
    """A verify pass must be built inside this."""
    return context.assigned(_waiting, {})


class Stack:
    def __init__(self, members: dict[str, nn.Module], backend: Backend) -> None:
        """`members` are loaded projections, by their paths. Their arrays become views of the stack's."""
        self.members = members
        self.backend = backend
        layers = list(members.values())
        self.ends = list(accumulate(len(layer.weight) for layer in layers))
        self.whole = view(layers[0])
        self._gather(list(self.whole))

    def _gather(self, names: list[str]) -> None:
        layers = list(self.members.values())
        for name in names:
            arrays = [layer[name] for layer in layers]
            padding = mx.zeros((-self.ends[-1] % HEIGHT_STEP, *arrays[0].shape[1:]), arrays[0].dtype)
            self.whole[name] = mx.concatenate([*arrays, padding])
        self.backend.load(self.whole)
        for layer, end in zip(layers, self.ends, strict=True):
            layer.update({name: self.whole[name][end - len(layer[name]) : end] for name in names})
        self.backend.load(nn.Sequential(*layers))

    def follow_weights(self) -> None:
        """Take the members' arrays that were given another type."""
        first = next(iter(self.members.values()))
        self._gather([name for name, array in self.whole.items() if array.dtype != first[name].dtype])

    def project(self, index: int, alone: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        if not context.is_verifying() or x.size == x.shape[-1]:
            return alone(x)
        waiting = _waiting.get()
        last_input, products = waiting.pop(self, (None, {}))
        if last_input is not x or index not in products:
            products = dict(enumerate(mx.split(self.whole(x), self.ends, axis=-1)[:-1]))
        product = products.pop(index)
        if products:
            waiting[self] = x, products
        return product


def _form(layer: nn.Module) -> tuple[Any, ...]:
    """Layers can be stacked if this is the same for them. Mixed quantization gives them different ones."""
    arrays = sorted((name, array.shape[1:], str(array.dtype)) for name, array in layer.items())
    return (*arrays, *(getattr(layer, setting, None) for setting in ("bits", "group_size", "mode")))


def _shared_inputs(network: nn.Module) -> list[list[str]]:
    """The paths of the projections that can be stacked. A pass that is never evaluated shows what each is given."""
    inputs: dict[str, list[mx.array]] = defaultdict(list)  # They are kept alive, so that their ids differ.
    traced = view(network)
    layers = {path: layer for path, layer in traced.named_modules() if type(layer) in PLAIN_LINEARS}
    for path, layer in layers.items():
        watch(layer, lambda args, _, path=path: inputs[path].extend(args))  # type: ignore[misc]
    traced(mx.array([[0, 0]]), cache=make_prompt_cache(traced))

    groups = defaultdict(list)
    for path, given in inputs.items():
        if len(layers[path].weight) % ALIGNMENT == 0:
            parent = path.rpartition(".")[0]
            groups[parent, _form(layers[path]), *map(id, given)].append(path)
    inputs.clear()  # Only the collector would free the watchers, and these graphs hold the old weights.
    return [paths for paths in groups.values() if len(paths) > 1]


def stack(network: nn.Module, backend: Backend) -> list[Stack]:
    """Stack a loaded view's projections, a group at a time. Whoever else holds the old arrays would keep a copy."""
    layers = dict(network.named_modules())
    return [Stack({path: layers[path] for path in paths}, backend) for paths in _shared_inputs(network)]


def install(network: nn.Module, stacks: Sequence[Stack]) -> None:
    """Make a view of the network that was stacked use the stacks."""
    layers = dict(network.named_modules())
    for each in stacks:
        for index, path in enumerate(each.members):
            wrap(layers[path], partial(each.project, index))
