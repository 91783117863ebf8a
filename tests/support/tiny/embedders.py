"""Tiny embedding models, as sentence-transformers saves them. `tests/data/reference/make_embeddings.py` uses them."""

import zlib
from pathlib import Path

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer, processors

from .checkpoint import write_json, write_tokenizer

WIDTH, INNER, LAYERS, MAX_TOKENS = 64, 128, 4, 96
START, END, PAD = "<|im_start|>", "<|endoftext|>", 1
TEXTS = [
    "Hi",
    "Ho",
    " Café ☕ at NINE.\n",
    "The Wi-Fi password is on the fridge, beside the list of who waters the fern.",
]
LONG_TEXT = " ".join([TEXTS[-1]] * 7 + ["Trains to Oslo leave at dawn, and tickets cost forty crowns."] * 7)
PUBLISHED = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
SIZES = {"vocab_size": 256, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": MAX_TOKENS, "pad_token_id": PAD}
MODERNBERT = {"model_type": "modernbert", "local_attention": 8, "global_attn_every_n_layers": 3}
MODERNBERT |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 254)
QWEN3 = {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 1e-6}
QWEN3 |= {"tie_word_embeddings": True}


def rope(theta):
    return {"rope_type": "default", "rope_theta": theta}


# Each has its config, how it pools, whether it normalizes, and its further files. v5 is from transformers 5.
EMBEDDERS = {
    "bert": (
        {"model_type": "bert"},
        {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False},
        False,
        {"sentence_bert_config.json": {"max_seq_length": 90, "do_lower_case": True}},
    ),
    "xlm_roberta": (
        {"model_type": "xlm-roberta", "type_vocab_size": 1, "layer_norm_eps": 1e-5},
        {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        True,
        {},
    ),
    "modernbert": (
        MODERNBERT | {"global_rope_theta": 500.0, "local_rope_theta": 20.0},
        {"pooling_mode_mean_tokens": True},
        False,
        {"config_sentence_transformers.json": {"prompts": {"query": "query: "}, "default_prompt_name": "query"}},
    ),
    "modernbert_v5": (
        MODERNBERT | {"rope_parameters": {"full_attention": rope(500.0), "sliding_attention": rope(20.0)}},
        {"pooling_mode": "cls"},
        True,
        {},
    ),
    "qwen3": (
        QWEN3 | {"rope_theta": 1000.0},
        {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False, "include_prompt": True},
        True,
        {"config_sentence_transformers.json": {"prompts": {"query": "Query:"}, "default_prompt_name": None}},
    ),
    "qwen3_v5": (QWEN3 | {"rope_parameters": rope(50.0)}, {"pooling_mode": "lasttoken"}, True, {}),
}


def _bert_shapes(config):
    shapes = {"embeddings.word_embeddings.weight": (256, WIDTH)}
    shapes["embeddings.position_embeddings.weight"] = (MAX_TOKENS, WIDTH)
    shapes["embeddings.token_type_embeddings.weight"] = (config.get("type_vocab_size", 2), WIDTH)
    biased = {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    layer = {f"attention.{name}": (WIDTH, WIDTH) for name in ("self.query", "self.key", "self.value", "output.dense")}
    layer |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    layer |= {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
    biased |= {f"encoder.layer.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _shapes(config):
    if config["model_type"] == "modernbert":
        ends = {"embeddings.tok_embeddings": (256, WIDTH), "embeddings.norm": (WIDTH,), "final_norm": (WIDTH,)}
        layer = {"attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": (WIDTH, WIDTH), "attn_norm": (WIDTH,)}
        layer |= {"mlp.Wi": (2 * INNER, WIDTH), "mlp.Wo": (WIDTH, INNER), "mlp_norm": (WIDTH,)}
    elif config["model_type"] == "qwen3":
        ends = {"embed_tokens": (256, WIDTH), "norm": (WIDTH,)}
        attention = {"q_proj": (128, WIDTH), "k_proj": (64, WIDTH), "v_proj": (64, WIDTH), "o_proj": (WIDTH, 128)}
        layer = {f"self_attn.{name}": shape for name, shape in (attention | {"q_norm": (32,), "k_norm": (32,)}).items()}
        layer |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
        layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    else:
        return _bert_shapes(config)
    shapes = ends | {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items() if name != "layers.0.attn_norm"}


def _tensor(name, shape):
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if len(shape) == 2:
        return noise / np.float32(np.sqrt(shape[1]))
    return 0.1 * noise + name.endswith("weight")


def write(name, folder):
    folder = Path(folder)
    config, pooling, normalizes, further = EMBEDDERS[name]
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    template = f"$A {END}" if config["model_type"] == "qwen3" else f"{START} $A {END}"
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[(START, 254), (END, 248)])
    tokenizer.enable_truncation(8)  # all-MiniLM-L6-v2's file asks for both of these, and transformers does neither.
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": END})
    write_json(folder / "config.json", SIZES | config)
    tensors = {key: mx.array(_tensor(key, shape)) for key, shape in _shapes(config).items()}
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})

    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalizes else {})
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    (folder / "1_Pooling").mkdir()
    settings = {"modules.json": modules, "1_Pooling/config.json": {"word_embedding_dimension": WIDTH} | pooling}
    for file, value in (settings | further).items():
        write_json(folder / file, value)
    return folder
