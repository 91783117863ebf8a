"""Every text architecture of mlx-lm at a tiny size, built in memory by mlx-lm's own classes.

One generic config serves most of them, because mlx-lm ignores the keys that a family does not know. Hybrids have
both kinds of layer, twice each. Windows and sparse selections are shorter than a short prompt.
"""

import copy
import importlib
import math
import pkgutil
import zlib
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from .checkpoint import write_json, write_tokenizer

LAYERS = 4
DEPTH_KEYS = "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"
WIDTH = 64
WINDOW = 8
VOCAB = 256
# At a gain of 1, attention averages over the whole text, and most models write one token over and over.
GAIN = 2.0
ROPE = {"rope_type": "default", "rope_theta": 1e4}
ROPE_BY_LAYER = {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}}


def each(value, keys):
    """Give one value to all the names that different families have for it."""
    return dict.fromkeys(keys.split(), value)


def alternating(*kinds):
    return [*kinds] * (LAYERS // len(kinds))


SIZES = {
    **each(VOCAB, "vocab_size num_vocab vocab_size_per_layer_input"),
    **each(LAYERS, DEPTH_KEYS),
    **each(WIDTH, "hidden_size hidden_dim n_embd d_model model_dim dim_model_base block_dim"),
    **each(64, "intermediate_size intermediate_size_mlp ff_intermediate_size ffn_hidden_size n_inner block_ff_dim"),
    **each(2, "num_attention_heads num_heads n_head n_heads"),
    **each(1, "num_key_value_heads num_kv_heads n_kv_heads num_attention_groups"),
    **each(32, "head_dim global_head_dim kv_channels hidden_size_per_head query_pre_attn_scalar"),
    **each(512, "max_position_embeddings n_positions n_ctx block_size model_max_length"),
}
ARITHMETIC = {
    **each(1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps post_norm_eps"),
    **each(1e4, "rope_theta rotary_emb_base rope_local_base_freq"),
    **each(1.0, "logits_scaling logit_scale embedding_multiplier residual_multiplier scale_depth scale_emb"),
    **each(False, "tie_word_embeddings attention_bias mlp_bias use_bias use_qkv_bias rope_traditional"),
    "attention_multiplier": 0.2,
    "rope_scaling": None,
    "use_qk_norm": True,
}
EXPERTS = {
    **each(4, "num_experts n_routed_experts num_local_experts moe_num_experts"),
    **each(2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k"),
    **each(32, "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size share_expert_dim"),
    **each(32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
    **each(1, "n_shared_experts num_shared_experts num_shared_expert n_group topk_group"),
    **each(1, "first_k_dense_replace num_dense_layers decoder_sparse_step moe_layer_freq"),
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
LATENT_ATTENTION = each(32, "q_lora_rank kv_lora_rank v_head_dim") | each(16, "qk_nope_head_dim qk_rope_head_dim")
WINDOWS = {
    **each(WINDOW, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    "sliding_window_pattern": 2,
    "layer_types": alternating("sliding_attention", "full_attention"),
}
# The Metal kernels for recurrent layers need state and key sizes that are multiples of 32.
RECURRENCE = {
    **each(4, "conv_kernel mamba_d_conv conv1d_width linear_conv_kernel_dim"),
    **each(32, "state_size ssm_state_size mamba_d_state mamba_d_head mamba_head_dim"),
    **each(32, "linear_key_head_dim linear_value_head_dim"),
    **each(4, "mamba_n_heads mamba_num_heads linear_num_value_heads"),
    **each(2, "mamba_expand linear_num_key_heads full_attention_interval layer_group_size"),
    **each(1, "n_groups mamba_n_groups group_norm_size"),
    **each(True, "use_conv_bias mamba_conv_bias conv_bias"),
    "conv_L_cache": 3,
    "mamba_proj_bias": False,
    "time_step_limit": [0.0, 100.0],
    "time_step_rank": 4,
}
GENERIC = SIZES | ARITHMETIC | EXPERTS | LATENT_ATTENTION | WINDOWS | RECURRENCE

UNGROUPED = {"num_key_value_heads": 2}
HALF_ROTARY = {"partial_rotary_factor": 0.5, "rotary_pct": 0.5, "rotary_dim": 16}
ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
INDEXER = {"index_head_dim": 32, "index_n_heads": 8, "index_topk": WINDOW}
KIMI_DELTA = {"kda_layers": [1, 3], "num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}
LFM2 = {
    "layer_types": alternating("conv", "full_attention"),
    "block_multiple_of": 32,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": False,
}
LONGCAT = {
    "num_layers": 2,
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 1,
    **each(True, "mla_scale_q_lora mla_scale_kv_lora"),
}
GEMMA_4 = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 16}
NAS_BLOCK = {"attention": {"n_heads_in_group": 2}, "ffn": {"ffn_mult": 1.0}}

OVERRIDES = {
    "afm7": {"num_kv_reuse_layers": 2},
    "apertus": {"post_norm": False, "qk_norm": True},
    "baichuan_m1": {"sliding_window_layers": [0, 2], "conv_window": 2},
    "bailing_hybrid": UNGROUPED,
    "bailing_moe_linear": UNGROUPED,
    "bailing_moe_v3": UNGROUPED,
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 2.0}},
    "deepseek_v32": INDEXER,
    "deepseek_v41": {
        **INDEXER,
        **each([1, 3], "kv_source_layer_ids index_source_layer_ids"),
        "compress_ratios": [0, 2, 2, 1],
        "o_groups": 2,
        "o_lora_rank": 32,
        "hc_sinkhorn_iters": 2,
    },
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": alternating(False, True)},
    "falcon_h1": {"mamba_d_ssm": 128, "lm_head_multiplier": 1.0},
    "gear": {"layer_types": ["conv_mixer", "sliding_attention", "conv_mixer", "full_attention"]},
    "gemma3n": {
        **GEMMA_4,
        "intermediate_size": [64] * LAYERS,
        "final_logit_softcapping": 30.0,
        "activation_sparsity_pattern": alternating(0.5, 0.0),
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 8,
    },
    "gemma4_text": GEMMA_4,
    "glm4": HALF_ROTARY,
    "glm4_moe": HALF_ROTARY,
    "glm_moe_dsa": INDEXER | ROUTER | {"rope_parameters": ROPE},
    "gpt2": UNGROUPED,
    "gpt_neox": UNGROUPED | HALF_ROTARY,
    "gptj": HALF_ROTARY,
    "granitemoehybrid": {"layer_types": alternating("mamba", "attention")},
    "hunyuan": {
        **each(True, "use_mixed_mlp_moe use_cla"),
        "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 2.0},
    },
    "iquestloopcoder": {"loop_window_size": WINDOW},
    "jamba": each(1, "attn_layer_offset expert_layer_offset") | each(2, "attn_layer_period expert_layer_period"),
    "kimi_k3": {"linear_attn_config": KIMI_DELTA, "attn_res_block_size": 2},
    "kimi_linear": {"linear_attn_config": KIMI_DELTA},
    "laguna": ROPE_BY_LAYER,
    "lfm2": LFM2,
    "lfm2_moe": LFM2 | {"use_expert_bias": True},
    "llama": {"layer_types": None, "sliding_window": None},
    "llama4": {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": alternating(1, 0)},
    "longcat_flash": LONGCAT,
    "longcat_flash_ngram": LONGCAT | {"ngram_vocab_size_ratio": 2, "emb_neighbor_num": 3, "emb_split_num": 2},
    "mamba2": {"num_heads": 4},
    "mellum": ROPE_BY_LAYER,
    "mimo_v2_flash": {
        **HALF_ROTARY,
        **ROUTER,
        **each(alternating(0, 1), "hybrid_layer_pattern moe_layer_freq"),
        **each(32, "swa_head_dim swa_v_head_dim"),
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "swa_rope_theta": 1e4,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 1,
    },
    "minicpm3": UNGROUPED | {"rope_scaling": {"original_max_position_embeddings": 512}},
    "minimax": HALF_ROTARY,
    "minimax_m3_vl": {
        **INDEXER,
        "index_n_heads": 1,
        "dense_intermediate_size": 64,
        "moe_layer_freq": alternating(0, 1),
        "layer_types": alternating("full_attention", "sparse_attention"),
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "ministral3": {"rope_parameters": ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}},
    "mistral4": {"rope_parameters": ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}},
    "muse_glimmer": {"output_multiplier": 1.0},
    "muse_spark": {
        "rope_parameters": ROPE,
        "layer_rope_theta": alternating(1e4, 0),
        "final_logit_softcapping": 20.0,
        "output_multiplier": 1.0,
        "moe_hidden_size": 32,
        "num_shared_experts": 0,
    },
    "nanbeige": {"num_loops": 2},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {"block_configs": [NAS_BLOCK, NAS_BLOCK | {"attention": {"no_op": True}}, NAS_BLOCK, NAS_BLOCK]},
    "nemotron_h": {"hybrid_override_pattern": list("M*EM-*")},
    "olmo_hybrid": {"layer_types": alternating("linear_attention", "full_attention"), "linear_allow_neg_eigval": True},
    "openelm": {
        "ffn_dim_divisor": 32,
        "num_query_heads": [2] * LAYERS,
        "num_kv_heads": alternating(1, 2),
        "ffn_multipliers": [1.0] * LAYERS,
    },
    "phi": HALF_ROTARY,
    # Phi-3 Small writes to fixed token ids near the end of its real vocabulary, with no bounds check.
    "phi3small": {"vocab_size": 100352, "dense_attention_every_n_layers": 2, "gegelu_limit": 20.0},
    "phimoe": {
        "rope_scaling": {
            **each([1.0] * 16, "short_factor long_factor"),
            **each(1.0, "short_mscale long_mscale"),
            "type": "longrope",
        }
    },
    "phixtral": HALF_ROTARY,
    "plamo": {"n_shared_head": 2},
    "prism_hadamard_qwen35": {
        "hidden_size": 128,
        "num_experts": 0,
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": [{"path": "model.layers.0.mlp.up_proj", "embedding": False, "dtype": "float16", "block": 0}],
    },
    "qwen": UNGROUPED,
    "qwen3_5": {"num_experts": 0},
    "qwen3_next": HALF_ROTARY,
    "recurrent_gemma": {"logits_soft_cap": 30.0, "block_types": ["recurrent", "attention"]},
    "rwkv7": each(8, "a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    "solar_open": HALF_ROTARY,
    "spark2_5": ROPE_BY_LAYER,
    "stablelm": HALF_ROTARY,
    "talkie": UNGROUPED,
}

# Families that keep their text model's config under "text_config", with that text model's type.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_k3",
    "kimi_vl": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "llama4": "llama4",
    "minimax_m3_vl": "minimax_m3_vl",
    "mistral3": "ministral3",
    "muse_spark": "muse_spark",
    "pixtral": "llama",
    "prism_hadamard_qwen35": "prism_hadamard_qwen35",
    "qwen2_vl": "qwen2",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5_moe",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}

# Loading a tokenizer makes transformers parse the config, and for these it derives the layer types itself.
REFUSE_LAYER_TYPES = ["falcon_h1", "jamba", "mamba", "mamba2", "nemotron_h"]
# These have no code for a CPU.
METAL_ONLY = ["bitnet", "muse_spark"]
SHARED_CODE = "activations base bitlinear_layers cache gated_delta mla pipeline rope_utils ssm switch_layers"
NEEDS_ANOTHER_PACKAGE = "olmo"
# The names come from the installed mlx-lm, so a family that a later release adds is tested too.
NAMES = sorted(
    {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)}
    - {*SHARED_CODE.split(), NEEDS_ANOTHER_PACKAGE}
)


# These need all four layers: to have two recurrent ones, to share keys between layers, or to fill a list of layers.
NEED_FOUR_LAYERS = {
    *(name for name, changes in OVERRIDES.items() if any(isinstance(value, list) for value in changes.values())),
    *("afm7", "bailing_hybrid", "bailing_moe_linear", "bailing_moe_v3", "gemma4_text", "hunyuan", "jamba"),
    *("kimi_k3", "kimi_linear", "llama4", "plamo2", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
}


def fewest_layers(name):
    """Overrides that halve the family's depth, and so the cost of a pass, if that leaves out no kind of layer."""
    if WRAPPERS.get(name, name) in NEED_FOUR_LAYERS:
        return {}
    two = each(2, DEPTH_KEYS)
    layer_types = config(name).get("layer_types")
    return two | ({"layer_types": layer_types[:2]} if layer_types else {})


def config(name, **overrides):
    text_type = WRAPPERS.get(name, name)
    text = GENERIC | OVERRIDES.get(text_type, {}) | {"model_type": text_type} | overrides
    if name in REFUSE_LAYER_TYPES:
        del text["layer_types"]
    if name in WRAPPERS:
        return copy.deepcopy(text | {"model_type": name, "text_config": text})
    return copy.deepcopy(text)


def random_like(key, initial, seed):
    """A tensor's values depend only on the seed and its name."""
    random = np.random.default_rng([seed, zlib.crc32(key.encode())])
    if initial.dtype == mx.uint32:
        return mx.array(random.integers(0, 2**32, initial.shape, dtype=np.uint32))
    if initial.dtype == mx.uint8:  # BitNet packs four weights in a byte, and these bits make each of them -1 or 1.
        return mx.array(random.integers(0, 256, initial.shape, dtype=np.uint8) & 0b10101010)
    if key.endswith("weight_scale"):
        return initial * GAIN / math.sqrt(WIDTH)
    if not mx.issubdtype(initial.dtype, mx.floating):
        return initial
    noise = random.standard_normal(initial.shape, dtype=np.float32)
    if key.endswith(("A_log", "dt_bias")):
        # Recurrent state decays slowly, so a token that was wrongly kept in it shows for many steps.
        values = 0.3 * noise - 1
    elif "conv" in key and initial.ndim == 3:
        values = noise / math.sqrt(math.prod(initial.shape[1:]))
    elif initial.ndim > 1:
        values = GAIN * noise / math.sqrt(initial.shape[-1])
    elif key.endswith("bias"):
        values = 0.1 * noise
    else:
        # A norm keeps its neutral value, which is 1 in most families and 0 in those that add 1 to it.
        return initial + mx.array(0.1 * noise).astype(initial.dtype)
    return mx.array(values).astype(initial.dtype)


def build(name, seed=0, **overrides):
    """The family's mlx-lm model with random float32 weights."""
    family = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(seed)
    network = family.Model(family.ModelArgs.from_dict(config(name, **overrides)))
    weights = [(key, random_like(key, value, seed)) for key, value in tree_flatten(network.parameters())]
    network.update(tree_unflatten(weights))
    network.eval()
    mx.eval(network.parameters())
    return network


def write(name, folder, seed=0, **overrides):
    """Save the model as mlx-lm's converter lays it out, with the byte tokenizer, and return its folder."""
    folder = Path(folder)
    write_tokenizer(folder)
    write_json(folder / "config.json", config(name, **overrides))
    weights = dict(tree_flatten(build(name, seed, **overrides).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder
