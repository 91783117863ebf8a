"""The tensors of each family, under the names and in the shapes of its original Hugging Face checkpoint."""

import numpy as np

from .blocks import LOGIT_SPREAD, QK_GAIN, Weights, attention, ends, experts, layer_norms, layers, mlp
from .configs import FULL, config


def feed_forward(w, c, fused=False):
    """A Llama or Qwen MLP, dense or routed."""
    width = c["hidden_size"]
    if not c.get("num_experts"):
        mlp(w, width, c["intermediate_size"])
        return
    w.linear("gate", c["num_experts"], width)
    experts(w["experts"], c, c["num_experts"], fused)
    if "shared_expert_intermediate_size" in c:
        mlp(w["shared_expert"], width, c["shared_expert_intermediate_size"])
        w.linear("shared_expert_gate", 1, width)


def llama_layer(w, c):
    layer_norms(w, c, sandwich=c["model_type"] == "gemma3_text")
    attention(w["self_attn"], c, qk_norm=c["model_type"].startswith(("qwen3", "gemma3")))
    feed_forward(w["mlp"], c)


def llama(w, c):
    ends(w, w["model"], c)
    for layer in layers(w["model"], c):
        llama_layer(layer, c)


def mimo(w, c):
    llama(w, c)
    for k in range(c["num_nextn_predict_layers"]):
        head = w["model.mtp_layers"][k]
        llama_layer(head, c)
        head.linear("input_proj", c["hidden_size"], 2 * c["hidden_size"])
        for name in ("token_layernorm", "hidden_layernorm", "final_layernorm"):
            head.norm(name, c["hidden_size"])


def gpt2(w, c):
    """Matrices are [in, out]. The original's constant causal mask, `attn.bias`, is left out for its size."""
    width = c["n_embd"]
    w.linear("wte", c["vocab_size"], width, LOGIT_SPREAD)
    w.normal("wpe.weight", (c["n_positions"], width), 0.2)
    w.final_norm("ln_f", width, tied=True)
    w.normal("ln_f.bias", width, 0.05)
    for j in range(c["n_layer"]):
        layer = w["h"][j]
        for name in ("ln_1", "ln_2"):
            layer.norm(name, width)
            layer.normal(f"{name}.bias", width, 0.05)
        for name, inputs, outputs, gain in (
            ("attn.c_attn", width, 3 * width, QK_GAIN),
            ("attn.c_proj", width, width, 0.3),
            ("mlp.c_fc", width, 4 * width, 1.0),
            ("mlp.c_proj", 4 * width, width, 0.5),
        ):
            layer.normal(f"{name}.weight", (inputs, outputs), gain * inputs**-0.5)
            layer.normal(f"{name}.bias", outputs, 0.05)


def gpt_oss(w, c):
    """The original's MXFP4 expert `_blocks` and `_scales` are stored unpacked, as `.weight` [X, out, in]."""
    width, inner, count = c["hidden_size"], c["intermediate_size"], c["num_local_experts"]
    ends(w, w["model"], c)
    for layer in layers(w["model"], c):
        layer_norms(layer, c)
        attention(layer["self_attn"], c, output_bias=True)
        layer.normal("self_attn.sinks", c["num_attention_heads"], 0.5, mean=3.0)
        layer.linear("mlp.router", count, width, bias=True)
        for name, rows, columns in (("gate_up_proj", 2 * inner, width), ("down_proj", width, inner)):
            layer.normal(f"mlp.experts.{name}.weight", (count, rows, columns), columns**-0.5)
            layer.normal(f"mlp.experts.{name}_bias", (count, rows), 0.1)


def mamba(w, c):
    width, inner, state, rank = c["hidden_size"], c["intermediate_size"], c["state_size"], c["time_step_rank"]
    model = w["backbone"]
    model.linear("embeddings", c["vocab_size"], width, LOGIT_SPREAD)
    model.final_norm("norm_f", width, tied=True)
    for layer in layers(model, c):
        layer.norm("norm", width)
        mixer = layer["mixer"]
        mixer.linear("in_proj", 2 * inner, width)
        mixer.normal("conv1d.weight", (inner, 1, c["conv_kernel"]), 0.5)
        mixer.normal("conv1d.bias", inner, 0.1)
        mixer.linear("x_proj", rank + 2 * state, inner, 1.5)
        mixer.linear("dt_proj", inner, rank, 0.5)
        mixer.uniform("dt_proj.bias", inner, -2.5, -1.0)
        mixer.uniform("A_log", (inner, state), -1.5, 0.5)
        mixer.normal("D", inner, 0.2, mean=1.0)
        mixer.linear("out_proj", width, inner)


