"""Tiny random drafters that are published apart from their target: EAGLE, P-EAGLE, Medusa and DFlash.

Each drafts for `tiny.write("qwen3", folder, **TARGET)`. Stored embeddings differ from the target's, and so do
RoPE bases, so that borrowing either shows. After changing a size or a scale here, run
`tests/reference/make_heads.py` again.
"""

import copy
import pickle
import struct
import zipfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from .blocks import LOGIT_SPREAD, QK_GAIN, Weights, mlp
from .checkpoint import cast, write_json, write_weights
from .configs import EOS, FULL, SLIDING

TARGET = {"num_hidden_layers": 8}
WIDTH, VOCAB, DRAFT_VOCAB, HEAD_DIM, MASK = 64, 256, 128, 64, 250
TARGET_REPO = "tiny/qwen3"

# name: (method, target)
HEADS = {
    "eagle": ("eagle", "qwen3"),
    "eagle3_original": ("eagle3", "qwen3"),
    "eagle3_specforge": ("eagle3", "qwen3"),
    "eagle3_speculators": ("eagle3", "qwen3"),
    "eagle3_1_speculators": ("eagle3", "qwen3"),
    "eagle3_norm_before_fc": ("eagle3", "qwen3"),
    "peagle_speculators": ("peagle", "qwen3"),
    "peagle_specforge": ("peagle", "qwen3"),
    "medusa": ("medusa", "qwen3"),
    "medusa_vllm": ("medusa", "qwen3"),
    "dflash": ("dflash", "qwen3"),
    "dflash_speculators": ("dflash", "qwen3"),
}
PICKLES = {
    "eagle": "pytorch_model.bin",
    "eagle3_original": "pytorch_model.bin",
    "medusa": "medusa_lm_head.pt",
}

LAYER = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": WIDTH,
    "initializer_range": 0.02,
    "intermediate_size": 192,
    "max_position_embeddings": 2048,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-6,
    "use_cache": True,
    "vocab_size": VOCAB,
}
GROUPED = LAYER | {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "head_dim": HEAD_DIM,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ROPE = {"rope_scaling": None, "rope_theta": 2000.0}
ROPE_PARAMETERS = {"rope_parameters": {"rope_theta": 2000.0, "rope_type": "default"}}
TOP = {"bos_token_id": 248, "eos_token_id": EOS, "tie_word_embeddings": False}

# The EAGLE authors' configs give neither a head size nor a RoPE base.
ORIGINAL = {
    **LAYER,
    **TOP,
    "architectures": ["LlamaForCausalLM"],
    "num_attention_heads": 1,
    "pad_token_id": 0,
    "torch_dtype": "float32",
    "transformers_version": "4.28.1",
}
SPECFORGE = {
    **GROUPED,
    **ROPE,
    **TOP,
    "draft_vocab_size": DRAFT_VOCAB,
    "max_window_layers": TARGET["num_hidden_layers"],
    "sliding_window": None,
    "torch_dtype": "float32",
    "transformers_version": "4.51.0",
    "use_sliding_window": False,
}
SPECULATORS_LLAMA = GROUPED | {"mlp_bias": False, "pretraining_tp": 1}
SPECULATORS_QWEN3 = GROUPED | {"model_type": "qwen3", "layer_types": [FULL], "use_sliding_window": False}
SPECULATORS_CLASSES = {"eagle3": "Eagle3", "peagle": "PEagle", "dflash": "DFlash"}


def speculators(method, layer, **own):
    stem = SPECULATORS_CLASSES[method]
    proposal = {
        "accept_tolerance": 0.0,
        "proposal_type": "greedy",
        "speculative_tokens": 3,
        "verifier_accept_k": 1,
    }
    shared = {
        "architectures": [f"{stem}DraftModel"],
        "auto_map": {"": f"config.{stem}SpeculatorConfig"},
        "draft_vocab_size": DRAFT_VOCAB,
        "dtype": "float32",
        "speculators_config": {
            "algorithm": method,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"architectures": ["Qwen3ForCausalLM"], "name_or_path": TARGET_REPO},
        },
        "speculators_model_type": method,
        "speculators_version": "0.9.0",
        "target_hidden_size": None,
        "tie_word_embeddings": False,
        "transformer_layer_config": layer,
        "transformers_version": "5.10.2" if "rope_parameters" in layer else "4.57.6",
    }
    if method != "dflash":
        shared |= dict.fromkeys(("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"), False)
        shared |= {"eagle_aux_hidden_state_layer_ids": None, "embed_requires_grad": method == "peagle"}
    return shared | own


