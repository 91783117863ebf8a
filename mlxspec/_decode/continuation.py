"""The parts of a draft that the host decides: what lookup finds, what a grammar forces, and what it forbids."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import mlx.core as mx

from .._model.tree import Tree
from .constraint import forced_tokens
from .draft import Continuation, Draft, Drafter, Source
from .request import Request

# Given a chain's draft tokens and the drafter's confidences, if they were read, it returns what to add to them.
Extension = Callable[[list[int], Sequence[float]], Continuation | None]


def find(request: Request, lookup: Drafter | None, depth: int, after: Sequence[int] = ()) -> Continuation | None:
    """Return what a grammar forces after some draft tokens, and then what lookup finds."""
    forced = _forced(request, after, depth)
    found = lookup.look_up(depth - len(forced), [*after, *forced]) if lookup and len(forced) < depth else None
    if found and not request.reply.end_tokens.isdisjoint(found.tokens):
        found = found.first(min(map(found.tokens.index, request.reply.end_tokens.intersection(found.tokens))))
    if not found or not found.tokens:
        return Continuation(forced, forced=len(forced)) if forced else None
    return found._replace(tokens=forced + found.tokens, forced=len(forced)) if forced else found


def complete(request: Request, draft: Draft, depth: int, extend: Extension | None) -> Draft:
    """Extend a chain if the plan says so, and drop illegal tokens. Forced ones may take their place, up to `depth`."""
    is_free = request.constraint is None or request.constraint.is_idle(depth)
    if not depth or (is_free and extend is None):
        return draft
    tokens = read_draft_tokens(draft)
    if draft.tree:
        return _legal_tree(request, tokens, draft.tree, draft.sources, depth)

    proposed = len(tokens) - sum(len(found.tokens) for found in draft.found)
    parts = list(draft.found)
    # A drafter that sampled may keep state for a token that is dropped, so no other token may take its place.
    may_grow = draft.scores is None or _legal_length(request, tokens) == len(tokens)
    if extend:
        if may_grow and (more := extend(tokens, draft.confidences)):
            parts.append(more)
            tokens += more.tokens
        elif is_free:
            return draft
        depth = len(tokens)

    # A sampled token is illegal only where the drafter had no legal one to draw, so dropping it biases nothing.
    del tokens[_legal_length(request, tokens) :]
    proposed = min(proposed, len(tokens))
    parts = [found.first(len(tokens) - proposed) for found in parts if len(tokens) > proposed]
    if may_grow and (forced := _forced(request, tokens, depth - len(tokens))):
        parts.append(Continuation(forced, forced=len(forced)))
        tokens += forced
    scores = draft.scores.first(proposed) if draft.scores and proposed else None
    return replace(draft, tokens=mx.array([request.sequence.tokens[-1], *tokens]), scores=scores, found=parts)


def read_draft_tokens(draft: Draft) -> list[int]:
    """Wait for the device."""
    tokens: list[int] = draft.tokens.tolist()  # type: ignore[assignment]
    return tokens[1:]


def _forced(request: Request, after: Sequence[int], most: int) -> list[int]:
    if request.constraint is None or not request.reply.end_tokens.isdisjoint(after):
        return []
    return forced_tokens(request.constraint, after, most, request.reply.end_tokens)


def _is_legal(request: Request, path: list[int]) -> bool:
    """Whether a path's last token may follow its others. Nothing may follow an end token."""
    constraint = request.constraint
    if constraint is None or constraint.is_idle(len(path)):
        return True
    *before, token = path
    return request.reply.end_tokens.isdisjoint(before) and bool(constraint.allowed(before)[token])


def _legal_length(request: Request, tokens: list[int]) -> int:
    return next((count for count in range(len(tokens)) if not _is_legal(request, tokens[: count + 1])), len(tokens))


def _legal_tree(request: Request, tokens: list[int], tree: Tree, sources: Sequence[Source], depth: int) -> Draft:
    """Prune the illegal branches. If what is left stops short of the forced text, that text is the draft."""
    paths: dict[int, list[int]] = {0: []}  # These are the draft tokens that lead to each row that is kept.
    for row, token in enumerate(tokens, 1):
        parent = tree.parents[row]
        if parent in paths and _is_legal(request, [*paths[parent], token]):
            paths[row] = [*paths[parent], token]
    forced = _forced(request, (), min(depth, len(tokens)))
    if len(forced) > max(map(len, paths.values())):
        return Draft.looked_up(request.sequence.tokens, Continuation(forced, forced=len(forced)))
    rows = list(paths)
    parents = [-1, *(rows.index(tree.parents[row]) for row in rows[1:])]
    is_chain = parents == list(range(-1, len(rows) - 1))
    pruned = Draft.after(request.sequence.tokens, [tokens[row - 1] for row in rows[1:]])
    kept_sources = [sources[row - 1] for row in rows[1:]] if sources else ()
    return replace(pruned, tree=None if is_chain else Tree(parents), sources=kept_sources)
