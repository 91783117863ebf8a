"""The base of the drafters that have weights, and read them once for all the sequences of a batch."""

from abc import abstractmethod
from typing import Self

from .._decode.draft import Budget, Draft, Drafter
from .._decode.sampling import Sampler


class BatchedDrafter(Drafter):
    def propose(self, budget: Budget, sampler: Sampler) -> Draft:
        return self.propose_batch([self], [budget], [sampler])[0]

    @classmethod
    @abstractmethod
    def propose_batch(cls, drafters: list[Self], budgets: list[Budget], samplers: list[Sampler]) -> list[Draft]: ...
