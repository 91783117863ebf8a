"""Measures what a pass of 1 to 16 rows costs on a Mac, which is the figure that `plan` can only project."""

import statistics
import time
from collections.abc import Callable

import mlx.core as mx

from ..._model.model import Model
from ..._resolve.fit import chips, dispatch
from .findings import Finding

ROWS = range(1, 17)
REPEATS = 5
# These are the sizes of a 27B's MLP. This many pairs of its matrices take 0.6 GB, which no chip's cache holds.
WIDTH = 5120
INNER = 17408
PAIRS = 6
BITS = 4
GROUP_SIZE = 64
PROMPT_LENGTH = 128
clock = time.perf_counter


def _seconds(run: Callable[[int], object]) -> list[float]:
    """The median time for each number of rows. They take turns, so that a change of clock speed touches all alike."""
    times: dict[int, list[float]] = {rows: [] for rows in ROWS}
    for _ in range(1 + REPEATS):
        for rows in ROWS:
            started = clock()
            run(rows)
            times[rows].append(clock() - started)
    return [statistics.median(each[1:]) for each in times.values()]  # The first turn compiles the kernels.


def _in_steps(seconds: list[float]) -> str:
    return " ".join(f"{each / seconds[0]:.2f}" for each in seconds)


def _random_matrix(inputs: int, outputs: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array, mx.array]:
    """Its weights are centred, and scaled so that a product is about as large as its input."""
    words = mx.random.randint(0, 2**31 - 1, (outputs, inputs * BITS // 32), key=mx.random.key(0)).astype(mx.uint32)
    scales = mx.full((outputs, inputs // GROUP_SIZE), 0.2 / inputs**0.5, dtype)
    matrix = words, mx.contiguous(scales), -7 * scales
    mx.eval(matrix)
    return matrix


def of_matmuls() -> list[Finding]:
    """Times a chain of 4-bit matmuls of a 27B's size, each of which waits for the one before as layers do."""
    machine = chips.machine(None, None, "auto")
    dtype = mx.float16 if machine.generation <= 2 else mx.bfloat16
    shapes = [(WIDTH, INNER), (INNER, WIDTH)] * PAIRS
    matrices = [_random_matrix(inputs, outputs, dtype) for inputs, outputs in shapes]

    def run(rows: int) -> None:
        x = mx.ones((1, rows, WIDTH), dtype)
        for matrix in matrices:
            x = mx.quantized_matmul(x, *matrix, group_size=GROUP_SIZE, bits=BITS)
        mx.eval(x)

    seconds = _seconds(run)
    nbytes = sum(part.nbytes for part in matrices[0])
    speed = len(matrices) * nbytes / seconds[0] / 1e9
    measured = f"A 27B's matmuls read {speed:.0f} GB/s for 1 row. 1 to 16 rows cost {_in_steps(seconds)}."
    matrix = dispatch.Matrix(WIDTH, INNER, BITS, nbytes)
    ends = [_in_steps([dispatch.matmul_seconds(machine, rates, matrix, n) for n in ROWS]) for rates in machine.rates()]
    projected = f"For those, `plan` assumes {ends[0]} at its low end, and {ends[1]} at its high end."
    return [Finding("row costs", "ok", measured), Finding("projected row costs", "ok", projected)]


def of_model(target: Model, prompt: list[int]) -> Finding:
    """Times the target's verify passes after the start of a prompt."""
    tokens = mx.array(prompt[:PROMPT_LENGTH])
    cache = target.make_cache()
    target.forward(tokens, cache)
    cache.checkpoint()
    mx.eval(cache.arrays())
    # Rows that differ go to different experts, as real draft tokens do.
    block = mx.array((prompt * len(ROWS))[-len(ROWS) :])

    def run(rows: int) -> None:
        mx.eval(target.forward(block[:rows], cache, rows).logits)
        cache.rewind(tokens.size)

    seconds = _seconds(run)
    detail = f"A pass of 1 row takes {seconds[0] * 1e3:.1f} ms. 1 to 16 rows cost {_in_steps(seconds)}."
    return Finding("row costs", "ok", detail)
