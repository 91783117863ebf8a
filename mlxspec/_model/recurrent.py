"""Rolling back recurrent and convolution state by replaying the recurrence alone.

Such state sums up every token so far, so it cannot be cut. A verify pass instead keeps the state that it started
from, and the few small tensors that drove each convolution and recurrence. Rolling back slices the convolution's
input and runs the recurrence over the accepted rows: no projection runs again, and no state is stored per position.
A layer whose state comes from anything else can go back only to the start of a pass, and `Cache` reruns the rest.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Protocol, runtime_checkable

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from .._views import Bindings, modules, wrap
from . import context, delta_tree
from .layer_cache import StateCache, is_prefix, recent, total_bytes
from .tree import Tree

# These are mlx-lm's recurrences, each with the arguments that have a row for each token. Both return (output, state).
RECURRENCES = {
    "gated_delta_update": ("q", "k", "v", "a", "b"),
    "ssm_update": ("hidden_states", "B", "C", "dt"),
}

Rows = int | mx.array  # The rows to keep are given as a count of the first ones, or as their indices.


@runtime_checkable
class Kernel(Protocol):
    """A back end's own recurrence. Its call returns (output, state), and rounds alike for any number of rows."""

    per_row: tuple[str, ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def outputs(self, parents: Sequence[int], arguments: dict[str, Any]) -> mx.array:
        """The outputs for a tree of rows. No state is written."""


class Recurrence(ABC):
    """Stands in for a recurrence in a view. It follows trees, and leaves its inputs with the cache."""

    def __init__(self, function: Callable[..., Any], per_row: tuple[str, ...]) -> None:
        self.function = function
        self.per_row = per_row
        self.replay: Callable[[Rows, dict[str, Any]], mx.array] = self._replay
        self._parameters = list(inspect.signature(function).parameters)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not context.is_verifying():
            return self.function(*args, **kwargs)
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        output, state = self._verify(context.current_tree(), arguments)
        if (record := _recording.get()) and record.current:
            record.current.calls.append(_RecurrenceCall(self, arguments, state))
        return output, state

    @abstractmethod
    def _verify(self, tree: Tree | None, arguments: dict[str, Any]) -> Any:
        """For a tree, the state that this returns only fills the slot until `commit` replays the accepted path."""

    def _only(self, rows: slice | mx.array, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {name: arguments[name][:, rows] for name in self.per_row}

    def _replay(self, rows: Rows, arguments: dict[str, Any]) -> mx.array:
        return self._on_chain(self._only(slice(rows) if isinstance(rows, int) else rows, arguments))[1]

    def _on_chain(self, arguments: dict[str, Any]) -> Any:
        return self.function(**arguments)


class _KernelRecurrence(Recurrence):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, kernel.per_row)
        self._kernel = kernel

    def _verify(self, tree: Tree | None, arguments: dict[str, Any]) -> Any:
        output, state = self._on_chain(arguments)
        rows = output.shape[1]
        if rows > 1:
            # The new state then stays lazy. It is computed only if all rows are kept, and a replay replaces it if not.
            output = self._kernel.outputs(tree.parents if tree else range(-1, rows - 1), arguments)
        return output, state


class _StockRecurrence(Recurrence):
    """One of mlx-lm's recurrences, which know only chains."""

    def __init__(self, name: str, batch_invariant: bool, function: Callable[..., Any]) -> None:
        super().__init__(function, RECURRENCES[name])
        self.replay = mx.compile(self._replay)
        # The delta rule's closed form and Mamba-2's scan round differently from single steps, so a batch-invariant
        # back end verifies with neither.
        is_delta_rule = name == "gated_delta_update"
        self._closed_form = delta_tree.in_closed_form(function) if is_delta_rule and not batch_invariant else None
        self._steps_chains = batch_invariant and not is_delta_rule

    def _verify(self, tree: Tree | None, arguments: dict[str, Any]) -> Any:
        return self._on_tree(tree, arguments) if tree else self._on_chain(arguments)

    def _on_chain(self, arguments: dict[str, Any]) -> Any:
        if self._steps_chains:
            rows = arguments[self.per_row[0]].shape[1]
            return self._stepped(range(-1, rows - 1), arguments)
        return self.function(**arguments)

    def _on_tree(self, tree: Tree, arguments: dict[str, Any]) -> Any:
        if self._closed_form and delta_tree.has_scalar_gates(arguments):
            return self._closed_form(**arguments)
        return self._stepped(tree.parents, arguments)

    def _stepped(self, parents: Sequence[int], arguments: dict[str, Any]) -> Any:
        """Run each row alone, from its parent's state. Returns the outputs, and the last row's state."""
        outputs = []
        states = {-1: arguments.get("state")}
        for row, parent in enumerate(parents):
            own = self._only(slice(row, row + 1), arguments) | {"state": states[parent]}
            output, states[row] = self.function(**own)
            outputs.append(output)
        return mx.concatenate(outputs, axis=1), states[len(parents) - 1]


@dataclass
class _RecurrenceCall:
    recurrence: Recurrence
    arguments: dict[str, Any]
    state: mx.array | None  # This is what the call returned, until the slot that received it is known.

    def state_after(self, rows: Rows) -> mx.array:
        return self.recurrence.replay(rows, self.arguments)


@dataclass
class _ConvInput:
    """A short convolution's input: the `size` rows that were cached, and then the pass's rows."""

    padded: mx.array
    size: int

    def state_after(self, rows: Rows) -> mx.array:
        if isinstance(rows, int):
            return mx.contiguous(self.padded[:, rows : rows + self.size])
        return self.padded[:, mx.concatenate([mx.arange(self.size), rows + self.size])[rows.size :]]


@dataclass
class _LayerPass:
    """What one layer's cache keeps of a verify pass."""

    start: int
    before: list[Any] | None = None  # These are the slots as the pass found them.
    conv_inputs: list[mx.array] = field(default_factory=list)
    calls: list[_RecurrenceCall] = field(default_factory=list)
    # Each slot has one, unless the pass cannot be replayed.
    sources: list[_RecurrenceCall | _ConvInput] | None = None
    path: list[int] | None = None  # These rows of a tree were committed.

    def find_sources(self, slots: list[Any], rows: int) -> None:
        """A slot holds either what a recurrence returned, or the last rows of the next convolution's input."""
        returned = {id(call.state): call for call in self.calls}
        conv_inputs = iter(self.conv_inputs)
        sources: list[_RecurrenceCall | _ConvInput] = []
        for slot in slots:
            if id(slot) in returned:
                sources.append(returned[id(slot)])
            elif (padded := next(conv_inputs, None)) is not None and _is_window_of(slot, padded, rows):
                sources.append(_ConvInput(padded, slot.shape[1]))
        self.sources = sources if len(sources) == len(slots) else None
        for call in self.calls:
            call.state = None

    def slots_at(self, length: int) -> list[Any]:
        count = length - self.start
        if not count:
            return list(map(copy, self.before or []))
        assert self.sources is not None
        path = self.path and self.path[:count]
        rows = mx.array(path) if path and not is_prefix(path) else count
        return [source.state_after(rows) for source in self.sources]


def _is_window_of(slot: Any, padded: mx.array, rows: int) -> bool:
    return slot is not None and slot.shape == (padded.shape[0], padded.shape[1] - rows, padded.shape[2])


@dataclass
class _Recording:
    """A layer reads its cache before it convolves or recurs, so both belong to the cache that was read last."""

    current: _LayerPass | None = None


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def recording() -> AbstractContextManager[object]:
    """A pass that is to be replayed must be built inside this."""
    return context.assigned(_recording, _Recording())


def _convolve(inner: Callable[[mx.array], mx.array], padded: mx.array) -> mx.array:
    if (record := _recording.get()) and record.current:
        record.current.conv_inputs.append(padded)
    tree = context.current_tree()
    if tree is None:
        return inner(padded)
    # Each node is convolved with its own ancestors, so the nodes become the batch.
    windows = tree.windows(padded.shape[1] - len(tree.parents))
    return inner(padded[0][windows]).swapaxes(0, 1)


def record(network: nn.Module, batch_invariant: bool) -> None:
    """Make a view's convolutions and recurrences follow trees, and leave their inputs with the caches."""
    Bindings({name: partial(_recurrence, name, batch_invariant) for name in RECURRENCES}).apply(network)
    for module in modules(network):
        if isinstance(module, nn.Conv1d):
            wrap(module, _convolve)
        kernels = {name: x for name, x in vars(module).items() if callable(x) and isinstance(x, Kernel)}
        for name, kernel in kernels.items():  # A back end's fused layer holds its recurrences as attributes.
            setattr(module, name, _KernelRecurrence(kernel))


@cache  # Models share these, and so share the compiled replays.
def _recurrence(name: str, batch_invariant: bool, function: Callable[..., Any]) -> Recurrence:
    if isinstance(function, Kernel):
        return _KernelRecurrence(function)
    return _StockRecurrence(name, batch_invariant, function)


class RecurrentCache(StateCache, ArraysCache):
    """mlx-lm's list of state arrays, which can take back the rows of its last passes."""

    cache: list[Any]

    def __init__(self, size: int) -> None:
        StateCache.__init__(self)
        ArraysCache.__init__(self, size)
        self.passes: list[_LayerPass] = []
        self._building: _LayerPass | None = None
        self._undoable = 0
        self._stale = False  # The slots still hold rows that have been taken back.

    def __getitem__(self, index: int) -> Any:
        self._enter()
        return self.cache[index]

    def __setitem__(self, index: int, value: Any) -> None:
        self._enter()
        self.cache[index] = value

    def _enter(self) -> None:
        self._settle()
        if self._building and self._building.before is None:
            self._building.before = list(map(copy, self.cache))
        if record := _recording.get():
            record.current = self._building

    def _settle(self) -> None:
        """Replay what a rewind kept. It waits until the state is read, so that other work can be queued first."""
        if self._stale:
            self.cache = self.passes[-1].slots_at(self.offset)
            self._stale = False

    def begin_pass(self, undo: int) -> None:
        self._building = _LayerPass(self.offset) if undo else None
        self._undoable = undo

    def end_pass(self, rows: int) -> None:
        self._enter()
        self.offset += rows
        if self._building:
            self._building.find_sources(self.cache, rows)
            self.passes.append(self._building)
            self._building = None
        self.passes = recent(self.passes, self.offset, self._undoable)

    def commit(self, path: list[int]) -> None:
        last = self.passes[-1]
        last.path = path
        self.offset = last.start + len(path)
        self._stale = True

    def _pass_over(self, length: int) -> _LayerPass | None:
        return next((kept for kept in reversed(self.passes) if kept.start <= length), None)

    def _can_undo(self, length: int) -> bool:
        if length >= self.offset:
            return length == self.offset
        kept = self._pass_over(length)
        return kept is not None and (kept.start == length or kept.sources is not None)

    def _undo(self, length: int) -> None:
        while self.passes[-1].start > length:
            self.passes.pop()
        self.offset = length
        self._stale = True

    def _state_at(self, length: int) -> dict[str, mx.array]:
        if length == self.offset:
            self._settle()
            slots = self.cache
        else:
            kept = self._pass_over(length)
            assert kept is not None
            slots = kept.slots_at(length)
        # Some families keep a slice of a whole prefill chunk, which a snapshot must not keep alive.
        return {str(index): mx.contiguous(slot) for index, slot in enumerate(slots) if slot is not None}

    def _load(self, length: int, state: dict[str, mx.array]) -> None:
        self.cache = [state.get(str(index)) for index in range(len(self.cache))]
        self.passes = []
        self.offset = length
        self._stale = False

    def arrays(self) -> list[mx.array]:
        self._settle()
        return [slot for slot in self.cache if slot is not None]

    def _undo_arrays(self) -> list[mx.array]:
        held = []
        for kept in self.passes:
            held += [slot for slot in kept.before or [] if slot is not None]
            held += kept.conv_inputs
            held += [call.arguments[name] for call in kept.calls for name in call.recurrence.per_row]
        return held

    @property
    def state_bytes(self) -> int:
        """A verify pass keeps the state that it started from too."""
        return 2 * total_bytes(self.arrays())
