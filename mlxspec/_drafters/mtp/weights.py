"""Builds a checked network from an MTP head's tensors, in any tool's layout."""

import math
import re
from collections.abc import Callable

import mlx.core as mx

from ..._errors import MlxspecError
from ..._model.config import Config, text_config
from ..heads import window
from ..heads.head import HeadCheckpoint, Tensors, fill, misfit
from . import norms as mtp_norms
from .layout import COPIES, head_prefix, original_prefix
from .network import FAMILIES, TRAINED, MTPFamily, MTPHead

OWN_PARTS = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
FP8_BLOCK = 128


def build(stored: HeadCheckpoint, config: Config) -> MTPHead:
    """Builds the head for a target with this config."""
    family = FAMILIES.get(config.get("model_type", ""))
    if family is None:
        raise MlxspecError(
            f"{stored.where} is an MTP head, and {config.get('model_type')} models have none. "
            "Use it with the model that it was made for."
        )
    prefix = head_prefix(config)
    file_names: dict[str, str] = {}
    tensors: Tensors = {}
    for name, tensor in stored.tensors.items():
        short = name[match.end() :] if (match := prefix.match(name)) else name.removeprefix("model.")
        short = short.replace("shared_head_norm", "shared_head.norm")  # mlx-vlm spells it this way.
        if not short.startswith(COPIES) and "rotary_emb" not in short:
            ours = _our_name(short, family)
            tensors[ours] = tensor
            file_names[ours] = name

    def spell(name: str) -> str:
        return file_names.get(name) or _their_name(name, family, config, file_names)

    head = MTPHead(family, config)
    _dequantize_fp8(tensors)
    _stack_experts(tensors, text_config(config), stored.where, spell)
    _split_latent(tensors, head, stored.where, spell)
    fill(head, tensors, stored.where, spell)
    if family.norms_less_one:
        mtp_norms.shift(head, stored, spell)
    return head


def build_trained(stored: HeadCheckpoint, width: int) -> MTPHead:
    """Builds a head that `mlxspec train` made, for a target of this hidden size."""
    head = MTPHead(TRAINED, stored.config | {"hidden_size": width}, window.choose(stored.config))
    fill(head, stored.tensors, stored.where)
    return head


def _our_name(name: str, family: MTPFamily) -> str:
    for part in OWN_PARTS:
        for spelling in (part, family.names.get(part, part)):
            if name.startswith(f"{spelling}."):
                return part + name.removeprefix(spelling)
    if name.startswith("layers.") or not family.names:
        return name
    return f"layers.0.{name.removeprefix('mtp_block.')}"


def _their_name(name: str, family: MTPFamily, config: Config, file_names: dict[str, str]) -> str:
    """Returns what a tensor that the file lacks would be called there."""
    original = original_prefix(config)
    if not any(theirs.startswith(original) for theirs in file_names.values()):
        # Another tool wrote the file, so its prefix is taken from a tensor that it does have.
        prefixes = (theirs.removesuffix(ours) for ours, theirs in file_names.items() if theirs.endswith(ours))
        return next(prefixes, "") + name
    for ours, theirs in family.names.items():
        if name.startswith(f"{ours}."):
            return original + (theirs + name.removeprefix(ours)).lstrip(".")
    return original + name


def _dequantize_fp8(tensors: Tensors) -> None:
    """An FP8 matrix has one scale for each square block."""
    for key in [key for key in tensors if key.endswith("_scale_inv")]:
        name = key.removesuffix("_scale_inv")
        if name in tensors and tensors[name].dtype == mx.uint8 and tensors[name].ndim == 2:
            rows, columns = tensors[name].shape
            if tensors[key].shape == (math.ceil(rows / FP8_BLOCK), math.ceil(columns / FP8_BLOCK)):
                scales = mx.repeat(mx.repeat(tensors.pop(key), FP8_BLOCK, 0), FP8_BLOCK, 1)[:rows, :columns]
                tensors[name] = (mx.from_fp8(tensors[name], mx.float32) * scales).astype(mx.bfloat16)


def _stack_experts(tensors: Tensors, text: Config, where: str, spell: Callable[[str], str]) -> None:
    """mlx-lm keeps each projection of all the experts in one tensor."""
    experts = "layers.0.mlp.experts"
    stacked = "layers.0.mlp.switch_mlp"
    if f"{experts}.gate_up_proj" in tensors:
        both = tensors.pop(f"{experts}.gate_up_proj")
        half = both.shape[-2] // 2
        tensors[f"{stacked}.gate_proj.weight"], tensors[f"{stacked}.up_proj.weight"] = mx.split(both, [half], axis=-2)
    if f"{experts}.down_proj" in tensors:
        tensors[f"{stacked}.down_proj.weight"] = tensors.pop(f"{experts}.down_proj")
    count = text.get("num_experts") or text.get("n_routed_experts") or 0
    if not count:
        return
    parts = {match[1] for name in tensors if (match := re.fullmatch(rf"{experts}\.\d+\.(.+)", name))}
    for part in sorted(parts):
        names = [f"{experts}.{index}.{part}" for index in range(count)]
        shapes = [tensors[name].shape if name in tensors else None for name in names]
        usual = max(set(shapes) - {None}, key=shapes.count, default=None)
        for name, shape in zip(names, shapes, strict=True):
            if shape is None or shape != usual:
                problem = "is missing" if shape is None else f"has shape {shape}, and the other experts have {usual}"
                raise misfit(where, spell(name), problem)
        tensors[f"{stacked}.{part}"] = mx.stack([tensors.pop(name) for name in names])


def _split_latent(tensors: Tensors, head: MTPHead, where: str, spell: Callable[[str], str]) -> None:
    """mlx-lm splits the joint projection of latent attention (MLA) into one for keys and one for values."""
    attention = head.layers[0].self_attn
    name = "layers.0.self_attn"
    if "embed_q" in attention and f"{name}.embed_q.weight" not in tensors:
        heads, rank, key_width = attention.embed_q.weight.shape
        wanted = (heads * (key_width + attention.unembed_out.weight.shape[1]), rank)
        joint = tensors.get(f"{name}.kv_b_proj.weight")
        if joint is None or joint.shape != wanted:
            problem = "is missing" if joint is None else f"has shape {joint.shape}, and {wanted} is needed"
            raise misfit(where, spell(f"{name}.kv_b_proj.weight"), problem)
        keys, values = mx.split(tensors.pop(f"{name}.kv_b_proj.weight").reshape(heads, -1, rank), [key_width], axis=1)
        tensors[f"{name}.embed_q.weight"] = mx.contiguous(keys.swapaxes(1, 2))
        tensors[f"{name}.unembed_out.weight"] = mx.contiguous(values)
