"""The heads that can be trained, one file for each kind."""

from .base import Student
from .block import BlockStudent
from .eagle3 import Eagle3Student
from .medusa import MedusaStudent
from .mtp import MTPStudent

STUDENTS: dict[str, type[Student]] = {
    "mtp": MTPStudent,
    "eagle3": Eagle3Student,
    "medusa": MedusaStudent,
    "dflash": BlockStudent,
}
