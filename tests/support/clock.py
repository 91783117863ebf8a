"""The controller that tests run under, whose clock depends on no machine."""

from mlxspec._control.controller import Controller

# These are in plain steps, and about what a large model with a small drafter has on a GPU.
ROW = 0.08
DRAFT_STEP = 0.06


class ClockedController(Controller):
    """A round takes a second, and longer for each further row and each step of a neural drafter."""

    def __init__(self, calibration, cap=None):
        self.now = 0.0
        super().__init__(calibration, cap, clock=lambda: self.now)

    def learn(self, rounds, *outcome):
        rows = sum(1 + verified.num_draft_tokens for verified in rounds)
        steps = max(map(_draft_steps, rounds))
        self.now += 1 + ROW * (rows - 1) + DRAFT_STEP * steps
        super().learn(rounds, *outcome)


def _draft_steps(verified):
    method = verified.plan.method
    if method is None or method.is_lookup:
        return 0
    return 1 if method.one_pass else min(verified.num_proposed, verified.plan.budget.depth)
