"""The config.json of each tiny model.

Linear input widths and attention head sizes are multiples of 64, so that weights and KV caches quantize at
group size 64. RoPE bases are no library's default, so that code which ignores the config gives other logits.
"""

import copy

EOS = 255
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

COMMON = {"vocab_size": 256, "eos_token_id": EOS, "bos_token_id": None}
DECODER = COMMON | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "tie_word_embeddings": False,
}
LLAMA = DECODER | {"hidden_act": "silu", "rope_theta": 5000.0}
# mlx-lm's Qwen2 and MiMo take the head size to be hidden_size / num_attention_heads.
QWEN2 = LLAMA | {"num_attention_heads": 1, "attention_bias": True, "use_sliding_window": False}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_MOE = EXPERTS | {
    "num_experts": 4,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 2048, "beta_fast": 32.0, "beta_slow": 1.0}

DELTA_NET = {
    "hidden_act": "silu",
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
}
QWEN3_5 = {
    **DECODER,
    **DELTA_NET,
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
QWEN3_5_MOE = {
    **{key: value for key, value in QWEN3_5.items() if key != "intermediate_size"},
    **EXPERTS,
    "num_experts": 4,
    "shared_expert_intermediate_size": 64,
}
QWEN3_NEXT = {
    **LLAMA,
    **DELTA_NET,
    **QWEN_MOE,
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "shared_expert_intermediate_size": 64,
    "partial_rotary_factor": 0.25,
}

GEMMA = DECODER | {"hidden_activation": "gelu_pytorch_tanh", "sliding_window": 8, "tie_word_embeddings": True}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 24,
    "rope_theta": 50000.0,
    "rope_local_base_freq": 5000.0,
}
GEMMA4 = GEMMA | {
    "intermediate_size": 64,
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 128,
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "enable_moe_block": False,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 248,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "rope_theta": 50000.0, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default", "rope_theta": 5000.0},
    },
}
# Two sliding layers own keys and values, so that sharing from the wrong one shows.
GEMMA4_SHARED = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 64,
    "use_double_wide_mlp": True,
}
K_EQ_V = {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
# Wider than its target, so that the two widths cannot be confused.
ASSISTANT = GEMMA4 | {"hidden_size": 128, "final_logit_softcapping": None, "vocab_size_per_layer_input": 0}

ROUTED = {
    **LLAMA,
    **EXPERTS,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
DEEPSEEK = {
    **{key: value for key, value in ROUTED.items() if key != "head_dim"},
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
    "n_group": 2,
    "topk_group": 1,
    "moe_layer_freq": 1,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
}
GLM = ROUTED | {
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "rope_scaling": None,
}

GPT2 = COMMON | {
    "n_embd": 64,
    "n_head": 1,
    "n_layer": 2,
    "n_positions": 8192,
    "layer_norm_epsilon": 1e-5,
    "activation_function": "gelu_new",
}
GPT_OSS = LLAMA | {
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "attention_bias": True,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 8,
    "swiglu_limit": 7.0,
    "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False},
}
MAMBA = COMMON | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "expand": 2,
    "num_hidden_layers": 2,
    "state_size": 8,
    "conv_kernel": 4,
    "time_step_rank": 64,
    "use_bias": False,
    "use_conv_bias": True,
    "layer_norm_epsilon": 1e-5,
}

QWEN3_5_CLASS = "Qwen3_5ForConditionalGeneration"
QWEN3_5_MOE_CLASS = "Qwen3_5MoeForConditionalGeneration"
GEMMA4_CLASS = "Gemma4ForConditionalGeneration"
WIDE_STATE = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

# name: (model_type, architecture, text config)
MODELS = {
    "llama": ("llama", "LlamaForCausalLM", LLAMA),
    "llama_tied": ("llama", "LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "llama_sliding": (
        "llama",
        "LlamaForCausalLM",
        LLAMA | {"layer_types": [SLIDING, FULL], "sliding_window": 8},
    ),
    "qwen2": ("qwen2", "Qwen2ForCausalLM", QWEN2),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", LLAMA),
    "qwen3_moe": ("qwen3_moe", "Qwen3MoeForCausalLM", LLAMA | QWEN_MOE),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM", GEMMA3),
    "gpt2": ("gpt2", "GPT2LMHeadModel", GPT2),
    "gpt_oss": ("gpt_oss", "GptOssForCausalLM", GPT_OSS),
    "mamba": ("mamba", "MambaForCausalLM", MAMBA),
    "qwen3_5": ("qwen3_5", QWEN3_5_CLASS, QWEN3_5 | {"num_hidden_layers": 4}),
    "qwen3_5_dk128": ("qwen3_5", QWEN3_5_CLASS, QWEN3_5 | WIDE_STATE),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5_MOE_CLASS, QWEN3_5_MOE),
    "qwen3_6_moe": ("qwen3_5_moe", QWEN3_5_MOE_CLASS, QWEN3_5_MOE),
    "qwen3_next": ("qwen3_next", "Qwen3NextForCausalLM", QWEN3_NEXT),
    "gemma4": ("gemma4", GEMMA4_CLASS, GEMMA4_SHARED),
    "gemma4_dense": ("gemma4", GEMMA4_CLASS, GEMMA4 | K_EQ_V | {"num_hidden_layers": 4}),
    "gemma4_moe": ("gemma4", GEMMA4_CLASS, GEMMA4 | K_EQ_V | GEMMA4_MOE),
    "deepseek_v3": ("deepseek_v3", "DeepseekV3ForCausalLM", DEEPSEEK),
    "glm4_moe": ("glm4_moe", "Glm4MoeForCausalLM", GLM),
    "mimo": ("mimo", "MiMoForCausalLM", QWEN2 | {"num_nextn_predict_layers": 1}),
    "gemma4_assistant": ("gemma4_assistant", "Gemma4AssistantForCausalLM", ASSISTANT),
    "gemma4_dense_assistant": ("gemma4_assistant", "Gemma4AssistantForCausalLM", ASSISTANT | K_EQ_V),
}
ASSISTANTS = {"gemma4_assistant": "gemma4", "gemma4_dense_assistant": "gemma4_dense"}
TARGETS = tuple(name for name in MODELS if name not in ASSISTANTS)
MTP = (
    "qwen3_5",
    "qwen3_5_dk128",
    "qwen3_5_moe",
    "qwen3_6_moe",
    "qwen3_next",
    "deepseek_v3",
    "glm4_moe",
    "mimo",
)


