"""One quantization of a model on one machine: its memory and its projected speed with each drafter."""

from functools import partial
from typing import Any

from ..._engine.memory import LEAST_CHUNK, MemoryNeeds
from ..._errors import MlxspecError
from ..._model.config import Config
from ..._options import Options
from ..._quantization import UNQUANTIZED, Quantization
from ..drafters import KnownDrafter
from . import drafter_costs
from .chips import Machine
from .footprint import Footprint, vision_bytes
from .speed import Projection

BITS = (UNQUANTIZED, 8, 6, 4, 3)
CPU_KERNEL_BITS = (UNQUANTIZED, 8, 4)
PREFERRED_BITS = (4, 3)  # 4 bits is the fastest width that keeps a model's quality.
GROUP_SIZE = 64
DEFAULT_CONTEXT = 8192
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


class Fit:
    """The model at one quantization, with `context` tokens cached."""

    def __init__(self, model: Footprint, quantization: Quantization | None, context: int, options: Options) -> None:
        self.model = model
        self.options = options
        self.quantization = quantization
        self.context = context
        self.bits = quantization.bits if quantization else UNQUANTIZED
        self.weights = model.weights(model.network, quantization)
        self.room = model.machine.room
        self.projections = [Projection(model, self.weights, rates, context) for rates in model.machine.rates()]

    def _cost(self, drafter: KnownDrafter) -> drafter_costs.DrafterCost:
        return drafter_costs.cost(self.model, drafter, self.weights, self.quantization)

    def needs(self, drafter: KnownDrafter, kv_bits: int | None = None) -> MemoryNeeds:
        memory = self._cost(drafter).memory
        kv_bits = kv_bits or self.options.kv_bits
        return MemoryNeeds(
            weight_bytes=self.weights.nbytes + memory.weights,
            known_ids=self.model.text.get("vocab_size", 0),
            cache_bytes=partial(self.model.cache_bytes, memory, kv_bits=kv_bits),
            pass_bytes=partial(self.model.pass_bytes, memory, kv_bits=kv_bits),
            least_chunk=min(LEAST_CHUNK, self.options.prefill_step_size),
        )

    def _chunk(self, drafter: KnownDrafter) -> int:
        return self.needs(drafter).chunk(self.room, self.context, self.options.prefill_step_size)

    def memory(self, drafter: KnownDrafter) -> int:
        """With the largest prefill chunk that fits, or else the smallest."""
        return self.needs(drafter).total(self.context, self._chunk(drafter))

    def fits(self, drafter: KnownDrafter) -> bool:
        return self.memory(drafter) <= self.room

    def _speeds(self, drafter: KnownDrafter) -> dict[str, list[float]] | None:
        cost = self._cost(drafter)
        if not cost.matrices:
            return None
        chances = {"prose": cost.acceptance.prose, "code": cost.acceptance.code}
        return {
            text: [projection.drafting_speed(cost, chance) for projection in self.projections]
            for text, chance in chances.items()
        }

    def row(self, drafter: KnownDrafter) -> dict[str, Any]:
        model = self.model
        memory = self._cost(drafter).memory
        cache_bytes = self.needs(drafter).cache_bytes(self.context)

        def longest(kv_bits: int | None) -> int:
            return self.needs(drafter, kv_bits).longest_context(self.room, model.context_length)

        speeds = self._speeds(drafter)
        return {
            "bits": self.bits,
            "weights_gb": self.weights.nbytes / 1e9,
            "download_gb": (self.weights.nbytes + vision_bytes(model.config)) / 1e9,
            "drafter_gb": memory.weights / 1e9,
            "cache_gb": cache_bytes / 1e9,
            "working_gb": (self.memory(drafter) - self.weights.nbytes - memory.weights - cache_bytes) / 1e9,
            "memory_gb": self.memory(drafter) / 1e9,
            "prefill_step_size": self._chunk(drafter),
            "fits": self.fits(drafter),
            "longest_context": {"unquantized": longest(None), "8": longest(8), "4": longest(4)},
            "projected_plain_tps": [projection.plain_speed() for projection in self.projections],
            "projected_drafting_tps": [speeds["prose"][0], speeds["code"][1]] if speeds else None,
        }

    def drafter_row(self, drafter: KnownDrafter) -> dict[str, Any]:
        return {
            "method": drafter.method,
            "id": drafter.id,
            "where": drafter.where,
            "size": drafter.size,
            "loaded_gb": self._cost(drafter).memory.weights / 1e9,
            "fits": self.fits(drafter),
            "projected_tps": self._speeds(drafter),
        }

    def row_costs(self) -> list[list[float]]:
        """For a pass of 1, 2 and more rows, the least and the most plain steps that it should take."""
        return [
            sorted(projection.pass_seconds(rows) * projection.plain_speed() for projection in self.projections)
            for rows in range(1, MAX_ROWS + 1)
        ]
