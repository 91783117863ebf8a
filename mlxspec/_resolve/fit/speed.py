"""Projects tokens a second from the kernels that a round runs."""

from collections import Counter
from dataclasses import dataclass

from ..._backends import tiles
from . import dispatch
from .chips import Rates
from .drafter_costs import DrafterCost
from .footprint import Footprint, Weights

ROW_OVERHEAD = 0.08  # Each further row adds this share to a layer's small operations.
EXPERT_OVERHEAD = 1.6  # A layer of experts has this many times the small operations of a dense one.
DRAFTER_GROUP = 4  # In a typical drafter this many query heads share a KV head.
HOST_SECONDS = 1e-3  # The device waits this long for Python in a round that drafts.
PICK_SECONDS = 2e-4  # Picking one draft token takes this long.


@dataclass(frozen=True)
class Projection:
    """The times of one model on one machine, at one end of the machine's range, with `context` tokens cached."""

    model: Footprint
    weights: Weights
    rates: Rates
    context: int

    def _matmuls(self, matrices: Counter[dispatch.Matrix], rows: int) -> float:
        return sum(
            count * dispatch.matmul_seconds(self.model.machine, self.rates, matrix, rows)
            for matrix, count in matrices.items()
        )

    def _attention(self, kv_bytes: int, group: int, rows: int) -> float:
        return dispatch.attention_seconds(self.model.machine, self.rates, kv_bytes, group, rows)

    def _small_operations(self, layers: float, rows: int) -> float:
        return layers * self.rates.layer_seconds * (1 + ROW_OVERHEAD * (rows - 1))

    def pass_seconds(self, rows: int) -> float:
        """One pass of the target."""
        model = self.model
        seconds = self._matmuls(self.weights.matrices, rows)
        seconds += self._small_operations(model.layers * (EXPERT_OVERHEAD if model.active_experts else 1), rows)
        for layer in model.attention:
            kv_bytes = layer.visible(self.context) * layer.numbers * model.dtype.size
            seconds += self._attention(kv_bytes, model.query_heads // layer.kv_heads, rows)
        return seconds

    def _draft_seconds(self, drafter: DrafterCost, depth: int) -> float:
        rows = drafter.block_rows or 1
        one_pass = self._matmuls(drafter.matrices, rows) + self._small_operations(drafter.layers + 1, rows)
        one_pass += self._attention(drafter.memory.cache_bytes(self.context), DRAFTER_GROUP, rows)
        passes = 1 if drafter.block_rows else depth
        return passes * one_pass + depth * PICK_SECONDS

    def round_seconds(self, drafter: DrafterCost, depth: int) -> float:
        # Replaying a recurrence reads its state and writes it, in kernels too small to reach the bandwidth.
        replay = 3 * sum(self.model.states) / self.rates.bytes_per_second
        return self._draft_seconds(drafter, depth) + self.pass_seconds(depth + 1) + replay + HOST_SECONDS

    def plain_speed(self) -> float:
        return 1 / self.pass_seconds(1)

    def drafting_speed(self, drafter: DrafterCost, first_chance: float) -> float:
        """At the best depth. That may be zero, since the controller backs off where drafting loses."""
        best = self.plain_speed()
        tokens = 1.0
        reached = 1.0
        deepest = tiles.max_chain(self.model.machine.tile_rows)  # The default controller fills one tile at most.
        if drafter.block_rows and drafter.block_rows > 1:
            deepest = min(deepest, drafter.block_rows - 1)
        for depth in range(1, deepest + 1):
            reached *= first_chance * drafter.acceptance.decay ** (depth - 1)
            tokens += reached
            best = max(best, tokens / self.round_seconds(drafter, depth))
        return best
