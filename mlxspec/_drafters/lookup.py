"""Lookup: where the text's ending has occurred before, draft what followed it then.

It searches a request's prediction, the sequence itself and earlier replies. Each occurrence votes for what came next
in it, and a longer match has more say.
"""

import heapq
import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .._decode.draft import Budget, Continuation, Draft, Drafter, DrafterSpec, Source
from .._decode.sampling import Sampler
from .._decode.unroll import Node, as_draft
from .._decode.vocabulary import common_prefix_length
from .._model.cache import Cache
from .._model.images import FIRST_IMAGE_ID
from .text_index import BREAK, LONGEST, TextIndex, pack

CAPACITY = 2**18  # When earlier replies have more tokens than this, the older half is forgotten.
MAX_SALTS = 64  # Past this many, or past the capacity in all, the salt that was used longest ago is forgotten.
PASSAGE = 3  # After a match of this length, the reply is taken to be copying a passage.
LONGEST_EDIT = 8  # A passage is given up after this many other tokens, unless it is the prediction's.
LONGEST_DELETION = 24  # A passage is expected to resume within this many tokens of where the reply left it.
RESUMING_BONUS = 3  # A match that resumes a passage counts as this much longer.
CONTESTED = 0.8  # A token with less than this share of the votes is contested.
WEAK_DEPTH = 3  # A match of one token is followed for only this many.
LEAST_CHANCE = 0.1  # A tree has no path with a smaller share of the votes.


class Match(NamedTuple):
    votes: int
    tokens: list[int]  # These followed it.
    source: Source
    length: int
    resumes: bool


