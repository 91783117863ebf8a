"""A run of `train` that tunes an existing drafter."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..._checkpoint.files import read_tensors
from ..._checkpoint.language_model import LanguageModel
from ..._config import LoadConfig
from ..._drafters import difference
from ..._drafters.heads import quantize
from ..._drafters.heads.head import Tensors
from ..._drafters.loading import LocalDrafter, open_drafter, stored_head
from ..._drafters.registry import format_of
from ..._errors import MlxspecError, OptionError, log
from ..._model.config import text_config
from ..._model.model import Model
from ..._resolve import advice, hub_cache
from ..._resolve.route import resolve_drafter
from .answers import Example
from .data import Data
from .fit import BEST, STATE, write_tensors
from .memory import require_room
from .pieces import complete
from .tuner import BATCH_ROWS, Tuner
from .workspace import Workspace

OLD_WEIGHT = "weight."  # In a workspace of version 2, the state has whole trained matrices under this prefix.


def _named(name: str, method: str | None, config: LoadConfig, target: LanguageModel) -> tuple[LocalDrafter, str]:
    """Returns the drafter and the method to open it with. A model as wide as the target stands for its MTP head."""
    if method is None:
        drafter = resolve_drafter(name, config.updated(method="mtp"))
        if drafter.difference:
            return drafter, "auto"
        if head := stored_head(drafter, "mtp"):
            kind, stored = head
            width = text_config(stored.config).get("hidden_size")
            is_whole_model = kind.name == "mtp" and stored.config and not format_of(stored.config)
            if not is_whole_model or width == text_config(target.config).get("hidden_size"):
                return drafter, kind.name
    method = method or "auto"
    return resolve_drafter(name, config.updated(method=method)), method


class Tuning:
    def __init__(self, name: str, method: str | None, config: LoadConfig, target: LanguageModel) -> None:
        """Checks the drafter against the target, whose weights need not have been read."""
        drafter, method = _named(name, method, config, target)
        is_own_draft_model = method == "auto" and drafter.source == target.folder and not drafter.difference
        if is_own_draft_model and (remedy := advice.lost_head(name, target.folder, target.config)):
            raise MlxspecError(remedy)
        self._drafter = replace(drafter, for_any_target=True)
        config = config.updated(method=method)
        try:
            self._opened = open_drafter(self._drafter, target, config)
        except OptionError as error:
            if error.option != "head_bits":
                raise
            self._opened = open_drafter(self._drafter, target, config.updated(head_bits=None))
            bits = min(quantize.stored_bits(self._opened.network))
            log.warning(f"{name} is tuned at the {bits} bits that it is stored with. Leave out --head-bits.")
        if config.head_bits and self._opened.method == "draft-model":
            log.warning(f"--head-bits applies to a head, and {name} is a draft model. Leave it out.")
        self._name = name
        self._target = target
        self.method = self._opened.method
        self.signature: str | None = self._opened.signature
        self.base = drafter.source if isinstance(drafter.source, Path) else None

    def ready(self, target: Model) -> None:
        self._tuner = Tuner(self._opened, target)
        self.student = self._tuner.student
        require_room(self.student, self._name)

    def open(self, workspace: Workspace) -> None:
        """Version 2 trained whole matrices. They replace the base's, and tuning goes on from there."""
        path = workspace.folder / STATE
        state = read_tensors(path) if path.exists() else {}
        if not any(name.startswith(OLD_WEIGHT) for name in state):
            return
        tuner = self._tuner
        first = tuner.state()
        if (workspace.folder / BEST).exists() and not difference.paths(best := read_tensors(workspace.folder / BEST)):
            steps = best.pop("steps")
            tuner.go_on_from(difference.replacing(tuner.base, best))
            write_tensors(workspace, BEST, tuner.difference() | {"steps": steps})
        weights = {name.removeprefix(OLD_WEIGHT): x for name, x in state.items() if name.startswith(OLD_WEIGHT)}
        tuner.go_on_from(difference.replacing(tuner.base, weights))
        write_tensors(workspace, STATE, tuner.state() | {"steps": state["steps"]})
        tuner.restore(first)

    def learner(self, files: list[Path]) -> "TuningLearner":
        self._learner = TuningLearner(self._tuner, Data(files, BATCH_ROWS))
        self._before = self._learner.acceptance()
        return self._learner

    def write(self, output: Path, record: dict[str, Any]) -> dict[str, Any]:
        """Returns the record as it is stored."""
        record = record | {
            "held_out_acceptance": np.round(self._learner.acceptance(), 4).tolist(),
            "start": {"head": self._name, "held_out_acceptance": np.round(self._before, 4).tolist()},
        }
        base = self._drafter.name
        if hub_cache.is_local(base):
            base = os.path.abspath(os.path.expanduser(base))
        self._tuner.write(output, base, self._target, record)
        return record


class TuningLearner:
    """A tuner as `fit` uses it."""

    def __init__(self, tuner: Tuner, data: Data) -> None:
        self._tuner = tuner
        self._data = data
        self._held_out = data.held_out()
        self.state = tuner.state
        self.restore = tuner.restore
        self.weights = tuner.difference

    @property
    def steps(self) -> int:
        return self._tuner.steps

    def initialize(self) -> None:
        """It starts as the drafter is."""

    def batches(self) -> Iterator[list[Example]]:
        return self._data.batches(self.steps)

    def step(self, examples: list[Example], progress: float) -> None:
        complete(self._tuner.step(examples, progress))
        mx.clear_cache()

    def acceptance(self) -> list[float]:
        return complete(self._tuner.score(self._held_out)).acceptance

    def load(self, weights: Tensors) -> None:
        self._tuner.go_on_from(weights)
