"""What a server and a chat ask of `--learn`. The command line gives a core its learner, which lives in `_tools`."""

from dataclasses import dataclass
from typing import Protocol

from .._decode.request import Request


@dataclass(frozen=True)
class LearningReport:
    status: str  # This is one sentence, with no text of any request.
    conversations: int = 0
    tokens: int = 0  # The replies that are kept have this many.
    updates: int = 0  # A tuned drafter has been swapped in this many times.
    # These are tokens a round on the last lesson's held-out conversations, with the original drafter and the present.
    before: float | None = None
    after: float | None = None


class IdleLearner(Protocol):
    """Any thread may read `report`. The rest belongs to the thread that steps the core's scheduler.

    It claims no memory. `spare` is the bytes that nothing else uses or wants, and it lets go of whatever exceeds that.
    """

    @property
    def report(self) -> LearningReport: ...

    @property
    def nbytes(self) -> int:
        """The most memory that its unfinished work may hold."""

    def record(self, request: Request) -> None:
        """Hear of a request whose reply is complete, while it still has its sequence."""

    def give_way(self, spare: float) -> None:
        """Hear that the machine is wanted for something else."""

    def step(self, spare: float) -> bool:
        """Do a short piece of work, while no request is about. Returns whether there was any."""
