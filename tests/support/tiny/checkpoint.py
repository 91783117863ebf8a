"""Writes a tiny model, with a tokenizer whose ids are bytes, to a folder."""

import json
from pathlib import Path

import mlx.core as mx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .configs import config
from .layouts import tensors

# Ids 248 to 255: UTF-8 never uses those bytes.
SPECIAL = ["<|endoftext|>", *(f"<|reserved_{i}|>" for i in range(5)), "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def byte_symbols():
    """The character that byte-level BPE uses for each byte: itself if visible, else the next from 256 up."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]


def write_tokenizer(folder):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    symbols = byte_symbols()[: -len(SPECIAL)] + SPECIAL
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "clean_up_tokenization_spaces": False,
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", settings)


def cast(key, value, dtype):
    value = mx.array(value)
    # DeepSeek and GLM publish their routers' bias in float32 whatever the model's type.
    if not mx.issubdtype(value.dtype, mx.floating) or key.endswith("e_score_correction_bias"):
        return value
    return value.astype(getattr(mx, dtype))


def write_weights(folder, weights, shards):
    metadata = {"format": "pt"}
    if shards == 1:
        mx.save_safetensors(str(folder / "model.safetensors"), weights, metadata)
        return
    # Tensors are dealt out in turn, so every layer, the head included, spans several files.
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    where = {key: files[i % shards] for i, key in enumerate(sorted(weights))}
    for file in files:
        mx.save_safetensors(str(folder / file), {k: v for k, v in weights.items() if where[k] == file}, metadata)
    index = {"metadata": {"total_size": sum(value.nbytes for value in weights.values())}, "weight_map": where}
    write_json(folder / "model.safetensors.index.json", index)


def write(name, folder, *, seed=0, dtype="float32", shards=1, edit=None, **overrides):
    """Write the checkpoint and return its folder. `edit` maps the dict of tensors to the dict to store.

    mlx-lm drops DeepSeek's head only if it is layer 61, so `mlx_lm.load` reads "deepseek_v3" only when it is
    written with `num_nextn_predict_layers=0` or with the head edited out.
    """
    folder = Path(folder)
    write_tokenizer(folder)
    settings = config(name, **overrides) | {"dtype": dtype}
    if "text_config" in settings:
        settings["text_config"]["dtype"] = dtype
    write_json(folder / "config.json", settings)
    weights = tensors(name, seed, **overrides)
    if edit is not None:
        weights = edit(weights)
    write_weights(folder, {key: cast(key, value, dtype) for key, value in weights.items()}, shards)
    return folder
