"""One quantization of a model on one machine: its memory and its projected speed with each drafter."""

import bisect
from typing import Any

from ..._errors import MlxspecError
from ..._model.config import Config
from ..._quantization import UNQUANTIZED, Quantization
from . import drafter_costs
from .chips import Machine
from .drafters import Option
from .footprint import Footprint
from .speed import Projection

BITS = (UNQUANTIZED, 8, 6, 4, 3)
CPU_KERNEL_BITS = (UNQUANTIZED, 8, 4)
PREFERRED_BITS = (4, 3)  # 4 bits is the fastest width that keeps a model's quality.
GROUP_SIZE = 64
DEFAULT_CONTEXT = 8192
LONGEST_CONTEXT = 2**24
MAX_ROWS = 16


def widths(machine: Machine) -> tuple[int, ...]:
    return CPU_KERNEL_BITS if machine.cpu_kernels else BITS


def preferred_widths(machine: Machine) -> list[int]:
    return [bits for bits in PREFERRED_BITS if bits in widths(machine)]


def stored_quantization(config: Config, name: str) -> Quantization | None:
    stored = config.get("quantization")
    if stored is None:
        return None
    try:
        return Quantization.checked(stored.get("group_size"), stored["bits"], stored.get("mode", "affine"))
    except (MlxspecError, AttributeError, LookupError, TypeError) as error:
        raise MlxspecError(f"The config.json of {name} has a broken quantization entry. Download it again.") from error


class Candidate:
    """The model at one quantization, with `context` tokens cached."""

    def __init__(self, model: Footprint, quantization: Quantization | None, context: int) -> None:
        self.model = model
        self.quantization = quantization
        self.context = context
        self.bits = quantization.bits if quantization else UNQUANTIZED
        self.weights = model.weights(model.network, quantization)
        self.room = model.machine.room
        self.projections = [Projection(model, self.weights, rates, context) for rates in model.machine.rates()]

    def _cost(self, option: Option) -> drafter_costs.DrafterCost:
        return drafter_costs.cost(self.model, option, self.weights, self.quantization)

    def memory(self, option: Option) -> int:
        return self.model.total(self.weights, self._cost(option).memory, self.context)

    def fits(self, option: Option) -> bool:
        return self.memory(option) <= self.room

    def _speeds(self, option: Option) -> dict[str, list[float]] | None:
        cost = self._cost(option)
        if not cost.matrices:
            return None
        chances = {"prose": cost.acceptance.prose, "code": cost.acceptance.code}
        return {
            text: [projection.drafting_speed(cost, chance) for projection in self.projections]
            for text, chance in chances.items()
        }

    def row(self, option: Option) -> dict[str, Any]:
        model = self.model
        memory = self._cost(option).memory
        lengths = range(1, min(model.context_length, LONGEST_CONTEXT) + 1)

        def longest(kv_bits: int | None) -> int:
            return bisect.bisect(lengths, self.room, key=lambda n: model.total(self.weights, memory, n, kv_bits))

        speeds = self._speeds(option)
        return {
            "bits": self.bits,
            "weights_gb": self.weights.nbytes / 1e9,
            "download_gb": (self.weights.nbytes + model.vision_bytes()) / 1e9,
            "drafter_gb": memory.weights / 1e9,
            "cache_gb": model.cache_bytes(memory, self.context) / 1e9,
            "working_gb": model.working_bytes(memory, self.context) / 1e9,
            "memory_gb": self.memory(option) / 1e9,
            "fits": self.fits(option),
            "longest_context": {"unquantized": longest(None), "8": longest(8), "4": longest(4)},
            "projected_plain_tps": [projection.plain_speed() for projection in self.projections],
            "projected_drafting_tps": [speeds["prose"][0], speeds["code"][1]] if speeds else None,
        }

    def drafter_row(self, option: Option) -> dict[str, Any]:
        return {
            "method": option.method,
            "id": option.id,
            "where": option.where,
            "size": option.size,
            "loaded_gb": self._cost(option).memory.weights / 1e9,
            "fits": self.fits(option),
            "projected_tps": self._speeds(option),
        }

    def row_costs(self) -> list[list[float]]:
        """For a pass of 1, 2 and more rows, the least and the most plain steps that it should take."""
        return [
            sorted(projection.pass_seconds(rows) * projection.plain_speed() for projection in self.projections)
            for rows in range(1, MAX_ROWS + 1)
        ]
