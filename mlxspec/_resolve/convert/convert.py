"""`mlxspec convert`: mlx-lm's loading and quantization, a shard at a time, with the draft head and the tower kept."""

import contextlib
import io
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.convert import QUANT_RECIPES, mixed_quant_predicate_builder

from ... import _machine
from ..._checkpoint import files, language_model, layout
from ..._checkpoint.language_model import LanguageModel
from ..._drafters.heads.head import HeadCheckpoint, Tensors, parameters
from ..._drafters.heads.head_format import HeadFormat
from ..._drafters.mtp import files as mtp_files
from ..._drafters.mtp import layout as mtp_layout
from ..._drafters.mtp.drafter import MTP
from ..._drafters.registry import build_head, format_of, read_head
from ..._errors import MlxspecError, log
from ..._files import require_absent, staged
from ..._model.config import Config, text_config
from ..._model.parts import cast, find_trunk
from ..._progress import Progress
from ..._quantization import Quantization
from ..._vision import stored as stored_towers
from ..._vision.stored import StoredTower
from .. import hub, hub_cache, supply
from ..advice import lost_head
from . import embedding, left_out
from .tensors import (
    by_layer,
    dequantized,
    head_quantization,
    require_requantizable,
    save_shards,
    shrink_head,
    total_bytes,
)

