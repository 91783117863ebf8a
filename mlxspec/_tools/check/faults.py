"""The known reasons why a head is never accepted. Each is undone in turn, to see whether acceptance returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..._decode.draft import Budget, Draft, Drafter, DrafterSpec
from ..._decode.drafter_set import Hidden
from ..._decode.sampling import Sampler
from ..._drafters.assistant import drafter as assistant
from ..._drafters.assistant.network import AssistantHead
from ..._drafters.mtp import drafter as mtp
from ..._drafters.mtp.network import MTPHead
from ..._drafters.vocabulary import whole
from ..._model.cache import Cache
from ..._model.model import FINAL, Model

AGAIN = "Take the head from its original repository again (`mlxspec add-head` for an MTP head), or retrain it."
REPORT = "mlxspec has no setting for that. Please report it, with the names of the model and the head."


@dataclass(frozen=True)
class Trial:
    cause: str
    change: str
    method: DrafterSpec
    remedy: str = AGAIN


class _Rewired(Drafter):
    """Gives a drafter other hidden states, or gives it the states or the tokens one position late."""

    def __init__(
        self, inner: DrafterSpec, taps: dict[int, int], late: str | None, tokens: list[int], cache: Cache
    ) -> None:
        super().__init__(tokens, cache)
        self.taps = taps
        self.late = late
        self.shown: list[int] = []
        self.inner = inner.start(self.shown, cache)
        self.last: Hidden = {}

    def observe(self, hidden: Hidden) -> None:
        self.shown[:] = self.tokens[:1] + self.tokens[:-1] if self.late == "tokens" else self.tokens
        hidden = {tap: hidden[self.taps.get(tap, tap)] for tap in hidden}
        if self.late == "states":
            before = self.last or {tap: states[:, :1] for tap, states in hidden.items()}
            self.last = hidden
            hidden = {tap: mx.concatenate([before[tap][:, -1:], x[:, :-1]], axis=1) for tap, x in hidden.items()}
        self.inner.observe(hidden)

    def prefill(self) -> list[mx.array]:
        return self.inner.prefill()

    def propose(self, budget: Budget, sampler: Sampler) -> Draft:
        draft_tokens: Any = self.inner.propose(budget, sampler).tokens[1:].tolist()
        return Draft.after(self.tokens, draft_tokens)


def _rewired(method: DrafterSpec, target: Model, taps: dict[int, int], late: str | None = None) -> DrafterSpec:
    for tap in taps.values():
        target.tap(tap)
    return replace(method, start=partial(_Rewired, method, taps, late))


class _Swapped(nn.Module):
    """A projection with the two halves of its input exchanged."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def __call__(self, x: mx.array) -> mx.array:
        return self.inner(mx.roll(x, x.shape[-1] // 2, axis=-1))


def trials(method: DrafterSpec, target: Model) -> Iterator[Trial]:
    """The head may be changed while a trial is out, and is put back before the next.

    Layer ids that are off by one are not here, since they need a finer test. See `alignment`.
    """
    yield from _norm_shifts(method)
    if method.taps:
        backwards = dict(zip(method.taps, reversed(method.taps), strict=True))
        yield Trial("concatenation order", "joining the hidden states in reverse", _rewired(method, target, backwards))
    else:
        yield from _swapped_inputs(method)
        depth = len(target.network.layers)
        other_side = _rewired(method, target, {FINAL: depth, depth: FINAL})
        yield Trial("hidden-state tap", "reading the state on the other side of the final norm", other_side)
        earlier = _rewired(method, target, {FINAL: depth - 1, depth: depth - 1})
        yield Trial("hidden-state tap", "reading the state before the last layer", earlier)

    for late in ("states", "tokens"):
        yield Trial("position offset", f"giving it the {late} one position late", _rewired(method, target, {}, late))
    head = method.network
    if isinstance(head, AssistantHead):
        yield Trial("position offset", "asking from the next position", assistant.method(head, target, shift=1), REPORT)
    if isinstance(head, MTPHead) and head.family.other_wiring:
        other = mtp.method(head, target, whole(target.output_matrix), head.family.other_wiring)
        yield Trial("wiring", "wiring it as another implementation of this family does", other, REPORT)


def _swapped_inputs(method: DrafterSpec) -> Iterator[Trial]:
    head = method.network
    for name in head.keys() & {"pre_projection", "fc"}:
        projection = head[name]
        head[name] = _Swapped(projection)
        yield Trial("concatenation order", "swapping the embedding and the hidden state", method)
        head[name] = projection


def _norm_shifts(method: DrafterSpec) -> Iterator[Trial]:
    norms = {path: norm for path, norm in method.network.named_modules() if isinstance(norm, nn.RMSNorm)}
    groups: dict[str, Callable[[str], bool]] = {
        "every norm weight": lambda path: True,
        "the norm weights inside its layers": lambda path: "layers." in path,
        "the norm weights outside its layers": lambda path: "layers." not in path,
    }
    for name, is_member in groups.items():
        chosen = [(norm, norm.weight) for path, norm in norms.items() if is_member(path)]
        if not chosen:
            continue
        for step, words in ((1, "adding 1 to"), (-1, "taking 1 from")):
            for norm, weight in chosen:
                norm.weight = weight + step
            yield Trial("norm shift", f"{words} {name}", method)
            for norm, weight in chosen:
                norm.weight = weight
