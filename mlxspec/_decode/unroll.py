"""From a drafter's logits to a draft: a chain on the device, or a tree grown by path probability."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

import mlx.core as mx

from .._backends.base import Backend
from .._model.tree import Tree
from .candidates import Candidates
from .draft import Budget, Draft
from .sampling import Sampler

BEAM = 4  # The children of this many nodes of each depth are scored.
NEGLIGIBLE = 12  # A token whose score is this far below the best is no child.


@dataclass(frozen=True)
class Fork:
    """How the rows of a drafter's step hang together, when they are not one chain."""

    sources: mx.array  # For each row, the row of the step before that it continues.
    tree: Tree  # It holds all the rows that this round's steps have run.


@dataclass(frozen=True)
class Front:
    """The tokens that a sequence's next step runs."""

    tokens: mx.array
    fork: Fork | None = None

    @property
    def tree(self) -> Tree | None:
        return self.fork.tree if self.fork else None

    def continuing(self, states: mx.array) -> mx.array:
        """Pick for each token, from the states [1, rows, width] of the step before, the row that it continues."""
        return states[:, self.fork.sources] if self.fork else states


# A draft in the making. It yields each front, is sent the logits [rows, vocabulary] after it, and returns the draft.
Growth = Generator[Front, mx.array, Draft]
Key = TypeVar("Key")


def grow(
    tokens: list[int],
    budget: Budget,
    sampler: Sampler,
    logits: mx.array,
    beam: int = BEAM,
    abandon_step: Callable[[], None] | None = None,
) -> Growth:
    """`logits` [1, vocabulary] follow the root. With a `beam` of 1, the fronts make a chain.

    A stop rule makes the host wait for each draft token. If the drafter can cheaply abandon a step that was built
    and never run, it gives `abandon_step`. Each step is then built while the device runs the one before.
    """
    if budget.nodes:
        return _tree(tokens, budget, sampler, logits, beam)
    return _chain(tokens, budget, sampler, logits, abandon_step)


def unroll(growths: dict[Key, Growth], step: Callable[[dict[Key, Front]], list[mx.array]]) -> list[Draft]:
    """Finish several sequences' drafts. Each `step` runs the fronts of all those that are still growing."""
    drafts = {}
    logits: dict[Key, mx.array | None] = dict.fromkeys(growths)
    while logits:
        fronts = {}
        for key, own in logits.items():
            try:
                fronts[key] = next(growths[key]) if own is None else growths[key].send(own)
            except StopIteration as finished:
                drafts[key] = finished.value
        logits = dict(zip(fronts, step(fronts), strict=True)) if fronts else {}
    return [drafts[key] for key in growths]


@dataclass(frozen=True)
class _Link:
    """One draft token of a chain, which may not have been computed yet."""

    block: mx.array  # The root and the draft tokens, this one last.
    token: mx.array
    scores: Candidates
    confidence: mx.array | None


def _chain(
    tokens: list[int], budget: Budget, sampler: Sampler, logits: mx.array, abandon_step: Callable[[], None] | None
) -> Growth:
    root = mx.array(tokens[-1:])
    start = len(tokens) - 1

    def drawn(block: mx.array, logits: mx.array) -> _Link:
        scores = sampler.scores(logits, block, start)
        positions = [start + block.size]
        token = sampler.draw(scores, positions)
        confidence = sampler.confidences(scores, positions) if budget.stop_rule else None
        return _Link(mx.concatenate([block, token]), token, scores, confidence)

    kept: list[_Link] = []
    confidences: list[float] = []
    mx.async_eval(logits)  # Here and below, the device works while Python builds what comes next.
    link = drawn(root, logits)
    for depth in range(1, budget.depth + 1):
        mx.async_eval(link.token, link.confidence)
        keep = True
        more = depth < budget.depth
        ahead = None
        if budget.stop_rule and link.confidence is not None:
            if more and abandon_step:
                ahead = drawn(link.block, (yield Front(link.token)))
            confidences += read_confidences(link.confidence)
            keep, wants_more = budget.stop_rule(confidences)
            more = more and wants_more
        if keep:
            kept.append(link)
        if not more:
            if ahead and abandon_step:
                abandon_step()
            break
        link = ahead or drawn(link.block, (yield Front(link.token)))

    if not kept:
        return Draft(root, confidences=confidences)
    return Draft(kept[-1].block, Candidates.concatenate([link.scores for link in kept]), confidences=confidences)


def read_confidences(confidences: mx.array) -> list[float]:
    """Wait for the device. A drafter that gave NaN has no confidence."""
    values: list[float] = confidences.tolist()  # type: ignore[assignment]
    return [0.0 if math.isnan(value) else value for value in values]


@dataclass(frozen=True, eq=False)
class Node:
    token: int
    parent: "Node | None" = None
    chance: float = 1.0  # The probability that the whole path to here is accepted.

    def path(self) -> list[int]:
        return [*(self.parent.path() if self.parent else []), self.token]


def likeliest(nodes: list[Node], count: int) -> list[Node]:
    """`nodes` has parents first. So has the result, since no child is likelier than its parent."""
    return sorted(nodes, key=lambda node: -node.chance)[:count]


def as_draft(root: Node, draft_tokens: list[Node]) -> Draft:
    nodes = [root, *draft_tokens]
    parents = [nodes.index(node.parent) if node.parent else -1 for node in nodes]
    is_chain = parents == list(range(-1, len(draft_tokens)))
    return Draft(mx.array([node.token for node in nodes]), tree=None if is_chain else Tree(parents))


def _tree(tokens: list[int], budget: Budget, sampler: Sampler, logits: mx.array, beam: int) -> Growth:
    """Grow a tree level by level, with one host read for each."""
    root = Node(tokens[-1])
    start = len(tokens) - 1
    kept: list[Node] = []
    front = [root]  # The rows of `logits` follow these nodes.
    stepped: list[Node] = []  # These are all the nodes that the steps have run.
    for depth in range(1, budget.depth + 1):
        scores = sampler.scores_after(logits, [node.path() for node in front], start)
        # With the target's own noise added, the likeliest children are the likeliest to be its samples.
        scores = sampler.perturbed(scores, [start + depth] * len(front))
        children = _children(front, scores, budget.nodes, sampler.backend)
        kept = likeliest(kept + children, budget.nodes)
        chosen = [node for node in kept if node in children][:beam]
        if depth == budget.depth or not chosen:
            break
        stepped += chosen
        fork = None
        if beam > 1:
            parents = [_index(stepped, node.parent) for node in stepped]
            fork = Fork(mx.array([_index(front, node.parent) for node in chosen]), Tree(parents, len(chosen)))
        front = chosen
        logits = yield Front(mx.array([node.token for node in chosen]), fork)
    return as_draft(root, kept)


def _index(nodes: list[Node], node: Node | None) -> int:
    return nodes.index(node) if node in nodes else -1


def _children(parents: list[Node], scores: Candidates, count: int, backend: Backend) -> list[Node]:
    """Return up to `count` children of each parent, from its row of `scores`. The host reads only those."""
    best = scores.best(count, backend.top_k)
    assert best.ids is not None
    log_chances = best.logits - backend.logsumexp(scores.logits)
    mx.eval(best.ids, log_chances)
    rows: Any = zip(parents, best.ids.tolist(), log_chances.tolist(), strict=True)  # type: ignore[arg-type]
    return [
        Node(token, parent, parent.chance * math.exp(min(value, 0)))
        for parent, tokens, values in rows
        for token, value in zip(tokens, values, strict=True)
        if value > values[0] - NEGLIGIBLE  # This is false throughout a row that holds NaN.
    ]
