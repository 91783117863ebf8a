"""Opens whatever `--draft-model` names, and checks it against its target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .._checkpoint import files, language_model
from .._checkpoint.language_model import LanguageModel
from .._decode.draft import DrafterSpec
from .._decode.vocabulary import difference
from .._errors import MlxspecError, OptionError, TokenizerMismatchError, log
from .._model.model import Model
from .._model.parts import signature, weight_bytes
from .._quantization import UNQUANTIZED
from .._resolve import catalogue, hub
from .._resolve.fetch import fetch
from . import cross_tokenizer, draft_model, vocabulary
from .heads import quantize
from .heads.head import HeadCheckpoint
from .heads.head_format import HeadFormat
from .mtp import files as mtp_files
from .mtp.drafter import MTP
from .registry import build_head, read_head

LARGEST_SHARE = 1 / 3  # A draft model with more than this share of the target's weights rarely pays.


@dataclass(frozen=True)
class DraftConfig:
    """What the user asked of the drafter."""

    method: str = "auto"
    draft_vocab: int | None = None
    any_tokenizer: bool = False
    trust_remote_code: bool = False
    head_bits: int | None = None

    @classmethod
    def among(cls, settings: dict[str, Any]) -> "DraftConfig":
        """Picks its fields out of `load`'s keywords."""
        return cls(**{name: settings[name] for name in vars(cls()) if name in settings})


@dataclass(frozen=True)
class Candidate:
    """A drafter that fits its target, with its weights not yet read."""

    name: str
    network: nn.Module
    finish: Callable[[Model], DrafterSpec]


def head_candidate(
    kind: HeadFormat, stored: HeadCheckpoint, target: LanguageModel, draft_config: DraftConfig
) -> Candidate:
    head = build_head(kind, stored, target)
    draft_vocab = draft_config.draft_vocab
    if draft_vocab and not kind.shares_output(head):
        raise OptionError(
            "draft_vocab", f"cannot apply: this {kind.name} head has an output matrix of its own. Leave it out."
        )
    # A calibration is named after the weights as they are stored, and after what the user asked for.
    identity = f"{signature(head)} {draft_vocab}"
    if draft_config.head_bits:
        identity += f" {draft_config.head_bits} bits"
    _quantize(head, stored, draft_config.head_bits)

    def finish(model: Model) -> DrafterSpec:
        return replace(head_method(kind, head, model, draft_vocab, _special(target)), identity=identity)

    return Candidate(kind.name, head, finish)


def head_method(
    kind: HeadFormat, head: nn.Module, model: Model, draft_vocab: int | None, special: list[int]
) -> DrafterSpec:
    """Ready a head to run beside its target, with the output matrix that it should read."""
    bytes_read = quantize.bytes_read(head)
    needs_range = kind.overflows_float16 and model.dtype == mx.float16
    model.adopt(head, mx.bfloat16 if needs_range else None)
    method = kind.method(head, model, vocabulary.whole(model.output_matrix))
    size = weight_bytes(head)
    if kind.shares_output(head):
        bytes_read += model.output_bytes
        trimmed = None
        if draft_vocab:
            trimmed = vocabulary.trim(model, draft_vocab, special)
        elif not method.one_pass:  # One pass reads the matrix once, so trimming saves less than its misses cost.
            trimmed = vocabulary.trim_if_it_pays(model, model, special)
        if trimmed:
            method = kind.method(head, model, trimmed)
            bytes_read -= trimmed.bytes_saved
            size += trimmed.bytes_copied
    return replace(method, relative_cost=bytes_read / model.weight_bytes, network=head, size=size)


