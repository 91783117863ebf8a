"""A tuned drafter's folder. It holds the difference from a base, and enough to know that base and its target again."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from pydantic import BaseModel, ValidationError

from .._checkpoint import files
from .._checkpoint.language_model import LanguageModel
from .._errors import MlxspecError, WrongTargetError
from .._files import staged
from .._model import parts
from .._model.config import Config, text_config
from . import difference, packing
from .heads import identity
from .heads.head import Tensors, parameters

MODEL_TYPE = "mlxspec_difference"
VERSION = 1
WEIGHTS = "model.safetensors"
MARKS_KEY = "mlxspec_marks"
SAMPLED_MATRICES = 16
SAMPLED_WEIGHTS = 32


class Description(BaseModel):
    """This is the folder's config.json."""

    model_type: str = MODEL_TYPE
    version: int = VERSION
    method: str
    base: str  # This is a value for --draft-model.
    head_bits: int | None = None  # The base was loaded with this --head-bits.
    target: str
    training: dict[str, Any] = {}


class Marks(BaseModel):
    """What tells the base and the target from others. Values are compared loosely, as devices round differently."""

    target_shape: list[int | None]
    target_norm: list[float]  # It is empty if the family has no final norm by that name.
    bits: dict[str, int | None]  # These are the widths of some of the base's matrices.
    weights: list[float]  # These are their first few values.


def is_difference(config: Config) -> bool:
    return config.get("model_type") == MODEL_TYPE


def _shape(target: LanguageModel) -> list[int | None]:
    text = text_config(target.config)
    return [len(target.network.layers), text.get("hidden_size"), text.get("vocab_size")]


def _first_weights(layers: difference.Layers, paths: list[str]) -> list[float]:
    rows = [parts.rows(layers[path], mx.array([0]))[0, :SAMPLED_WEIGHTS].astype(mx.float32) for path in paths]
    return np.concatenate(rows).tolist()


def _origins(base: nn.Module) -> Tensors:
    """Returns all that a difference may hold, with the values that would change nothing."""
    layers = {path: layer for path, layer in base.named_modules() if difference.can_change(layer)}
    return {name: x.astype(mx.float16) for name, x in difference.nothing(layers).items()} | parameters(base)


def write(folder: Path, description: Description, learned: Tensors, base: nn.Module, target: LanguageModel) -> None:
    """`base` is the network that was tuned, at the bits that it ran with. The folder must not exist yet."""
    layers = dict(base.named_modules())
    matrices = sorted(path for path in difference.paths(learned) if layers[path].weight.ndim == 2)
    sampled = matrices[:: 1 + len(matrices) // SAMPLED_MATRICES]
    norm = parts.final_norm(target.network)
    marks = Marks(
        target_shape=_shape(target),
        target_norm=[] if norm is None else identity.fingerprint(norm),
        bits={path: getattr(layers[path], "bits", None) for path in sampled},
        weights=_first_weights(layers, sampled),
    )
    tensors = packing.packed(learned, _origins(base))
    with staged(folder) as stage:
        stage.mkdir()
        (stage / "config.json").write_text(description.model_dump_json(indent=2) + "\n", encoding="utf-8")
        mx.save_safetensors(str(stage / WEIGHTS), tensors, {MARKS_KEY: marks.model_dump_json()})


@dataclass(frozen=True)
class StoredDifference:
    folder: Path
    description: Description

    @classmethod
    def of(cls, folder: Path, config: Config) -> Self:
        version = config.get("version")
        if isinstance(version, int) and version > VERSION:
            raise MlxspecError(f"{folder} is a tuned drafter of version {version}, from a newer mlxspec. Upgrade.")
        try:
            return cls(folder, Description.model_validate(config))
        except ValidationError as error:
            setting = error.errors()[0]["loc"][0]
            raise MlxspecError(f"In {folder / 'config.json'}, {setting} is missing or wrong. Restore it.") from error

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.of(folder, files.read_config(folder, str(folder)))

    def _marks(self) -> Marks:
        path = self.folder / WEIGHTS
        try:
            return Marks.model_validate_json(files.header(path).metadata.get(MARKS_KEY, ""))
        except ValidationError as error:
            raise MlxspecError(f"{path} is not the file that `mlxspec train` wrote there. Restore it.") from error

    def require_target(self, target: LanguageModel) -> None:
        marks = self._marks()
        norm = parts.final_norm(target.network)
        is_same = norm is None or identity.are_close(marks.target_norm, identity.fingerprint(norm))
        if marks.target_shape != _shape(target) or not is_same:
            raise WrongTargetError(
                f"{self.folder} was tuned for {self.description.target}, and {target.name} is another model. Use "
                f"--draft-model {self.description.base}, or tune that for this target with `mlxspec train`."
            )

    def tensors(self, base: nn.Module) -> Tensors:
        """Returns the difference, after checking that it was made from `base`, whose weights must have been read."""
        marks = self._marks()
        layers = dict(base.named_modules())
        bits = {path: getattr(layers[path], "bits", None) for path in marks.bits if path in layers}
        if bits.keys() == marks.bits.keys() and bits != marks.bits:
            raise self._wrong_base(f"it has {_in_words(bits)}, and had {_in_words(marks.bits)}")
        if bits != marks.bits:
            raise self._wrong_base("its shapes differ")
        if not identity.are_close(marks.weights, _first_weights(layers, list(marks.bits))):
            raise self._wrong_base("its weights differ")
        try:
            return packing.unpacked(files.read_tensors(self.folder / WEIGHTS), _origins(base))
        except (LookupError, ValueError, zlib.error) as error:
            raise self._wrong_base("its shapes differ, or the difference is damaged") from error

    def _wrong_base(self, reason: str) -> MlxspecError:
        return MlxspecError(
            f"{self.folder} was tuned from another {self.description.base} than is loaded now: {reason}. Name the "
            "right one as `base` in its config.json, leave out --head-bits, or tune this one with `mlxspec train`."
        )


def _in_words(bits: dict[str, int | None]) -> str:
    widths = sorted({width for width in bits.values() if width})
    return f"{' and '.join(map(str, widths))} bits" if widths else "unquantized weights"