def delta_net(w, c):
    width, heads = c["hidden_size"], c["linear_num_value_heads"]
    values = heads * c["linear_value_head_dim"]
    channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
    if c["model_type"] == "qwen3_next":
        projections = {"qkvz": channels + values, "ba": 2 * heads}
    else:
        projections = {"qkv": channels, "z": values, "b": heads, "a": heads}
    for name, rows in projections.items():
        w.linear(f"in_proj_{name}", rows, width)
    w.normal("conv1d.weight", (channels, 1, c["linear_conv_kernel_dim"]), 0.5)
    # The state decays by 2% to 30% a token, so it remembers well beyond the convolution.
    w.uniform("A_log", heads, -3.0, -1.0)
    w.normal("dt_bias", heads, 0.5)
    w.normal("norm.weight", c["linear_value_head_dim"], 0.2, mean=1.0)  # the one norm stored without an offset
    w.linear("out_proj", width, values)


def hybrid_layer(w, c, full, fused):
    layer_norms(w, c)
    feed_forward(w["mlp"], c, fused)
    if full:
        attention(w["self_attn"], c, qk_norm=True, gated=True)
    else:
        delta_net(w["linear_attn"], c)


def qwen_hybrid(w, c, fused_head):
    width, multimodal = c["hidden_size"], c["model_type"] != "qwen3_next"
    model = w["model.language_model" if multimodal else "model"]
    ends(w, model, c)
    for j, layer in enumerate(layers(model, c)):
        hybrid_layer(layer, c, full=(j + 1) % c["full_attention_interval"] == 0, fused=multimodal)
    if multimodal:
        w.linear("model.visual.merger.linear_fc2", width, 64, bias=True)
    w.linear("mtp.fc", width, 2 * width)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        w["mtp"].norm(name, width)
    w["mtp"].final_norm("norm", width, c["tie_word_embeddings"])
    hybrid_layer(w["mtp.layers.0"], c, full=True, fused=fused_head)


def gemma4_layer(w, c, j, own_kv=True):
    width, full = c["hidden_size"], c["layer_types"][j] == FULL
    size = c["global_head_dim"] if full else c["head_dim"]
    layer_norms(w, c, sandwich=True)
    w.uniform("layer_scalar", 1, 0.6, 0.9)

    attn = w["self_attn"]
    attn.linear("q_proj", c["num_attention_heads"] * size, width)
    attn.linear("o_proj", width, c["num_attention_heads"] * size)
    attn.norm("q_norm", size)
    if own_kv:
        k_eq_v = full and c["attention_k_eq_v"]
        rows = size * c["num_global_key_value_heads" if k_eq_v else "num_key_value_heads"]
        attn.linear("k_proj", rows, width)
        attn.norm("k_norm", size, QK_GAIN**2 / size**0.5)  # Gemma 4 does not scale its attention scores
        if not k_eq_v:
            attn.linear("v_proj", rows, width)

    wide = c["use_double_wide_mlp"] and j >= c["num_hidden_layers"] - c["num_kv_shared_layers"]
    mlp(w["mlp"], width, c["intermediate_size"] * (2 if wide else 1))
    if c["enable_moe_block"]:
        w.linear("router.proj", c["num_experts"], width, width**0.5)
        w.normal("router.scale", width, 0.2, mean=1.0)
        w.normal("router.per_expert_scale", c["num_experts"], 0.2, mean=1.0)
        experts(w["experts"], c, c["num_experts"], fused=True)
        for name in (
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_1",
            "post_feedforward_layernorm_2",
        ):
            w.norm(name, width)
    if extra := c["hidden_size_per_layer_input"]:
        w.linear("per_layer_input_gate", extra, width)
        w.linear("per_layer_projection", width, extra)
        w.norm("post_per_layer_input_norm", width)


def gemma4(w, c):
    """Layers that share keys and values still store projections for them, which loaders drop."""
    model, width = w["model.language_model"], c["hidden_size"]
    ends(w, model, c)
    for j, layer in enumerate(layers(model, c)):
        gemma4_layer(layer, c, j)
    if extra := c["hidden_size_per_layer_input"]:
        total = c["num_hidden_layers"] * extra
        model.normal("embed_tokens_per_layer.weight", (c["vocab_size_per_layer_input"], total), extra**-0.5)
        model.linear("per_layer_model_projection", total, width)
        model.norm("per_layer_projection_norm", extra)
    w.linear("model.embed_vision.embedding_projection", width, 64)


def gemma4_assistant(w, c):
    width, backbone = c["hidden_size"], c["backbone_hidden_size"]
    w.linear("model.embed_tokens", c["vocab_size"], width, LOGIT_SPREAD)
    w.norm("model.norm", width)
    w.linear("pre_projection", width, 2 * backbone)
    w.linear("post_projection", backbone, width)
    for j, layer in enumerate(layers(w["model"], c)):
        gemma4_layer(layer, c, j, own_kv=False)
    if c["use_ordered_embeddings"]:
        head = w["masked_embedding"]
        head.linear("centroids", c["num_centroids"], width)
        head.put("token_ordering", head.random("token_ordering").permutation(c["vocab_size"]), np.int64)


def latent_attention(w, c):
    width, heads, q_rank, kv_rank = (
        c["hidden_size"],
        c["num_attention_heads"],
        c["q_lora_rank"],
        c["kv_lora_rank"],
    )
    plain, rotary, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    w.linear("q_a_proj", q_rank, width)
    w.norm("q_a_layernorm", q_rank)
    w.linear("q_b_proj", heads * (plain + rotary), q_rank, QK_GAIN)
    w.linear("kv_a_proj_with_mqa", kv_rank + rotary, width)
    w.norm("kv_a_layernorm", kv_rank)
    w.linear("kv_b_proj", heads * (plain + value), kv_rank)
    w.linear("o_proj", width, heads * value)


def deepseek_layer(w, c, j):
    width, count = c["hidden_size"], c["n_routed_experts"]
    layer_norms(w, c)
    if "kv_lora_rank" in c:
        latent_attention(w["self_attn"], c)
    else:
        attention(w["self_attn"], c, qk_norm=c["use_qk_norm"])
    if j < c["first_k_dense_replace"]:
        mlp(w["mlp"], width, c["intermediate_size"])
        return
    w.linear("mlp.gate", count, width)
    # Kept positive: mlx-lm hides an expert by scoring it 0, and transformers by scoring it minus infinity.
    w.normal("mlp.gate.e_score_correction_bias", count, 0.1, mean=0.5)
    experts(w["mlp.experts"], c, count, gain=1.5 / c["routed_scaling_factor"])
    mlp(w["mlp.shared_experts"], width, c["n_shared_experts"] * c["moe_intermediate_size"], 1.0)


def deepseek(w, c):
    """DeepSeek-V3 and GLM-4.5, whose heads are the layers past the end."""
    width, depth = c["hidden_size"], c["num_hidden_layers"]
    ends(w, w["model"], c)
    for j in range(depth + c["num_nextn_predict_layers"]):
        layer = w["model.layers"][j]
        deepseek_layer(layer, c, j)
        if j >= depth:
            layer.linear("eh_proj", width, 2 * width)
            for name in ("enorm", "hnorm", "shared_head.norm"):
                layer.norm(name, width)
            embedding = w.found["model.embed_tokens.weight"]
            layer.put("embed_tokens.weight", embedding)
            layer.put("shared_head.head.weight", w.found.get("lm_head.weight", embedding))


LAYOUTS = {
    **dict.fromkeys(("llama", "smollm3", "qwen2", "qwen3", "qwen3_moe", "gemma3_text"), llama),
    **dict.fromkeys(("deepseek_v3", "glm4_moe"), deepseek),
    "mimo": mimo,
    "gpt2": gpt2,
    "gpt_oss": gpt_oss,
    "mamba": mamba,
    "gemma4": gemma4,
    "gemma4_assistant": gemma4_assistant,
}
HYBRIDS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")


def tensors(name, seed=0, **overrides):
    """Every tensor of the checkpoint, in float32 apart from the assistant's integer `token_ordering`."""
    top = config(name, **overrides)
    family = top["model_type"]
    c = top | top.get("text_config", {}) | {"model_type": family}
    w = Weights(seed, norm_offset=1.0 if family in (*HYBRIDS, "gemma3_text") else 0.0)
    if family in HYBRIDS:
        qwen_hybrid(w, c, fused_head=name == "qwen3_6_moe")
    else:
        LAYOUTS[family](w, c)
    return w.found
