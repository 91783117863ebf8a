"""The models that a server was given. They are loaded when they are asked for, and unloaded to make room."""

import gc
import threading
import time
import weakref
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
from .names import ModelNames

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
    can_see: bool = False
    loaded: Loaded | None = None
    users: int = 0
    used_at: float = 0.0

    @classmethod
    def on_disk(cls, name: str, load: Callable[[], EngineCore], folder: Path, can_see: bool = False) -> "ServedModel":
        nbytes = sum(path.stat().st_size for path in files.shards(folder, name))
        return cls(name, load, nbytes, context_length(language_model.read_config(folder, name)), can_see)


class ModelPool:
    """Any thread may name, `acquire`, `withdraw` and `release` models. The rest, and all MLX work, is the worker's."""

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
        self._names = ModelNames([model.name for model in models])
        self._waiting: dict[Future[Loaded], ServedModel] = {}  # The longest wait comes first.
        self._starved = False  # A request waits for memory that another model's requests hold.
        self._load(models[0])

    def find(self, name: str, fallback: str = "") -> ServedModel:
        return self.models[self._names.find(name, fallback)]

    def id_of(self, model: ServedModel) -> str:
        return self._names.ids[self.models.index(model)]

    def acquire(self, model: ServedModel) -> Future[Loaded]:
        """The model is loaded when the future has its result, and stays so until `release`."""
        future: Future[Loaded] = Future()
        with self._lock:
            self._waiting[future] = model
            self._grant()
        return future

    def release(self, model: ServedModel) -> None:
        with self._lock:
            model.users -= 1
            model.used_at = time.monotonic()

    def withdraw(self, future: Future[Loaded], model: ServedModel) -> None:
        """Takes back an `acquire`, whether or not it has been granted."""
        with self._lock:
            self._waiting.pop(future, None)
            if not future.cancel() and future.exception() is None:
                model.users -= 1
            self._grant()

    @property
    def _next(self) -> ServedModel | None:
        """The model of the request that has waited longest. Hold the lock."""
        return next(iter(self._waiting.values()), None)

    def _grant(self) -> None:
        """Models take turns in the order of their oldest requests, and a turn takes all who wait for that model.

        Later requests wait for its next turn, so that a busy model drains when another needs its memory.
        """
        while (model := self._next) and (loaded := model.loaded) and not self._starved:
            for future in self._take_waiting(model):
                model.users += 1
                future.set_result(loaded)

    def _take_waiting(self, only: ServedModel | None) -> list[Future[Loaded]]:
        """The caller holds the lock, and must give each future its outcome."""
        futures = [future for future, model in self._waiting.items() if only in (None, model)]
        for future in futures:
            del self._waiting[future]
        return [future for future in futures if future.set_running_or_notify_cancel()]

    @property
    def schedulers(self) -> list[Scheduler]:
        return [model.loaded.scheduler for model in self.models if model.loaded]

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def is_in_use(self) -> bool:
        return bool(self._waiting) or any(model.users for model in self.models)

    @property
    def bytes_wanted(self) -> float:
        """The memory that is about to be claimed, for requests and for the next model to be loaded."""
        with self._lock:
            wanted = self._next
        to_load = (1 + ROOM_TO_RUN) * wanted.nbytes if wanted and not wanted.loaded else 0
        return to_load + sum(scheduler.bytes_wanted for scheduler in self.schedulers)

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
            wanted = self._next
        if wanted and not wanted.loaded and self._make_room((1 + ROOM_TO_RUN) * wanted.nbytes):
            with self._lock:  # Unloading takes a while, and its clients may have left meanwhile.
                is_wanted = wanted is self._next
            if is_wanted:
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
            if loaded is None or model.users or model is self._next:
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
            for future in self._take_waiting(only):
                future.set_exception(refusal)
