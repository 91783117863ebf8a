"""Rotary embeddings for rows whose position is not their place in the cache: those of a tree, and those of an image.

Each row of a verify pass must be turned as a single step would turn it.
"""

from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .._views import slots, wrap
from . import context

ROPES = ("rope", "rotary_emb")  # Families give their rotary embedding these names.


def _ropes(network: nn.Module) -> list[nn.Module]:
    return list({id(parent[key]): parent[key] for parent, key in slots(network) if key in ROPES}.values())


def _is_dynamic(rope: nn.Module) -> bool:
    """Past the trained length, dynamic NTK scaling takes its base from the position at which the pass ends."""
    return type(rope).__name__ == "DynamicNTKScalingRoPE"


def _row_by_row(inner: Any, x: mx.array, offset: int = 0) -> mx.array:
    rows = x.shape[2]
    if tree := context.current_tree():
        positions = tree.positions
    elif context.is_verifying() and offset + rows > inner.__self__.max_position_embeddings:
        positions = list(range(rows))
    else:
        return inner(x, offset)
    turned = [inner(x[:, :, row : row + 1], offset + position) for row, position in enumerate(positions)]
    return mx.concatenate(turned, axis=2)


def _by_depth(inner: Any, x: mx.array, offset: Any = 0) -> mx.array:
    tree = context.current_tree()
    if tree is None:
        return inner(x, offset)
    return _at_positions(inner, x, offset + tree.shifts)


def _at_positions(inner: Any, x: mx.array, positions: mx.array) -> mx.array:
    """MLX takes an offset for each batch row but not for each token, so the tokens become the batch."""
    return inner(x.swapaxes(0, 2), positions).swapaxes(0, 2)


@cache
def _channel_axes(sections: tuple[int, ...], width: int) -> np.ndarray:
    """The axis that turns each channel of a head. The axes take turns, and time has the frequencies that are left."""
    frequencies = np.arange(sum(sections))
    axes = frequencies % len(sections)
    axes[frequencies // len(sections) >= np.array(sections)[axes]] = 0
    return np.pad(np.tile(axes, 2), (0, width - 2 * axes.size))


def _on_three_axes(inner: Any, x: mx.array, offset: Any = 0) -> mx.array:
    images = context.current_images()
    if images is None:
        return inner(x, offset)
    if not images.embeddings:  # Text has the same position on every axis.
        return inner(x, offset + images.shift)
    axes = mx.array(_channel_axes(images.rules.rope_sections, x.shape[-1]))
    by_time, by_row, by_column = (_at_positions(inner, x, positions) for positions in images.positions)
    return mx.where(axes == 0, by_time, mx.where(axes == 1, by_row, by_column))


def step_dynamic_ropes(network: nn.Module) -> None:
    """Have a view's dynamic rotary embeddings treat each row of a verify pass, chain or tree, as a pass of its own."""
    for rope in filter(_is_dynamic, _ropes(network)):
        wrap(rope, _row_by_row)


def place_by_depth(network: nn.Module) -> None:
    """Have a view's other rotary embeddings follow the tree of the pass that they are in."""
    for rope in _ropes(network):
        if not _is_dynamic(rope):
            wrap(rope, _by_depth)


def place_by_images(network: nn.Module) -> None:
    """Have a view's rotary embeddings give an image's rows three axes, and shift the text after it."""
    for rope in _ropes(network):
        wrap(rope, _on_three_axes)
