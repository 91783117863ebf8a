"""One training run, from a target to a folder that `--draft-model` loads."""

import hashlib
import json
import os
import shlex
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._config import LoadConfig
from ..._drafters import trained
from ..._drafters.mtp import layout as mtp_layout
from ..._engine.opening import open_core, open_target
from ..._errors import MlxspecError, log
from ..._resolve import drafters
from ..._resolve.route import resolve
from ..prompt_sets.entry import Entry
from ..prompt_sets.read import read_entries
from .collect import collect
from .fit import accepted_per_round, describe, fit
from .new_head import HeadMaking
from .tuning import Tuning
from .workspace import Workspace

ANSWERING = 0.5  # This share of the time goes to collecting answers.
MAX_MINUTES = 100_000
USEFUL_ACCEPTANCE = 0.55  # A head whose first token is accepted less often than this gains little on new text.


def train(
    config: LoadConfig,
    method: str | None,
    output: Path,
    minutes: float,
    prompts_file: Path | None,
    report: Callable[[str], None],
) -> None:
    """Tunes the config's `draft_model`. Without one, it makes a head of the kind `method`, by default `mtp`."""
    name = config.model
    if not 0 < minutes <= MAX_MINUTES:
        raise MlxspecError(f"--minutes must be above 0 and at most {MAX_MINUTES}, not {minutes}.")
    new_head = None if config.draft_model else HeadMaking(method or "mtp", config.head_bits)
    _require_absent(output)
    entries = read_entries(prompts_file) if prompts_file else None

    # Hours of answers must not be lost to an overflow, so the target is cast only if the user asks.
    resolved = replace(resolve(config.without_drafter()), dtype=config.dtype)
    source = open_target(resolved)
    job = new_head or Tuning(config.draft_model, method, config, source)
    if new_head and job.method == "mtp" and mtp_layout.declares_head(source.config):
        log.info(f"This trains a new head. To tune the MTP head that came with the model, add -md {name}")
    core = open_core(replace(resolved, target=source))
    if not (rollback := core.target.capabilities.rollback):
        raise MlxspecError(f"Nothing could draft for this model: {rollback.reason}. Choose another model.")
    job.ready(core.target)
    recipe = {
        "--model": name,
        "--adapter-path": config.adapter_path,
        "--method": job.method,
        "--draft-model": job.signature,
        "--prompts": _digest(entries) if entries else None,
    }

    with closing(Workspace(output, recipe)) as workspace:
        job.open(workspace)
        answering = 60 * minutes * ANSWERING
        answer_tokens = collect(core, entries, not new_head, job.student, workspace, answering, report)
        learner = job.learner(workspace.batches())
        # Answering may overrun, so learning is sure of at least half of its share.
        learning = max(60 * minutes - workspace.seconds("answering"), 60 * minutes * (1 - ANSWERING) / 2)
        kept_step = fit(learner, workspace, learning, report)
        record = {
            "target": name,
            "answer_tokens": answer_tokens,
            "steps": learner.steps,
            "kept_step": kept_step,
            "minutes": {phase: round(workspace.seconds(phase) / 60, 1) for phase in ("answering", "learning")},
        }
        record = job.write(output, record)
        workspace.remove()

    if 0 < kept_step < learner.steps:
        report(f"The weights after step {kept_step} of {learner.steps} did best on the held-out answers, and are kept.")
    report(f"Wrote {output}, with {describe(record['held_out_acceptance'])}. {_verdict(record)}")
    if not kept_step:
        log.warning(
            "Learning did not improve the drafter on the held-out answers, so it has the weights that it started with. "
            "More --minutes or more varied --prompts may help."
        )
    # What was trained for an adapter would also be taken for the model without it.
    if (kept_step or new_head) and not config.adapter_path:
        _remember(job, output, resolved.folder)
    ranked = drafters.ranked(source.name, source.folder, source.config, mtp_layout.declares_head(source.config))
    if ranked and ranked[0].id == str(output.resolve()):
        report(f"{name} drafts with it from now on, for as long as it stays there. Elsewhere, use --draft-model.")
    else:
        report(f"Use it with --draft-model {shlex.quote(str(output))}")


def _require_absent(output: Path) -> None:
    if os.path.lexists(output):
        raise MlxspecError(
            f"{output} already exists, and is never overwritten. Remove it or choose another path. To go on from a "
            f"drafter that is there, give --draft-model {shlex.quote(str(output))} and another --output."
        )


def _remember(job: HeadMaking | Tuning, output: Path, target: Path) -> None:
    try:
        trained.remember(job.method, output, target, job.base)
    except OSError as error:
        log.warning(f"{output} will not be found by itself, since {trained.folder()} cannot be written: {error}.")


def _verdict(record: dict[str, Any]) -> str:
    acceptance = record["held_out_acceptance"]
    after = 1 + accepted_per_round(acceptance)
    if "start" in record:
        before = 1 + accepted_per_round(record["start"]["held_out_acceptance"])
        return f"That is about {after:.2f} tokens a round, and it was {before:.2f}."
    if acceptance[0] >= USEFUL_ACCEPTANCE:
        return f"That is about {after:.2f} tokens a round."
    return (
        f"That is about {after:.2f} tokens a round, which gains little: a useful head has {USEFUL_ACCEPTANCE:.0%} or "
        "more at the first depth. Train a new one with several times the --minutes."
    )


def _digest(entries: list[Entry]) -> str:
    return hashlib.sha256(json.dumps([entry.prompt for entry in entries], default=str).encode()).hexdigest()