class Replies:
    """An engine's earlier replies by their salts, each with the end of its prompt. Threads may share them."""

    def __init__(self) -> None:
        self.by_salt: dict[str, TextIndex] = {}  # The salt of the latest reply comes last.
        self._lock = threading.Lock()

    def index(self, salt: str) -> TextIndex:
        """The index also gains the replies that end while it is being read."""
        with self._lock:
            return self._latest(salt)

    def add(self, tokens: list[int], salt: str) -> None:
        with self._lock:
            index = self._latest(salt)
            if len(index) + len(tokens) < CAPACITY:
                index.extend([BREAK, *tokens])
            else:
                self.by_salt[salt] = TextIndex([*index.tokens, BREAK, *tokens][-CAPACITY // 2 :])
            while sum(map(len, self.by_salt.values())) > CAPACITY:
                self._forget_oldest()

    def _latest(self, salt: str) -> TextIndex:
        self.by_salt[salt] = self.by_salt.pop(salt) if salt in self.by_salt else TextIndex()
        if len(self.by_salt) > MAX_SALTS:
            self._forget_oldest()
        return self.by_salt[salt]

    def _forget_oldest(self) -> None:
        del self.by_salt[next(iter(self.by_salt))]


class Reader:
    """One reply's search of one text. It keeps its place in a passage that is being copied, to resume after an edit."""

    def __init__(self, index: TextIndex, source: Source, position: int = 0, written: int = 0) -> None:
        self.index = index
        self.source = source
        # The passage's token at `position` was expected after the sequence's first `written`. Zero means no passage.
        self.position = position
        self.written = written

    def _follow(self, tokens: list[int]) -> None:
        """Move on through the passage, as far as the sequence has copied it."""
        text = self.index.tokens
        while self.written < len(tokens) and self.position < len(text) and text[self.position] == tokens[self.written]:
            self.position += 1
            self.written += 1
        if len(tokens) - self.written > LONGEST_EDIT and self.source is not Source.PREDICTION:
            self.position = 0

    def _resumptions(self, tokens: list[int], after: Sequence[int]) -> tuple[list[int], int]:
        """Return the positions at which the passage may go on, and the number of tokens since the reply left it."""
        if self.position:
            self._follow(tokens)
        if not self.position:
            return [], 0
        text = self.index.tokens
        position = self.position
        strayed = len(tokens) - self.written + len(after)
        if after and self.written == len(tokens):
            copied = common_prefix_length(text[position : position + len(after)].tolist(), list(after))
            position += copied
            strayed -= copied
        positions = []
        if strayed <= 1:  # One token may have been put in place of another.
            positions.append(position + strayed)
        last = (after or tokens)[-1]
        ahead = text[position : position + LONGEST_DELETION]
        if strayed and last in ahead:
            positions.append(position + ahead.index(last) + 1)
        return [position for position in positions if position < len(text)], strayed

    def matches(self, tokens: list[int], after: Sequence[int], ending: int, depth: int, shortest: int) -> list[Match]:
        """`ending` is the packed end of `tokens` and `after`. Matches below `shortest` need not be looked for."""
        index = self.index
        resumptions, strayed = self._resumptions(tokens, after)
        lengths = {position: index.match_length(position, ending) for position in resumptions}
        if LONGEST not in lengths.values():
            lengths |= index.matches(ending, shortest)
        if not lengths:
            return []
        longest = max(lengths, key=lengths.__getitem__)
        if lengths[longest] >= PASSAGE and not after:
            self.position = longest
            self.written = len(tokens)
        if lengths[longest] == 1 and not resumptions:
            depth = min(depth, WEAK_DEPTH)
        matches = []
        for position, length in lengths.items():
            following = index.tokens[position : position + depth].tolist()
            if max(following, default=0) >= FIRST_IMAGE_ID:  # An image ends a draft, as a break between texts does.
                following = list(itertools.takewhile(lambda token: token < FIRST_IMAGE_ID, following))
            elif self.source is Source.SEQUENCE and len(following) < depth:  # A match near the end repeats.
                following = list(itertools.islice(itertools.cycle([*following, *after]), depth))
            if following:
                in_passage = position in resumptions
                votes = (length + RESUMING_BONUS if in_passage else length) ** 2
                matches.append(Match(votes, following, self.source, length, in_passage and strayed > 0))
        return matches


class Lookup(Drafter):
    def __init__(self, replies: Replies | None, tapers: bool, tokens: list[int], cache: Cache) -> None:
        """If it `tapers`, a draft of fixed depth is at most twice as long as its match."""
        super().__init__(tokens, cache)
        self.replies = replies
        self.tapers = tapers
        self.index: TextIndex | None = None  # It is made after the first token, so that a long prompt delays nothing.
        self.prediction: Sequence[int] = ()
        self.prompt_length = 0
        self.salt = ""
        self.readers: list[Reader] = []

    def begin(self, prediction: Sequence[int], prompt_length: int, salt: str = "") -> None:
        self.prediction = prediction
        self.salt = salt
        self.prompt_length = prompt_length
        self.readers = []

    def finish(self, reply_length: int) -> None:
        if self.replies and reply_length:
            self.replies.add(self.tokens[-reply_length - LONGEST :], self.salt)
        self.begin((), 0)

    def rewind(self, length: int) -> None:
        self.begin((), 0)
        if self.index and len(self.index) > length + 1:
            self.index = None

    @property
    def nbytes(self) -> int:
        return self.index.nbytes if self.index else 0

    def _start_readers(self, own: TextIndex) -> list[Reader]:
        readers = [Reader(own, Source.SEQUENCE)]
        if self.prediction:
            # The prompt's end stands before it, so a reply that starts as predicted has a long match at once.
            lead = self.tokens[: self.prompt_length][-LONGEST:]
            index = TextIndex([*lead, *self.prediction])
            readers.insert(0, Reader(index, Source.PREDICTION, LONGEST + len(lead), self.prompt_length))
        if self.replies:
            readers.append(Reader(self.replies.index(self.salt), Source.REPLIES))
        return readers

    def _matches(self, depth: int, after: Sequence[int]) -> list[Match]:
        tokens = self.tokens
        if self.index is None:
            self.index = TextIndex(tokens)
        self.index.extend(tokens[len(self.index) :])
        self.readers = self.readers or self._start_readers(self.index)
        ending = pack([*tokens[-LONGEST:], *after])
        matches: list[Match] = []
        longest = 0
        for reader in self.readers:
            for match in reader.matches(tokens, after, ending, depth, longest // 2):
                matches.append(match)
                longest = max(longest, match.length)
            if longest == LONGEST:
                break
        return matches

    def look_up(self, depth: int, after: Sequence[int] = ()) -> Continuation | None:
        matches = self._matches(depth, after)
        if not matches:
            return None
        forks = []
        while len(matches) > 1:
            # The first and the last in order share a prefix that all of them share.
            continuations = [match.tokens for match in matches]
            first = min(continuations)
            last = max(continuations)
            if first == last:
                break
            level = common_prefix_length(first, last)
            groups = _by_token(matches, level)
            votes = list(map(_votes, groups))
            matches = groups[votes.index(max(votes))]
            if max(votes) < CONTESTED * sum(votes):
                forks.append(level)
        best = max(matches, key=lambda match: match.votes)
        return Continuation(best.tokens, best.source, best.length, best.resumes, forks)

    def propose(self, budget: Budget, sampler: Sampler) -> Draft:
        """The controller weighs each token of `look_up` for itself. A fixed depth leaves out the weakest matches."""
        if budget.nodes:
            return self._tree(budget)
        found = self.look_up(budget.depth)
        if found is None or self._depth(found, budget) == 0:
            return Draft.after(self.tokens)
        return Draft.looked_up(self.tokens, found.first(self._depth(found, budget)))

    def _depth(self, match: Match | Continuation, budget: Budget) -> int:
        length = match.length + RESUMING_BONUS if match.resumes else match.length
        if length < 2:
            return 0
        return min(budget.depth, 2 * length) if self.tapers else budget.depth

    def _tree(self, budget: Budget) -> Draft:
        """Grow the paths that have the most votes, best first."""
        matches = [match for match in self._matches(budget.depth, ()) if self._depth(match, budget)]
        depth = max((self._depth(match, budget) for match in matches), default=0)
        root = Node(self.tokens[-1])
        order = itertools.count()
        frontier = [(-root.chance, next(order), root, 0, matches)]
        nodes: list[Node] = []
        sources = []
        while frontier and len(nodes) <= budget.nodes:
            _, _, node, level, matches = heapq.heappop(frontier)
            nodes.append(node)
            if node is not root:
                sources.append(max(matches, key=lambda match: match.votes).source)
            groups = _by_token(matches, level) if level < depth else []
            for group in groups:
                child = Node(group[0].tokens[level], node, node.chance * _votes(group) / sum(map(_votes, groups)))
                if child.chance >= LEAST_CHANCE:
                    heapq.heappush(frontier, (-child.chance, next(order), child, level + 1, group))
        return replace(as_draft(root, nodes[1:]), sources=sources)


def _by_token(matches: list[Match], level: int) -> list[list[Match]]:
    """Group the matches that go on to this level by their token there."""
    groups = defaultdict(list)
    for match in matches:
        if level < len(match.tokens):
            groups[match.tokens[level]].append(match)
    return list(groups.values())


def _votes(matches: list[Match]) -> int:
    return sum(match.votes for match in matches)


def ngram(replies: Replies | None = None) -> DrafterSpec:
    return DrafterSpec("ngram", depth=4, start=partial(Lookup, replies, False), supports_trees=False, is_lookup=True)


def suffix() -> DrafterSpec:
    return DrafterSpec("suffix", depth=15, start=partial(Lookup, Replies(), True), is_lookup=True)
