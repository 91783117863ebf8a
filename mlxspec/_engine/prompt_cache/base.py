"""What the scheduler asks of a prompt cache."""

from abc import ABC, abstractmethod

from ..._decode.request import Request
from ..._decode.sequence import Sequence


class PromptCache(ABC):
    @abstractmethod
    def reusable(self, prompt: list[int], salt: str = "") -> int:
        """How many of the prompt's tokens would need no prefill. Conversations with different salts share none."""

    @abstractmethod
    def take(self, request: Request, most: int | None = None) -> Sequence:
        """Return a sequence of the request's own, with all that the cache has of its tokens, or `most` positions."""

    @abstractmethod
    def checkpoints(self, request: Request) -> set[int]:
        """The lengths at which the cache wants a prefill chunk of this request to end."""

    @abstractmethod
    def after_chunk(self, request: Request) -> None:
        """Hear that a chunk of the request has been prefilled."""

    @abstractmethod
    def put(self, request: Request, sequence: Sequence | None) -> None:
        """Take back the sequence of a request that has stopped running. After a failure there is none."""

    @abstractmethod
    def shrink(self, nbytes: float) -> None:
        """Let go of the least recently used contents, until at most this much memory is held."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that the cache holds."""

    @property
    @abstractmethod
    def conversations(self) -> int:
        """How many conversations it has in memory."""

    def step(self, idle: bool) -> None:  # noqa: B027
        """Do some of the work that was put off. With `idle`, no request is waiting for the device."""

    @property
    def busy(self) -> bool:
        """Whether `step` has work to do."""
        return False

    @property
    def writing(self) -> bool:
        """Whether some of its memory will be freed when a write to the disk ends."""
        return False

    def clear(self) -> None:
        """Free all the memory that can be freed, without taking any more on the way."""
        self.shrink(0)

    def close(self) -> None:  # noqa: B027
        """Finish all work, and stop any thread."""
