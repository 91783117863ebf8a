"""Resolves a name to the weights, the float type, the drafter and the memory that it stands for on this machine.

Every command and `mlxspec.load` come this way, so a name means the same to all of them.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import mlx.core as mx

from .._checkpoint import language_model
from .._config import LoadConfig
from .._drafters.loading import LocalDrafter
from .._drafters.registry import format_of
from .._engine import overflow
from .._engine.opening import passing_over
from .._engine.resolved import Resolved
from .._errors import MlxspecError, OptionError, log
from .._machine import memory_in_words
from .._quantization import UNQUANTIZED
from . import catalogue, drafting, inventory, sources, towers
from .drafters import LOOKUP
from .drafting import Chooser, Drafting
from .fit import chips
from .fit.fit import DEFAULT_CONTEXT, Fit, preferred_widths, stored_quantization
from .fit.footprint import Footprint, with_float_layers
from .supply import Step, Supply, find

UNITS = {"GB": 10**9, "MB": 10**6, "kB": 10**3}


@dataclass(frozen=True)
class Route:
    """What is about to run, and the steps that get it."""

    summary: str
    steps: tuple[Step, ...]

    @property
    def download_bytes(self) -> int:
        return sum(step.download_bytes for step in self.steps)


Ask = Callable[[Route], bool]  # It shows a route to the user, and returns whether its steps may be taken.


def size_in_words(nbytes: int) -> str:
    """It is rounded up, so that a download is never larger than was said."""
    unit = next((unit for unit, scale in UNITS.items() if nbytes >= scale), "kB")
    return f"{math.ceil(10 * nbytes / UNITS[unit]) / 10:.1f} {unit}"


def resolve(config: LoadConfig, ask: Ask | None = None, ranks: mx.distributed.Group | None = None) -> Resolved:
    """Before `ask` agrees, only configs, indexes and the headers of shards are downloaded.

    Without it, a short name or a Hub id fetches what it needs, and a folder makes do with what is on disk.
    """
    machine = chips.machine(None, None, config.backend)
    if not isinstance(config.model, str | os.PathLike):
        return _of_loaded_model(config)
    if ranks and ranks.rank() > 0:  # Only the first rank drafts.
        config = config.without_drafter()
    target, fit = (_target_to_shard(config), None) if ranks else _target(machine, config)
    # The ranks may be different Macs, and must agree on the type.
    is_cast = not ranks and machine.prefers_float16(target.config) and not overflow.is_remembered(target.folder, config)
    dtype = config.dtype or ("float16" if is_cast else None)

    is_folder = os.path.exists(os.path.expanduser(config.model))
    may_download = ask is not None or not is_folder
    chooser = Chooser(target, fit, config, may_download)
    ways = iter(chooser)
    first = next(ways)

    def agrees(way: Drafting, steps: tuple[Step, ...]) -> bool:
        route = Route(_summary(target, dtype, way, config), steps)
        if ask:
            return ask(route)
        if catalogue.by_short_name(config.model) or dtype != config.dtype or (way.known and way.known.id):
            log.info(f"Using {route.summary}.")
        return True

    if not agrees(first, target.steps + first.steps):
        raise MlxspecError("No weights were downloaded. Answer y, or pass --yes.")
    target.get()
    for way in chain([first], ways):
        if way is not first and way.steps and not agrees(way, way.steps):
            chooser.may_download = False
            continue
        with passing_over(way.label, config):
            way.get()
            break
    chooser.may_download = False
    memory = fit.needs(way.described(config.method)) if fit else None
    can_see = not ranks and towers.can_see(target.name, target.folder, target.config, may_download)
    lost_tower = towers.lost(target.name, target.folder, target.config, may_download)
    fetch_tower = lost_tower.fetch if lost_tower else None
    return Resolved(config, target.name, target.folder, dtype, _at_hand(way, ways), memory, ranks, can_see, fetch_tower)


def resolve_drafter(name: str, config: LoadConfig) -> LocalDrafter:
    """Resolves a further drafter, as `resolve` would if it were the config's `draft_model`."""
    way = drafting.named(name, config)
    way.get()
    assert way.drafter is not None
    return way.drafter


def _at_hand(chosen: Drafting, others: Iterator[Drafting]) -> tuple[LocalDrafter, ...]:
    """Returns the chosen drafter, and those that can stand in for it as they are."""
    ways = [chosen, *(way for way in others if not way.steps)]
    return tuple(way.drafter for way in ways if way.drafter)


