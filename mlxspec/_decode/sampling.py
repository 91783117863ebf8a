"""From logits to the distribution that a token is drawn from, and the draw itself.

The target and the drafter go through the same float32 transform, so a draft token is verified against exactly the
distribution that it was drawn from.
"""

import math
import secrets
from collections.abc import Collection
from enum import IntEnum

import mlx.core as mx
import numpy as np

from .._backends.base import Backend
from .._model.tree import Tree
from .._options import Options
from .candidates import Candidates
from .penalties import Paths, Penalties
from .truncation import Truncation

COLDEST = 1e-6  # Below this temperature sampling is greedy, since dividing by it could overflow.


class Stream(IntEnum):
    """Independent streams of random numbers from one seed. Their values decide the text that a seed gives."""

    NOISE = 0  # It is indexed by position.
    FRESH = 1  # It is indexed by the number of draws so far.
    XTC = 2  # It is indexed by position.


class Sampler:
    """One reply's sampling. `history` is the sequence's own list of tokens, which grows as the sequence does."""

    def __init__(
        self,
        options: Options,
        vocab_size: int,
        history: list[int],
        backend: Backend | None = None,
        prompt_length: int | None = None,
        xtc_spared: Collection[int] = (),
    ) -> None:
        """Give `prompt_length` if `history` already holds some of the reply. XTC never removes `xtc_spared`."""
        self.options = options
        self.vocab_size = vocab_size
        self.history = history
        self.backend = backend or Backend()
        self.prompt_length = len(history) if prompt_length is None else prompt_length
        self.greedy = options.temp < COLDEST
        # With a seed, each position has its own noise, which the drafter and the target share. A position's token
        # is then a function of the target's logits alone, whatever was drafted. Trees always work this way.
        self.coupled = options.seed is not None or bool(options.tree_nodes)

        self._penalties = Penalties(options, vocab_size, history, self.prompt_length)
        self._truncation = Truncation(options, vocab_size, xtc_spared, self.backend)
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._noise: dict[int, mx.array] = {}
        self._draws = 0

    def scores(
        self, logits: mx.array | Candidates, block: mx.array, start: int, tree: Tree | None = None
    ) -> Candidates:
        """Return log-probabilities, up to a constant for each row. With top-k, they are short lists.

        `block` holds the tokens from position `start` on, and the rows of `logits` follow its last tokens.
        """
        candidates = self._fitted(logits)
        rows = range(block.size - candidates.logits.shape[0], block.size)
        return self._scores(candidates, block, [tree.path(row) if tree else range(row + 1) for row in rows], start)

    def scores_after(self, logits: mx.array, paths: list[list[int]], start: int) -> Candidates:
        """Do the same where each row follows its own tokens from position `start` on. All paths have one length."""
        block = mx.array(paths).flatten()
        places = np.arange(block.size).reshape(len(paths), -1).tolist()
        return self._scores(self._fitted(logits), block, places, start)

    def _fitted(self, logits: mx.array | Candidates) -> Candidates:
        """Bring logits to float32, and to the target's vocabulary, which a drafter may pad differently."""
        given = logits if isinstance(logits, Candidates) else Candidates(logits)
        x = given.logits.astype(mx.float32)
        if given.ids is not None:
            known = given.ids < self.vocab_size
            return Candidates(mx.where(known, x, -math.inf), mx.where(known, given.ids, 0).astype(mx.int32))
        if x.shape[1] > self.vocab_size:
            x = x[:, : self.vocab_size]
        elif x.shape[1] < self.vocab_size:
            x = mx.pad(x, [(0, 0), (0, self.vocab_size - x.shape[1])], constant_values=-math.inf)
        return Candidates(x)

    def _scores(self, candidates: Candidates, block: mx.array, paths: Paths, start: int) -> Candidates:
        candidates = self._penalties.apply(candidates, block, paths, start)
        if self.greedy:
            return candidates
        return self._truncation.apply(candidates, [self._xtc_applies(start + len(path)) for path in paths])

    def _xtc_applies(self, position: int) -> bool:
        """Each position's coin is tossed once, so the drafter and the target agree on the distribution."""
        chance = self.options.xtc_probability
        return chance > 0 and int(self._random_words(Stream.XTC, position)[0]) < chance * 2**32

    def draw(self, scores: Candidates, positions: list[int]) -> mx.array:
        """Return a token for each row."""
        columns = self.backend.argmax(self.perturbed(scores, positions).logits)
        return columns if scores.ids is None else scores.tokens_at(columns[:, None]).flatten()

    def perturbed(self, scores: Candidates, positions: list[int]) -> Candidates:
        """Add Gumbel noise, so that each row's greatest score is a draw for its position."""
        if self.greedy:
            return scores
        if self.coupled:
            noise = self.noise(scores.ids, positions)
        else:
            noise = self.backend.gumbel(scores.logits.shape, key=self.fresh_key())
        return Candidates(scores.logits + noise, scores.ids)

    def confidences(self, scores: Candidates, positions: list[int]) -> mx.array:
        """Return the probability of each row's likeliest token. It may be NaN for a row that has none.

        Keeping or dropping a draft token for noise of the drafter's own would bias rejection sampling. So only
        noise that the target shares counts here.
        """
        shown = self.perturbed(scores, positions) if self.coupled else scores
        return self.backend.softmax(shown.logits).max(axis=-1)

    def noise(self, ids: mx.array | None, positions: list[int]) -> mx.array:
        """Return the shared noise of each row's position, for the tokens `ids` or else for the whole vocabulary."""
        if ids is None:
            return mx.stack([self._noise_at(position) for position in positions])
        ids = mx.broadcast_to(mx.minimum(ids, self.vocab_size - 1), (len(positions), ids.shape[1]))
        # The noise is indexed by token id, so that a seed's text does not depend on how long the lists are.
        keys = [self._noise_key(position) for position in positions]
        return mx.stack([self.backend.gumbel_at(self.vocab_size, key, ids[row]) for row, key in enumerate(keys)])

    def _noise_at(self, position: int) -> mx.array:
        if position not in self._noise:
            self._noise = {later: noise for later, noise in self._noise.items() if later >= len(self.history)}
            self._noise[position] = self.backend.gumbel((self.vocab_size,), key=self._noise_key(position))
        return self._noise[position]

    def _noise_key(self, position: int) -> mx.array:
        return mx.array(self._random_words(Stream.NOISE, position))

    def fresh_key(self) -> mx.array:
        self._draws += 1
        return mx.array(self._random_words(Stream.FRESH, self._draws))

    def _random_words(self, stream: Stream, index: int) -> np.ndarray:
        return np.random.SeedSequence(self._seed, spawn_key=(int(stream), index)).generate_state(2)
