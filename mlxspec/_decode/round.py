"""The parts of one round of speculative decoding: propose drafts, sample from the target's logits, and commit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from .._errors import MlxspecError
from .._model.model import Output
from .._model.tree import Tree
from .accept import accepted_path, rejection_sample
from .continuation import Extension, complete
from .draft import Budget, Continuation, Draft, DrafterSpec, Source
from .logprobs import logprobs
from .reply import TokenOrigin
from .request import Request
from .trace import TracedRound

NO_DRAFT = Budget(0)
NOT_FINITE = -1  # In an outcome, this stands for the token of a row whose logits hold NaN or have overflowed.
LOOKED_UP_IN = {
    Source.SEQUENCE: TokenOrigin.PROMPT,
    Source.REPLIES: TokenOrigin.EARLIER_REPLY,
    Source.PREDICTION: TokenOrigin.PREDICTION,
    Source.GRAMMAR: TokenOrigin.GRAMMAR,
}


class NotFiniteError(MlxspecError):
    """The target's logits are NaN or infinite."""


@dataclass(frozen=True)
class Plan:
    """What to draft for one request in one round. With no budget, the round is a plain step."""

    method: DrafterSpec | None = None
    budget: Budget = NO_DRAFT
    found: Continuation | None = None  # A chain that is already known. If a grammar forces it, there is no method.
    extend: Extension | None = None  # It may add to the drafter's chain.
    can_pipeline: bool = False  # Whether the next round will have no draft either.
    probe: bool = False  # Whether the draft is expected to lose, and is made only to find out.
    behind: int = 0  # How many tokens the drafter must catch up on first.


@dataclass(frozen=True)
class Round:
    """One request's rows of a verify pass, on their way through the device."""

    request: Request
    plan: Plan
    num_draft_tokens: int
    tree: Tree | None
    confidences: Sequence[float]
    found: Sequence[Continuation]
    sources: Sequence[Source]
    sampled: mx.array  # The target's token after each row. A pass that is queued ahead starts from it.
    outcome: mx.array  # What the host reads: the draft tokens, and then the sampled tokens or NOT_FINITE.
    hidden: dict[int, mx.array]
    logits: mx.array | None  # They are kept only for logprobs.

    @property
    def num_proposed(self) -> int:
        """How many of the draft tokens came before any that were looked up or forced."""
        return self.num_draft_tokens - sum(len(found.tokens) for found in self.found)

    @property
    def parents(self) -> list[int]:
        return self.tree.parents if self.tree else list(range(-1, self.num_draft_tokens))

    def read(self) -> tuple[list[int], list[int]]:
        """Wait for the device. Returns the accepted tokens with the bonus token, and the rows that gave them."""
        values: list[int] = self.outcome.tolist()  # type: ignore[assignment]
        draft_tokens = values[: self.num_draft_tokens]
        sampled = values[self.num_draft_tokens :]
        path = accepted_path(self.parents, draft_tokens, sampled)
        return [sampled[row] for row in path], path


def propose(requests: list[Request], plans: list[Plan]) -> list[Draft]:
    """Make each request's draft. A drafter is asked once for all the requests that need it."""
    drafts: dict[Request, Draft] = {}
    wanted: dict[str, dict[Request, Budget]] = defaultdict(dict)
    for request, plan in zip(requests, plans, strict=True):
        if plan.found:
            drafts[request] = Draft.looked_up(request.sequence.tokens, plan.found)
        elif plan.method and request.sequence.drafters.can_propose:
            wanted[plan.method.name][request] = plan.budget
        else:
            drafts[request] = Draft.after(request.sequence.tokens)
    for name, budgets in wanted.items():
        drafters = [request.sequence.drafters.wake(name) for request in budgets]
        samplers = [request.sampler for request in budgets]
        proposed = drafters[0].propose_batch(drafters, list(budgets.values()), samplers)
        drafts.update(zip(budgets, proposed, strict=True))
    pairs = zip(requests, plans, strict=True)
    return [complete(request, drafts[request], plan.budget.depth, plan.extend) for request, plan in pairs]


def sample(request: Request, plan: Plan, draft: Draft, output: Output) -> Round:
    """Add rejection sampling to the graph of the pass that verifies `draft`."""
    start = request.sequence.cache.length - draft.tokens.size
    sampled = rejection_sample(draft, output.logits, request.sampler, start)
    is_finite = mx.isfinite(output.logits.max(axis=-1))  # One NaN makes the maximum NaN.
    return Round(
        request,
        plan,
        draft.num_draft_tokens,
        draft.tree,
        draft.confidences,
        draft.found,
        draft.sources,
        sampled,
        outcome=mx.concatenate([draft.tokens[1:], mx.where(is_finite, sampled, NOT_FINITE)]),
        hidden=output.hidden,
        logits=None if request.options.logprobs is None else output.logits,
    )