def config(name, **overrides):
    """The model's config.json. Overrides go to the text config, and the keys that depend on them follow."""
    model_type, architecture, defaults = MODELS[name]
    text = copy.deepcopy(defaults | overrides)
    top = {"architectures": [architecture], "model_type": model_type}

    if "layer_types" in text:
        pattern = text["layer_types"]
        text["layer_types"] = [pattern[j % len(pattern)] for j in range(text["num_hidden_layers"])]
    if model_type == "gpt2":
        text["n_ctx"] = text["n_positions"] = text.pop("max_position_embeddings", text["n_positions"])
    if not model_type.startswith(("qwen3_5", "gemma4")):
        return top | text

    top |= {key: text[key] for key in ("eos_token_id", "tie_word_embeddings")}
    if model_type.startswith("qwen3_5"):
        interval = text["full_attention_interval"]
        text["model_type"] = f"{model_type}_text"
        text["layer_types"] = [LINEAR if (j + 1) % interval else FULL for j in range(text["num_hidden_layers"])]
        top["vision_config"] = {"model_type": model_type, "depth": 1, "hidden_size": 64, "num_heads": 1}
    elif model_type == "gemma4":
        text["model_type"] = "gemma4_text"
        text.setdefault("vocab_size_per_layer_input", text["vocab_size"])
        # Published configs lack this key, but mlx-lm overwrites the text config's with it or with 262144.
        top["vocab_size"] = text["vocab_size"]
    else:
        text["model_type"] = "gemma4_text"
        text["num_kv_shared_layers"] = text["num_hidden_layers"]
        own = {
            "backbone_hidden_size": GEMMA4["hidden_size"],
            "use_ordered_embeddings": name == "gemma4_assistant",
            "num_centroids": 16,
            "centroid_intermediate_top_k": 4,
        }
        top |= {key: text.pop(key, value) for key, value in own.items()}
    return top | {"text_config": text}
