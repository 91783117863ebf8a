"""Tiny random DFlash 2 and DSpark heads, one for each layout that they are published in.

Trainers start the convolutions as identities and the corrections near zero, which would hide a mistake in them.
Here every tensor is random and large enough to change the drafts. After changing a size or a scale, run
`tests/reference/make_block_heads.py` again.
"""

import copy
from pathlib import Path

import numpy as np

from .blocks import LOGIT_SPREAD, QK_GAIN, Weights, layer_norms, mlp
from .checkpoint import cast, write_json, write_weights
from .configs import FULL, SLIDING

WIDTH = 64
VOCAB = 256
DRAFT_VOCAB = 128
HEAD_DIM = 32
RANK = 64
MASK = 250
TARGET_LAYERS = 4
HYBRID = "qwen3_5"
GEMMA = "gemma4_dense"

LAYER = {
    "attention_bias": False,
    "attention_dropout": 0.0,
    "head_dim": HEAD_DIM,
    "hidden_act": "silu",
    "hidden_size": WIDTH,
    "initializer_range": 0.02,
    "intermediate_size": 128,
    "layer_types": [FULL, FULL],
    "max_position_embeddings": 2048,
    "model_type": "qwen3",
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 2000.0, "rope_type": "default"},
    "sliding_window": None,
    "use_sliding_window": False,
    "vocab_size": VOCAB,
}
FLAT = LAYER | {"dtype": "float32", "num_target_layers": TARGET_LAYERS, "tie_word_embeddings": False}
SELECTOR = {"conv_group_size": 16, "conv_kernel_size": 2, "selector_rank": RANK, "selector_top_k": 8}
MARKOV = {
    "confidence_head_with_markov": True,
    "enable_confidence_head": True,
    "markov_head_type": "vanilla",
    "markov_rank": RANK,
}
OUTPUT_IDS = {"mask_token_id": MASK, "target_layer_ids": [0, 2]}
DEEPSPEC = FLAT | MARKOV | OUTPUT_IDS | {"architectures": ["Qwen3DSparkModel"], "block_size": 4, "num_anchors": 512}
# DeepSpec's config starts as a copy of the target's, with keys that do not apply to the head.
COPIED_FROM_TARGET = {
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.25,
        "rope_theta": 2000.0,
        "rope_type": "default",
    },
}


def sliding(window, layer_types=(SLIDING, SLIDING)):
    return {"layer_types": list(layer_types), "sliding_window": window, "use_sliding_window": True}


def speculators(algorithm, draft_tokens, layer, **own):
    """The speculators library's layout, whose layer ids count layer inputs."""
    proposal = {"proposal_type": "greedy", "speculative_tokens": draft_tokens}
    shared = {
        "aux_hidden_state_layer_ids": [1, 3],
        "block_size": 4,
        "draft_vocab_size": VOCAB,
        "dtype": "float32",
        "mask_token_id": MASK,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"architectures": [], "name_or_path": "tiny/target"},
        },
        "speculators_model_type": algorithm,
        "speculators_version": "0.9.0",
        "target_hidden_size": None,
        "transformer_layer_config": LAYER | layer,
    }
    return shared | own


