"""How a report names things. It is made to be posted, so it has no local path, and none of the user's text unasked."""

import os
from pathlib import Path
from typing import Any

from ..._engine.core import EngineCore
from ..._resolve import catalogue, hub_cache, inventory

PATH_SETTINGS = ("model", "draft_model", "adapter_path")
LEFT_OUT = "(left out)"


def name(given: Any) -> str:
    """A folder goes by its last part, or by its repository if it is in the Hub's cache."""
    path = os.path.abspath(os.path.expanduser(given))
    if not os.path.exists(path):
        return str(given)
    repo = hub_cache.known_as(path)
    return Path(path).name if repo == path else repo


def settings(own: dict[str, Any], with_prompts: bool) -> dict[str, Any]:
    shown = own | {key: name(own[key]) for key in PATH_SETTINGS if own.get(key)}
    if with_prompts:
        return shown
    if own.get("system_prompt"):
        shown["system_prompt"] = LEFT_OUT
    if variables := own.get("chat_template_config"):
        shown["chat_template_config"] = {
            key: value if isinstance(value, int | float | None) else LEFT_OUT for key, value in variables.items()
        }
    return shown


def arm_name(arm: str, drafters: list[str | None]) -> str:
    """In a log, a drafter whose last part another has too goes by its whole path. Here it gets a number."""
    for number, drafter in enumerate(drafters, 1):
        if drafter and "/" in drafter and name(drafter) != drafter:
            arm = arm.replace(f"({drafter})", f"({name(drafter)} {number})")
    return arm


def _with_origin(given: str, folder: Any) -> str:
    """A folder's name may say nothing of the model in it."""
    shown = name(given)
    origin = catalogue.origin(given, folder if isinstance(folder, Path) else None)
    return f"{shown} (from {origin})" if origin and Path(origin).name.lower() not in shown.lower() else shown


def model(core: EngineCore) -> dict[str, Any]:
    source = core.source
    return {"name": _with_origin(source.name, source.folder), "bits": inventory.bits_of(source.config)}


def drafter(core: EngineCore) -> str | None:
    """The core's drafter with weights, if it has one."""
    method = next((method.name for method in core.methods if not method.is_lookup), None)
    if method is None:
        return None
    local = core.resolved.drafters[0]
    if local.source is None:
        return "its own MTP head"
    shown = _with_origin(local.name, local.source)
    return shown if method == "draft-model" else f"the {method} head {shown}"
