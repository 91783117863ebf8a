"""A device that takes MLX's graphs and evaluates nothing, so that a model of any size can be counted on any machine.

Weights and caches are hollow: they have a shape and no values. A host read that is not provided for would raise.
"""

import io
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta

from mlxspec._backends.metal import MetalBackend
from mlxspec._drafters.lookup import Lookup
from mlxspec._model import fingerprint
from mlxspec._model.model import Model

# This is an M2 Max's peak, in bytes a second. A real pass is slower, and so hides more of the host's time.
BANDWIDTH = 400e9
SORTS_AND_SCANS = ("sort", "argsort", "partition", "argpartition", "topk", "cumsum")
THEIR_PRIMITIVES = ("Sort", "ArgSort", "Partition", "ArgPartition", "CumSum")


def make_hollow(arrays: list[mx.array]) -> None:
    """Take away the arrays' values and their past, in place. They become a compiled function's placeholders."""
    placeholders: list[mx.array] = []
    mx.compile(lambda given: placeholders.extend(given))([mx.zeros(x.shape, x.dtype) for x in arrays])
    for array, placeholder in zip(arrays, placeholders, strict=True):
        array[...] = placeholder


def _reachable(node: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the state under an object that may hold arrays, but for the networks."""
    if id(node) in seen or isinstance(node, nn.Module | Model | Lookup) or callable(node):
        return
    seen.add(id(node))
    yield node
    if isinstance(node, list | tuple):
        children = node
    else:
        children = list((node if isinstance(node, dict) else getattr(node, "__dict__", {})).values())
    for child in children:
        if not isinstance(child, int | str):
            yield from _reachable(child, seen)


def cut_graphs(*holders: Any) -> list[mx.array]:
    """Cut every array that the holders keep from its past, as evaluating it would. Returns the KV buffers."""
    nodes = list(_reachable(holders, set()))
    make_hollow([node for node in nodes if isinstance(node, mx.array)])
    caches = [node for node in nodes if isinstance(getattr(node, "keys", None), mx.array)]
    # These are copies of the handles, since a write makes the cache's own handle mean the result.
    return [copy(buffer) for cache in caches for buffer in (cache.keys, cache.values)]


class Graph:
    """The primitives behind some arrays, and which of them read each of the arrays that are `watched`."""

    def __init__(self, outputs: Any, watched: list[mx.array]) -> None:
        self.names = {id(array): f"watched{index}" for index, array in enumerate(watched)}
        text = io.StringIO()
        arrays = [array for _, array in tree_flatten(outputs) if array is not None]
        mx.export_to_dot(text, arrays, **{self.names[id(array)]: array for array in watched})
        self.kinds = dict(re.findall(r'\{ (\d+) \[label ="([^"]+)"', text.getvalue()))
        self.next = defaultdict(list)  # It maps an array to its readers, and a primitive to its outputs.
        for source, target in re.findall(r'"?([^"\s]+)"? -> "?([^"\s]+)"?', text.getvalue()):
            self.next[source].append(target)

    def count(self, kinds: tuple[str, ...]) -> int:
        return sum(kind in kinds for kind in self.kinds.values())

    def times_read(self, weight: mx.array) -> int:
        """Looking up a few rows of a matrix does not count."""
        return sum(self.kinds[reader] != "Gather" for reader in self.next[self.names[id(weight)]])

    def copies(self, buffer: mx.array, waits: list["Wait"]) -> int:
        return self._copies(self.names[id(buffer)], waits)

    def _copies(self, buffer: str, waits: list["Wait"]) -> int:
        """A cache may be written in place, once, or be viewed for attention or for a few of its rows."""
        readers = Counter(self.kinds[reader] for reader in self.next[buffer])
        views = self._results(buffer, "Slice")
        written = self._results(buffer, "SliceUpdate")
        # MLX holds what a queued kernel reads. So a write copies a viewed buffer, unless the host has waited between.
        viewers = {reader for view in views for reader in self.next[view]}
        writers = {reader for reader in self.next[buffer] if self.kinds[reader] == "SliceUpdate"}
        is_free = not views or any(viewers <= wait.finished and not writers & wait.submitted for wait in waits)
        in_place = 1 if written and is_free else 0
        joined = sum(len(self._results(view, "Concatenate")) for view in views)
        later = sum(self._copies(result, waits) for result in written)
        return readers.total() - len(views) - in_place + joined + later

    def _results(self, array: str, kind: str) -> list[str]:
        return [self.next[reader][0] for reader in self.next[array] if self.kinds[reader] == kind]


class Wait:
    """The primitives that had been submitted when the host waited, and those that were then sure to have finished."""

    def __init__(self, submitted: list[Any], finished: list[Any]) -> None:
        self.submitted = set(Graph(submitted, []).kinds)
        self.finished = set(Graph(finished, []).kinds)


class HollowBackend(MetalBackend):
    """It makes each network hollow as it is loaded, and lists the matrices with their bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[int, nn.Module] = {}  # They are by id, since one that is stacked is loaded again.
        self.gathered: list[tuple[mx.array, int]] = []  # The rows of rare tokens that a trimmed drafter scores now.

    def load(self, network: nn.Module) -> None:
        network.eval()
        make_hollow([array for _, array in tree_flatten(network.parameters())])
        for layer in network.modules():
            if "weight" in layer and layer.weight.ndim == 2:
                self._layers[id(layer)] = layer

    @property
    def matrices(self) -> list[tuple[mx.array, int]]:
        return [(layer.weight, sum(array.nbytes for array in layer.values())) for layer in self._layers.values()]

    def linear(self, weight: mx.array) -> Callable[[mx.array], mx.array]:
        self.gathered = [(weight, weight.nbytes)]
        return super().linear(weight)


class Device:
    """It stands for a GPU that takes as long as reading the quantized weights does, and notes when it is idle.

    The host's clock is this thread's CPU time, so other programs do not lengthen it.
    """

    def __init__(self) -> None:
        self.busy_seconds = 0.0
        self.start_period()

    def start_period(self) -> None:
        """Begin to count afresh. The device has nothing queued."""
        self.outputs: list[Any] = []  # These are the arrays of each submission.
        self.sorted_lengths: list[int] = []
        self.idle_seconds = 0.0
        self.reads = 0
        self.matmuls = 0  # These are the quantized ones that have been built.
        self._ends: list[float] = []  # The time at which each submission is finished.
        self._waits: list[tuple[int, int]] = []  # How many had been submitted and finished at each wait.
        self._unsubmitted_bytes = 0
        self._waited_seconds = 0.0
        self._free_at = 0.0
        # A whole graph was just freed, which a real round does bit by bit while the device is busy. Large requests
        # make the C allocator tidy up now, and not on the clock.
        for _ in range(5):
            bytearray(100_000)
        self._started_at = time.thread_time()

    @property
    def host_seconds(self) -> float:
        return time.thread_time() - self._started_at

    def _now(self) -> float:
        now = self.host_seconds + self._waited_seconds
        self.idle_seconds += max(0.0, now - self._free_at)
        self._free_at = max(now, self._free_at)
        return now

    def submit(self, *arrays: Any) -> None:
        self._now()
        seconds = self._unsubmitted_bytes / BANDWIDTH
        self._unsubmitted_bytes = 0
        self._free_at += seconds
        self.busy_seconds += seconds
        self.outputs.append(arrays)
        self._ends.append(self._free_at)

    def wait(self, array: Any) -> None:
        """Hold the host until the submission that had `array` is finished, or if none had it, until all are."""
        self.reads += 1
        had_it = (index for index, arrays in enumerate(self.outputs) if any(array is other for other in arrays))
        finished = 1 + next(had_it, len(self.outputs) - 1)
        self._waits.append((len(self.outputs), finished))
        now = self._now()
        if finished:
            self._waited_seconds += max(0.0, self._ends[finished - 1] - now)

    def waits(self) -> list[Wait]:
        """Return the waits that came before the period's last."""
        return [Wait(self.outputs[:submitted], self.outputs[:finished]) for submitted, finished in self._waits[:-1]]

    def _evaluate(self, *arrays: Any) -> None:
        self.submit(*arrays)
        self.wait(arrays[0])

    def _noting_bytes(self, multiply: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def noted(x: mx.array, weight: mx.array, *rest: Any, **options: Any) -> mx.array:
            self.matmuls += 1
            self._unsubmitted_bytes += weight.nbytes
            return multiply(x, weight, *rest, **options)

        return noted

    def _noting_length(self, sort: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def noted(x: mx.array, *rest: Any, **options: Any) -> mx.array:
            self.sorted_lengths.append(max(x.shape))
            return sort(x, *rest, **options)

        return noted

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Take MLX's evaluations. Each of Metal's fused kernels becomes one primitive, as it is there."""
        replacements = [
            (mx, "eval", self._evaluate),
            (mx, "async_eval", self.submit),
            (mx, "quantized_matmul", self._noting_bytes(mx.quantized_matmul)),
            *((mx, name, self._noting_length(getattr(mx, name))) for name in SORTS_AND_SCANS),
            (mx.fast, "rms_norm", lambda x, weight, eps: mx.depends(x, [] if weight is None else [weight])),
            (mx.fast, "rope", lambda x, *_, **__: mx.depends(x, [])),
            (mx.fast, "scaled_dot_product_attention", lambda q, k, v, **_: mx.depends(q, [k, v])),
            (fingerprint, "all_weights", lambda network: ""),
            (gated_delta, "gated_delta_ops", _recurrence),
            (gated_delta, "gated_delta_kernel", _recurrence),
        ]
        with ExitStack() as stack:
            for owner, name, replacement in replacements:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            yield


def _recurrence(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, mask: Any) -> Any:
    return mx.depends([v, state], [q, k, g, beta])
