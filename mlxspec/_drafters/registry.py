"""Every way to draft, and reading a head from its folder."""

import json
from pathlib import Path

import mlx.nn as nn

from .._checkpoint import files, pickled
from .._checkpoint.language_model import LanguageModel, read_config
from .._errors import MlxspecError, brief
from .._model import ternary
from .._model.config import Config
from .._model.parts import final_norm
from .._views import view
from . import kinds, lookup
from .assistant.drafter import ASSISTANT
from .block import kinds as block_kinds
from .block.drafter import BLOCK_FORMATS
from .eagle.drafter import EAGLE, EAGLE3, PEAGLE
from .heads.head import HeadCheckpoint
from .heads.head_format import HeadFormat
from .heads.identity import FINGERPRINT_KEY, require_same_target
from .medusa.drafter import MEDUSA
from .mtp.drafter import MTP

LOOKUPS = {"ngram": lookup.ngram, "suffix": lookup.suffix}  # These need no weights, so every engine has them.
# `kinds.py` tells which of these a checkpoint holds.
HEAD_FORMATS = [MTP, ASSISTANT, MEDUSA, *BLOCK_FORMATS, PEAGLE, EAGLE3, EAGLE]


def format_of(config: Config, names: set[str] | None = None) -> HeadFormat | None:
    """Returns None for a language model."""
    name = kinds.kind_of(config, names or ())
    return next((kind for kind in HEAD_FORMATS if kind.name == name), None)


def _has_block_tensors(config: Config, shards: list[Path]) -> bool:
    return block_kinds.kind_of(config, [name for shard in shards for name in files.header(shard).tensors]) is not None


def read_head(folder: Path, name: str) -> tuple[HeadFormat, HeadCheckpoint] | None:
    """Returns the head in a folder that holds nothing else, or None if it holds a language model."""
    shards = files.weight_files(folder)
    if not shards and (sides := files.side_files(folder)):
        config = read_config(folder, name) if (folder / "config.json").exists() else {}
        return MTP, HeadCheckpoint.read(name, config, sides)
    config = read_config(folder, name)
    # A head's config may look like a model's. EAGLE-1's is that of a model with one layer.
    if not (format_of(config) or config.get("num_hidden_layers") == 1 or _has_block_tensors(config, shards)):
        return None
    if (folder / "peagle_config.json").exists():  # SpecForge keeps some of the settings there.
        config |= files.read_json(folder / "peagle_config.json")

    pickles = [path for pattern in pickled.PATTERNS for path in sorted(folder.glob(pattern))]
    others = sorted(folder.glob("medusa_lm_head.safetensors"))
    if pickles and not shards and not others:
        tensors = {key: x for path in pickles for key, x in pickled.read_tensors(path).items()}
        stored = HeadCheckpoint(name, config, tensors)
    else:
        stored = HeadCheckpoint.read(name, config, others or files.shards(folder, name))
    kind = format_of(config, set(stored.tensors))
    return (kind, stored) if kind else None


def build_head(kind: HeadFormat, stored: HeadCheckpoint, target: LanguageModel | None) -> nn.Module:
    """Returns the head's network, filled and checked. It is checked against `target` too, if there is one."""
    try:
        head = kind.build(stored, target)
        # A ternary pack was trained on from the model whose heads it uses, so its norm is no longer that one's.
        is_comparable = target and FINGERPRINT_KEY in stored.metadata and not ternary.is_pack(target.config)
        if target and is_comparable and (norm := final_norm(target.network)) is not None:
            require_same_target(json.loads(stored.metadata[FINGERPRINT_KEY]), norm, stored.where)
        return view(head)
    except MlxspecError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise MlxspecError(
            f"The config of the {kind.name} head in {stored.where} is broken: {brief(error)}. "
            "Add or fix that setting, or download the head again."
        ) from error