DTYPES = {"float16": mx.float16, "bfloat16": mx.bfloat16, "float32": mx.float32}
LICENCES = ["LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
COPIED = layout.CONFIG_AND_TOKENIZER + layout.CODE + LICENCES
# These describe the source's weights, so they would be wrong for the conversion's.
REPLACED = re.compile(r"config\.json|hf_quant_config\.json|.*\.index\.json")
QUANTIZATION_KEYS = ("quantization", "quantization_config", "quantize_activations")


@dataclass(frozen=True)
class _Target:
    """The form that the weights are to have."""

    dtype: Any
    quantization: Quantization | None
    recipe: str | None
    dequantize: bool
    head_bits: int | None

    @property
    def head_quantization(self) -> Quantization | None:
        return head_quantization(self.head_bits, self.quantization)


@dataclass
class _Converted:
    config: Config
    tensors: Tensors = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    sources: dict[str, list[mx.array]] = field(default_factory=dict)  # These are each layer's tensors, still unread.
    head: Tensors = field(default_factory=dict)
    head_metadata: dict[str, str] = field(default_factory=dict)
    tower: StoredTower | None = None  # It goes into a side file.
    has_vision_tower: bool = False  # A few of mlx-lm's own networks have one among their weights.


def convert(
    source: str,
    destination: Path,
    quantization: Quantization | None,
    head_bits: int | None,
    dtype: str | None,
    trust_remote_code: bool,
    progress: Progress,
    *,
    recipe: str | None = None,
    dequantize: bool = False,
) -> None:
    """`recipe` is one of mlx-lm's mixed-bit recipes."""
    _require_consistent(quantization, dtype, recipe, dequantize)
    head_quantization(head_bits, quantization)  # This refuses a bad --head-bits before anything is downloaded.
    require_absent(destination)

    def require_disk(size: int) -> None:
        hub.require_disk(destination, size, "The converted model", "or choose another --mlx-path")

    found = supply.find(source, trust_remote_code)
    config = found.config
    if not format_of(config):
        language_model.require_supported(config, source, trust_remote_code)
    # This low estimate comes before the download. The exact size is checked below.
    require_disk(found.stored_bytes * (quantization.bits if quantization else 16) // 32)
    folder = found.get()
    target = _Target(_choose_dtype(dtype, config), quantization, recipe, dequantize, head_bits)
    output = _converted(folder, source, target, trust_remote_code)
    if dtype:
        for level in _levels(output.config):
            level.update({key: dtype for key in ("dtype", "torch_dtype") if key in level})
    require_disk(total_bytes(output.tensors) + total_bytes(output.head) + (output.tower.nbytes if output.tower else 0))

    with staged(destination) as stage:
        stage.mkdir()
        _copy_small_files(source, folder, stage)
        save_shards(stage, output.tensors, output.sources, progress, output.metadata)
        if output.head:
            mtp_files.save(stage / mtp_files.SIDE_FILE, output.head, output.head_metadata)
        if output.tower:
            with _reading():
                output.tower.save(stage / layout.TOWER_FILE)
        utils.save_config(output.config, stage / "config.json", keep_vision_config=output.has_vision_tower)
    kept = [name for name, part in (("its MTP head", output.head), ("its vision tower", output.tower)) if part]
    log.info(f"Wrote {destination}" + (f", with {' and '.join(kept)}." if kept else "."))


def _require_consistent(
    quantization: Quantization | None, dtype: str | None, recipe: str | None, dequantize: bool
) -> None:
    if dtype is not None and dtype not in DTYPES:
        raise MlxspecError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    if quantization and dequantize:
        raise MlxspecError("-q and --dequantize are opposites. To change the bits, convert twice, or the original.")
    if recipe is None:
        return
    if recipe not in QUANT_RECIPES:
        raise MlxspecError(f"--quant-predicate must be one of {', '.join(QUANT_RECIPES)}, not {recipe!r}.")
    if quantization is None or quantization.mode != "affine":
        raise MlxspecError("--quant-predicate needs -q, in the affine mode. Add -q, and leave out --q-mode.")


def _levels(config: Config) -> list[Config]:
    """A multimodal config repeats some settings for its language model."""
    return [config, config.get("text_config") or {}]


def _copy_small_files(source: str, folder: Path, destination: Path) -> None:
    """Copies the tokenizer, the templates and the licence, and names the files that stay behind."""
    is_local = hub_cache.is_local(source)
    if not is_local:
        hub.download(source, LICENCES)
        card = f"---\nlibrary_name: mlx\nbase_model: {hub_cache.split(source)[0]}\n---\n"
        (destination / "README.md").write_text(card)
    small_files = layout.matching(layout.names_in(folder), COPIED)
    for name in small_files:
        if (folder / name).is_file() and not REPLACED.fullmatch(name):
            (destination / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, destination / name)

    weights = [str(path.relative_to(folder)) for path in files.weight_files(folder) + files.side_files(folder)]
    names = layout.names_in(folder) if is_local else hub.file_names(source, folder)
    if others := left_out.other_files(names, [*small_files, *weights, layout.TOWER_FILE]):
        log.info(f"Not copied, since the converted model does not need them: {left_out.listed(others)}.")


def _choose_dtype(asked: str | None, config: Config) -> Any:
    text = text_config(config)
    name = asked or text.get("torch_dtype") or text.get("dtype")
    if asked is None and name == "bfloat16" and re.search(r"\bM[12]\b", _machine.chip()):
        log.info(
            f"An {_machine.chip()} has no bfloat16 arithmetic of its own: --dtype float16 is recommended. "
            "It is faster there, and rounds slightly differently."
        )
    return DTYPES.get(str(name))


def _reading() -> mx.StreamContext:
    """Whatever rearranges tensors as they are read runs on the CPU, which may wait for a slow disk."""
    return mx.stream(mx.cpu)


def _converted(folder: Path, source: str, target: _Target, trust_remote_code: bool) -> _Converted:
    with _reading():
        stored = read_head(folder, source) or language_model.open_folder(folder, source, trust_remote_code)
    if isinstance(stored, LanguageModel):
        return _language_model(stored, folder, target)
    return _head_alone(*stored, target)


def _language_model(model: LanguageModel, folder: Path, target: _Target) -> _Converted:
    own_widths = _widen_embedding(model, folder, target.quantization) if target.quantization else {}
    network = model.network
    output = _Converted(model.config, has_vision_tower="vision_tower" in getattr(network, "model", {}))
    output.sources = by_layer(parameters(network))
    output.tower = stored_towers.find(folder, model.config)
    kept = _add_own_head(output, model, folder, target) | set(output.tower.places if output.tower else ())

    if target.dtype:
        network.update(cast(network.parameters(), target.dtype, getattr(network, "cast_predicate", None)))
    is_bitnet = (output.config.get("quantization_config") or {}).get("quant_method") == "bitnet"
    if "quantization" not in output.config and not is_bitnet:  # An FP8 source has been read into floats.
        _forget_quantization(output.config)
    if target.quantization:
        output.config = _quantize(model, target.quantization, target.recipe, own_widths)
    output.tensors = parameters(network)
    if target.dequantize:
        if "quantization" not in output.config:
            log.warning(f"--dequantize does nothing here: {model.name} has no layers in MLX's quantized form.")
        else:
            output.tensors = dequantized(network, target.dtype)
            _forget_quantization(output.config)

    if parts := left_out.tensors(model, files.weight_files(folder), kept):
        log.warning(f"Left out, since mlxspec does not run them: the tensors of {left_out.listed(parts)}.")
    return output


def _widen_embedding(model: LanguageModel, folder: Path, quantization: Quantization) -> dict[str, Quantization]:
    """Returns the input embedding's own width if it needs one, and then gives the model its own output matrix."""
    if not embedding.blurs_markers(folder, quantization):
        return {}
    problem = f"At {quantization.bits} bits this model cannot tell the markers of its chat template apart"
    untied = embedding.with_own_output(model.network, model.config)
    if untied is None:
        log.warning(f"{problem}, and its family has no separate input embedding. If replies suffer, use --q-bits 8.")
        return {}
    log.info(f"{problem}, so its input embedding keeps {embedding.WIDE_BITS} bits.")
    model.network, model.config = untied
    return {embedding.path_in(model.network): embedding.wide(quantization)}


def _add_own_head(output: _Converted, model: LanguageModel, folder: Path, target: _Target) -> set[str]:
    """Puts the model's MTP head into `output`. Returns the names of the source's tensors that this accounts for."""
    try:
        with _reading():
            stored = mtp_files.find(folder, model.name, model.config)
            network = build_head(MTP, stored, model) if stored else None
    except MlxspecError as error:
        if target.head_bits is not None:
            raise
        log.warning(f"The MTP head is left out, because it cannot be used. {error}")
        return set()
    if stored is None or network is None:
        require_requantizable(None, target.head_bits)
        if sides := files.side_files(folder):
            log.warning(f"{sides[0].name} is left out: mlxspec has no MTP head for {model.config['model_type']}.")
        elif advice := lost_head(model.name, folder, model.config):
            log.warning(advice)
        return set()

    head = dequantized(network, target.dtype) if target.dequantize else parameters(network)
    require_requantizable(head, target.head_bits)
    final_norm = find_trunk(model.network).norm.weight
    mx.eval(parameters(network), final_norm)
    output.head = shrink_head(head, target.dtype or final_norm.dtype, target.head_quantization)
    output.head_metadata = mtp_files.describe(head, final_norm)
    # The head shares the target's embedding and LM head, so nothing is lost with its own copies of them.
    prefix = mtp_layout.head_prefix(model.config)
    return {name for shard in files.weight_files(folder) for name in files.header(shard).tensors if prefix.match(name)}


def _forget_quantization(config: Config) -> None:
    for level in _levels(config):
        for key in QUANTIZATION_KEYS:
            level.pop(key, None)


def _quantize(
    model: LanguageModel, quantization: Quantization, recipe: str | None, own_widths: dict[str, Quantization]
) -> Config:
    """Quantizes the network in place, and returns its new config."""
    network = model.network
    usual: Any = getattr(network, "quant_predicate", None)

    def predicate(path: str, layer: nn.Module) -> Any:
        if path in own_widths:
            return vars(own_widths[path])
        return usual is None or usual(path, layer)

    try:
        if recipe:
            usual = mixed_quant_predicate_builder(recipe, network, quantization.group_size)
        before = len(parameters(network))
        with contextlib.redirect_stdout(io.StringIO()):  # mlx-lm prints to standard output, which is for results.
            _, config = utils.quantize_model(network, model.config, **vars(quantization), quant_predicate=predicate)
    except ValueError as error:
        if recipe is None:
            raise
        raise MlxspecError(
            f"mlx-lm's mixed recipes do not fit the layers of {model.name}. Leave out --quant-predicate."
        ) from error
    if len(parameters(network)) == before:
        raise MlxspecError(
            f"Nothing in {model.name} can be quantized: it is so already, or no layer's width divides into groups of "
            f"{quantization.group_size}. Convert the original checkpoint, try --q-group-size 32, or leave out -q."
        )
    return config


def _head_alone(head_format: HeadFormat, stored: HeadCheckpoint, target: _Target) -> _Converted:
    """A head keeps its own layout and names, except an MTP head, whose published layouts are ambiguous."""
    if target.recipe:
        raise MlxspecError("--quant-predicate is for whole models. Give a draft head one width, with --q-bits.")
    if target.dequantize and head_format is not MTP:
        raise MlxspecError(f"--dequantize does not take a {head_format.name} head. Use the head as it was published.")
    with _reading():
        network = build_head(head_format, stored, None)
    mx.eval(parameters(network) if head_format is MTP else stored.tensors)
    config = dict(stored.config)
    if target.dequantize:
        tensors = dequantized(network, target.dtype)
        _forget_quantization(config)
    else:
        tensors = parameters(network) if head_format is MTP else stored.tensors
    require_requantizable(tensors, target.head_bits)
    if quantization := target.head_quantization:
        config["quantization"] = vars(quantization)
    metadata = {key: value for key, value in stored.metadata.items() if key.startswith("mlxspec")}
    metadata[files.FORMAT_KEY] = str(files.FORMAT_VERSION)
    return _Converted(config, shrink_head(tensors, target.dtype, quantization), metadata)
