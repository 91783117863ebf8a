"""How to get a drafter for a model that is about to run without one."""

import shlex
from collections.abc import Collection
from pathlib import Path

from .._drafters.mtp import layout as mtp_layout
from .._model.config import Config
from . import catalogue


def lost_head(name: str, folder: Path | None, config: Config) -> str | None:
    """Says how to get back the MTP head of a model whose original has one."""
    if not mtp_layout.declares_head(config):
        return None
    if folder is None:
        return "mlx_lm.load drops the MTP head. Give mlxspec the model's folder or Hub id instead."
    origin = catalogue.origin(name, folder)
    if origin == name:
        origin = None
    origins = [origin] if origin else [entry["id"] for entry in catalogue.by_shape(config)]
    command = f"mlxspec add-head --model {shlex.quote(name)} --hf-path {origin or 'ORIGINAL-REPOSITORY'}"
    hint = f" (probably {' or '.join(origins)})" if origins and not origin else ""
    return f"{name} has no MTP head: most conversions drop it. To fetch only the head: {command}{hint}"


def listed_drafter(name: str, folder: Path | None, config: Config, methods: Collection[str]) -> str | None:
    """Names a drafter that the catalogue has for this model or, if it is not known, for one of its shape."""
    entry = catalogue.of_model(name, folder)
    for found in [entry] if entry else catalogue.by_shape(config):
        for drafter in found["drafters"]:
            if drafter["method"] in methods and drafter["id"] != found["id"]:
                return f"For {found['id']} there is a drafter: add --draft-model {drafter['id']}"
    return None
