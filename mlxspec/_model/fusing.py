"""Tells a back end's fused layers about the pass that they are in."""

from collections.abc import Collection
from typing import Any

from .._backends.base import FusedPass
from . import context, taps
from .kv import UNQUANTIZED_CACHES


class Host:
    report = staticmethod(taps.report)

    def __init__(self, tapped: Collection[int] = ()) -> None:
        self.tapped = tapped

    def fused_pass(self, caches: Any, rows: int) -> FusedPass | None:
        if not caches:
            return None
        blocks = [(rows, context.current_tree())]
        if parts := context.current_parts():
            caches = [own for each in caches for own in each.values]
            blocks = [(part.rows, part.tree) for part in parts]
        if not set(map(type, caches)) <= UNQUANTIZED_CACHES:
            return None
        first_layer = zip(caches, blocks, strict=False)
        sequences = [(own.offset, count, tree.parents if tree else []) for own, (count, tree) in first_layer]
        return FusedPass(caches, sequences)