CONFIGS = {
    "dflash2": {
        **FLAT,
        **sliding(8),
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": SELECTOR | OUTPUT_IDS | {"block_size": 5},
        "is_causal": False,
    },
    # With no causality key, its sliding layer is causal and its full layer is not.
    "dflash2_gemma": {
        **FLAT,
        **sliding(8, (SLIDING, FULL)),
        "architectures": ["DFlash2DraftModel"],
        "dflash_config": {
            **SELECTOR,
            **OUTPUT_IDS,
            "block_size": 5,
            "conv_kernel_size": 3,
            "final_logit_softcapping": 4.0,
            "output_multiplier": 0.7,
        },
    },
    "dflash2_speculators": speculators("dflash2", 3, sliding(12), architectures=["DFlash2DraftModel"], **SELECTOR),
    "dspark_deepspec": DEEPSPEC | COPIED_FROM_TARGET,
    "dspark_specforge": {
        **FLAT,
        **MARKOV,
        "architectures": ["DSparkDraftModel"],
        "block_size": 4,
        "dflash_config": {
            **MARKOV,
            **OUTPUT_IDS,
            "attention_mode": "gqa",
            "confidence_head_alpha": 1.0,
            "projector_type": "dspark",
        },
        "rope_parameters": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 32.0,
            "original_max_position_embeddings": 64,
            "rope_theta": 2000.0,
            "rope_type": "yarn",
        },
    },
    "dspark_speculators": speculators(
        "dspark",
        4,
        sliding(12),
        architectures=["Qwen3DSparkModel"],
        draft_vocab_size=DRAFT_VOCAB,
        sample_from_anchor=True,
        sliding_window_non_causal=False,
        **MARKOV,
    ),
    # Heads from before `sample_from_anchor` existed reserve row 0.
    "dspark_speculators_gemma": speculators("dspark", 3, {}, architectures=["DSparkDraftModel"], **MARKOV),
    "dspark_gated": speculators(
        "dspark",
        3,
        {},
        architectures=["DSparkDraftModel"],
        sample_from_anchor=False,
        **MARKOV | {"markov_head_type": "gated"},
    ),
    "dspark_rnn": speculators(
        "dspark",
        4,
        {},
        architectures=["DSparkDraftModel"],
        sample_from_anchor=True,
        **MARKOV | {"markov_head_type": "rnn", "confidence_head_with_markov": False},
    ),
    "dspark_liquid": {
        **LAYER,
        **MARKOV,
        "architectures": ["Lfm2DSparkDraftModel"],
        "block_size": 4,
        "dflash_config": OUTPUT_IDS | {"num_target_layers": TARGET_LAYERS},
        "rope_is_neox_style": False,
    },
    "dspark_nvidia": {
        **{key: value for key, value in DEEPSPEC.items() if key not in ("layer_types", "sliding_window")},
        "attention_sink_bias": True,
        "dflash_config": {"causal": True, "swa_window_size": 8, "use_swa": True},
        "dflash_query_causal": True,
        "has_lm_head": False,
    },
    "dspark_qwen3_5": {
        **DEEPSPEC,
        **COPIED_FROM_TARGET,
        "architectures": ["Qwen35DSparkModel"],
        "enable_qwen35_gated_q_proj": True,
        "model_type": "qwen3_5",
    },
    "dspark_gemma": {
        **{key: value for key, value in DEEPSPEC.items() if key != "hidden_act"},
        "architectures": ["Gemma4DSparkModel"],
        "attention_k_eq_v": True,
        "final_logit_softcapping": 4.0,
        "global_head_dim": 2 * HEAD_DIM,
        "hidden_activation": "gelu_pytorch_tanh",
        "model_type": "gemma4_text",
        "num_global_key_value_heads": 1,
        "rope_parameters": {
            FULL: {"partial_rotary_factor": 0.25, "rope_theta": 2000.0, "rope_type": "proportional"},
            SLIDING: {"rope_theta": 100.0, "rope_type": "default"},
        },
        "sliding_window": 8,
    },
}
NAMES = tuple(CONFIGS)
STORES_EMBEDDING = ("dspark_deepspec", "dspark_nvidia", "dspark_qwen3_5", "dspark_gemma")
STORES_OUTPUT = ("dspark_deepspec", "dspark_speculators", "dspark_qwen3_5", "dspark_gemma")

# The head that `tests/reference/make_trained_block.py` trains on the synthetic language.
TRAINED_DSPARK = DEEPSPEC | {
    "head_dim": 16,
    "intermediate_size": 128,
    "layer_types": [FULL],
    "markov_rank": 8,
    "num_hidden_layers": 1,
    "num_target_layers": 2,
    "sample_from_anchor": True,
    "target_layer_ids": [0],
}


def method(name):
    return name.partition("_")[0]


def target(name):
    """The name of the tiny model that the head drafts for."""
    return GEMMA if name.endswith("gemma") else HYBRID


def config(name):
    return copy.deepcopy(CONFIGS[name])


