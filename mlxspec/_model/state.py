"""A snapshot of a cache or a drafter. It is only named arrays, so it can be shared, sized and written to disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import mlx.core as mx


@dataclass(frozen=True)
class Snapshot:
    """What something holds after its first `length` positions.

    Each of `rows` has one row per position on axis -2, from position 0, so a prefix of it serves a shorter sequence.
    It has `length` rows, or fewer if its owner had fallen behind. Any past `length` are undefined room. `state` is
    right at exactly `length` and no other.
    """

    length: int
    rows: dict[str, mx.array] = field(default_factory=dict)
    state: dict[str, mx.array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.rows.values(), *self.state.values()))

    @classmethod
    def join(cls, length: int, parts: Mapping[str, "Snapshot"]) -> "Snapshot":
        """One snapshot of several parts, whose arrays get their part's name as a prefix."""
        rows = {f"{name}.{key}": array for name, part in parts.items() for key, array in part.rows.items()}
        state = {f"{name}.{key}": array for name, part in parts.items() for key, array in part.state.items()}
        return cls(length, rows, state)

    def part(self, name: str) -> "Snapshot":
        """The part that `join` was given under this name."""
        return Snapshot(self.length, _under(name, self.rows), _under(name, self.state))


def _under(name: str, arrays: dict[str, mx.array]) -> dict[str, mx.array]:
    prefix = name + "."
    return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
