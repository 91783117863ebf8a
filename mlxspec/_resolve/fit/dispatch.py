"""Which kernel MLX 0.32.5 runs for a pass of a few rows on each chip, and how long that kernel should take.

The choice of kernel is MLX's own. The times are estimates from others' reports, and none was measured here on a Mac.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..._backends.metal import MAX_ROWS, VECTOR_ROWS
from ..._quantization import UNQUANTIZED
from .chips import Machine, Rates

MIN_TILED_WEIGHTS = 2**21
# The tiled kernel streams weights this much slower than the kernel for one row, where its arithmetic is no limit.
TILED_STREAMING = 1.13
FOUR_BIT_BYTES = 4.5 / 8  # A 4-bit weight takes this much with its share of a scale and a bias.
# What the arithmetic of the other kernels costs by rows, in units of the time to stream the matrix at 4 bits.
# qmv goes through the weights again for each row, until MLX changes to its kernel for many rows.
# The curve for qmv_wide is a report for one of a 27B's matrices on an M4 Pro. The last is our CPU kernels'.
ROW_COSTS = {
    "qmv": {1: 1.0, 7: 6.1, 16: 6.3},
    "qmv_wide": {1: 1.0, 2: 1.0, 3: 1.13, 4: 1.43, 8: 2.84, 16: 4.5},
    "cpu": {1: 1.0, 4: 1.1, 6: 1.74, 8: 1.84, 16: 3.24},
}

# These fit mlx-dspark's timings of one of a 27B's attention layers on an M4 Pro.
KV_STREAMING = 1.35  # Attention reads the KV cache this much slower than a matmul reads weights.
FREE_QUERIES = 9  # The vector kernel serves this many queries of one KV head at the cost of one.
SPLIT_COST = 2.1  # The split kernel takes as long as this many passes of one row.


@dataclass(frozen=True)
class Matrix:
    """A weight matrix. For a stack of experts, `outputs` and `nbytes` count the experts that one row uses."""

    inputs: int
    outputs: int
    bits: int
    nbytes: float
    routed: bool = False
    affine: bool = True

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


def _first_tiled_row(machine: Machine, bits: int) -> int:
    if machine.generation <= 2:
        return 4 if machine.chip.endswith("Ultra") else 3
    return 6 if machine.generation >= 5 and bits > 4 else 4


def _can_be_tiled(machine: Machine, matrix: Matrix) -> bool:
    if machine.chip == "M3 Ultra" and min(matrix.inputs, matrix.outputs) < 4096:
        return False
    # The kernel reads every affine width. The rows at which MLX picks it are known for 4 and 8 bits.
    is_affine = matrix.affine and matrix.bits < UNQUANTIZED
    return is_affine and matrix.inputs % 128 == 0 and matrix.size >= MIN_TILED_WEIGHTS


def matmul_kernel(machine: Machine, matrix: Matrix, rows: int) -> str:
    """The kernel for 1 to 16 rows, by MLX's name for it."""
    if machine.on_cpu:
        return "cpu"
    if rows == 1:
        return "qmv"
    if _can_be_tiled(machine, matrix) and rows >= _first_tiled_row(machine, matrix.bits):
        return "qmv_mma"
    # Unquantized weights have a kernel of the same design as qmv_wide.
    shares_reads = machine.generation >= 3 or not matrix.affine or matrix.bits == UNQUANTIZED
    return "qmv_wide" if shares_reads else "qmv"


def matmul_seconds(machine: Machine, rates: Rates, matrix: Matrix, rows: int) -> float:
    streaming = matrix.nbytes / rates.bytes_per_second
    if rows == 1:
        return streaming
    if matrix.routed:
        return rows * streaming  # Each row reads its own experts.
    kernel = matmul_kernel(machine, matrix, rows)
    if kernel == "qmv_mma":
        padded_rows = machine.tile_rows * math.ceil(rows / machine.tile_rows)
        return max(TILED_STREAMING * streaming, 2 * matrix.size * padded_rows / rates.flops)
    curve = ROW_COSTS[kernel]
    unit = matrix.size * FOUR_BIT_BYTES / rates.bytes_per_second
    return max(streaming, unit * float(np.interp(rows, list(curve), list(curve.values()))))


def attention_seconds(machine: Machine, rates: Rates, kv_bytes: float, group: int, rows: int) -> float:
    """`group` query heads share each KV head. The back end cuts a long block into pieces that its kernels take."""
    one_row = KV_STREAMING * kv_bytes / rates.bytes_per_second
    queries = rows * group
    vector_cost = max(1, queries / FREE_QUERIES)
    if machine.on_cpu:
        return one_row * vector_cost
    if rows <= MAX_ROWS and queries <= VECTOR_ROWS:
        # The back end pads a block up to the split kernel where that is faster.
        return one_row * min(vector_cost, SPLIT_COST)
    return one_row * SPLIT_COST * math.ceil(rows / MAX_ROWS)
