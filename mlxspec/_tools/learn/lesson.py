"""One lesson: the target reads the kept turns, and a tuner learns from them. It is all done in short pieces."""

import random
import time
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ..._drafters.heads.head import Tensors
from ..._errors import MlxspecError
from ..._model.model import Model
from ..train import memory
from ..train.answers import Example
from ..train.data import by_length
from ..train.pieces import Pieces
from ..train.score import HeldOutScore
from ..train.study import FULL_SIZE, ExampleSize
from ..train.tuner import Tuner
from .syllabus import LEAST_TOKENS, REPLY_TOKENS
from .turns import PROMPT_TOKENS, Turn

PIECE_SECONDS = 0.15  # The target reads about as many tokens in one piece as take this long,
STUDY_ROWS = (8, 16, 32, 64, 128)  # and one of these numbers of them.
BATCH_ROWS = 400  # A step takes examples with this many positions in all, or one longer example.
EPOCHS = 2
SCORED_PER_ROW = 8  # The output matrix alone takes this many times the rows of the target in the same time, or more.
# Examples have the first of these contexts whose steps take at most half of the spare memory, or else the last.
CONTEXTS = (FULL_SIZE.context, 512, 256, 128)
MOST_EXAMPLE_BYTES = 4 * 10**9
EXAMPLES_SHARE = 0.75  # Examples take at most this share of the memory that is left, so that the prompt cache can grow.


class NoRoomError(MlxspecError):
    def __init__(self, nbytes: float) -> None:
        super().__init__(f"Learning needs {nbytes / 1e9:.1f} GB of spare memory.")
        self.nbytes = nbytes


def _working_bytes(tuner: Tuner, context: int) -> int:
    """The most that a lesson takes besides its examples: for a step, and for the target's cache of one turn."""
    target = tuner.student.target
    step = memory.largest_step_bytes(tuner.student, target.vocab_size, BATCH_ROWS, ExampleSize(context))
    return step + target.cache_size().at(PROMPT_TOKENS + REPLY_TOKENS)


class Lesson:
    def __init__(self, tuner: Tuner, spare: float) -> None:
        """The tuner starts as the drafter that is running. The lesson takes no more than `spare` bytes."""
        self.status = "Starting a lesson."
        self.before = 0.0  # These two are tokens a round on the held-out turns, as in `LearningReport`.
        self.after = 0.0
        self._tuner = tuner
        self._context = next((each for each in CONTEXTS if 2 * _working_bytes(tuner, each) <= spare), CONTEXTS[-1])
        self._working_bytes = _working_bytes(tuner, self._context)
        self._example_bytes = 0
        self._room = min(EXAMPLES_SHARE * (spare - self._working_bytes), MOST_EXAMPLE_BYTES)
        self._rows = STUDY_ROWS[0]
        if self._room <= 0:
            raise NoRoomError(self._working_bytes)

    @property
    def nbytes(self) -> int:
        return self._working_bytes + self._example_bytes

    def run(
        self, held_out: list[Turn], training: list[Turn], original: Tensors, adopt: Callable[[Tensors], Pieces[None]]
    ) -> Pieces[None]:
        """After each epoch, `adopt` gets the difference if it clearly beats the last one that it got."""
        tuner = self._tuner
        self._rows = yield from _rows_in_a_piece(tuner.student.target)
        self.status = "Reading the kept conversations."
        tests = yield from self._study(held_out, min(FULL_SIZE.answer, SCORED_PER_ROW * self._rows))
        examples = yield from self._study(training, FULL_SIZE.answer)
        if self._is_full and sum(len(example.choices) for example in examples) < LEAST_TOKENS:
            raise NoRoomError(self._working_bytes + 2 * self._example_bytes / EXAMPLES_SHARE)

        running = yield from _evaluated(tuner.difference())
        tuner.go_on_from(original)
        self.before = (yield from self._score(tests)).tokens_per_round
        tuner.go_on_from(running)
        best = yield from self._score(tests)
        self.after = best.tokens_per_round

        groups = by_length(examples, BATCH_ROWS)
        for epoch in range(EPOCHS):
            self.status = f"Tuning the drafter, in pass {epoch + 1} of {EPOCHS}."
            for group in random.Random(epoch).sample(groups, len(groups)):
                yield from tuner.step(group, progress=tuner.steps / (EPOCHS * len(groups)))
                mx.clear_cache()
                yield
            learned = yield from _evaluated(tuner.difference())
            score = yield from self._score(tests)
            if score.clearly_beats(best):
                best = score
                self.after = best.tokens_per_round
                yield from adopt(learned)

    @property
    def _is_full(self) -> bool:
        return self._example_bytes >= self._room

    def _study(self, turns: list[Turn], answer_tokens: int) -> Pieces[list[Example]]:
        """It stops early when the examples have filled their room."""
        size = ExampleSize(self._context, answer_tokens)
        examples: list[Example] = []
        for turn in turns:
            if self._is_full:
                break
            reply = turn.reply[:REPLY_TOKENS]
            own = yield from self._tuner.study(turn.prompt + reply, len(turn.prompt), self._rows, size)
            # The examples of one turn are slices of one array.
            self._example_bytes += (min(len(turn.prompt), size.context) + len(reply)) * own[0].hidden[0].nbytes
            examples += own
            mx.clear_cache()
        return examples

    def _score(self, examples: list[Example]) -> Pieces[HeldOutScore]:
        """One example at a time, since a product with the whole output matrix is a single piece."""
        scores = []
        for example in examples:
            scores.append((yield from self._tuner.score([example])))
        right = np.concatenate([score.right for score in scores])
        return HeldOutScore(right, np.concatenate([score.counted for score in scores]))


def _evaluated(tensors: Tensors) -> Pieces[Tensors]:
    for x in tensors.values():
        mx.eval(x)
        yield
    return tensors


def _rows_in_a_piece(target: Model) -> Pieces[int]:
    """Times ever longer passes, until the next might take too long. A 27B and a 360M are far apart in this."""
    for rows in STUDY_ROWS:
        started = time.perf_counter()
        mx.eval(target.forward(mx.zeros(rows, mx.int32), target.make_cache()).logits)
        is_longest = 2 * (time.perf_counter() - started) > PIECE_SECONDS
        yield
        if is_longest:
            break
    return rows
