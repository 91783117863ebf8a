"""One pass over several sequences, each with its own cache and its own number of rows.

The rows are laid end to end, with no padding. Only the mixers, which are the attention and recurrent layers, care
whose rows they get, so they run once for each sequence. Their projections still run once for all, so that no weight
is read twice.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .._views import origin, wrap
from . import context
from .images import PassImages
from .tree import Tree

OUTPUTS = ("o_proj", "out_proj", "c_proj", "dense", "wo")  # Families give a mixer's last projection these names.


@dataclass(frozen=True)
class Each:
    """A value for each sequence: its cache, its mask, or what a layer hands to a later one.

    It has none of a cache's attributes, so a family that reads one outside a mixer fails loudly in the probe.
    """

    values: tuple[Any, ...]

    def __getitem__(self, index: int) -> "Each":
        return Each(tuple(value[index] for value in self.values))

    def make_mask(self, _: int, **settings: Any) -> "Each":
        masks = []
        for part, cache in zip(context.current_parts(), self.values, strict=True):
            with context.assigned(context.current, part):
                masks.append(cache.make_mask(part.rows, **settings))
        return Each(tuple(masks))


class Packing:
    """How some sequences' rows lie end to end in one pass. A single sequence's pass is an ordinary one."""

    def __init__(
        self,
        rows: list[int],
        trees: Sequence[Tree | None] = (),
        verifying: bool = False,
        images: Sequence[PassImages | None] = (),
    ) -> None:
        each = zip_longest(rows, trees, images)
        parts = tuple(context.ForwardContext(tree, verifying, count, images=own) for count, tree, own in each)
        self.is_shared = len(rows) > 1
        self.slices = [slice(first, end) for first, end in pairwise(accumulate(rows, initial=0))]
        self._context = context.ForwardContext(verifying=verifying, parts=parts) if self.is_shared else parts[0]

    def context(self) -> AbstractContextManager[object]:
        return context.assigned(context.current, self._context)

    def each(self, values: Sequence[Any]) -> Any:
        """One value for each sequence, in the form that the pass's mixers take."""
        return Each(tuple(values)) if self.is_shared else values[0]

    def join(self, arrays: list[mx.array], axis: int = 0) -> mx.array:
        return mx.concatenate(arrays, axis=axis) if self.is_shared else arrays[0]

    def split(self, array: mx.array, axis: int = 0) -> list[mx.array]:
        return [array[(slice(None),) * axis + (own,)] for own in self.slices] if self.is_shared else [array]


@dataclass(frozen=True)
class _Slice:
    """One sequence's slice of a mixer's input, while the mixer runs on it alone."""

    index: int
    rows: mx.array
    whole: mx.array
    cuts: list[int]
    projected: dict[str, list[mx.array]]  # The slices of one mixer's input share this.


_slice: ContextVar[_Slice | None] = ContextVar("slice", default=None)


def _project(name: str, inner: Any, x: mx.array) -> mx.array:
    own = _slice.get()
    if own is None or x is not own.rows:
        return inner(x)
    if name not in own.projected:
        own.projected[name] = list(mx.split(inner(own.whole), own.cuts, axis=1))
    return own.projected[name][own.index]


def _project_later(inner: Any, x: mx.array) -> mx.array:
    """`_mix` applies a mixer's last projection, once it has joined the sequences' rows."""
    return x if _slice.get() else inner(x)


def _mix(output: nn.Module | None, inner: Any, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    if not any(isinstance(value, Each) for value in given):
        return inner(*args, **kwargs)
    parts = context.current_parts()
    x = given[0]
    cuts = list(accumulate(part.rows for part in parts[:-1]))
    projected: dict[str, list[mx.array]] = {}
    results = []
    for index, (part, rows) in enumerate(zip(parts, mx.split(x, cuts, axis=1), strict=True)):
        own = [rows, *(value.values[index] if isinstance(value, Each) else value for value in given[1:])]
        own_kwargs = dict(zip(kwargs, own[len(args) :], strict=True))
        with context.assigned(context.current, part), context.assigned(_slice, _Slice(index, rows, x, cuts, projected)):
            results.append(inner(*own[: len(args)], **own_kwargs))

    def join(outputs: Any) -> mx.array:
        joined = mx.concatenate(list(outputs), axis=1)
        return joined if output is None else output(joined)

    if not isinstance(results[0], tuple):
        return join(results)
    mixed, *handed_on = zip(*results, strict=True)
    return join(mixed), *map(Each, handed_on)


def _is_linear(module: Any) -> bool:
    return isinstance(module, nn.Module) and "Linear" in type(module).__name__


def _share(mixer: nn.Module) -> None:
    output = next((mixer[name] for name in OUTPUTS if _is_linear(mixer.get(name))), None)
    for name, child in mixer.items():
        if _is_linear(child):
            wrap(child, _project_later if child is output else partial(_project, name))
    wrap(mixer, partial(_mix, output))


def _takes_a_cache(module: Any) -> bool:
    if not isinstance(module, nn.Module) or not callable(module):
        return False
    code = getattr(origin(module).__call__, "__code__", None)
    return code is not None and "cache" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def share_passes(network: nn.Module) -> None:
    """Make a view take an `Each` for each cache. Its mixers are the parts of its layers that take a cache."""
    mixers: dict[int, nn.Module] = {}
    for layer in network.layers:
        for child in layer.values():
            parts = child if isinstance(child, list) else [child]
            mixers.update((id(part), part) for part in parts if _takes_a_cache(part))
    for mixer in mixers.values():
        _share(mixer)
