"""Chooses what drafts for a target, and sizes what it takes to get that."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._checkpoint import files
from .._config import LoadConfig
from .._drafters.loading import LocalDrafter, stored_head
from .._drafters.registry import LOOKUPS, build_head, format_of
from .._drafters.stored_difference import StoredDifference, is_difference
from .._errors import MlxspecError, OptionError, log, silenced
from .._model.config import Config
from .._options import METHODS
from . import advice, catalogue, drafters, hub, hub_cache, inventory, sources
from .drafters import LOOKUP, KnownDrafter
from .fit.fit import Fit
from .supply import Step, Supply


@dataclass(frozen=True)
class Drafting:
    """One way to draft. Its drafter is on this machine once its steps have been taken."""

    label: str
    drafter: LocalDrafter | None = None
    steps: tuple[Step, ...] = ()
    known: KnownDrafter | None = None  # This is None for a drafter that the user named.

    def get(self) -> None:
        for step in self.steps:
            step.take()
        # Publishers replace heads under the same name. A fault in ours must show while another can still be fetched.
        if self.known and self.drafter and (head := stored_head(self.drafter, "auto")):
            with silenced():
                build_head(*head, None)

    def described(self, method: str) -> KnownDrafter:
        """Returns what its memory is planned from. Its steps must have been taken."""
        if self.known or not self.drafter:
            return self.known or LOOKUP
        folder = self.drafter.source
        if not isinstance(folder, Path):
            return LOOKUP
        if self.drafter.difference:
            method = self.drafter.difference.description.method
        if method == "mtp" or not (folder / "config.json").is_file():
            return drafters.OWN_HEAD
        with suppress(MlxspecError, TypeError):  # If its config is broken, opening the drafter says so.
            kind = format_of(files.read_config(folder, self.label))
            return drafters.on_disk(kind.name if kind else "draft-model", self.label, folder)
        return LOOKUP


BY_LOOKUP = Drafting("text lookup")


def named(drafter: Any, config: LoadConfig, is_base: bool = False) -> Drafting:
    """`drafter` is anything that `load` takes as `draft_model`."""
    if not isinstance(drafter, str | os.PathLike):
        return Drafting("the given drafter", LocalDrafter("the given drafter", drafter))
    name = os.fspath(drafter)
    path = catalogue.shipped(name)
    if hub_cache.is_local(path):
        is_head_file = path.endswith(".safetensors")
        supply = Supply(name, Path(path).expanduser() if is_head_file else hub_cache.local_folder(path), {})
    else:
        supply = sources.drafter(name, config.method, config.trust_remote_code)
    if is_difference(stored := supply.config or _config_in(supply.folder)):
        if is_base:
            raise MlxspecError(f"{name} is a tuned drafter, so it cannot be the `base` of one. Name the original.")
        return _tuned(supply, StoredDifference.of(supply.folder, stored), config)
    added_head = inventory.added_head_path(str(supply.folder))
    return Drafting(supply.name, LocalDrafter(supply.name, supply.folder, added_head), supply.steps)


def _config_in(folder: Path) -> Config:
    return files.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}


def _tuned(supply: Supply, difference: StoredDifference, config: LoadConfig) -> Drafting:
    """A tuned drafter brings its base with it."""
    name = difference.description.base
    remedy = "Put that back, or name its new place as `base` in its config.json."
    if os.path.isabs(name) and not os.path.exists(name):
        raise MlxspecError(f"{supply.name} holds only its difference from {name}, which is not there. {remedy}")
    base = named(name, config.updated(method=difference.description.method), is_base=True)
    assert base.drafter is not None
    label = base.label if config.untuned else supply.name
    return Drafting(label, replace(base.drafter, difference=difference), supply.steps + base.steps)


def _with(known: KnownDrafter, target: Supply, config: LoadConfig) -> Drafting:
    if known.id is None:
        origin = sources.head_origin(target) if known.needs_add_head else None
        added_head = inventory.added_head_path(str(target.folder))
        steps = (sources.lost_head(target, origin),) if origin else ()
        return Drafting("its MTP head", LocalDrafter("the model's own head", None, added_head), steps, known)
    # A draft model is quantized like any other known model, which its short name brings about.
    entry = catalogue.by_name(known.id) if known.method == "draft-model" else None
    return replace(named(catalogue.short_name(entry) if entry else known.id, config), known=known)


def _asked_for(config: LoadConfig) -> Drafting | None:
    """Returns what the settings leave no choice about."""
    if config.method in ("none", *LOOKUPS):
        if config.draft_model is not None:
            log.warning(f"--method {config.method} does not use --draft-model. Leave out one of the two.")
        return BY_LOOKUP
    return None if config.draft_model is None else named(config.draft_model, config)


def _without_any(name: str, folder: Path | None, model_config: Config, method: str) -> Drafting:
    """Says how to get a drafter. That is an error if a method was named."""
    lost_head = advice.lost_head(name, folder, model_config)
    listed = advice.listed_drafter(name, folder, model_config, METHODS if method == "auto" else [method])
    if method == "mtp":
        raise MlxspecError(lost_head or f"{name} has no MTP head. {listed or '`mlxspec train` makes one.'}")
    if method != "auto":
        remedy = listed or "Give one, or leave out the method."
        raise OptionError("method", f"{method} needs {{}}. {remedy}", "draft_model")
    if lost_head or listed:
        log.info(f"Drafting by text lookup only. {lost_head or listed}")
    return BY_LOOKUP


def for_loaded_model(name: str, model_config: Config, config: LoadConfig) -> Drafting:
    return _asked_for(config) or _without_any(name, None, model_config, config.method)


class Chooser:
    """Yields the ways to draft for a target, the preferred first. Each is sized only when it is asked for."""

    def __init__(self, target: Supply, fit: Fit | None, config: LoadConfig, may_download: bool) -> None:
        self.target = target
        self.fit = fit
        self.config = config
        self.may_download = may_download  # It may be turned off between two ways.

    def __iter__(self) -> Iterator[Drafting]:
        target, config = self.target, self.config
        if asked_for := _asked_for(config):
            yield asked_for
            return
        ranked = drafters.ranked(target.name, target.folder, target.config, target.has_head)
        possible = [known for known in ranked if config.method in ("auto", known.method) and self._can_get(known)]
        if not possible:
            yield _without_any(target.name, target.folder, target.config, config.method)
        elif config.method != "auto":
            yield _with(possible[0], target, config)
        else:
            yield from self._fitting(ranked, possible[0])
            yield BY_LOOKUP

    def _can_get(self, known: KnownDrafter) -> bool:
        if known.needs_add_head and sources.head_origin(self.target) is None:
            return False
        return known.is_at_hand or self.may_download

    def _fitting(self, ranked: list[KnownDrafter], first: KnownDrafter) -> Iterator[Drafting]:
        fitting = [known for known in ranked if self.fit is None or self.fit.fits(known)]
        faster = [known for known in fitting if not known.is_at_hand and not known.outranked]
        if first not in fitting:
            log.info(f"There is no room for the {first.method} drafter beside this model.")
        elif first == drafters.OWN_HEAD and faster:
            log.info(f"A drafter is expected to be faster than the model's own head: add --draft-model {faster[0].id}")
        for known in filter(self._can_get, fitting):
            try:
                yield _with(known, self.target, self.config)
            except MlxspecError as error:
                log.warning(f"Passing over the {known.method} drafter. {error}")
                # A Hub that does not answer is not asked again.
                self.may_download = self.may_download and hub.is_not_found(error)
