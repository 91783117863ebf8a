"""The second phase of training: the drafter learns from the collected answers until its time is spent."""

from collections.abc import Callable, Iterator
from typing import Protocol

import mlx.core as mx
import numpy as np

from ..._checkpoint.files import read_tensors
from ..._drafters.heads.head import Tensors
from .answers import Example
from .workspace import Workspace

SAVE_SECONDS = 60
REPORTS = 10
STATE = "state.safetensors"
BEST = "best.safetensors"


class Learner(Protocol):
    """A new head's trainer, or a tuner. Its weights are what a drafter needs, and its state is what learning does."""

    @property
    def steps(self) -> int: ...

    def initialize(self) -> None: ...

    def batches(self) -> Iterator[list[Example]]: ...

    def step(self, examples: list[Example], progress: float) -> None: ...

    def acceptance(self) -> list[float]: ...

    def weights(self) -> Tensors: ...

    def load(self, weights: Tensors) -> None: ...

    def state(self) -> Tensors: ...

    def restore(self, state: Tensors) -> None: ...


def accepted_per_round(acceptance: list[float]) -> float:
    """Returns how many tokens of a whole draft are accepted, if each depth is accepted at its rate."""
    return float(np.cumprod(acceptance).sum())


def describe(acceptance: list[float]) -> str:
    return "held-out acceptance by depth " + " ".join(f"{share:.1%}" for share in acceptance)


def write_tensors(workspace: Workspace, name: str, tensors: Tensors) -> None:
    workspace.write(name, lambda path: mx.save_safetensors(str(path), tensors))


class Best:
    """The weights that have done best on the held-out answers. They are kept in the workspace."""

    def __init__(self, learner: Learner, workspace: Workspace) -> None:
        self.learner = learner
        self.workspace = workspace
        self.score = -1.0
        if (workspace.folder / BEST).exists():  # There may be more held-out answers than when it was measured.
            self.restore()
            self.score = accepted_per_round(learner.acceptance())

    def consider(self) -> list[float]:
        """Returns the acceptance of the learner's weights, and keeps them unless earlier ones did better."""
        acceptance = self.learner.acceptance()
        if accepted_per_round(acceptance) >= self.score:
            self.score = accepted_per_round(acceptance)
            write_tensors(self.workspace, BEST, self.learner.weights() | {"steps": mx.array(self.learner.steps)})
        return acceptance

    def restore(self) -> int:
        """Gives the learner these weights, and returns the number of steps that they took."""
        weights = read_tensors(self.workspace.folder / BEST)
        mx.eval(weights)
        steps = weights.pop("steps")
        self.learner.load(weights)
        return int(steps)


def fit(learner: Learner, workspace: Workspace, seconds: float, report: Callable[[str], None]) -> int:
    """Leaves the learner with the best weights, which may be its first. Returns the steps that those took."""

    def save(state: Tensors) -> None:
        write_tensors(workspace, STATE, state)
        workspace.spend("learning")

    best = Best(learner, workspace)
    if (workspace.folder / STATE).exists():
        learner.restore(read_tensors(workspace.folder / STATE))
    else:
        learner.initialize()
        report(f"Learning starts with {describe(best.consider())}")
    workspace.spend("preparing")
    reported = int(workspace.seconds("learning") / seconds * REPORTS)
    for batch in learner.batches():
        progress = (workspace.seconds("learning") + workspace.unrecorded()) / seconds
        if progress >= 1 and learner.steps:
            break
        # In the middle of a step the network holds MLX's tracers, so an interruption saves the state before it.
        before = learner.state()
        try:
            learner.step(batch, min(progress, 1))
        except (KeyboardInterrupt, SystemExit):
            save(before)
            raise
        report_is_due = progress * REPORTS >= reported + 1
        if workspace.unrecorded() > SAVE_SECONDS or report_is_due:
            save(learner.state())
            line = f"Learning: {progress * seconds / 60:.1f} of {seconds / 60:.1f} minutes, {learner.steps} steps"
            if report_is_due:
                reported = int(progress * REPORTS)
                line += f", {describe(best.consider())}"
            report(line)
    save(learner.state())
    best.consider()
    return best.restore()
