"""Opens a drafter of any kind that is on this machine, and checks it against its target."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .._backends.base import read_weights
from .._checkpoint import files, language_model
from .._checkpoint.language_model import LanguageModel
from .._config import LoadConfig
from .._decode.draft import DrafterSpec
from .._decode.vocabulary import difference as tokenizer_difference
from .._errors import MlxspecError, OptionError, TokenizerMismatchError, log
from .._model.model import Model
from .._model.parts import signature, weight_bytes
from .._model.probe import Verdict
from .._quantization import UNQUANTIZED
from . import cross_tokenizer, difference, draft_model, trained, vocabulary
from .heads import quantize
from .heads.head import HeadCheckpoint, Tensors
from .heads.head_format import HeadFormat
from .heads.identity import FINGERPRINT_KEY
from .mtp import files as mtp_files
from .mtp.drafter import MTP
from .registry import build_head, read_head
from .stored_difference import StoredDifference

LARGEST_SHARE = 1 / 3  # A draft model with more than this share of the target's weights rarely pays.


@dataclass(frozen=True)
class LocalDrafter:
    name: str
    # This is a folder, the file of an MTP head, or a model that the caller loaded. None means the target's own head.
    source: Path | tuple[Any, ...] | nn.Module | None
    added_head: Path | None = None  # `add-head` keeps the MTP head of the model in question here.
    difference: StoredDifference | None = None  # A tuned drafter is this, and the other fields are its base's.
    for_any_target: bool = False  # It is about to be tuned, so it may have been made for another model of this shape.


@dataclass(frozen=True)
class OpenedDrafter:
    """A drafter that fits its target, with its weights not yet read."""

    method: str
    network: nn.Module  # It has no difference in it.
    signature: str  # This names its weights as they are stored.
    ready: Callable[[nn.Module, Model], DrafterSpec]  # It takes that network, or a tuned view of it.
    bits: int | None = None  # It is quantized to this width as it is read.
    head_bits: int | None = None  # This is what was asked for.
    tokenizers: tuple[Any, Any] | None = None  # These are the target's and its own, if they differ.
    learned: Tensors | None = None  # This difference is applied to it.

    def read(self) -> nn.Module:
        """Returns the network at the bits that it runs with."""
        if self.bits and not quantize.stored_bits(self.network):
            quantize.read_quantized(self.network, self.bits)
        read_weights(self.network)
        return self.network

    def finish(self, target: Model) -> DrafterSpec:
        """With a difference, the base's network stays as it is, so this may be called again with another."""
        network = self.read()
        return self.ready(network if self.learned is None else difference.applied(network, self.learned), target)


def open_drafter(drafter: LocalDrafter, target: LanguageModel, config: LoadConfig) -> OpenedDrafter:
    """A drafter that has been tuned for this target is opened as tuned, even if only its base was named."""
    if named := drafter.difference:
        if not drafter.for_any_target:
            named.require_target(target)
        own = named.description
        as_tuned = config.updated(method=own.method, head_bits=config.head_bits or own.head_bits)
        opened = _open(replace(drafter, for_any_target=True), target, as_tuned)
    else:
        opened = _open(drafter, target, config)
    if config.method not in ("auto", opened.method):
        raise OptionError(
            "method",
            f"{config.method} does not fit {{}}, which is a drafter of kind {opened.method}. "
            "Leave out the method, or give another drafter.",
            "draft_model",
        )
    if opened.method == "assistant" and target.ranks:
        raise MlxspecError("An assistant reads the target's cache, which is sharded. Use another drafter.")
    if config.untuned:
        return opened
    return replace(opened, learned=named.tensors(opened.read()) if named else _found_difference(opened, target))


def _found_difference(opened: OpenedDrafter, target: LanguageModel) -> Tensors | None:
    for stored in trained.differences(target.folder):
        if stored.description.method == opened.method:
            with suppress(MlxspecError):  # It is for another base or target.
                stored.require_target(target)
                learned = stored.tensors(opened.read())
                log.info(f"The drafter is tuned for this model by {stored.folder}. --untuned leaves that out.")
                return learned
    return None


def _open(drafter: LocalDrafter, target: LanguageModel, config: LoadConfig) -> OpenedDrafter:
    source = drafter.source
    if source is None:
        own = target.folder and mtp_files.find(target.folder, target.name, target.config, drafter.added_head)
        if not own:
            raise MlxspecError(f"{target.name} has no MTP head. `mlxspec add-head` fetches one that was dropped.")
        return _open_head(MTP, own, target, config)
    if isinstance(source, tuple):
        small = language_model.from_objects(*source[:2])
    elif isinstance(source, nn.Module):
        log.warning("The draft model came without its tokenizer, which cannot be checked. Pass (model, tokenizer).")
        small = language_model.from_objects(source, target.tokenizer)
    elif head := stored_head(drafter, config.method):
        kind, stored = head
        if drafter.for_any_target:
            stored.metadata.pop(FINGERPRINT_KEY, None)
        return _open_head(kind, stored, target, config)
    else:
        small = language_model.open_folder(source, drafter.name, config.trust_remote_code)
    return _open_draft_model(small, target, config)


