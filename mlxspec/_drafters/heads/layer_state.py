"""Snapshots of a head's own KV caches, which have one row for each of the target's positions."""

from collections.abc import Sequence

from ..._model.layer_cache import LayerCache
from ..._model.state import Snapshot


def snapshot_layers(caches: Sequence[LayerCache], length: int) -> Snapshot:
    return Snapshot.join(length, {str(index): cache.snapshot(length) for index, cache in enumerate(caches)})


def restore_layers(caches: Sequence[LayerCache], snapshot: Snapshot) -> None:
    for index, cache in enumerate(caches):
        cache.restore(snapshot.part(str(index)))
