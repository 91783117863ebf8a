"""What a forward pass is asked to do, where mlx-lm's call signatures cannot carry it.

Models are shared between requests and threads, so this lives in a context variable. A pass's outputs are in
`taps.py`, and the scratch state of a shared pass is in `batch.py`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from .images import PassImages
    from .tree import Tree

T = TypeVar("T")


@dataclass(frozen=True)
class ForwardContext:
    tree: "Tree | None" = None  # It is None when the rows are a chain.
    verifying: bool = False  # The rows stand for single decode steps, not for a prompt.
    rows: int = 0  # The parts of a shared pass state this.
    parts: tuple["ForwardContext", ...] = ()  # A shared pass has one part for each sequence.
    images: "PassImages | None" = None  # It is None when the sequence has none.


current: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)


@contextmanager
def assigned(variable: ContextVar[T], value: T) -> Iterator[T]:
    """Give a context variable a value for the length of a `with` block."""
    previous = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(previous)


def forward_context(
    tree: "Tree | None" = None, verifying: bool = False, images: "PassImages | None" = None
) -> AbstractContextManager[object]:
    return assigned(current, ForwardContext(tree, verifying, images=images))


def current_tree() -> "Tree | None":
    context = current.get()
    return context.tree if context else None


def current_images() -> "PassImages | None":
    context = current.get()
    return context.images if context else None


def current_parts() -> tuple[ForwardContext, ...]:
    context = current.get()
    return context.parts if context else ()


def is_verifying() -> bool:
    context = current.get()
    return context is not None and context.verifying
