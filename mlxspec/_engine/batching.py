"""Putting together a scheduler for many requests at once, with its prompt cache and its share of the memory."""

from dataclasses import dataclass

from .._errors import OptionError, log
from .._model import fingerprint
from .._options import Options
from .admission import Limits
from .core import EngineCore, kv_quantization
from .distributed.lockstep import Follower, Leader
from .memory import TOKENIZER_BYTES, MemoryBudget, MemoryNeeds, SequenceSize
from .prompt_cache import block_file
from .prompt_cache.disk import DiskTier
from .prompt_cache.folder import CacheFolder
from .prompt_cache.prefix import PrefixCache
from .scheduler import Scheduler

ROW_BYTES = 10**6  # Where the config does not tell, a pass is taken to need this much for each of its rows.
LEAST_CONTEXT = 8192  # The default limit gives way to allow this much context.
CACHE_SHARE = 0.5  # By default, the prompt cache may take this share of the memory that the weights leave.


@dataclass(frozen=True)
class CacheSettings:
    conversations: int = 10
    nbytes: float | None = None
    folder: CacheFolder | None = None


def make_scheduler(
    core: EngineCore, options: Options, limits: Limits, settings: CacheSettings, memory: MemoryBudget
) -> Scheduler:
    """The core's weights are claimed from `memory`, which also sets aside what the smallest prefill chunk needs."""
    new_sequence = core.sequences(options)
    size = SequenceSize(new_sequence)
    needs = core.resolved.memory or MemoryNeeds(core.weight_bytes, core.known_ids, size.at, _unplanned_pass_bytes)
    memory.set_aside(needs.pass_bytes(needs.longest_context(memory.room, core.context_length), needs.least_chunk))
    memory.claims[core] = core.weight_bytes + TOKENIZER_BYTES * core.known_ids
    budget = settings.nbytes
    if budget is None:
        budget = CACHE_SHARE * max(0, memory.capacity - memory.claims[core])

    def new_cache() -> PrefixCache:
        disk = DiskTier(settings.folder, core.source.name, _disk_key(core, options)) if settings.folder else None
        cache = PrefixCache(new_sequence, settings.conversations, budget, disk, memory.room_for)
        memory.caches.append(cache)
        return cache

    ranks = core.source.ranks
    kind = Scheduler if ranks is None else Leader if ranks.rank() == 0 else Follower
    return kind(core, core.decoder(options), new_cache, limits, memory, needs, size.at)


def _unplanned_pass_bytes(tokens: int, chunk: int) -> int:
    return ROW_BYTES * min(tokens, chunk)


def fit_context(core: EngineCore, scheduler: Scheduler, limit_was_given: bool) -> None:
    """Shorten the core's context to what one request alone has the memory for, so that longer ones are refused."""
    memory = scheduler.memory
    needs = scheduler.needs
    assert needs is not None
    least = needs.total(min(core.context_length, LEAST_CONTEXT))
    if not limit_was_given and least > memory.room:
        log.warning("This model leaves little memory for prompts, and may be slow. Use fewer bits, or --kv-bits.")
        memory.capacity = least - memory.pass_bytes
    longest = needs.longest_context(memory.room, core.context_length)
    if longest < 2:
        needed = memory.limit - memory.room + needs.total(2)
        reason = f"is {memory.limit / 1e9:.3g} GB, and {core.source.name} needs more than {needed / 1e9:.3g}. Raise it."
        raise OptionError("memory_limit", reason)
    if longest < core.context_length:
        core.context_length = longest
        core.context_note = (
            f"The memory limit of {memory.limit / 1e9:.3g} GB allows a context of {longest} tokens. "
            "A higher --memory-limit or --kv-bits allows more."
        )
        log.info(core.context_note)


def _disk_key(core: EngineCore, options: Options) -> str:
    """It covers all that changes a cached value: the weights, adapter, drafter, cache type and back end."""
    drafters = [core.drafter_key(method) for method in core.active_methods(options) if method.network is not None]
    return fingerprint.digest(core.target.fingerprint(kv_quantization(options)), drafters, block_file.VERSION)
