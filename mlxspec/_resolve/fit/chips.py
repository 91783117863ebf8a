"""What a machine can hold, and how fast it reads and multiplies weights."""

import math
import re
import sys
from dataclasses import dataclass

from ... import _backends as backends
from ... import _machine
from ..._backends import tiles
from ..._engine.memory import PROCESS_BYTES, SYSTEM_SHARE
from ..._errors import MlxspecError
from ..._model.config import Config, text_config

# For each chip, the numbers of GPU cores that it is sold with, and Apple's stated bandwidth for each in GB/s.
CHIPS = {
    "M1": {7: 68, 8: 68},
    "M1 Pro": {14: 200, 16: 200},
    "M1 Max": {24: 400, 32: 400},
    "M1 Ultra": {48: 800, 64: 800},
    "M2": {8: 100, 10: 100},
    "M2 Pro": {16: 200, 19: 200},
    "M2 Max": {30: 400, 38: 400},
    "M2 Ultra": {60: 800, 76: 800},
    "M3": {8: 100, 10: 100},
    "M3 Pro": {14: 150, 18: 150},
    "M3 Max": {30: 300, 40: 400},
    "M3 Ultra": {60: 819, 80: 819},
    "M4": {8: 120, 10: 120},
    "M4 Pro": {16: 273, 20: 273},
    "M4 Max": {32: 410, 40: 546},
    "M5": {8: 153, 10: 153},
    "M5 Pro": {16: 307, 20: 307},
    "M5 Max": {32: 460, 40: 614},
}
# The peak GFLOP/s of one GPU core, by generation. An M5's tiled matmul runs on its tensor units. Apple states over
# four times the arithmetic for them, but the one report of a 27B's pass of 16 rows fits three times.
CORE_GFLOPS = {1: 330, 2: 358, 3: 353, 4: 404, 5: 3 * 415}
# A Mac that is not listed is taken to be of the newest generation, and anywhere between these sizes.
UNKNOWN_MAC = {8: 100, 40: 600}
CPU_BANDWIDTH = {0: 20, 1: 60}
MAX_MEMORY_GB = 100_000
GIB = 2**30
# By default macOS 26 keeps this share of the memory resident for the GPU, from so many GiB up, as public logs show.
GPU_SHARES = {0: 2 / 3, 16: 0.74, 32: 0.78, 64: 0.81, 128: 0.84}
# These families are published in float16 too. Others, such as Gemma and Qwen2, are known to overflow it.
SAFE_IN_FLOAT16 = ("qwen3", "llama", "smollm")


@dataclass(frozen=True)
class Rates:
    """One end of the range in which a machine is expected to work."""

    bytes_per_second: float
    flops: float  # This is what the tiled matmul for a few rows reaches.
    layer_seconds: float  # A layer's small operations take this long, whatever the size of its matrices.


# The shares of the stated bandwidth and of the peak arithmetic that are reached, and the seconds for a layer.
# The fast end fits the best reports of plain decoding, and mlx-dspark's timing of a tiled matmul on an M4 Pro.
SLOW = Rates(bytes_per_second=0.75, flops=0.40, layer_seconds=140e-6)
FAST = Rates(bytes_per_second=0.92, flops=0.56, layer_seconds=70e-6)


@dataclass(frozen=True)
class Machine:
    chip: str
    memory: float  # This and `usable` are in bytes.
    usable: float
    variants: dict[int, int]  # The bandwidth for each number of GPU cores that the machine may have.
    on_cpu: bool = False
    cpu_kernels: bool = False  # Our CPU kernels would run, with their float32 activations.

    @property
    def generation(self) -> int:
        return int(self.chip[1]) if self.chip in CHIPS else max(CORE_GFLOPS)

    @property
    def tile_rows(self) -> int:
        return tiles.TILE_ROWS if self.on_cpu else tiles.rows_on(self.generation)

    @property
    def room(self) -> float:
        """The bytes that a model, its drafter and their caches can have."""
        return self.usable - PROCESS_BYTES

    def prefers_float16(self, config: Config) -> bool:
        """An M1 or M2 has no bfloat16 arithmetic. A config that states no type is taken to be bfloat16."""
        levels = (text_config(config), config)
        stated = next((level[key] for level in levels for key in ("dtype", "torch_dtype") if level.get(key)), None)
        is_safe = str(config.get("model_type")).startswith(SAFE_IN_FLOAT16)
        return self.generation <= 2 and stated in (None, "bfloat16") and is_safe

    def rates(self) -> tuple[Rates, Rates]:
        """The smallest variant at its slowest, and the largest at its fastest."""
        return self._rates(min(self.variants), SLOW), self._rates(max(self.variants), FAST)

    def _rates(self, cores: int, reached: Rates) -> Rates:
        return Rates(
            bytes_per_second=1e9 * self.variants[cores] * reached.bytes_per_second,
            flops=1e9 * cores * CORE_GFLOPS[self.generation] * reached.flops,
            layer_seconds=reached.layer_seconds,
        )


def _known(name: str) -> str | None:
    wanted = re.sub(r"apple|[\s_-]", "", name.lower())
    return next((chip for chip in CHIPS if chip.lower().replace(" ", "") == wanted), None)


def _variants(chip: str | None, gpu_cores: int | None) -> dict[int, int]:
    if gpu_cores is None:
        return CHIPS[chip] if chip else UNKNOWN_MAC
    if chip is None:
        raise MlxspecError('--gpu-cores needs a known chip. Name one, as in --chip "M2 Max" --memory 96.')
    if gpu_cores not in CHIPS[chip]:
        counts = " or ".join(map(str, CHIPS[chip]))
        raise MlxspecError(f"--gpu-cores must be {counts} for an {chip}, not {gpu_cores}.")
    return {gpu_cores: CHIPS[chip][gpu_cores]}


def machine(chip: str | None, memory_gb: float | None, backend: str, gpu_cores: int | None = None) -> Machine:
    """The named Mac, or without `chip` this machine."""
    backends.require_known(backend)
    if memory_gb is not None and not (math.isfinite(memory_gb) and 0 < memory_gb <= MAX_MEMORY_GB):
        raise MlxspecError(f"--memory must be a number of GB above 0 and at most {MAX_MEMORY_GB:,}, not {memory_gb}.")
    if chip is not None and not _known(chip):
        raise MlxspecError(f"--chip {chip!r} is not known. Use one of: {', '.join(CHIPS)}.")
    if chip is not None and memory_gb is None:
        raise MlxspecError("--chip needs that Mac's memory too, such as --memory 96.")

    name = chip or _machine.chip()
    known = _known(name)
    variants = _variants(known, gpu_cores)
    memory = _machine.memory() if memory_gb is None else memory_gb * GIB
    working_set = _machine.gpu_memory()
    if chip is None and working_set is None:
        cpu_kernels = sys.platform == "linux" and backend == "auto"
        usable = int((1 - SYSTEM_SHARE) * memory)
        return Machine(name, memory, usable, CPU_BANDWIDTH, on_cpu=True, cpu_kernels=cpu_kernels)
    if working_set and memory_gb is None:
        return Machine(known or name, memory, working_set, variants)
    share = max(share for least, share in GPU_SHARES.items() if memory >= least * GIB)
    return Machine(known or name, memory, share * memory, variants)
