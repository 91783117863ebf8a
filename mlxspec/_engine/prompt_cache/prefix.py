"""The cache that all of a server's conversations share. It decides what goes into the prefix tree, and when."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx

from ..._decode.request import Request
from ..._decode.sequence import Sequence
from ..._model.kv import spare_rows
from ..._model.state import Snapshot
from .base import PromptCache
from .disk import DiskTier
from .store import BlockStore
from .tree import ROWS, SEGMENT, SPARE_ROWS, Arrays, CachedBlock, Path, match, salted

# Inside a long text, state is checkpointed this often near its end, where prompts part most, and less often before.
NEAR_INTERVAL = 2048
FAR_INTERVAL = 8192
SAVE_AFTER_SECONDS = 2  # A pause this long is used for writing. States that a quick next turn supersedes never are.
CLOSING_SECONDS = 10  # At a shutdown, a draft model gets this long to catch up.


@dataclass
class _Visit:
    """What the cache knows about a running request."""

    salt: str
    checkpoints: set[int]
    reply_start: int  # The next prompt may rewrite what comes from here on.
    states: dict[int, Arrays] = field(default_factory=dict)  # These are not in the tree yet.


class PrefixCache(PromptCache):
    def __init__(
        self,
        new_sequence: Callable[[], Sequence],
        conversations: float = math.inf,
        budget: float = math.inf,
        disk: DiskTier | None = None,
        room_for: Callable[[PromptCache], float] = lambda cache: math.inf,
    ) -> None:
        """It keeps at most so many `conversations` in `budget` bytes, and in the room that requests leave it."""
        self.new_sequence = new_sequence
        self.max_conversations = conversations
        self.budget = budget
        self._room_for = room_for
        self.store = BlockStore(disk)
        self.enabled = bool(disk or (conversations and budget))
        model = new_sequence()
        self._needs_state = model.needs_checkpoints
        self._quantized_from = model.quantization.start if model.quantization else math.inf
        self._backend = model.target.backend
        self._spare_prefixes = model.spare_row_prefixes
        self._visits: dict[Request, _Visit] = {}
        self._ended: list[tuple[Sequence, _Visit]] = []  # They are stored after their replies have been sent.
        self._used_at = time.monotonic()

    @property
    def nbytes(self) -> int:
        visits = [*self._visits.values(), *(visit for _, visit in self._ended)]
        states = sum(_nbytes(state) for visit in visits for state in visit.states.values())
        return self.store.nbytes + states + sum(sequence.nbytes for sequence, _ in self._ended)

    @property
    def conversations(self) -> int:
        return self.store.conversations + len(self._ended)

    @property
    def _room(self) -> float:
        return max(0, self._room_for(self))

    @property
    def writing(self) -> bool:
        return bool(self.store.disk and self.store.disk.busy)

    def reusable(self, prompt: list[int], salt: str = "") -> int:
        return self._best(salted(prompt, salt)).length

    def _best(self, prompt: list[int]) -> Path:
        paths = [self._restorable(match(root, prompt), quantized) for quantized, root in self.store.roots.items()]
        return max(paths, key=lambda path: path.length)

    def _restorable(self, path: Path, quantized: bool) -> Path:
        length = path.length
        if self._needs_state:
            length = max((int(state.kind) for state in path.states()), default=0)
        return path.cut(0 if quantized and length < self._quantized_from else length)

    def take(self, request: Request, most: int | None = None) -> Sequence:
        self._store_ended()
        prompt = request.context
        sequence = self.new_sequence()
        salt = request.options.cache_salt
        stored = salted(prompt, salt)
        wanted = stored if most is None else stored[: most + 1]
        capacity = len(prompt) + spare_rows(len(prompt))
        while (snapshot := self._snapshot(self._best(wanted), capacity)) is None:
            pass  # A file could not be read and has been forgotten, so a shorter path is tried.
        if snapshot.length:
            sequence.restore(prompt, snapshot)
        else:
            sequence.resume(prompt)
        expected = request.prompt.checkpoints
        checkpoints = {snapshot.length, *expected, *_intervals(len(prompt)), *self._divergence(stored)}
        self._visits[request] = _Visit(salt, checkpoints, max(expected, default=len(prompt) - 1))
        return sequence

    def _divergence(self, prompt: list[int]) -> list[int]:
        """Where this prompt leaves an earlier one, the next may leave too. A rewritten reply does not count."""
        paths = [match(root, prompt) for root in self.store.roots.values()]
        return [path.length for path in paths if path.segments and not path.segments[-1].provisional]

    def _snapshot(self, path: Path, capacity: int) -> Snapshot | None:
        """Its rows have room for `capacity` positions, or the first pass would copy them all again to make room."""
        states = [state for state in path.states() if state.kind == path.length]
        for block in states:
            block.superseded = False
        self.store.touch(path)
        blocks = [block for block in path.blocks() if isinstance(block.kind, str)] + states
        # The arrays are held here first, so that even a path that must give way is still used.
        found = {block: block.arrays for block in blocks}
        self.shrink(self._room)
        rows, length = self._joined(path, ROWS, found, capacity)
        if length < path.length:
            return None
        state = found[states[0]] if states else {}
        if state is None and (state := self.store.read(states[0])) is None:
            return None
        spare, length = self._joined(path, SPARE_ROWS, found, path.length)
        return Snapshot(path.length, rows | {name: array[..., :length, :] for name, array in spare.items()}, state)

    def _joined(
        self, path: Path, kind: str, found: dict[CachedBlock, Arrays | None], capacity: int
    ) -> tuple[Arrays, int]:
        """Copy a path's rows into new buffers, up to a block that is missing. Returns those and their filled rows."""
        joined: Arrays = {}
        length = 0
        by_segment = {block.segment: block for block in found if block.kind == kind}
        for segment, end in path.spans():
            if (block := by_segment.get(segment)) is None:
                break
            held = found.pop(block)
            if (arrays := self.store.read(block) if held is None else held) is None:
                break
            for name, array in arrays.items():
                if name not in joined:
                    joined[name] = self._backend.empty_rows(array, capacity)
                joined[name][..., length:end, :] = array[..., : end - length, :]
            length = end
            if held is None:  # The next block from the disk can then take this one's memory.
                mx.eval(joined)
        return joined, length

    def checkpoints(self, request: Request) -> set[int]:
        return self._visits[request].checkpoints if self.enabled and self._needs_state else set()

    def after_chunk(self, request: Request) -> None:
        """Store what has been prefilled, if there is room for a copy, so that requests that run beside it share it."""
        if not self.enabled:
            return
        sequence = request.sequence
        visit = self._visits[request]
        length = sequence.cache.length
        if self._needs_state:
            if length not in visit.checkpoints:
                return
            visit.states[length] = _compact(sequence.snapshot(length).state)
        elif len(sequence.tokens) < len(request.context):
            length -= length % SEGMENT
        snapshot = sequence.snapshot(length)
        if length and self.max_conversations and snapshot.nbytes <= min(self.budget, self._room):
            self._insert(sequence.tokens, sequence.cache.quantized, snapshot, visit)
        self.shrink(self._room)

    def put(self, request: Request, sequence: Sequence | None) -> None:
        visit = self._visits.pop(request, None)
        self._used_at = time.monotonic()
        if sequence and visit and self.enabled:
            self._ended.append((sequence, visit))

    @property
    def busy(self) -> bool:
        return bool(self._ended)

    def step(self, idle: bool) -> None:
        # A draft model does no work while it does not draft. An idle moment is the time for it to catch up.
        if idle and any(sequence.drafters.catch_up() for sequence, _ in self._ended):
            return
        self._store_ended()
        if idle and time.monotonic() > self._used_at + SAVE_AFTER_SECONDS:
            self.store.save()

    def _store_ended(self) -> None:
        while self._ended:
            self._insert(*_last_snapshot(*self._ended.pop(0)))

    def _insert(self, tokens: list[int], quantized: bool, snapshot: Snapshot, visit: _Visit) -> None:
        """Copy what the tree lacks of a snapshot. Its rows are used up."""
        tokens = salted(tokens, visit.salt)
        path = match(self.store.roots[quantized], tokens[: snapshot.length + 1])
        self._drop_rewritten_reply(path, snapshot.length)
        self.store.touch(path)
        shared = path.length
        path.extend(tokens, snapshot.length, [visit.reply_start])
        for segment, end in path.spans():
            if end == segment.end and (segment.provisional or segment.start >= shared):
                segment.provisional = segment.start >= visit.reply_start
        try:
            self._copy_rows(snapshot.rows, path)
        except BaseException:
            if new := [segment for segment in path.segments if segment.start >= shared]:
                self.store.prune(new[0])
            raise
        for segment, end in path.spans():
            for length in [length for length in visit.states if segment.start < length <= end]:
                state = visit.states.pop(length)
                if not _is_resident(segment.blocks.get(length)):
                    self.store.add(segment, length, state)
        for block in path.states():
            expected = block.kind in visit.checkpoints or block.kind == path.length
            block.superseded = not expected and not block.segment.forks_at(int(block.kind))
        self.store.touch(path)
        self.store.shrink(min(self.budget, self._room), self.max_conversations)

    def _drop_rewritten_reply(self, path: Path, length: int) -> None:
        """A sequence that leaves a stored reply, and not the prompt before it, has taken that reply's place."""
        if not path.segments or path.length == length:
            return
        last = path.segments[-1]
        for child in last.all_children():
            is_left = child.start == path.length or (last.provisional and child.start > path.length)
            if is_left and all(segment.provisional for segment in child.subtree()):
                self.store.prune(child)
        if last.provisional:
            for block in list(last.blocks.values()):
                if isinstance(block.kind, int) and block.kind > path.length:
                    self.store.forget(block)

    def _copy_rows(self, rows: Arrays, path: Path) -> None:
        """Arrays are copied one at a time, so that a sequence that has ended is freed as fast as its copy grows."""
        kinds = {name: SPARE_ROWS if name.startswith(self._spare_prefixes) else ROWS for name in rows}
        spare_length = min((rows[name].shape[-2] for name in rows if kinds[name] == SPARE_ROWS), default=0)
        copies: dict[tuple[int, str], Arrays] = {
            (number, kind): {}
            for number, (segment, end) in enumerate(path.spans())
            for kind, length in ((ROWS, end), (SPARE_ROWS, min(end, spare_length)))
            if segment.end <= length and not _is_resident(segment.blocks.get(kind))
        }
        for name, kind in kinds.items():
            array = rows.pop(name)
            wanted = [(path.segments[number], copy) for (number, own), copy in copies.items() if own == kind]
            for segment, copy in wanted:
                copy[name] = mx.contiguous(array[..., segment.start : segment.end, :])
            mx.eval([copy[name] for _, copy in wanted])
        for (number, kind), copy in copies.items():
            self.store.add(path.segments[number], kind, copy)

    def shrink(self, nbytes: float) -> None:
        if self.nbytes > nbytes:
            self._store_ended()
            self.store.shrink(nbytes - (self.nbytes - self.store.nbytes))

    def clear(self) -> None:
        self._ended = []
        self.shrink(0)

    def close(self) -> None:
        if self.store.disk:
            deadline = time.monotonic() + CLOSING_SECONDS
            while self.busy and time.monotonic() < deadline:
                self.step(idle=True)
            self._store_ended()
            self.store.close()


def _last_snapshot(sequence: Sequence, visit: _Visit) -> tuple[list[int], bool, Snapshot, _Visit]:
    """After this, only the snapshot refers to the sequence's arrays."""
    length = min(sequence.cache.length, len(sequence.tokens) - 1)
    snapshot = sequence.snapshot(length) if length and sequence.can_rewind(length) else Snapshot(0)
    if snapshot.state:
        visit.states[length] = _compact(snapshot.state)
    return sequence.tokens, sequence.cache.quantized, snapshot, visit


def _intervals(length: int) -> list[int]:
    near = range(NEAR_INTERVAL, length, NEAR_INTERVAL)[-3:]
    return [*range(FAR_INTERVAL, length, FAR_INTERVAL), *near]


def _compact(arrays: Arrays) -> Arrays:
    """A slice would keep the whole of its buffer alive."""
    compact = {name: mx.contiguous(array) for name, array in arrays.items()}
    mx.eval(compact)
    return compact


def _nbytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def _is_resident(block: CachedBlock | None) -> bool:
    return block is not None and block.arrays is not None