def attention(w, c):
    gemma = c["model_type"] == "gemma4_text"
    size = c["global_head_dim"] if gemma else c["head_dim"]
    queries = c["num_attention_heads"] * size
    keys = c["num_global_key_value_heads" if gemma else "num_key_value_heads"] * size
    w.linear("q_proj", 2 * queries if c.get("enable_qwen35_gated_q_proj") else queries, WIDTH, QK_GAIN)
    w.linear("k_proj", keys, WIDTH, QK_GAIN)
    if not gemma:
        w.linear("v_proj", keys, WIDTH)
    # At a lower gain the mask token's embedding dominates, and nearly every draft is the same token.
    w.linear("o_proj", WIDTH, queries, 6.0)
    # Gemma does not scale its attention scores, so its norms must.
    w.norm("q_norm", size, 0.5 if gemma else 1.25)
    w.norm("k_norm", size, 0.5 if gemma else 1.25)
    if c.get("attention_sink_bias"):
        w.normal("attention_sink_bias", c["num_attention_heads"], 1.0, 3.0)


def layer(w, c):
    gemma = c["model_type"] == "gemma4_text"
    attention(w["self_attn"], c)
    mlp(w["mlp"], WIDTH, c["intermediate_size"], 1.0)
    layer_norms(w, c, sandwich=gemma)
    if gemma:
        w.uniform("layer_scalar", 1, 0.3, 0.7)
    if "conv_kernel_size" in c:
        taps = c["conv_kernel_size"]
        for name in ("attention_conv", "mlp_conv"):
            w[name].normal("base_kernel", (2, taps, WIDTH), 0.4, 0.4)
            w[name].linear("kernel_projection", 2 * taps * WIDTH // c["conv_group_size"], WIDTH, 0.3)


def selector(w):
    w.normal("predecessor_codebook", (VOCAB, RANK), 0.4)
    w.normal("successor_codebook", (VOCAB, RANK), 0.4)
    w.linear("hidden_projection", RANK, WIDTH)


def markov_and_confidence(w, c):
    markov = w["markov_head"]
    markov.normal("markov_w1.weight", (VOCAB, RANK), 1.0)
    markov.linear("markov_w2", c.get("draft_vocab_size", VOCAB), RANK, 2.0)
    if c["markov_head_type"] == "gated":
        markov.linear("gate_proj", RANK, WIDTH + RANK, bias=True)
    if c["markov_head_type"] == "rnn":
        markov.linear("joint_proj", 3 * RANK, 2 * RANK + WIDTH, 2.0, bias=True)
    inputs = WIDTH + RANK if c["confidence_head_with_markov"] else WIDTH
    w.linear("confidence_head.proj", 1, inputs, 1.5, bias=True)


def output_matrix(w, rows):
    w.linear("lm_head", rows, WIDTH, LOGIT_SPREAD)
    if rows < VOCAB:
        kept = np.sort(w.random("d2t").permutation(VOCAB)[:rows])
        w.put("d2t", kept - np.arange(rows), np.int64)
        w.put("t2d", np.isin(np.arange(VOCAB), kept), np.bool_)


def tensors(name, seed=0):
    """Every tensor of the checkpoint."""
    c = config(name)
    c |= c.get("transformer_layer_config", {}) | c.get("dflash_config", {})
    w = Weights(seed, norm_offset=1.0 if c["model_type"] == "qwen3_5" else 0.0)
    w.linear("fc", WIDTH, 2 * WIDTH)
    w.norm("hidden_norm", WIDTH)
    for index in range(c["num_hidden_layers"]):
        layer(w["layers"][index], c)
    w.norm("norm", WIDTH)
    if name in STORES_EMBEDDING:
        w.linear("embed_tokens", VOCAB, WIDTH, 1.0 if c["model_type"] == "gemma4_text" else WIDTH**0.5)
    if name in STORES_OUTPUT:
        output_matrix(w, c.get("draft_vocab_size", VOCAB))
    if method(name) == "dflash2":
        selector(w["candidate_selector"])
    else:
        markov_and_confidence(w, c)
    return w.found


def write_trained(folder, weights, **changes):
    """Write the trained head, given the arrays of `trained_dspark.npz`, with these changes to its config."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", TRAINED_DSPARK | changes)
    write_weights(folder, {key: cast(key, value, "float32") for key, value in weights.items()}, shards=1)
    return folder


def write(name, folder, *, dtype="float32", edit=None, settings=None):
    """Write the checkpoint and return its folder. `edit` maps the dict of tensors, and `settings` the config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", settings(config(name)) if settings else config(name))
    weights = edit(tensors(name)) if edit else tensors(name)
    write_weights(folder, {key: cast(key, value, dtype) for key, value in weights.items()}, shards=1)
    return folder
