"""Opens a language model through mlx-lm, without reading its weights yet."""

import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.nn as nn
from mlx_lm import utils
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .._errors import MlxspecError, OptionError, brief
from .._model import ternary
from .._model.config import Config, text_config
from .._views import view
from . import files, idefics3, layout
from .files import read_config
from .tokenizer import open_tokenizer

NUMBERED_LAYER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass
class LanguageModel:
    name: str
    folder: Path | None  # This is None for a model that the caller loaded.
    config: Config
    network: nn.Module  # This is a view, so changing it leaves the caller's model alone.
    tokenizer: Any
    ranks: Any = None  # This is the distributed group, if `network` is one shard.


def stock_classes(config: Config) -> tuple[Any, Any]:
    """Returns mlx-lm's model class and arguments class for a config. mlx-lm has no public function for this."""
    if config.get("model_type") in idefics3.MODEL_TYPES:
        return idefics3.Idefics3Text, idefics3.Idefics3TextArgs
    return utils._get_classes(config)


def require_supported(config: Config, name: str, trust_remote_code: bool) -> None:
    kind = config.get("model_type")
    if config.get("model_file") is not None:
        if not trust_remote_code:
            raise OptionError(
                "trust_remote_code", f"is needed, since {name} runs its own code. Give it if you trust that."
            )
    elif not isinstance(kind, str):
        raise MlxspecError(f"The config.json of {name} has no model_type. Restore the original file.")
    else:
        try:
            stock_classes(config)
        except (ValueError, AttributeError, TypeError) as error:
            raise MlxspecError(
                f"{name} has model_type {kind!r}, which mlx-lm does not know. Use a text model that it supports."
            ) from error


def head_tensors(config: Config) -> Callable[[str], bool]:
    """Returns a test for the tensors of any draft head among a model's own, whether or not mlxspec can use it."""
    text = text_config(config)

    def is_head(name: str) -> bool:
        # DeepSeek and its descendants store the head as further layers.
        if text.get("num_nextn_predict_layers") and (layer := NUMBERED_LAYER.match(name)):
            return int(layer[1]) >= text["num_hidden_layers"]
        return bool(layout.HEAD_TENSOR.match(name))

    return is_head


def _classes_without_head(config: Config) -> tuple[type, type]:
    network, args = stock_classes(config)
    is_head = head_tensors(config)

    def sanitize(self: Any, weights: dict[str, Any]) -> Any:
        weights = {name: tensor for name, tensor in weights.items() if not is_head(name)}
        return network.sanitize(self, weights) if hasattr(network, "sanitize") else weights

    return type(network.__name__, (network,), {"sanitize": sanitize, "__module__": network.__module__}), args


@contextmanager
def _as_mlx_lm_expects(folder: Path, shards: list[Path]) -> Iterator[Path]:
    """Yields a folder in which mlx-lm's glob finds just these shards.

    It would miss them under a path with brackets or by other names, and would mix in a float16 variant. MLX opens
    each file at once, so lazy tensors outlive the links.
    """
    if sorted(map(Path, glob.glob(str(folder / layout.SHARDS)))) == shards:
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in folder.iterdir():
            if path.suffix != ".safetensors":
                Path(links, path.name).symlink_to(path.absolute())
        for number, shard in enumerate(shards):
            Path(links, f"model-{number}.safetensors").symlink_to(shard.absolute())
        yield Path(links)


def _load_model(folder: Path, trust_remote_code: bool) -> tuple[nn.Module, Config]:
    try:
        return utils.load_model(folder, lazy=True, get_model_classes=stock_classes, trust_remote_code=trust_remote_code)
    except ValueError:
        # mlx-lm refuses tensors that it has no place for, and only some of its families drop a draft head's.
        return utils.load_model(
            folder, lazy=True, get_model_classes=_classes_without_head, trust_remote_code=trust_remote_code
        )


def _why_unloadable(name: str, config: Config, error: Exception) -> str:
    foreign = text_config(config).get("quantization_config")
    if isinstance(foreign, dict) and "quant_method" in foreign:
        return (
            f"{name} is quantized with {foreign['quant_method']}, in a form that mlx-lm does not support "
            f"({brief(error, 120)}). Quantize the original instead: mlxspec convert -q --hf-path ORIGINAL-REPOSITORY"
        )
    return (
        f"The config.json of {name} is broken or does not fit its weights: {brief(error)}. "
        "Download or convert the model again."
    )


def open_folder(
    folder: Path, name: str, trust_remote_code: bool = False, adapter_path: str | os.PathLike[str] | None = None
) -> LanguageModel:
    config = read_config(folder, name)
    require_supported(config, name, trust_remote_code)
    with _as_mlx_lm_expects(folder, files.shards(folder, name)) as readable:
        try:
            network, config = _load_model(readable, trust_remote_code)
        except Exception as error:  # A broken config can fail anywhere in a model's constructor.
            raise MlxspecError(_why_unloadable(name, config, error)) from error
    if ternary.is_pack(config):
        ternary.compute_in_float16(network)
    if adapter_path is not None:
        try:
            network = utils.load_adapters(network, str(adapter_path))
        except Exception as error:
            raise OptionError(
                "adapter_path",
                f"{adapter_path} cannot be applied: {brief(error)}. Give what mlx_lm.lora wrote for this model.",
            ) from error
    # Even a fresh network needs a view, because all of mlx-lm's expert layers share one activation object.
    return LanguageModel(name, folder, config, view(network), open_tokenizer(folder, name, config, trust_remote_code))


def from_objects(network: Any, tokenizer: Any) -> LanguageModel:
    """Returns a view of what `mlx_lm.load` returned."""
    if not isinstance(network, nn.Module) or tokenizer is None:
        raise MlxspecError("Give a folder or a Hub id, or both the model and the tokenizer from mlx_lm.load.")
    if not isinstance(tokenizer, TokenizerWrapper):
        tokenizer = TokenizerWrapper(tokenizer)
    args = getattr(network, "args", None) or getattr(network, "config", None)
    config = dict(vars(args)) if args is not None else {}
    return LanguageModel(tokenizer.name_or_path or "the given model", None, config, view(network), tokenizer)
