"""A run of `train` that makes a head from nothing."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..._checkpoint import files
from ..._drafters.heads import identity
from ..._drafters.heads.head import Tensors
from ..._drafters.heads.layers import TargetShape
from ..._errors import MlxspecError
from ..._files import staged
from ..._model.model import Model
from ..._model.parts import final_norm
from ..._quantization import Quantization
from ..._resolve.convert.tensors import head_quantization, shrink_head
from .data import Data
from .students import NEW_HEADS, Eagle3Student
from .trainer import Trainer
from .workspace import Workspace

DEFAULT_BITS = 8
DRAFT_VOCABULARY = 16384  # A head with an output matrix of its own keeps this many tokens.


class HeadMaking:
    signature: str | None = None
    base: Path | None = None

    def __init__(self, method: str, head_bits: int | None) -> None:
        if method not in NEW_HEADS:
            raise MlxspecError(
                f"--method must be one of {', '.join(NEW_HEADS)}, not {method!r}. Other kinds can only be tuned: "
                "name one with --draft-model."
            )
        self.method = method
        self._quantization = head_quantization(head_bits or DEFAULT_BITS, None)

    def ready(self, target: Model) -> None:
        width = target.output_rows(mx.array([0])).shape[1]
        self._shape = TargetShape(width, len(target.network.layers), target.vocab_size)
        self.student = NEW_HEADS[self.method].new(target, self._shape)
        for tap in self.student.taps:
            target.tap(tap)
        states = target.forward(mx.array([0]), target.make_cache()).hidden
        if any(states[tap].shape != (1, 1, width) for tap in self.student.taps):
            raise MlxspecError(
                "No head could draft for this model: its hidden states are not of the usual form. Choose another model."
            )

    def open(self, workspace: Workspace) -> None:
        if workspace.record["version"] == 1 and self.method == "eagle3":
            self.student = Eagle3Student.new_for_version_1(self.student.target, self._shape)

    def learner(self, files: list[Path]) -> Trainer:
        self._trainer = Trainer(self.student, Data(files))
        return self._trainer

    def write(self, output: Path, record: dict[str, Any]) -> dict[str, Any]:
        """Returns the record as it is stored."""
        trainer = self._trainer
        config, tensors = self.student.export(mx.array(np.sort(trainer.ranked[:DRAFT_VOCABULARY]).astype(np.int32)))
        trainer.load(_rounded(trainer.weights(), self._quantization))
        record = record | {"held_out_acceptance": np.round(trainer.acceptance(), 4).tolist()}
        metadata = {"format": "mlx", files.FORMAT_KEY: str(files.FORMAT_VERSION)}
        if (norm := final_norm(trainer.target.network)) is not None:  # By this, a load tells the target from others.
            metadata[identity.FINGERPRINT_KEY] = json.dumps(identity.fingerprint(norm))
        with staged(output) as stage:
            stage.mkdir()
            (stage / "config.json").write_text(json.dumps(config | {"training": record}, indent=2) + "\n")
            tensors = shrink_head(tensors, mx.float16, self._quantization)
            mx.save_safetensors(str(stage / "model.safetensors"), tensors, metadata)
        return record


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