CONFIGS = {
    "eagle": ORIGINAL,
    "eagle3_original": ORIGINAL | {"num_key_value_heads": 1, "draft_vocab_size": DRAFT_VOCAB},
    "eagle3_specforge": {
        **SPECFORGE,
        "architectures": ["LlamaForCausalLMEagle3"],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 5]},
    },
    "eagle3_speculators": speculators(
        "eagle3",
        SPECULATORS_LLAMA | ROPE,
        eagle_aux_hidden_state_layer_ids=[1, 4, 7],
        norm_before_residual=True,
    ),
    "eagle3_1_speculators": speculators(
        "eagle3",
        SPECULATORS_QWEN3 | ROPE_PARAMETERS,
        eagle_aux_hidden_state_layer_ids=[1, 3, 6, 8],
        fc_norm=True,
        norm_output=True,
    ),
    "eagle3_norm_before_fc": speculators(
        "eagle3", SPECULATORS_LLAMA | ROPE, draft_vocab_size=VOCAB, norm_before_fc=True
    ),
    "peagle_speculators": speculators(
        "peagle",
        SPECULATORS_LLAMA | ROPE_PARAMETERS | {"num_hidden_layers": 2},
        eagle_aux_hidden_state_layer_ids=[1, 4, 7],
        mask_token_id=MASK,
        norm_before_fc=True,
        norm_before_residual=True,
    ),
    "peagle_specforge": SPECFORGE | {"architectures": ["PEagleDraftModel"], "num_hidden_layers": 2},
    # Like the published Vicuna head, it understates the number of heads.
    "medusa": {
        "base_model_name_or_path": TARGET_REPO,
        "medusa_num_heads": 2,
        "medusa_num_layers": 1,
        "transformers_version": "4.31.0",
    },
    "medusa_vllm": {
        "architectures": ["MedusaModel"],
        "hidden_size": WIDTH,
        "model_type": "medusa",
        "num_heads": 3,
        "num_hidden_layers": 2,
        "torch_dtype": "float32",
        "transformers_version": "4.41.2",
        "truncated_vocab_size": DRAFT_VOCAB,
        "vocab_size": VOCAB,
    },
    "dflash": {
        **GROUPED,
        **ROPE_PARAMETERS,
        **TOP,
        "architectures": ["DFlashDraftModel"],
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "bos_token_id": None,
        "dflash_config": {"block_size": 4, "mask_token_id": MASK, "target_layer_ids": [0, 3, 6]},
        "dtype": "float32",
        "layer_types": [SLIDING, FULL],
        "max_window_layers": 2,
        "model_type": "qwen3",
        "num_hidden_layers": 2,
        "num_target_layers": TARGET["num_hidden_layers"],
        "pad_token_id": None,
        "sliding_window": 8,
        "transformers_version": "5.7.0",
        "use_sliding_window": True,
    },
    # No layer slides, so the window must be ignored.
    "dflash_speculators": speculators(
        "dflash",
        {
            **SPECULATORS_LLAMA,
            **ROPE_PARAMETERS,
            "layer_types": [FULL, FULL],
            "num_hidden_layers": 2,
            "sliding_window": 8,
        },
        aux_hidden_state_layer_ids=[2, 3, 6],
        block_size=4,
        mask_token_id=MASK,
        sample_from_anchor=False,
        sliding_window_non_causal=False,
    ),
}
# SpecForge's P-EAGLE trainer saves these as peagle_config.json and leaves them out of config.json.
PEAGLE_CONFIG = {
    "num_depths": 3,
    "down_sample_ratio": 0.7,
    "down_sample_ratio_min": 0.2,
    "mask_token_id": MASK,
    "num_draft_layers": 2,
    "norm_before_residual": False,
}


