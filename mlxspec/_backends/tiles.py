"""How many rows Metal's quantized matmul for a few rows takes at once. Within a tile, a further row is nearly free."""

import re

import mlx.core as mx

from .. import _machine

TILE_ROWS = 8
TENSOR_TILE_ROWS = 16  # On a chip with tensor units, MLX's kernel for them has this tile.
FIRST_WITH_TENSOR_UNITS = 5  # That is the M5.


def rows_on(generation: int) -> int:
    return TENSOR_TILE_ROWS if generation >= FIRST_WITH_TENSOR_UNITS else TILE_ROWS


def rows_here() -> int | None:
    """It is None on a CPU, where every row has its price."""
    if mx.default_device() != mx.gpu:
        return None
    generation = re.match(r"Apple M(\d+)", _machine.chip())
    return rows_on(int(generation[1])) if generation else TILE_ROWS


def max_chain(tile_rows: int) -> int:
    """The draft tokens that fill a tile, together with their root."""
    return tile_rows - 1


def max_chain_here() -> int:
    return max_chain(rows_here() or TILE_ROWS)
