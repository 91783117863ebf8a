"""Each kind of drafter as training runs it, by the name of its method."""

from ...._drafters.loading import OpenedDrafter
from ...._model.model import Model
from ...._views import view
from .assistant import AssistantStudent
from .base import NewHead, Student
from .block import BlockStudent
from .draft_model import DraftModelStudent
from .eagle import EagleStudent, PEagleStudent
from .eagle3 import Eagle3Student
from .medusa import MedusaStudent
from .mtp import MTPStudent

NEW_HEADS: dict[str, type[NewHead]] = {
    "mtp": MTPStudent,
    "eagle3": Eagle3Student,
    "medusa": MedusaStudent,
    "dflash": BlockStudent,
}
HEADS: dict[str, type[Student]] = {
    **NEW_HEADS,
    "eagle": EagleStudent,
    "peagle": PEagleStudent,
    "dflash2": BlockStudent,
    "dspark": BlockStudent,
    "assistant": AssistantStudent,
}


def student_of(drafter: OpenedDrafter, target: Model) -> Student:
    """It runs a view of the drafter's network, at the bits that the engine would."""
    network = view(drafter.read())
    if drafter.method in HEADS:
        return HEADS[drafter.method](network, target)
    return DraftModelStudent(network, target, drafter.tokenizers)
