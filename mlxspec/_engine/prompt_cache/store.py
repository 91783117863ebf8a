"""Where the prefix tree's blocks are: in memory, least recently used first, and perhaps on the disk."""

import mlx.core as mx

from .disk import DiskTier
from .tree import ROWS, Arrays, CachedBlock, Kind, Path, Segment

BYTES_A_TOKEN = 40  # What Python spends on a token in a list.


class BlockStore:
    def __init__(self, disk: DiskTier | None) -> None:
        self.disk = disk
        # Quantized rows cannot continue float rows, so each has its own tree. The key says whether it is quantized.
        self.roots = {False: Segment("float"), True: Segment("quantized")}
        self._resident: dict[CachedBlock, None] = {}
        self._resident_bytes = 0
        self._conversations: int | None = 0  # It is counted again after a change.
        self._leaving_bytes = 0  # These have been evicted, but the writer may still hold them.
        self._unsaved: list[Path] = []  # These have been used since the last save.
        self._saved = {block.name: block for block in disk.index(list(self.roots.values()))} if disk else {}

    @property
    def nbytes(self) -> int:
        if self._leaving_bytes and not (self.disk and self.disk.busy):
            self._leaving_bytes = 0
        return self._resident_bytes + self._leaving_bytes

    @property
    def conversations(self) -> int:
        """How many branches end in memory."""
        if self._conversations is None:
            segments = {block.segment for block in self._resident if block.kind == ROWS}
            continued = {segment.parent for segment in segments if _continues_parent(segment)}
            self._conversations = len(segments - continued)
        return self._conversations

    def add(self, segment: Segment, kind: Kind, arrays: Arrays) -> None:
        """The arrays must be evaluated and contiguous."""
        block = segment.blocks.setdefault(kind, CachedBlock(segment, kind))
        block.arrays = arrays
        block.nbytes = sum(array.nbytes for array in arrays.values())
        if kind == ROWS:
            block.nbytes += BYTES_A_TOKEN * len(segment.tokens)
        self._resident[block] = None
        self._conversations = None
        self._resident_bytes += block.nbytes

    def read(self, block: CachedBlock) -> Arrays | None:
        """Return a block's arrays from the disk. A block that cannot be read is forgotten."""
        arrays = self.disk.read(block) if self.disk else None
        if arrays is None:
            self.forget(block)
        return arrays

    def touch(self, path: Path) -> None:
        """Mark a path as used. Its end becomes older than its start, and so is evicted first."""
        for block in reversed(path.blocks()):
            if block in self._resident and not block.superseded:
                self._resident[block] = self._resident.pop(block)
        if self.disk and path.segments:
            ends = dict(path.spans())
            others = [other for other in self._unsaved if ends.get(other.segments[-1], 0) < other.length]
            self._unsaved = [*others, path.cut(path.length)]

    def shrink(self, nbytes: float, conversations: float = float("inf")) -> None:
        if self._resident_bytes <= nbytes and self.conversations <= conversations:
            return
        self.save()
        for block in [block for block in self._resident if block.superseded]:
            if self._resident_bytes > nbytes:
                self._evict(block)
        while self._resident and (self._resident_bytes > nbytes or self.conversations > conversations):
            self._evict(next(iter(self._resident)))
        mx.clear_cache()

    def _evict(self, block: CachedBlock) -> None:
        if block.saved:
            self._leaving_bytes += block.nbytes
            self._release(block)
        else:
            self.forget(block)

    def _release(self, block: CachedBlock) -> None:
        if block in self._resident:
            del self._resident[block]
            self._conversations = None
            self._resident_bytes -= block.nbytes
        block.arrays = None

    def forget(self, block: CachedBlock) -> None:
        """Take a block out of the tree, with all that is useless without it."""
        if block.segment.blocks.get(block.kind) is not block:
            return
        if block.kind == ROWS:
            self.prune(block.segment)
            return
        self._release(block)
        self._saved.pop(block.name, None)
        del block.segment.blocks[block.kind]

    def prune(self, top: Segment) -> None:
        for segment in top.subtree():
            for block in segment.blocks.values():
                self._release(block)
                self._saved.pop(block.name, None)
            segment.blocks = {}
        top.detach()

    def save(self) -> None:
        """Start to write what has been used since the last save. States that are superseded are left out.

        What the writer cannot take yet waits for a later save, and is lost if it leaves the memory first.
        """
        if self.disk is None:
            return
        self.disk.sweep_if_due()
        for name in self.disk.removed():
            if (block := self._saved.get(name)) and block.arrays is None:
                self.forget(block)
        while self._unsaved and not self.disk.full:
            blocks = [block for block in self._unsaved.pop(0).blocks() if not block.superseded]
            self.disk.save(blocks)
            for block in blocks:
                block.saved = True
                self._saved[block.name] = block
        self._unsaved = [path for path in self._unsaved if path.segments[-1].blocks.get(ROWS) in self._resident]

    def close(self) -> None:
        """Write all that is left, and stop the writer."""
        assert self.disk is not None
        while self._unsaved:
            self.disk.wait()
            self.save()
        self.disk.close()


def _continues_parent(segment: Segment) -> bool:
    """A parent that is left in its middle has its own ending, unless that is only what remains of a rewritten reply."""
    parent = segment.parent
    return parent is not None and (segment.start == parent.end or parent.provisional)
