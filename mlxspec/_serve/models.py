"""The models that a server was given. They are loaded when they are asked for, and unloaded to make room."""

import gc
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from .._checkpoint import files, language_model
from .._engine.core import EngineCore
from .._engine.memory import MemoryBudget
from .._engine.scheduler import Scheduler
from .._errors import brief, log
from .._model.config import context_length
from .chat_request import Refusal

ROOM_TO_RUN = 0.1  # A model is loaded only if this share of its size is free beside it, or it has the memory alone.
FREEING_SECONDS = 1  # The HTTP thread gets this long to let go of a model's last reply.


@dataclass(frozen=True)
class Loaded:
    core: EngineCore
    scheduler: Scheduler


@dataclass(eq=False)
class ServedModel:
    name: str
    load: Callable[[], EngineCore]
    nbytes: int = 0  # This and the context are estimates until it has been loaded once.
    context_length: int = 0
    loaded: Loaded | None = None
    users: int = 0
    used_at: float = 0.0

    @classmethod
    def on_disk(cls, name: str, load: Callable[[], EngineCore], folder: Path) -> "ServedModel":
        nbytes = sum(path.stat().st_size for path in files.shards(folder, name))
        return cls(name, load, nbytes, context_length(language_model.read_config(folder, name)))


class ModelPool:
    """Any thread may `find`, `acquire` and `release`. The rest is for the worker's thread, which does all MLX work."""

    def __init__(
        self,
        models: list[ServedModel],
        memory: MemoryBudget,
        make_scheduler: Callable[[EngineCore], Scheduler],
        idle_seconds: float | None = None,
    ) -> None:
        """The first model is loaded at once."""
        self.models = models
        self.memory = memory
        self.make_scheduler = make_scheduler
        self.idle_seconds = idle_seconds
        self._lock = threading.Lock()
        self._waiting: deque[tuple[ServedModel, Future[Loaded]]] = deque()
        self._starved = False  # A request waits for memory that another model's requests hold.
        self._load(models[0])

    def find(self, name: str) -> ServedModel:
        """A name may leave out the owner or the parent folders. An unknown name gets the first model."""
        exact = [model for model in self.models if model.name == name]
        short = [model for model in self.models if Path(model.name).name.lower() == Path(name).name.lower()]
        return (exact + short + self.models)[0]

    def acquire(self, model: ServedModel) -> Future[Loaded]:
        """The model is loaded when the future has its result, and stays so until `release`."""
        future: Future[Loaded] = Future()
        with self._lock:
            self._waiting.append((model, future))
            self._grant()
        return future

    def release(self, model: ServedModel) -> None:
        with self._lock:
            model.users -= 1
            model.used_at = time.monotonic()

    def _grant(self) -> None:
        """Requests get their models in order, so that a busy model drains when another needs its memory."""
        while self._waiting and not self._starved and (loaded := self._waiting[0][0].loaded):
            model, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                model.users += 1
                future.set_result(loaded)

    @property
    def schedulers(self) -> list[Scheduler]:
        return [model.loaded.scheduler for model in self.models if model.loaded]

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def step(self) -> None:
        """Unload what has idled too long or is in the way, and load what the next request asks for."""
        for model in self.models:
            if self.idle_seconds is not None and time.monotonic() - model.used_at > self.idle_seconds:
                self._unload_if_unused(model, "it has been idle")
        if len(self.schedulers) > 1:
            self._make_room(max(scheduler.bytes_wanted for scheduler in self.schedulers))
        with self._lock:
            self._starved = len(self.schedulers) > 1 and any(scheduler.starved for scheduler in self.schedulers)
            self._grant()
            wanted = self._waiting[0][0] if self._waiting else None
        if wanted and not wanted.loaded and self._make_room((1 + ROOM_TO_RUN) * wanted.nbytes):
            self._load_on_demand(wanted)

    def _make_room(self, nbytes: float) -> bool:
        for model in sorted(self.models, key=lambda model: model.used_at):
            if self.memory.free < nbytes:
                self._unload_if_unused(model, "its memory is needed")
        return self.memory.free >= nbytes or not self.schedulers

    def _load_on_demand(self, model: ServedModel) -> None:
        log.info(f"Loading {model.name}.")
        try:
            self._load(model)
        except Exception as error:  # The other models go on serving.
            log.error(f"{model.name} could not be loaded: {brief(error)}.")
            self.refuse_waiting(Refusal(500, f"{model.name} could not be loaded: {brief(error)}."), model)
        with self._lock:
            self._grant()

    def _load(self, model: ServedModel) -> None:
        self.memory.claims[model] = model.nbytes
        try:
            while not self.memory.make_room():
                time.sleep(0.01)
            core = model.load()
        finally:
            del self.memory.claims[model]
        try:
            scheduler = self.make_scheduler(core)
        except BaseException:
            self.memory.claims.pop(core, None)
            raise
        model.nbytes = self.memory.claims[core]
        model.context_length = core.context_length
        model.used_at = time.monotonic()
        model.loaded = Loaded(core, scheduler)

    def _unload_if_unused(self, model: ServedModel, why: str) -> None:
        with self._lock:
            loaded = model.loaded
            if loaded is None or model.users or any(wanted is model for wanted, _ in list(self._waiting)[:1]):
                return
            model.loaded = None
        log.info(f"Unloading {model.name}, as {why}.")
        loaded.scheduler.close()
        del self.memory.claims[loaded.core]
        target = weakref.ref(loaded.core.target)
        del loaded
        deadline = time.monotonic() + FREEING_SECONDS
        gc.collect()
        while target() is not None and time.monotonic() < deadline:
            time.sleep(0.02)
            gc.collect()
        mx.clear_cache()

    def refuse_waiting(self, refusal: Refusal, only: ServedModel | None = None) -> None:
        with self._lock:
            for model, future in list(self._waiting):
                if only in (None, model):
                    self._waiting.remove((model, future))
                    if future.set_running_or_notify_cancel():
                        future.set_exception(refusal)
