"""The second phase of training: the head learns from the collected answers until its time is spent."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ..._checkpoint.files import read_tensors
from ..._drafters.heads.head import Tensors
from .trainer import Trainer
from .workspace import Workspace

SAVE_SECONDS = 60
REPORTS = 10
STATE = "state.safetensors"
BEST = "best.safetensors"


def accepted_per_round(acceptance: list[float]) -> float:
    """Returns how many tokens of a whole draft are accepted, if each depth is accepted at its rate."""
    return float(np.cumprod(acceptance).sum())


def describe(acceptance: list[float]) -> str:
    return "held-out acceptance by depth " + " ".join(f"{share:.1%}" for share in acceptance)


def _write(workspace: Workspace, name: str, tensors: Tensors) -> None:
    workspace.write(name, lambda path: mx.save_safetensors(str(path), tensors))


class Best:
    """The weights that have done best on the held-out answers. They are kept in the workspace."""

    def __init__(self, trainer: Trainer, workspace: Workspace) -> None:
        self.trainer = trainer
        self.workspace = workspace
        self.score = -1.0
        if (workspace.folder / BEST).exists():  # There may be more held-out answers than when it was measured.
            self.restore()
            self.score = accepted_per_round(trainer.acceptance())

    def consider(self) -> list[float]:
        """Returns the acceptance of the trainer's weights, and keeps them unless earlier ones did better."""
        acceptance = self.trainer.acceptance()
        if accepted_per_round(acceptance) >= self.score:
            self.score = accepted_per_round(acceptance)
            _write(self.workspace, BEST, self.trainer.weights() | {"steps": mx.array(self.trainer.steps)})
        return acceptance

    def restore(self) -> int:
        """Gives the trainer these weights, and returns the number of steps that they took."""
        weights = read_tensors(self.workspace.folder / BEST)
        mx.eval(weights)
        steps = weights.pop("steps")
        self.trainer.load(weights)
        return int(steps)


def fit(trainer: Trainer, workspace: Workspace, seconds: float, report: Callable[[str], None]) -> int:
    """Leaves the trainer with the best weights, which may be its first. Returns the steps that those took."""

    def save(state: Tensors) -> None:
        _write(workspace, STATE, state)
        workspace.spend("learning")

    best = Best(trainer, workspace)
    if (workspace.folder / STATE).exists():
        trainer.restore(read_tensors(workspace.folder / STATE))
    else:
        if trainer.student.is_new:
            trainer.initialize()
        report(f"Learning starts with {describe(best.consider())}")
    workspace.spend("preparing")
    reported = int(workspace.seconds("learning") / seconds * REPORTS)
    for batch in trainer.data.batches(trainer.steps):
        progress = (workspace.seconds("learning") + workspace.unrecorded()) / seconds
        if progress >= 1 and trainer.steps:
            break
        # In the middle of a step the network holds MLX's tracers, so an interruption saves the state before it.
        before = trainer.state()
        try:
            trainer.step(batch, min(progress, 1))
        except (KeyboardInterrupt, SystemExit):
            save(before)
            raise
        report_is_due = progress * REPORTS >= reported + 1
        if workspace.unrecorded() > SAVE_SECONDS or report_is_due:
            save(trainer.state())
            line = f"Learning: {progress * seconds / 60:.1f} of {seconds / 60:.1f} minutes, {trainer.steps} steps"
            if report_is_due:
                reported = int(progress * REPORTS)
                line += f", {describe(best.consider())}"
            report(line)
    save(trainer.state())
    best.consider()
    return best.restore()
