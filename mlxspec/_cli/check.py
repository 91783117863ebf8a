"""`mlxspec check`."""

import json
from typing import Annotated

from typer import Exit, Option

from .._config import LoadConfig
from .._errors import MlxspecError
from . import flags, terminal


@flags.with_flags(flags.without(flags.MODELS, "model", "num_draft_tokens", "max_draft_tokens"), flags.CACHE)
def check(
    config: LoadConfig,
    model: Annotated[str | None, Option(help="Short name, Hub id or folder. Without it, test this machine.")] = None,
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", help="Check with this prompt. Repeatable.")] = None,
    max_tokens: Annotated[int, Option("--max-tokens", "-m", min=8, help="Longest reply.")] = 48,
    as_json: flags.Json = False,
) -> None:
    """Say whether a pairing is healthy, or with no model, whether this machine's back end is. Exits 1 if not."""
    from .. import _machine
    from .._tools.check import machine, pairing

    if model is None and config.draft_model:
        raise MlxspecError("--draft-model needs its target. Give that as --model.")
    if model is None:
        found = machine.check(config.backend)
    else:
        found = pairing.check(config.updated(model=model, max_tokens=max_tokens), prompt or [])
    findings, about = [], _machine.describe()
    for finding in found:
        findings.append(finding)
        if not as_json:
            print(terminal.inert(f"{finding.status:<8}{finding.name}: {finding.detail}"), flush=True)
    healthy = all(finding.status != "FAILED" for finding in findings)
    if as_json:
        rows = [{"name": finding.name, "status": finding.status, "detail": finding.detail} for finding in findings]
        print(json.dumps({"version": 1, "healthy": healthy, "machine": about, "findings": rows}))
    else:
        print(f"{'Healthy' if healthy else 'Not healthy'}. {_machine.in_words(about)}")
    raise Exit(0 if healthy else 1)
