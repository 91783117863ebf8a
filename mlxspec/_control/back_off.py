"""Says why the controller drafted nothing in a round. It is asked only for a reply that has a trace."""

from .._decode.trace import BackOff
from .choice import PLAIN, RoundCost
from .planner import DraftPlanner

TIMING = BackOff("timing", "Now and then a plain step is timed, since every draft is weighed against it.")
UNSURE = BackOff("unsure", "The drafter was too unsure of its own guess for that to be worth checking.")
NO_MATCH = BackOff("no_match", "Lookup found nothing to copy, and no drafter is loaded that could guess new text.")
WEAK_MATCH = BackOff("weak_match", "What lookup found was too unlikely to be worth checking.")


def explain(planner: DraftPlanner, round_cost: RoundCost) -> BackOff | None:
    """This must come before the planner learns from the round. A reply's last token needs no explanation."""
    if planner.request.reply.finish_reason:
        return None
    if round_cost.sequences > 1:
        return BackOff(
            "batch", f"{round_cost.sequences} replies shared each pass, and drafts for this one would have slowed them."
        )
    neural = planner.neural
    if neural is None:
        return WEAK_MATCH if planner.lookup and planner.lookup.found else NO_MATCH
    best = neural.losing
    if best is PLAIN:  # The round was queued before the drafter came to pay.
        return None
    cost = round_cost.cost(best.num_draft_tokens, best.extra) * round_cost.pipelined_rate
    return BackOff(
        "loss",
        f"The drafter did not pay here. Its first guess was right about {neural.chances[0]:.0%} of the time, so its "
        f"best draft promised {1 + best.gain:.2f} tokens in the time of {cost:.2f} plain steps.",
    )