def _of_loaded_model(config: LoadConfig) -> Resolved:
    if config.adapter_path is not None:
        raise MlxspecError("adapter_path needs a folder or a Hub id. Give it to mlx_lm.load instead.")
    network, tokenizer = config.model[:2] if isinstance(config.model, tuple) else (config.model, None)
    target = language_model.from_objects(network, tokenizer)
    way = drafting.for_loaded_model(target.name, target.config, config)
    way.get()
    return Resolved(config, target.name, target, config.dtype, _at_hand(way, iter([])))


def _summary(target: Supply, dtype: str | None, way: Drafting, config: LoadConfig) -> str:
    bits = inventory.bits_of(target.config)
    width = "" if bits in (None, UNQUANTIZED) else f" at {bits} bits"
    cast = f" in {dtype}" if dtype else ""
    drafter = "" if config.method == "none" else f", drafting with {way.label}"
    return f"{target.name}{width}{cast}{drafter}"


def _target(machine: chips.Machine, config: LoadConfig) -> tuple[Supply, Fit | None]:
    """A short name with no width gets the first version that fits."""
    short = catalogue.by_short_name(config.model)
    if short is None:
        return _exact(find(os.fspath(config.model), config.trust_remote_code), machine, config)
    for version in sources.versions(short, preferred_widths(machine)):
        if version.folder is None:
            _suggest_namesake(short)
        supply = sources.of_version(short.entry, version)
        if short.bits:
            return _exact(supply, machine, config)
        fit = _fit(supply, machine, config)
        if fit is None or fit.fits(LOOKUP):
            return supply, fit
        log.info(f"{_too_large(supply, fit)} To try it anyway, name {catalogue.short_name(short.entry)}-{fit.bits}bit.")
    raise MlxspecError(f"{config.model} does not fit this machine. `mlxspec plan` lists the models that do.")


def _suggest_namesake(short: catalogue.ShortName) -> None:
    if others := inventory.namesakes(short.entry):
        log.info(f"{others[0].name} is on disk, and may be another model of the same name. To use it, name it in full.")


def _exact(supply: Supply, machine: chips.Machine, config: LoadConfig) -> tuple[Supply, Fit | None]:
    """Weights that the user named are taken even if they do not fit well."""
    fit = _fit(supply, machine, config)
    if supply.steps and (entry := catalogue.by_id(str(config.model))) and "bits" not in entry:
        log.info(f"These are the original weights. The name {catalogue.short_name(entry)} gets them quantized.")
    size = fit.weights.nbytes if fit else supply.stored_bytes
    if size > machine.memory:
        raise MlxspecError(
            f"{supply.name} needs {size / 1e9:.1f} GB for its weights, and this machine has "
            f"{memory_in_words(int(machine.memory))} of memory. Use a smaller model, or fewer bits from "
            "`mlxspec convert -q`. `mlxspec plan` lists what fits."
        )
    if fit and not fit.fits(LOOKUP):
        raised = "" if machine.on_cpu else ", or raise iogpu.wired_limit_mb with sysctl"
        log.warning(f"{_too_large(supply, fit)} It may be very slow. Use fewer bits or --kv-bits{raised}.")
    return supply, fit


def _target_to_shard(config: LoadConfig) -> Supply:
    """Every rank must have the same weights, whatever else is on its disk."""
    if config.adapter_path:
        raise MlxspecError("An adapter cannot be sharded. Merge it into the model first, with mlx_lm.fuse.")
    supply = find(catalogue.published(config.model), config.trust_remote_code)
    _require_target(supply, config)
    return supply


def _require_target(supply: Supply, config: LoadConfig) -> None:
    if format_of(supply.config):
        raise OptionError(
            "model", f"{supply.name} is a draft head. Name its target, and give it as {{}}.", "draft_model"
        )
    language_model.require_supported(supply.config, supply.name, config.trust_remote_code)


def _fit(supply: Supply, machine: chips.Machine, config: LoadConfig) -> Fit | None:
    """Returns None for a model whose config does not tell its memory, such as one with code of its own."""
    _require_target(supply, config)
    if supply.config.get("model_file") or inventory.bits_of(supply.config) is None:
        return None
    with suppress(MlxspecError):  # If the config is broken, opening the model says so.
        footprint = Footprint(with_float_layers(supply.config, supply.folder), supply.name, machine)
        context = min(DEFAULT_CONTEXT, config.max_context or footprint.context_length)
        return Fit(footprint, stored_quantization(supply.config, supply.name), context, config.options)
    return None


def _too_large(supply: Supply, fit: Fit) -> str:
    return (
        f"At {fit.bits} bits, {supply.name} needs {fit.memory(LOOKUP) / 1e9:.2f} GB with "
        f"{fit.context:,} tokens of context, and a model can have {fit.room / 1e9:.2f} GB here."
    )