def commit(verified: Round) -> list[int]:
    """Read a round, and keep its tokens up to the reply's end. Returns all of its tokens, kept or not."""
    tokens, path = verified.read()
    if tokens[-1] != NOT_FINITE:
        _keep(verified, tokens, path, _origins(verified, path))
        return tokens
    # Plain decoding would have given the tokens before that row, and might have ended with one of them.
    if len(tokens) > 1:
        _keep(verified, tokens[:-1], path[:-1], _origins(verified, path))
    if not verified.request.reply.finish_reason:
        verified.request.failure = _not_finite_error(verified.request)
    return tokens


def _not_finite_error(request: Request) -> NotFiniteError:
    found = f"The model's logits for token {len(request.reply.tokens) + 1} of the reply are NaN or infinite."
    if request.sequence.target.dtype == mx.float16:
        return NotFiniteError(
            f"{found} Either its activations overflow float16, or its weights are damaged. "
            "Run it with --dtype bfloat16, or download it again."
        )
    return NotFiniteError(f"{found} Its weights or its adapter are probably damaged. Download or convert it again.")


def _origins(verified: Round, path: list[int]) -> list[TokenOrigin]:
    """Where each of a round's tokens came from."""
    origins = _draft_origins(verified)
    return [*(origins[row - 1] for row in path[1:]), TokenOrigin.TARGET]


def _draft_origins(verified: Round) -> list[TokenOrigin]:
    """Where each draft token came from. The host already has all that this needs."""
    proposed = [LOOKED_UP_IN[source] for source in verified.sources[: verified.num_proposed]]
    origins = proposed or [TokenOrigin.DRAFTER] * verified.num_proposed
    for found in verified.found:
        origins += [TokenOrigin.GRAMMAR] * found.forced
        origins += [LOOKED_UP_IN[found.source]] * (len(found.tokens) - found.forced)
    return origins


def _rejected(verified: Round, last_row: int) -> list[tuple[int, TokenOrigin]]:
    """The draft tokens that follow the last accepted row. In a tree, they are those of its first branch."""
    draft_tokens: list[int] = verified.outcome.tolist()  # type: ignore[assignment]
    origins = _draft_origins(verified)
    rejected = []
    for row, parent in enumerate(verified.parents):
        if parent == last_row:
            rejected.append((draft_tokens[row - 1], origins[row - 1]))
            last_row = row
    return rejected


def _keep(verified: Round, tokens: list[int], path: list[int], origins: list[TokenOrigin]) -> None:
    request = verified.request
    reply = request.reply
    before = len(reply.tokens)
    scored = []
    if verified.logits is not None:
        scored = logprobs(verified.logits[mx.array(path)], tokens, request.options.logprobs or 0)
    used = reply.add_round(tokens, origins, scored)
    request.sequence.commit(verified.num_draft_tokens + 1, tokens[:used], path[:used], verified.hidden)
    request.committed = len(reply.tokens)

    delivered = reply.tokens[before:]  # An end token is used, but not delivered.
    if request.constraint:
        request.constraint.advance(delivered)

    if trace := request.stats.trace:
        accepted = min(used, len(tokens) - 1)
        rejected = _rejected(verified, path[-1]) if used == len(tokens) else []
        trace.rounds.append(TracedRound(len(delivered), accepted, rejected))
    if before:
        request.stats.add_round(
            drafted=verified.num_draft_tokens,
            depth=max(verified.tree.depths) if verified.tree else verified.num_draft_tokens,
            accepted=len(tokens) - 1,
            delivered=min(len(delivered), len(tokens) - 1),
        )
        if verified.num_draft_tokens:
            request.stats.methods.update(_what_drafted(verified))
            request.stats.recalled += _draft_origins(verified).count(TokenOrigin.EARLIER_REPLY)
            request.stats.recalled_accepted += origins[: len(delivered)].count(TokenOrigin.EARLIER_REPLY)


def _what_drafted(verified: Round) -> list[str]:
    """A lookup that was named goes by that name. In `auto`, each source goes by its own."""
    method = verified.plan.method
    names = [method.name] if method and verified.num_proposed else []
    named = verified.request.options.method
    for found in verified.found:
        if found.forced:
            names.append(Source.GRAMMAR.value)
        if len(found.tokens) > found.forced:
            names.append(found.source.value if named == "auto" else named)
    return names
