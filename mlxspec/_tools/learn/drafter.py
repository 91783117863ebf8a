"""The drafter that learns: its original, what it has learned on top of that, and the file that keeps it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import mlx.core as mx

from ..._backends.base import read_weights
from ..._checkpoint.files import read_tensors
from ..._drafters import difference
from ..._drafters.heads.head import Tensors, parameters
from ..._drafters.loading import OpenedDrafter, open_drafter
from ..._engine.core import EngineCore
from ..._errors import MlxspecError, brief, log
from ..._files import replacing
from ..._model import fingerprint
from ..train.tuner import Tuner
from .store import LearningStore


class LearningDrafter:
    def __init__(self, core: EngineCore, method: str, target: str, store: LearningStore) -> None:
        """It puts what was learned in earlier runs into the core. The original's own files are only ever read."""
        self._core = core
        self._opened = _opened_again(core, method)
        base = self._opened.read()
        self.original: Tensors = self._opened.learned or {}  # `train` may have tuned it already.
        self._learned = self.original
        self._shapes = {name: x.shape for name, x in self.tuner().difference().items()}
        self.key = fingerprint.digest(target, fingerprint.all_weights(difference.applied(base, self.original)))
        self._file = store.drafter_file(self.key)
        self.swap_in(self._read())
        # On Metal the running drafter shares its base's matrices. On a CPU it has repacked them.
        shared = {id(x) for x in parameters(core.methods[0].network).values()}
        core.add_weight_bytes(sum(x.nbytes for x in parameters(base).values() if id(x) not in shared))

    def tuner(self) -> Tuner:
        """It starts from the drafter that is running."""
        return Tuner(replace(self._opened, learned=self._learned), self._core.target)

    def swap_in(self, learned: Tensors) -> None:
        self._core.swap_drafter(replace(self._opened, learned=learned).finish(self._core.target))
        self._learned = learned

    def forget_if_cleared(self) -> None:
        """What `mlxspec cache clear` has removed must not come back through the next lesson."""
        if self._learned is not self.original and not self._file.exists():
            self.swap_in(self.original)

    def save(self, learned: Tensors) -> None:
        for leftover in self._file.parent.glob(f".*.{self._file.name}"):  # A process was killed as it wrote this.
            leftover.unlink(missing_ok=True)
        with replacing(self._file) as temporary:
            mx.save_safetensors(str(temporary), learned)
            temporary.chmod(0o600)

    def _read(self) -> Tensors:
        if not self._file.exists():
            return self.original
        try:
            learned = read_tensors(self._file)
            if {name: x.shape for name, x in learned.items()} != self._shapes:
                raise MlxspecError("its tensors are not this drafter's")
            read_weights(list(learned.values()))
        except MlxspecError as error:
            log.warning(f"What the drafter had learned is damaged, so it starts from the original: {brief(error)}.")
            return self.original
        return learned


def _opened_again(core: EngineCore, method: str) -> OpenedDrafter:
    """The running drafter's weights may have been repacked, and a tuner needs them as they are stored."""
    with _silence():
        for drafter in core.resolved.drafters:
            with suppress(MlxspecError):  # The core has passed over it too.
                if (opened := open_drafter(drafter, core.source, core.resolved.config)).method == method:
                    return opened
    raise MlxspecError("its files cannot be opened again")


@contextmanager
def _silence() -> Iterator[None]:
    """All that there is to say about opening the drafter has been said once."""
    own = threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != own

    log.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        log.removeFilter(is_from_elsewhere)
