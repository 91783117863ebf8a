"""One core's learning: it keeps the replies, and decides when a lesson may run."""

import math
import time
from contextlib import suppress
from dataclasses import replace

import mlx.core as mx

from ... import _machine
from ..._decode.draft import DrafterSpec
from ..._decode.request import Request
from ..._drafters import lookup
from ..._drafters.heads.head import Tensors
from ..._drafters.text_index import LONGEST
from ..._engine.core import EngineCore
from ..._engine.learning import LearningReport
from ..._errors import MlxspecError, brief, log
from ..._model import fingerprint
from ..._model.images import FIRST_IMAGE_ID
from ..train.pieces import Pieces
from .drafter import LearningDrafter
from .lesson import Lesson, NoRoomError
from .store import MAX_BYTES, LearningStore
from .syllabus import Syllabus, first_turns
from .turns import Turn

QUIET_SECONDS = 3  # Learning waits this long after a request, since an agent's next one often follows at once.
POWER_SECONDS = 5  # The power supply is checked this often.
STEP_SECONDS = 0.01  # Pieces that are shorter than this are done several at a time.
NO_DRAFTER = "Leave out --learn, or give a draft model or a head as --draft-model."


def start_learning(core: EngineCore) -> None:
    """Gives the core a learner, unless nothing that it drafts with can gain from one."""
    if core.source.ranks:
        raise MlxspecError("A model that is split by mlx.launch cannot learn. Leave out --learn.")
    store = LearningStore()
    methods = core.active_methods(core.defaults)
    target = fingerprint.digest(core.target.signature, core.target.vocab_size)
    drafter = None
    reason = "no drafter with weights is in use"
    if methods and not methods[0].is_lookup:
        try:
            drafter = LearningDrafter(core, methods[0].name, target, store)
        except MlxspecError as error:
            reason = f"the {methods[0].name} drafter cannot be tuned: {brief(error)}"
    memories = _memories(core, methods)
    if drafter is None and not memories:
        log.warning(f"--learn does nothing for {core.source.name}, and keeps nothing, since {reason}. {NO_DRAFTER}")
        return
    if drafter is None:
        log.warning(f"--learn only keeps earlier replies for lookup, since {reason}. {NO_DRAFTER}")
    listing = store.listing(target)
    log.info(
        f"Conversations are kept in {store.path}, up to {MAX_BYTES // 10**6} MB. Only you can read them, and "
        "`mlxspec cache clear` removes them."
    )
    for replies in memories:
        for turn in reversed(store.turns(first_turns(listing, lookup.CAPACITY // 2))):
            replies.add(turn.prompt[-LONGEST:] + turn.reply, salt="")
    core.learner = BackgroundLearner(core, store, target, drafter)


def _memories(core: EngineCore, methods: list[DrafterSpec]) -> list[lookup.Replies]:
    """The earlier replies of each lookup that has them."""
    drafters = [method.start([], core.target.make_cache()) for method in methods if method.is_lookup]
    return [drafter.replies for drafter in drafters if isinstance(drafter, lookup.Lookup) and drafter.replies]


class BackgroundLearner:
    """This is the `IdleLearner`. A request only pauses a lesson, unless it needs the lesson's memory."""

    def __init__(self, core: EngineCore, store: LearningStore, target: str, drafter: LearningDrafter | None) -> None:
        self._model = core.source.name
        self._store = store
        self._target = target
        self._drafter = drafter
        self._lesson: Lesson | None = None
        self._work: Pieces[None] | None = None
        self._has_news = True  # Whether a lesson may have become due.
        self._wanted_bytes = 0.0  # The lesson that is due could not do with less.
        self._wanted_at = time.monotonic()  # The machine was last wanted for something else then.
        self._power_checked_at = -math.inf
        self._is_on_mains = False
        self._warnings: set[str] = set()
        self.report = LearningReport("Waiting for an idle moment.")
        self._survey()

    @property
    def nbytes(self) -> int:
        return self._lesson.nbytes if self._lesson else 0

    def record(self, request: Request) -> None:
        turn = Turn.excerpt(request.prompt.tokens, request.sequence.tokens[len(request.prompt) :])
        # A picture's rows cannot be made again from its ids.
        if request.options.cache_salt or not turn.reply or max(turn.prompt) >= FIRST_IMAGE_ID:
            return
        self._has_news = True
        try:
            self._store.add(self._target, self._model, request.prompt, turn)
        except MlxspecError as error:
            self._warn_once("recording", f"{error} Replies are not affected.")

    def give_way(self, spare: float) -> None:
        self._wanted_at = time.monotonic()
        self._keep_within(spare)

    def step(self, spare: float) -> bool:
        self._keep_within(spare)
        if time.monotonic() < self._wanted_at + QUIET_SECONDS:
            return False
        try:
            if self._work is None and self._has_news and spare >= self._wanted_bytes:
                self._has_news = False
                self._work = self._if_due(spare)
            return self._work is not None and self._may_use_power() and self._advance(self._work)
        except NoRoomError as error:
            self._has_news = True
            self._wanted_bytes = max(error.nbytes, spare + 1)
            self._stop(str(error))
            self._warn_once("memory", f"{error} It waits for that. Raise --memory-limit, or shrink the prompt cache.")
        except Exception as error:  # Replies must go on. The next one that is kept brings another try.
            with suppress(RuntimeError):  # More of the same work may fail, and Metal would tell the next request.
                mx.synchronize()
            self._stop("The last lesson failed. See the log.")
            self._warn_once("lesson", f"A lesson failed, and the drafter stays as it is: {brief(error)}.")
        return False

    def _advance(self, work: Pieces[None]) -> bool:
        until = time.monotonic() + STEP_SECONDS
        for _ in work:
            if time.monotonic() >= until:
                self._say(self._lesson.status if self._lesson else self.report.status)
                return True
        self._has_news = True
        self._stop("A lesson has ended.")
        return True

    def _may_use_power(self) -> bool:
        if time.monotonic() >= self._power_checked_at + POWER_SECONDS:
            self._power_checked_at = time.monotonic()
            self._is_on_mains = _machine.is_on_mains()
        if not self._is_on_mains:
            self._say("Waiting for mains power.")
        return self._is_on_mains

    def _keep_within(self, spare: float) -> None:
        if self._lesson and self._lesson.nbytes > spare:
            self._has_news = True
            self._stop("A lesson gave up its memory, and will start again.")

    def _stop(self, status: str) -> None:
        self._work = None
        self._lesson = None
        mx.clear_cache()
        self._say(status)

    def _say(self, status: str) -> None:
        self.report = replace(self.report, status=status)

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warnings:
            self._warnings.add(subject)
            log.warning(message)

    def _survey(self) -> Syllabus | None:
        """Brings the report's figures up to date. Returns what a lesson would be about, if there can be one."""
        listing = self._store.listing(self._target)
        conversations = len({turn.conversation for turn in listing})
        tokens = sum(turn.reply_length for turn in listing)
        if self._drafter is None:
            self.report = LearningReport("No drafter can be tuned. Replies are kept for lookup.", conversations, tokens)
            return None
        last = self._store.progress(self._drafter.key)
        self.report = LearningReport(self.report.status, conversations, tokens, last.updates, last.before, last.after)
        return Syllabus.of(listing, last.last_turn)

    def _if_due(self, spare: float) -> Pieces[None] | None:
        syllabus = self._survey()
        if self._drafter is None or syllabus is None:
            return None
        self._drafter.forget_if_cleared()
        if syllabus.missing:
            self._say(f"The next lesson needs about {syllabus.missing:,} more tokens of replies, in new conversations.")
            return None
        self._lesson = Lesson(self._drafter.tuner(), spare)
        self._wanted_bytes = 0
        return self._teach(self._drafter, self._lesson, syllabus)

    def _teach(self, drafter: LearningDrafter, lesson: Lesson, syllabus: Syllabus) -> Pieces[None]:
        """A lesson counts only once it has ended, so one that a kill cut short is given again."""
        store = self._store

        def adopt(learned: Tensors) -> Pieces[None]:
            if is_cleared():
                return
            drafter.save(learned)
            note(updates=store.progress(drafter.key).updates + 1)
            yield
            drafter.swap_in(learned)
            log.info(
                f"The drafter has learned: {lesson.after:.2f} tokens a round on held-out conversations, against the "
                f"original's {lesson.before:.2f}."
            )
            yield

        def is_cleared() -> bool:
            return not store.turns(syllabus.held_out[:1])

        def note(**changes: int) -> None:
            record = replace(store.progress(drafter.key), before=lesson.before, after=lesson.after, **changes)
            store.set_progress(drafter.key, record)
            self._survey()

        yield
        yield from lesson.run(store.turns(syllabus.held_out), store.turns(syllabus.training), drafter.original, adopt)
        if not is_cleared():
            note(last_turn=syllabus.newest)