def _quantize(head: nn.Module, stored: HeadCheckpoint, bits: int | None) -> None:
    """By default, only a published 16-bit head is quantized. One that mlxspec wrote has the width its user chose."""
    if bits is None:
        if quantize.is_16_bit(head) and files.FORMAT_KEY not in stored.metadata:
            log.info(
                f"The 16-bit draft head is quantized to {quantize.DEFAULT_BITS} bits as it loads, which makes drafts "
                "cheaper and cannot change the text. --head-bits 16 keeps it as it is."
            )
            quantize.quantize(head, quantize.DEFAULT_BITS)
    elif stored_bits := quantize.stored_bits(head):
        if bits not in stored_bits:
            raise OptionError(
                "head_bits",
                f"cannot be {bits}: the head in {stored.where} is quantized to {min(stored_bits)} bits already. "
                "Use the original head, or leave it out.",
            )
    elif bits != UNQUANTIZED:
        quantize.quantize(head, bits)


def _special(model: LanguageModel) -> list[int]:
    return [*model.tokenizer.eos_token_ids, *model.tokenizer.get_added_vocab().values()]


def _model_candidate(small: LanguageModel, target: LanguageModel, draft_config: DraftConfig) -> Candidate:
    differs = difference(target.tokenizer, small.tokenizer)
    if differs and not draft_config.any_tokenizer:
        raise TokenizerMismatchError(
            f"The draft model {small.name} has another tokenizer: {differs}. Use a small model of the target's "
            "own family, or pass --any-tokenizer to draft through text."
        )
    share = weight_bytes(small.network) / weight_bytes(target.network)
    if share > LARGEST_SHARE:
        log.warning(
            f"The draft model's weights are {share:.0%} of the target's, so drafting will probably cost more "
            "than it saves. Use a smaller or quantized drafter (a tenth is good), or --method ngram."
        )

    def finish(model: Model) -> DrafterSpec:
        drafter = Model(small.network, small.config, model.backend)
        if not (rollback := drafter.capabilities.rollback):
            raise MlxspecError(f"{small.name} cannot draft: {rollback.reason}. Use another drafter, or --method ngram.")
        if draft_config.draft_vocab:
            trimmed = vocabulary.trim(drafter, draft_config.draft_vocab, _special(small))
        else:
            trimmed = vocabulary.trim_if_it_pays(drafter, model, _special(small))
        method = replace(
            draft_model.method(drafter, trimmed),
            relative_cost=share - (trimmed.bytes_saved / model.weight_bytes if trimmed else 0),
            network=small.network,
            size=drafter.weight_bytes + (trimmed.bytes_copied if trimmed else 0),
            identity=f"{drafter.signature} {draft_config.draft_vocab}",
        )
        return cross_tokenizer.method(method, target.tokenizer, small.tokenizer) if differs else method

    return Candidate("draft-model", small.network, finish)


def open_drafter(source: Any, target: LanguageModel, draft_config: DraftConfig) -> Candidate:
    if isinstance(source, tuple):
        return _model_candidate(language_model.from_objects(*source[:2]), target, draft_config)
    if isinstance(source, nn.Module):
        log.warning("The draft model came without its tokenizer, which cannot be checked. Pass (model, tokenizer).")
        return _model_candidate(language_model.from_objects(source, target.tokenizer), target, draft_config)
    name = catalogue.shipped(str(source))
    found = find_drafter(name, draft_config)
    if isinstance(found, Path):
        small = language_model.open_folder(found, name, draft_config.trust_remote_code)
        return _model_candidate(small, target, draft_config)
    return head_candidate(*found, target, draft_config)


def find_drafter(name: str, draft_config: DraftConfig) -> tuple[HeadFormat, HeadCheckpoint] | Path:
    """Returns the head that `name` holds, or else the folder of a language model."""
    if name.endswith(".safetensors") and hub.is_local(name):
        return MTP, HeadCheckpoint.read(name, {}, [Path(name).expanduser()])
    folder = fetch(name, draft_config.method, draft_config.trust_remote_code)
    if head := read_head(folder, name):
        return head
    config = language_model.read_config(folder, name)
    if draft_config.method == "mtp" and (stored := mtp_files.find(folder, name, config)):
        mtp_files.note_target(stored, sorted(folder.glob("model*.safetensors")), config)
        return MTP, stored
    return folder