def config(name):
    """The head's config.json."""
    return copy.deepcopy(CONFIGS[name])


def decoder_layer(w, c, inputs=WIDTH, qk_norm=False, input_norm=True, gain=1.5):
    heads = c["num_attention_heads"]
    queries = heads * HEAD_DIM
    keys = c.get("num_key_value_heads", heads) * HEAD_DIM
    w.linear("self_attn.q_proj", queries, inputs, QK_GAIN)
    w.linear("self_attn.k_proj", keys, inputs, QK_GAIN)
    w.linear("self_attn.v_proj", keys, inputs)
    w.linear("self_attn.o_proj", WIDTH, queries, gain)
    if qk_norm:
        w.norm("self_attn.q_norm", HEAD_DIM, 1.25)
        w.norm("self_attn.k_norm", HEAD_DIM, 1.25)
    mlp(w["mlp"], WIDTH, c["intermediate_size"], 1.0)
    if input_norm:
        w.norm("input_layernorm", WIDTH)
    w.norm("post_attention_layernorm", WIDTH)


def embedding(w):
    w.linear("embed_tokens", VOCAB, WIDTH, WIDTH**0.5)


def output_head(w, c):
    size = c["draft_vocab_size"]
    w.linear("lm_head", size, WIDTH, LOGIT_SPREAD)
    if size < VOCAB:
        kept = np.sort(w.random("d2t").permutation(VOCAB)[:size])
        w.put("d2t", kept - np.arange(size), np.int64)
        w.put("t2d", np.isin(np.arange(VOCAB), kept), np.bool_)


def eagle(w, c):
    embedding(w)
    decoder_layer(w["layers.0"], c, input_norm=False)
    # No norm bounds what is fed back, so a larger gain would make each step's attention sharper.
    w.linear("fc", WIDTH, 2 * WIDTH, 0.8, bias=True)


def eagle3(w, c, parallel=False):
    taps = len(c.get("eagle_aux_hidden_state_layer_ids") or range(3))
    midlayer = not parallel and "speculators_model_type" not in c
    qk_norm = c["model_type"] == "qwen3"
    if not midlayer:
        embedding(w)
    if c.get("norm_before_fc"):
        w.norm("input_norm", taps * WIDTH)
    if c.get("fc_norm"):
        for k in range(taps):
            w.norm(f"fc_norm.{k}", WIDTH)
    # The target's residual stream has a spread of about 3, which would drown the layer's own output.
    w.linear("fc", WIDTH, taps * WIDTH, 1.5 if c.get("norm_before_fc") or c.get("fc_norm") else 0.5)
    first = w["midlayer" if midlayer else "layers.0"]
    decoder_layer(first, c, 2 * WIDTH, qk_norm)
    first.norm("hidden_norm", WIDTH)
    for j in range(1, c["num_hidden_layers"]):
        decoder_layer(w["layers"][j], c, qk_norm=qk_norm)
    w.norm("norm", WIDTH)
    output_head(w, c)
    if parallel:
        w.normal("mask_hidden", (1, 1, taps * WIDTH), 2.0)


def peagle(w, c):
    eagle3(w, c, parallel=True)


def medusa(w, c):
    if "medusa_num_layers" in c:
        for k in range(3):
            w.linear(f"{k}.0.linear", WIDTH, WIDTH, bias=True)
            w.linear(f"{k}.1", VOCAB, WIDTH, LOGIT_SPREAD)
        return
    size = c["truncated_vocab_size"]
    for k in range(c["num_heads"]):
        for j in range(c["num_hidden_layers"]):
            w.linear(f"blocks.{k}.layers.{j}", WIDTH, WIDTH)
        w.linear(f"lm_heads.{k}", size, WIDTH, LOGIT_SPREAD)
    w.put("token_map", w.random("token_map").permutation(VOCAB)[:size], np.int64)