def stored_head(drafter: LocalDrafter, method: str) -> tuple[HeadFormat, HeadCheckpoint] | None:
    """Returns the head at a path, or None for a language model. For the method mtp, a model stands for its head."""
    name, path = drafter.name, drafter.source
    if not isinstance(path, Path):
        return None
    if path.is_file():
        return MTP, HeadCheckpoint.read(name, {}, [path])
    if head := read_head(path, name):
        return head
    config = files.read_config(path, name)
    if method == "mtp" and (stored := mtp_files.find(path, name, config, drafter.added_head)):
        mtp_files.note_target(stored, sorted(path.glob("model*.safetensors")), config)
        return MTP, stored
    return None


def _open_head(kind: HeadFormat, stored: HeadCheckpoint, target: LanguageModel, config: LoadConfig) -> OpenedDrafter:
    head = build_head(kind, stored, target)
    draft_vocab = config.draft_vocab
    if draft_vocab and not kind.shares_output(head):
        raise OptionError(
            "draft_vocab", f"cannot apply: this {kind.name} head has an output matrix of its own. Leave it out."
        )
    # A calibration is named after the weights as they are stored, and after what the user asked for.
    identity = f"{signature(head)} {draft_vocab}"
    if config.head_bits:
        identity += f" {config.head_bits} bits"
    bits = _bits_to_quantize_to(head, stored, config.head_bits)

    def ready(network: nn.Module, model: Model) -> DrafterSpec:
        return replace(head_method(kind, network, model, draft_vocab, _special(target)), identity=identity)

    return OpenedDrafter(kind.name, head, signature(head), ready, bits, config.head_bits)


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
        if draft_vocab:
            trimmed = vocabulary.trim(model, draft_vocab, special)
        else:
            trimmed = vocabulary.trim_if_it_pays(model, model, special, method.one_pass)
        if trimmed:
            method = kind.method(head, model, trimmed)
            bytes_read -= trimmed.bytes_saved
            size += trimmed.bytes_copied
    return replace(method, relative_cost=bytes_read / model.weight_bytes, network=head, size=size)


def _bits_to_quantize_to(head: nn.Module, stored: HeadCheckpoint, bits: int | None) -> int | None:
    """By default, only a published 16-bit head is quantized. One that mlxspec wrote has the width its user chose."""
    if bits is None:
        if quantize.is_16_bit(head) and files.FORMAT_KEY not in stored.metadata:
            log.info(
                f"The 16-bit draft head is quantized to {quantize.DEFAULT_BITS} bits as it loads, which makes drafts "
                "cheaper and cannot change the text. --head-bits 16 keeps it as it is."
            )
            return quantize.DEFAULT_BITS
    elif stored_bits := quantize.stored_bits(head):
        if bits not in stored_bits:
            raise OptionError(
                "head_bits",
                f"cannot be {bits}: the head in {stored.where} is quantized to {min(stored_bits)} bits already. "
                "Use the original head, or leave it out.",
            )
    elif bits != UNQUANTIZED:
        return bits
    return None


def _special(model: LanguageModel) -> list[int]:
    return [*model.tokenizer.eos_token_ids, *model.tokenizer.get_added_vocab().values()]


def _open_draft_model(small: LanguageModel, target: LanguageModel, config: LoadConfig) -> OpenedDrafter:
    differs = tokenizer_difference(target.tokenizer, small.tokenizer)
    if differs and not config.any_tokenizer:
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

    verdict = None  # A tuned version has its base's code and shapes, and a swap has no time for another probe.

    def ready(network: nn.Module, model: Model) -> DrafterSpec:
        nonlocal verdict
        drafter = Model(network, small.config, model.backend, verdict)
        verdict = Verdict(drafter.capabilities, drafter.turned_off)
        if not (rollback := drafter.capabilities.rollback):
            raise MlxspecError(f"{small.name} cannot draft: {rollback.reason}. Use another drafter, or --method ngram.")
        if config.draft_vocab:
            trimmed = vocabulary.trim(drafter, config.draft_vocab, _special(small))
        else:
            trimmed = vocabulary.trim_if_it_pays(drafter, model, _special(small))
        method = replace(
            draft_model.method(drafter, trimmed),
            relative_cost=share - (trimmed.bytes_saved / model.weight_bytes if trimmed else 0),
            network=network,
            size=drafter.weight_bytes + (trimmed.bytes_copied if trimmed else 0),
            identity=f"{drafter.signature} {config.draft_vocab}",
        )
        return cross_tokenizer.method(method, target.tokenizer, small.tokenizer) if differs else method

    tokenizers = (target.tokenizer, small.tokenizer) if differs else None
    return OpenedDrafter("draft-model", small.network, signature(small.network), ready, tokenizers=tokenizers)
