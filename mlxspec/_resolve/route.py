"""Chooses the weights, the float type and the drafter that a name stands for on this machine."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .._checkpoint import language_model
from .._drafters.registry import LOOKUPS, format_of
from .._errors import MlxspecError, log
from .._options import Options
from .._quantization import UNQUANTIZED
from . import catalogue, hub, inventory, sources
from .fit import chips, drafters
from .fit.candidate import DEFAULT_CONTEXT, Candidate, preferred_widths, stored_quantization
from .fit.drafters import LOOKUP, Option
from .fit.footprint import Footprint, with_float_layers
from .sources import Source, Step

Settings = dict[str, Any]  # These are `load`'s keywords.
UNITS = {"GB": 10**9, "MB": 10**6, "kB": 10**3}


@dataclass(frozen=True)
class Drafting:
    label: str
    draft_model: Any = None
    steps: tuple[Step, ...] = ()
    is_optional: bool = False  # The user did not ask for this drafter, so the model runs even if it cannot be had.


BY_LOOKUP = Drafting("text lookup")


@dataclass(frozen=True)
class Route:
    target: Source
    drafting: Drafting
    dtype: str | None
    settings: Settings

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.target.steps + self.drafting.steps

    @property
    def download_bytes(self) -> int:
        return sum(step.download_bytes for step in self.steps)

    def summary(self) -> str:
        bits = inventory.bits_of(self.target.config)
        width = "" if bits in (None, UNQUANTIZED) else f" at {bits} bits"
        dtype = f" in {self.dtype}" if self.dtype else ""
        drafter = "" if self.settings.get("method") == "none" else f", drafting with {self.drafting.label}"
        return f"{self.target.name}{width}{dtype}{drafter}"

    def follow(self) -> Settings:
        """Takes the steps, and returns settings that name only folders, so that loading needs no network."""
        for step in self.target.steps:
            step.take()
        draft_model = self.drafting.draft_model
        try:
            for step in self.drafting.steps:
                step.take()
        except MlxspecError as error:
            if not self.drafting.is_optional:
                raise
            log.warning(f"Going on without {self.drafting.label}. {error}")
            draft_model = None
        return self.settings | {"model": str(self.target.folder), "draft_model": draft_model, "dtype": self.dtype}


def size_in_words(nbytes: int) -> str:
    """It is rounded up, so that a download is never larger than was said."""
    unit = next((unit for unit, scale in UNITS.items() if nbytes >= scale), "kB")
    return f"{math.ceil(10 * nbytes / UNITS[unit]) / 10:.1f} {unit}"


def _candidate(source: Source, machine: chips.Machine, settings: Settings) -> Candidate | None:
    """Returns None for a model with code of its own, whose memory cannot be planned."""
    if format_of(source.config):
        raise MlxspecError(f"{source.name} is a draft head. Give it as --draft-model, after the name of its target.")
    language_model.require_supported(source.config, source.name, bool(settings.get("trust_remote_code")))
    if source.config.get("model_file"):
        return None
    prefill_step = settings.get("prefill_step_size", Options().prefill_step_size)
    footprint = Footprint(with_float_layers(source.config, source.folder), source.name, machine, prefill_step)
    context = min(DEFAULT_CONTEXT, footprint.context_length, settings.get("max_context") or DEFAULT_CONTEXT)
    return Candidate(footprint, stored_quantization(source.config, source.name), context)


def _too_large(source: Source, candidate: Candidate) -> str:
    return (
        f"At {candidate.bits} bits, {source.name} needs {candidate.memory(LOOKUP) / 1e9:.2f} GB with "
        f"{candidate.context:,} tokens of context, and a model can have {candidate.room / 1e9:.2f} GB here."
    )


def _exact(source: Source, machine: chips.Machine, settings: Settings) -> tuple[Source, Candidate | None]:
    """Weights that the user named are taken even if they do not fit well."""
    candidate = _candidate(source, machine, settings)
    if candidate and candidate.weights.nbytes > machine.memory:
        raise MlxspecError(f"{_too_large(source, candidate)} `mlxspec plan` lists the models that fit.")
    if candidate and not candidate.fits(LOOKUP):
        log.warning(f"{_too_large(source, candidate)} It may be very slow.")
    return source, candidate


def _target(name: str, machine: chips.Machine, settings: Settings) -> tuple[Source, Candidate | None]:
    """A short name with no width gets the first version that fits."""
    short = catalogue.by_short_name(name)
    if short is None:
        return _exact(sources.model(name, bool(settings.get("trust_remote_code"))), machine, settings)
    versions = sources.versions(short, preferred_widths(machine))
    if short.bits:
        return _exact(next(versions), machine, settings)
    for source in versions:
        candidate = _candidate(source, machine, settings)
        if candidate is None or candidate.fits(LOOKUP):
            return source, candidate
        exact_name = f"{catalogue.short_name(short.entry)}-{candidate.bits}bit"
        log.info(f"{_too_large(source, candidate)} To try it anyway, name {exact_name}.")
    raise MlxspecError(f"{name} does not fit this machine. `mlxspec plan` lists the models that do.")


def _named_drafter(name: Any, settings: Settings) -> Drafting:
    """`name` is anything that `load` takes as `draft_model`."""
    if not isinstance(name, str):
        return Drafting("the given drafter", name)
    if catalogue.shipped(name) != name or hub.is_local(name):
        return Drafting(name, name)
    source = sources.drafter(name, settings.get("method", "auto"), bool(settings.get("trust_remote_code")))
    return Drafting(source.name, str(source.folder), source.steps)


def _drafting_with(option: Option, target: Source, settings: Settings) -> Drafting:
    if option.id is None:
        return Drafting("its MTP head", None, (sources.lost_head(target),) if option.needs_add_head else ())
    # A draft model is quantized like any other known model, which its short name brings about.
    entry = catalogue.by_name(option.id) if option.method == "draft-model" else None
    return _named_drafter(catalogue.short_name(entry) if entry else option.id, settings)


def _has_room(option: Option, candidate: Candidate | None) -> bool:
    is_loaded_anyway = option.id is None and option.is_at_hand  # This is the model's own head.
    return is_loaded_anyway or candidate is None or candidate.fits(option)


def _drafting(target: Source, candidate: Candidate | None, settings: Settings) -> Drafting:
    method = settings.get("method", "auto")
    given = settings.get("draft_model")
    if method in ("none", *LOOKUPS):
        return replace(BY_LOOKUP, draft_model=given)  # Loading warns if one is given.
    if given is not None:
        return _named_drafter(given, settings)
    options = drafters.at_hand_first(drafters.known(target.name, target.folder, target.config, target.has_head))
    if method != "auto":
        if option := next((option for option in options if option.method == method), None):
            return _drafting_with(option, target, settings)
        raise MlxspecError(
            f"No {method} drafter is known for {target.name}. Give --draft-model, or leave out --method."
        )
    fitting = [option for option in options if _has_room(option, candidate)]
    if options and options[0] not in fitting:
        log.info(f"There is no room for the {options[0].method} drafter beside this model.")
    for option in fitting:
        try:
            drafting = _drafting_with(option, target, settings)
        except MlxspecError as error:
            log.warning(f"Passing over the {option.method} drafter. {error}")
        else:
            return replace(drafting, is_optional=True)
    return BY_LOOKUP


def choose(settings: Settings) -> Route:
    """Nothing is downloaded yet but configs, indexes and the headers of shards."""
    machine = chips.machine(None, None, settings.get("backend", "auto"))
    target, candidate = _target(settings["model"], machine, settings)
    dtype = settings.get("dtype") or ("float16" if machine.prefers_float16(target.config) else None)
    return Route(target, _drafting(target, candidate, settings), dtype, settings)


def resolved(settings: Settings) -> Settings:
    """Returns the settings with folders in place of short names, after fetching what those need."""
    name = settings.get("model")
    if catalogue.by_short_name(name):
        route = choose(settings)
        log.info(f"{name} is {route.summary()}.")
        return route.follow()
    if catalogue.by_short_name(settings.get("draft_model")):
        drafting = _named_drafter(settings["draft_model"], settings)
        for step in drafting.steps:
            step.take()
        return settings | {"draft_model": drafting.draft_model}
    return settings


def model_alone(name: str) -> str:
    """Returns the folder of a short name's weights, with no drafter fetched, and any other name as it is."""
    return resolved({"model": name, "method": "none"})["model"]