def dflash(w, c):
    ids = c.get("aux_hidden_state_layer_ids") or c["dflash_config"]["target_layer_ids"]
    w.linear("fc", WIDTH, len(ids) * WIDTH)
    w.norm("hidden_norm", WIDTH)
    for j in range(c["num_hidden_layers"]):
        # At a lower gain the mask token's embedding dominates, and nearly every draft is the same token.
        decoder_layer(w["layers"][j], c, qk_norm=True, gain=6.0)
    w.norm("norm", WIDTH)
    if "draft_vocab_size" in c:
        output_head(w, c)


LAYOUTS = {"eagle": eagle, "eagle3": eagle3, "peagle": peagle, "medusa": medusa, "dflash": dflash}


def tensors(name, seed=0):
    """Every tensor of the checkpoint, in float32 apart from `d2t`, `t2d` and `token_map`."""
    top, w = config(name), Weights(seed)
    LAYOUTS[HEADS[name][0]](w, top | top.get("transformer_layer_config", {}))
    return w.found


STORAGES = {
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "bool": "Bool",
}


def pickled(value):
    """Protocol 2 opcodes for a string, an integer or a tuple. Bytes are taken to be opcodes already."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    if isinstance(value, int):
        return pickle.BININT + struct.pack("<i", value)
    return pickle.MARK + b"".join(map(pickled, value)) + pickle.TUPLE


def pickled_name(module, name):
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def pickled_call(module, name, *arguments):
    return pickled_name(module, name) + pickled(arguments) + pickle.REDUCE


def pickled_items(items):
    return pickle.MARK + b"".join(pickled(key) + pickled(value) for key, value in items) + pickle.SETITEMS


def pickled_state_dict(weights):
    """What `torch.save(module.state_dict())` pickles. The i-th tensor's storage has the key `str(i)`."""
    ordered, items = pickled_call("collections", "OrderedDict"), []
    for i, (key, value) in enumerate(weights.items()):
        kind = pickled_name("torch", STORAGES[str(value.dtype).rpartition(".")[2]] + "Storage")
        storage = pickled(("storage", kind, str(i), "cpu", value.size)) + pickle.BINPERSID
        strides = tuple(int(np.prod(value.shape[axis + 1 :])) for axis in range(value.ndim))
        arguments = (storage, 0, value.shape, strides, pickle.NEWFALSE, ordered)
        items.append((key, pickled_call("torch._utils", "_rebuild_tensor_v2", *arguments)))
    versions = ordered + pickled_items([("", pickle.EMPTY_DICT + pickled_items([("version", 1)]))])
    attributes = pickle.EMPTY_DICT + pickled_items([("_metadata", versions)]) + pickle.BUILD
    return pickle.PROTO + b"\x02" + ordered + pickled_items(items) + attributes + pickle.STOP


def write_torch(path, weights):
    """Store a dict of MLX arrays as a torch zip archive."""
    records = {"data.pkl": pickled_state_dict(weights), "byteorder": b"little"}
    for i, value in enumerate(weights.values()):
        records[f"data/{i}"] = np.array(value.reshape(-1).view(mx.uint8)).tobytes()
    records["version"] = b"3\n"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(zipfile.ZipInfo(f"{Path(path).stem}/{name}"), data)


def write(name, folder, *, dtype="float32", edit=None):
    """Write the checkpoint and return its folder. `edit` maps the dict of tensors to the dict to store."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    settings = config(name)
    settings |= {key: dtype for key in ("dtype", "torch_dtype") if key in settings}
    write_json(folder / "config.json", dict(sorted(settings.items())))
    if name == "peagle_specforge":
        write_json(folder / "peagle_config.json", PEAGLE_CONFIG)
    weights = tensors(name)
    if edit is not None:
        weights = edit(weights)
    weights = {key: cast(key, value, dtype) for key, value in weights.items()}
    if name in PICKLES:
        write_torch(folder / PICKLES[name], weights)
    else:
        write_weights(folder, weights, shards=1)
    return folder
