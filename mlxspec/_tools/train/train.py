"""One training run, from a target to a folder that `--draft-model` loads."""

import hashlib
import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..._checkpoint import files
from ..._config import LoadConfig
from ..._drafters.heads import identity
from ..._drafters.heads.head import Tensors
from ..._drafters.heads.layers import TargetShape
from ..._drafters.mtp import files as mtp_files
from ..._engine.opening import open_core, open_target
from ..._errors import MlxspecError, log
from ..._files import require_absent, staged
from ..._model.config import Config
from ..._model.model import Model
from ..._model.parts import final_norm
from ..._quantization import Quantization
from ..._resolve.convert.tensors import head_quantization, shrink_head
from ..._resolve.route import resolve
from ..prompt_sets.entry import Entry
from ..prompt_sets.read import read_entries
from . import start
from .collect import collect
from .data import Data
from .fit import accepted_per_round, describe, fit
from .students import STUDENTS, Eagle3Student
from .trainer import Trainer
from .workspace import Workspace

ANSWERING = 0.5  # This share of the time goes to collecting answers.
DRAFT_VOCABULARY = 16384  # A new head with an output matrix of its own keeps this many tokens.
MAX_MINUTES = 100_000


def train(
    load_config: LoadConfig,
    method: str | None,
    draft_model: str | None,
    output: Path,
    minutes: float,
    prompts_file: Path | None,
    head_bits: int,
    report: Callable[[str], None],
) -> None:
    """Without a `method`, the head is of `draft_model`'s kind, or else `mtp`."""
    name = load_config.model
    if method not in (None, *STUDENTS):
        raise MlxspecError(f"--method must be one of {', '.join(STUDENTS)}, not {method!r}.")
    if not 0 < minutes <= MAX_MINUTES:
        raise MlxspecError(f"--minutes must be above 0 and at most {MAX_MINUTES}, not {minutes}.")
    quantization = head_quantization(head_bits, None)
    require_absent(output)
    entries = read_entries(prompts_file) if prompts_file else None
    found = start.find(draft_model, method, load_config) if draft_model else None

    # Hours of answers must not be lost to an overflow, so the target is cast only if the user asks.
    resolved = replace(resolve(load_config.without_drafter()), dtype=load_config.dtype)
    source = open_target(resolved)
    loaded = start.Start(*found, source) if found else None
    method = loaded.kind.name if loaded else method or "mtp"
    if not loaded and method == "mtp" and mtp_files.declares_head(source.config):
        log.info(f"This trains a new head. To start from the MTP head that came with the model, add -md {name}")
    core = open_core(replace(resolved, target=source))
    target = core.target
    shape = TargetShape(target.output_rows(mx.array([0])).shape[1], len(target.network.layers), target.vocab_size)
    student = STUDENTS[method](loaded.network, target) if loaded else STUDENTS[method].new(target, shape)
    _tap(target, student.taps, shape.width)
    recipe = {
        "--model": name,
        "--adapter-path": load_config.adapter_path,
        "--method": method,
        "--draft-model": loaded.signature if loaded else None,
        "--prompts": _digest(entries) if entries else None,
    }

    with closing(Workspace(output, recipe)) as workspace:
        if workspace.record["version"] == 1 and method == "eagle3":
            student = Eagle3Student.new_for_version_1(target, shape)
            _tap(target, student.taps, shape.width)
        collect(core, entries, student.taps, workspace, 60 * minutes * ANSWERING, report)
        trainer = Trainer(student, Data(workspace.batches()))
        before = trainer.acceptance() if loaded else None
        # Answering may overrun, so learning is sure of at least half of its share.
        learning = max(60 * minutes - workspace.seconds("answering"), 60 * minutes * (1 - ANSWERING) / 2)
        kept_step = fit(trainer, workspace, learning, report)

        frequent = mx.array(np.sort(trainer.ranked[:DRAFT_VOCABULARY]).astype(np.int32))
        config, tensors, metadata = loaded.export() if loaded else (*student.export(frequent), {})
        trainer.load(_rounded(trainer.weights(), quantization))
        acceptance = trainer.acceptance()
        record = {
            "target": name,
            "answer_tokens": trainer.answer_tokens,
            "steps": trainer.steps,
            "kept_step": kept_step,
            "minutes": {phase: round(workspace.seconds(phase) / 60, 1) for phase in ("answering", "learning")},
            "held_out_acceptance": np.round(acceptance, 4).tolist(),
        }
        if before:
            record["start"] = {"head": draft_model, "held_out_acceptance": np.round(before, 4).tolist()}
        tensors = shrink_head(tensors, mx.float16, quantization)
        _save(output, config | {"training": record}, tensors, metadata, final_norm(target.network))
        workspace.remove()

    if 0 < kept_step < trainer.steps:
        report(f"The weights after step {kept_step} of {trainer.steps} did best on the held-out answers, and are kept.")
    _warn_unless_improved(record, head_bits)
    report(f"Wrote {output}, with {describe(acceptance)}. Use it with --draft-model {output}")


def _warn_unless_improved(record: dict[str, Any], head_bits: int) -> None:
    if not record["kept_step"]:
        log.warning(
            "Learning did not improve the head on the held-out answers, so it has the weights that it started with. "
            "More --minutes or more varied --prompts may help."
        )
    if "start" in record:
        before = record["start"]["held_out_acceptance"]
        if accepted_per_round(record["held_out_acceptance"]) < accepted_per_round(before):
            log.warning(
                f"Once rounded to {head_bits} bits, this head is worse than {record['start']['head']}, which has "
                f"{describe(before)}. Keep using that one, or train again with more --minutes or --head-bits."
            )


def _digest(entries: list[Entry]) -> str:
    return hashlib.sha256(json.dumps([entry.prompt for entry in entries], default=str).encode()).hexdigest()


def _tap(target: Model, taps: list[int], width: int) -> None:
    """Makes the target report these hidden states, and refuses a target that no head could draft for."""
    for tap in taps:
        target.tap(tap)
    states = target.forward(mx.array([0]), target.make_cache()).hidden
    rollback = target.capabilities.rollback
    if not rollback or any(states[tap].shape != (1, 1, width) for tap in taps):
        problem = rollback.reason or "its hidden states are not of the usual form"
        raise MlxspecError(f"No head could draft for this model: {problem}. Choose another model.")


def _rounded(weights: Tensors, quantization: Quantization | None) -> Tensors:
    """Returns the values that the weights will have once they are saved."""
    saved = shrink_head(weights, mx.float16, quantization)
    rounded = {}
    for name in weights:
        x = saved[name]
        if quantization and x.dtype == mx.uint32:
            stem = name.removesuffix("weight")
            x = mx.dequantize(x, saved[f"{stem}scales"], saved[f"{stem}biases"], **vars(quantization))
        rounded[name] = x.astype(mx.float32)
    return rounded


def _save(output: Path, config: Config, tensors: Tensors, metadata: dict[str, str], norm: mx.array | None) -> None:
    """`norm` is the target's final norm, by which a load tells that target from others."""
    metadata = metadata | {"format": "mlx", files.FORMAT_KEY: str(files.FORMAT_VERSION)}
    if norm is not None:
        metadata[identity.FINGERPRINT_KEY] = json.dumps(identity.fingerprint(norm))
    with staged(output) as stage:
        stage.mkdir()
        (stage / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        mx.save_safetensors(str(stage / "model.safetensors"), tensors, metadata)
