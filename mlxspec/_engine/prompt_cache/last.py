"""The cache of a single conversation. It rewinds the last sequence in place, and so never copies a KV cache."""

from collections.abc import Callable

from ..._decode.request import Request
from ..._decode.sequence import Sequence
from .base import PromptCache


class LastSequence(PromptCache):
    def __init__(self, new_sequence: Callable[[], Sequence]) -> None:
        self.new_sequence = new_sequence
        self.sequence: Sequence | None = None

    def reusable(self, prompt: list[int], salt: str = "") -> int:
        return self.sequence.reusable(prompt) if self.sequence else 0

    def take(self, request: Request, most: int | None = None) -> Sequence:
        new = self.new_sequence()
        sequence = self.sequence or new
        self.sequence = None
        prompt = request.context if most is None else request.context[: most + 1]
        sequence.resume(prompt)
        if sequence.methods == new.methods:
            return sequence
        # The drafter has been swapped since the last reply.
        if length := sequence.cache.length:
            new.restore(prompt, sequence.snapshot(length))
            new.checkpoint()
        else:
            new.resume(prompt)
        return new

    def checkpoints(self, request: Request) -> set[int]:
        return set(request.prompt.checkpoints) if request.sequence.needs_checkpoints else set()

    def after_chunk(self, request: Request) -> None:
        if request.sequence.cache.length in self.checkpoints(request):
            request.sequence.checkpoint()

    def put(self, request: Request, sequence: Sequence | None) -> None:
        self.sequence = sequence

    def shrink(self, nbytes: float) -> None:
        if self.nbytes > nbytes:
            self.sequence = None

    @property
    def nbytes(self) -> int:
        return self.sequence.nbytes if self.sequence else 0

    @property
    def conversations(self) -> int:
        return 1 if self.sequence else 0
