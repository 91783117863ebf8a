"""Decides what drafts for a target, and says so when something better exists."""

import shlex
from typing import Any

from .._checkpoint.language_model import LanguageModel
from .._errors import MlxspecError, OptionError, log
from .._options import METHODS
from .._resolve import catalogue
from .loading import Candidate, DraftConfig, head_candidate, open_drafter
from .mtp import files as mtp_files
from .mtp.drafter import MTP
from .registry import LOOKUPS


def choose(target: LanguageModel, draft_model: Any, draft_config: DraftConfig) -> list[Candidate]:
    """Returns the drafters with weights that the method calls for, best first."""
    chosen = _choose(target, draft_model, draft_config)
    if draft_config.head_bits and all(candidate.name == "draft-model" for candidate in chosen):
        log.warning("--head-bits applies to a draft head, and none is in use. Leave it out.")
    return chosen


def _choose(target: LanguageModel, draft_model: Any, draft_config: DraftConfig) -> list[Candidate]:
    method = draft_config.method
    if method in ("none", *LOOKUPS):
        if draft_model is not None:
            log.warning(f"--method {method} does not use --draft-model. Leave out one of the two.")
        return []
    if draft_model is not None:
        given = open_drafter(draft_model, target, draft_config)
        if method not in ("auto", given.name):
            raise OptionError(
                "method",
                f"{method} does not fit {{}}, which is a drafter of kind {given.name}. "
                "Leave out the method, or give another drafter.",
                "draft_model",
            )
        return [given]
    folder = target.folder if method in ("auto", "mtp") else None
    if folder and (stored := mtp_files.find(folder, target.name, target.config)):
        own = head_candidate(MTP, stored, target, draft_config)
        if method == "auto" and (faster := _faster_than_own_head(target)):
            log.info(f"Drafting with the model's MTP head. {faster}")
        return [own]
    if method == "auto":
        if advice := _faster_than_own_head(target) or lost_head(target) or _known_drafter(target, METHODS):
            log.info(f"Drafting by text lookup only. {advice}")
        return []
    if method == "mtp":
        advice = _known_drafter(target, ("mtp",)) or "`mlxspec train` makes one."
        raise MlxspecError(lost_head(target) or f"{target.name} has no MTP head. {advice}")
    advice = _known_drafter(target, (method,)) or "Give one, or leave out the method."
    raise OptionError("method", f"{method} needs {{}}. {advice}", "draft_model")


def lost_head(target: LanguageModel) -> str | None:
    """Says how to get back the MTP head of a model whose original has one."""
    if not mtp_files.declares_head(target.config):
        return None
    if target.folder is None:
        return "mlx_lm.load drops the MTP head. Give mlxspec the model's folder or Hub id instead."
    origin = catalogue.origin(target.name, target.folder)
    if origin == target.name:
        origin = None
    origins = [origin] if origin else [entry["id"] for entry in catalogue.by_shape(target.config)]
    command = f"mlxspec add-head --model {shlex.quote(target.name)} --hf-path {origin or 'ORIGINAL-REPOSITORY'}"
    hint = f" (probably {' or '.join(origins)})" if origins and not origin else ""
    return f"{target.name} has no MTP head: most conversions drop it. To fetch only the head: {command}{hint}"


def _entry(target: LanguageModel) -> catalogue.Entry | None:
    return catalogue.by_name(catalogue.origin(target.name, target.folder) or target.name)


def _faster_than_own_head(target: LanguageModel) -> str | None:
    entry = _entry(target)
    if entry is None or not mtp_files.declares_head(target.config) or entry["drafters"][0]["method"] == "mtp":
        return None
    return f"The drafter expected to be fastest for {entry['id']}: add --draft-model {entry['drafters'][0]['id']}"


def _known_drafter(target: LanguageModel, methods: tuple[str, ...]) -> str | None:
    entry = _entry(target)
    for found in [entry] if entry else catalogue.by_shape(target.config):
        for drafter in found["drafters"]:
            if drafter["method"] in methods and drafter["id"] != found["id"]:
                return f"For {found['id']} there is a drafter: add --draft-model {drafter['id']}"
    return None
