"""Keeps the input embedding at 8 bits in a model whose chat markers fewer bits would blur.

Markers such as <think> and <tool_call> join a vocabulary late in training, so their rows can stay almost equal. Where
rounding moves a row much further than the rows are apart, the model no longer reads which marker it was given. The
output matrix does not suffer so. A tied one is therefore split off and stays narrow, and a step reads no more bytes.
"""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..._checkpoint import files
from ..._checkpoint.language_model import stock_classes
from ..._checkpoint.tokenizer import chat_markers
from ..._drafters.heads.head import parameters
from ..._model import parts
from ..._model.config import Config
from ..._quantization import Quantization

WIDE_BITS = 8
# A row's rounding error may be this many times its distance from another marker's. SmolLM3 is at 4.1 with 4 bits, and
# garbles its reasoning. It is sound with 6 bits, at 1.25, and so are the SmolLM2 models with 4, at up to 1.03.
MAX_BLUR = 1.5
FLOATS = {"BF16": mx.bfloat16, "F16": mx.float16, "F32": mx.float32}


def wide(quantization: Quantization) -> Quantization:
    return Quantization(quantization.group_size if quantization.mode == "affine" else 64, WIDE_BITS)


def blurs_markers(folder: Path, quantization: Quantization) -> bool:
    """Whether this quantization would spoil the embedding of the original in `folder`. Only a few rows are read."""
    rows = _embedding_rows(folder, chat_markers(folder))
    if rows is None or rows.shape[1] % wide(quantization).group_size:
        return False
    values = np.array(rows.astype(mx.float32))
    distances = np.stack([np.linalg.norm(values - row, axis=1) for row in values])
    is_lost = MAX_BLUR * distances < _rounding_errors(rows, quantization)[:, None]
    # Markers that were never trained are too close for any width, and no reason to spend memory.
    is_saved = distances > _rounding_errors(rows, wide(quantization))[:, None]
    return bool((is_lost & is_saved).any())


def _rounding_errors(rows: mx.array, quantization: Quantization) -> np.ndarray:
    rounded = mx.dequantize(*mx.quantize(rows, **vars(quantization)), **vars(quantization))
    return np.linalg.norm(np.array(rounded.astype(mx.float32) - rows.astype(mx.float32)), axis=1)


def _embedding_rows(folder: Path, tokens: list[int]) -> mx.array | None:
    """Returns None without tokens or without an embedding of floats. MLX itself would read the whole tensor."""
    endings = tuple(f".{name}.weight" for name in parts.EMBEDDINGS)
    for shard in files.weight_files(folder) if tokens else []:
        for name, tensor in files.header(shard).tensors.items():
            if f".{name}".endswith(endings) and tensor.dtype in FLOATS and tensor.shape[0] > max(tokens):
                stored = np.memmap(shard, mode="r")
                data = stored[files.LENGTH_BYTES + int.from_bytes(stored[: files.LENGTH_BYTES], "little") :]
                table = data[slice(*tensor.data_offsets)].reshape(tensor.shape[0], -1)
                return mx.array(np.asarray(table[tokens])).view(FLOATS[tensor.dtype])
    return None


def _untied(config: Config) -> Config:
    untied = config | {"tie_word_embeddings": False}
    if config.get("text_config"):
        untied["text_config"] = config["text_config"] | {"tie_word_embeddings": False}
    return untied


def _unloaded(config: Config) -> nn.Module:
    """The weights stay lazy, so this takes no memory."""
    network_class, args_class = stock_classes(config)
    return network_class(args_class.from_dict(config))


def with_own_output(network: nn.Module, config: Config) -> tuple[nn.Module, Config] | None:
    """Returns the same model with an output matrix of its own, or None if mlx-lm's code for it always ties the two."""
    if parts.output_layer(network) is not parts.embedding(network):
        return network, config
    if config.get("model_file"):
        return None
    twin = _unloaded(_untied(config))
    tensors = parameters(network)
    added = parameters(twin).keys() - tensors.keys()
    if len(added) != 1:
        return None
    twin.load_weights([*tensors.items(), (added.pop(), parts.embedding(network).weight)])
    return twin, _untied(config)


def path_in(network: nn.Module) -> str:
    """Returns the name under which a config's `quantization` has an entry for the embedding."""
    embedding = parts.embedding(network)
    return next(path for path, module in network.named_modules() if module is embedding)


def widened(config: Config, quantization: Quantization) -> Config:
    """Returns the config that a conversion gets if `blurs_markers`. One that has been widened stays as it is."""
    if (untied := with_own_output(_unloaded(config), config)) is None:
        return config
    network, config = untied
    widths = config.get("quantization") or vars(quantization)
    return config | {"quantization": widths | {path_in(network): vars(wide(quantization))}}
