"""Work that can stop between short pieces, so that a request need not wait for its end."""

from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

import mlx.core as mx

from ..._drafters.heads.head import Tensors

T = TypeVar("T")
# Each `next` does one piece of the work, and the generator returns the result. Closing it abandons the work.
Pieces = Generator[None, None, T]


def complete(work: Pieces[T]) -> T:
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value


class Tape:
    """It notes each layer's output while a lazy graph is built, so that it can be evaluated a layer at a time."""

    def __init__(self) -> None:
        self._outputs: list[mx.array] = []
        self._gradients: list[tuple[str, mx.array, mx.array]] = []  # Each is a layer, its output and that's gradient.

    def note_output(self, output: mx.array) -> None:
        self._outputs.append(output)

    def marked(self, path: str, output: mx.array) -> mx.array:
        def note(output: mx.array, gradient: mx.array, _: mx.array) -> mx.array:
            self._gradients.append((path, output, gradient))
            return gradient

        self.note_output(output)
        identity: Any = mx.custom_function(lambda x: x)
        identity.vjp(note)
        return identity(output)

    def evaluate_outputs(self, results: list[mx.array]) -> Iterator[None]:
        pending, self._outputs = [*self._outputs, *results][::-1], []
        while pending:
            mx.eval(pending.pop())
            yield

    def evaluate_gradients(self, gradients: dict[str, Tensors]) -> Iterator[None]:
        """`gradients` are those of each layer's parameters. Outputs that no gradient reaches are never computed."""
        pending = [(path, gradient) for path, _, gradient in reversed(self._gradients)]
        self._outputs = [output for _, output, _ in reversed(self._gradients)]
        self._gradients = []
        yield from self.evaluate_outputs([])
        uses = Counter(path for path, _ in pending)
        # These layers are the output matrices, which are not called as the others are.
        mx.eval([own for path, own in gradients.items() if path not in uses and len(own) > 1])
        while pending:
            path, gradient = pending.pop()
            uses[path] -= 1
            mx.eval(gradient, {} if uses[path] else gradients[path])
            yield
        mx.eval(gradients)
