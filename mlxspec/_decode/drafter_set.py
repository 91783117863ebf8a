"""A sequence's drafters. One that is not drafting does no work: the hidden states that it will need wait here."""

import mlx.core as mx

from .._model.cache import Cache
from .._model.state import Snapshot
from .draft import Budget, Draft, Drafter, DrafterSpec
from .sampling import Sampler

MAX_PENDING = 256  # When this many positions wait, an idle drafter takes them in, in one pass.

Hidden = dict[int, mx.array]


class DrafterSet:
    """It keeps to the call order that `Drafter` promises."""

    def __init__(self, methods: list[DrafterSpec], tokens: list[int], cache: Cache) -> None:
        self.methods = methods
        self.by_name = {method.name: method.start(tokens, cache) for method in methods}
        self.can_propose = False  # A drafter starts from a position that it has observed.
        self._pending: dict[str, list[Hidden]] = {method.name: [] for method in methods if not method.is_lookup}
        self._pending_positions = dict.fromkeys(self._pending, 0)
        self._awake: set[str] = set()

    def _flush(self, name: str) -> None:
        pending = self._pending.get(name)
        if not pending:
            return
        self._pending[name] = []
        self._pending_positions[name] = 0
        hidden = pending[0]
        if len(pending) > 1:
            hidden = {tap: mx.concatenate([each[tap] for each in pending], axis=1) for tap in hidden}
        self.by_name[name].observe(hidden)

    def _flushed(self) -> list[Drafter]:
        for name in self.by_name:
            self._flush(name)
        return list(self.by_name.values())

    def observe(self, hidden: Hidden, positions: int) -> None:
        for name in self._pending:
            if self._pending[name] and self._pending_positions[name] + positions >= MAX_PENDING:
                self._flush(name)
                mx.async_eval(self.by_name[name].prefill())
            self._pending[name].append(hidden)
            self._pending_positions[name] += positions
            if name in self._awake:  # It has draft tokens to take back.
                self._flush(name)
        self._awake.clear()
        self.can_propose = True

    def prefill(self) -> list[mx.array]:
        """Have every drafter take in what waits. Returns the arrays to evaluate."""
        return [array for drafter in self._flushed() for array in drafter.prefill()]

    def behind(self, method: DrafterSpec) -> int:
        return self.by_name[method.name].behind()

    def catch_up(self) -> bool:
        """Do a little of the work that idle drafters have put off. Returns whether there was any."""
        return any(drafter.catch_up() for drafter in self._flushed())

    def wake(self, name: str) -> Drafter:
        """Return a drafter that is about to propose, brought up to date."""
        self._flush(name)
        self._awake.add(name)
        return self.by_name[name]

    def propose(self, method: DrafterSpec, budget: Budget, sampler: Sampler) -> Draft:
        return self.wake(method.name).propose(budget, sampler)

    def begin(self, prediction: list[int], prompt_length: int, salt: str) -> None:
        for drafter in self.by_name.values():
            drafter.begin(prediction, prompt_length, salt)

    def finish(self, reply_length: int) -> None:
        for drafter in self.by_name.values():
            drafter.finish(reply_length)

    @property
    def needs_checkpoints(self) -> bool:
        return any(drafter.needs_checkpoints for drafter in self.by_name.values())

    def checkpoint(self) -> None:
        for drafter in self._flushed():
            drafter.checkpoint()

    def can_rewind(self, length: int) -> bool:
        return all(drafter.can_rewind(length) for drafter in self._flushed())

    def rewind(self, length: int) -> None:
        for drafter in self._flushed():
            drafter.rewind(length)
        self.can_propose = False

    def snapshot(self, length: int) -> Snapshot:
        parts = [drafter.snapshot(length) for drafter in self._flushed()]
        return Snapshot.join(length, dict(zip(self.by_name, parts, strict=True)))

    def restore(self, snapshot: Snapshot) -> None:
        for name, drafter in self.by_name.items():
            drafter.restore(snapshot.part(name))

    @property
    def nbytes(self) -> int:
        # The drafters share the hidden states that wait, so each array is counted once.
        waiting = {id(x): x.nbytes for pending in self._pending.values() for each in pending for x in each.values()}
        return sum(waiting.values()) + sum(drafter.nbytes for drafter in self.by_name.values())
