"""Tiny models that see: a text model of `configs.py` with a tower, a processor's settings and a template for images."""

import json
from pathlib import Path

import numpy as np

from . import checkpoint
from .blocks import QK_GAIN, Weights

PATCH = 4
WIDTH = 64  # It is the text models'.
# The heads are 72 wide, as in the published towers, and no fused kernel takes that width.
TOWER = {"hidden_size": 144, "intermediate_size": 64, "patch_size": PATCH}
QWEN_TOWER = TOWER | {
    "depth": 2,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 36,
    "in_channels": 3,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "hidden_act": "gelu_pytorch_tanh",
    "deepstack_visual_indexes": [],
}
GEMMA_TOWER = TOWER | {
    "model_type": "gemma4_vision",
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 72,
    "pooling_kernel_size": 3,
    "position_embedding_size": 256,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
UNIFIED_TOWER = {
    "model_type": "gemma4_unified_vision",
    "patch_size": PATCH,
    "pooling_kernel_size": 3,
    "mm_embed_dim": 64,
    "mm_posemb_size": 80,
    "output_proj_dims": 64,
    "rms_norm_eps": 1e-6,
}
SIGLIP_TOWER = TOWER | {
    "model_type": "idefics3",
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_PROCESSOR = HALVES | {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 256, "longest_edge": 2**24},
    "patch_size": PATCH,
    "temporal_patch_size": 2,
    "merge_size": 2,
}
GEMMA_PROCESSOR = {"patch_size": PATCH, "pooling_kernel_size": 3, "max_soft_tokens": 70}
SIGLIP_PROCESSOR = HALVES | {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}, "resample": 1}

# These take the place of the tokenizer's reserved tokens, from this id on.
PLACEHOLDER = 249
QWEN_TOKENS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
GEMMA_TOKENS = ("<|image|>", "<|image>", "<image|>")
SIGLIP_TOKENS = ("<image>", "<fake_token_around_image>", "<global-img>")
QWEN_IDS = {"image_token_id": 249, "vision_start_token_id": 250, "vision_end_token_id": 251, "video_token_id": 252}
GEMMA_IDS = {"image_token_id": 249, "boi_token_id": 250, "eoi_token_id": 251}

TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{{ 'IMAGE' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def layer_norm(w, name, width):
    w.norm(name, width)
    w.normal(f"{name}.bias", width, 0.1)


def qwen_tower(w, c, width):
    w, inner = w["model.visual"], c["hidden_size"]
    w.normal("patch_embed.proj.weight", (inner, 3, 2, PATCH, PATCH), 0.15)
    w.normal("patch_embed.proj.bias", inner, 0.1)
    w.normal("pos_embed.weight", (c["num_position_embeddings"], inner), 0.5)
    for block in (w["blocks"][j] for j in range(c["depth"])):
        layer_norm(block, "norm1", inner)
        layer_norm(block, "norm2", inner)
        block.linear("attn.qkv", 3 * inner, inner, QK_GAIN, bias=True)
        block.linear("attn.proj", inner, inner, bias=True)
        block.linear("mlp.linear_fc1", c["intermediate_size"], inner, bias=True)
        block.linear("mlp.linear_fc2", inner, c["intermediate_size"], bias=True)
    layer_norm(w, "merger.norm", inner)
    w.linear("merger.linear_fc1", 4 * inner, 4 * inner, bias=True)
    w.linear("merger.linear_fc2", width, 4 * inner, 1.5, bias=True)


def gemma_tower(root, c, width):
    w, inner = root["model.vision_tower"], c["hidden_size"]
    w.linear("patch_embedder.input_proj", inner, 3 * PATCH**2, 2.0)
    w.normal("patch_embedder.position_embedding_table", (2, c["position_embedding_size"], inner), 0.5)
    for layer in (w["encoder.layers"][j] for j in range(c["num_hidden_layers"])):
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            layer.norm(f"{name}_layernorm", inner)
        layer.norm("self_attn.q_norm", c["head_dim"])
        layer.norm("self_attn.k_norm", c["head_dim"], QK_GAIN**2 / c["head_dim"] ** 0.5)
        shapes = {f"self_attn.{name}_proj": (inner, inner) for name in "qkvo"}
        shapes |= {f"mlp.{name}_proj": (c["intermediate_size"], inner) for name in ("gate", "up")}
        for name, shape in (shapes | {"mlp.down_proj": (inner, c["intermediate_size"])}).items():
            layer.linear(f"{name}.linear", *shape)
            for side in ("input", "output") if c["use_clipped_linears"] else ():
                layer.put(f"{name}.{side}_min", -2.0)
                layer.put(f"{name}.{side}_max", 1.5)
    if c["standardize"]:
        w.normal("std_bias", inner, 3.0)
        w.normal("std_scale", inner, 0.02, mean=0.1)
    root.linear("model.embed_vision.embedding_projection", width, inner, 2.5)


def unified_tower(root, c, width):
    w, inner, patch = root["model.vision_embedder"], c["mm_embed_dim"], 3 * (3 * PATCH) ** 2
    layer_norm(w, "patch_ln1", patch)
    w.linear("patch_dense", inner, patch, bias=True)
    layer_norm(w, "patch_ln2", inner)
    w.normal("pos_embedding", (c["mm_posemb_size"], 2, inner), 0.5)
    layer_norm(w, "pos_norm", inner)
    root.linear("model.embed_vision.embedding_projection", width, inner, 2.5)


def siglip_tower(root, c, width):
    w, inner = root["model.vision_model"], c["hidden_size"]
    w.normal("embeddings.patch_embedding.weight", (inner, 3, PATCH, PATCH), 0.2)
    w.normal("embeddings.patch_embedding.bias", inner, 0.1)
    w.normal("embeddings.position_embedding.weight", ((c["image_size"] // PATCH) ** 2, inner), 0.5)
    for layer in (w["encoder.layers"][j] for j in range(c["num_hidden_layers"])):
        layer_norm(layer, "layer_norm1", inner)
        layer_norm(layer, "layer_norm2", inner)
        for name in ("q", "k", "v", "out"):
            layer.linear(f"self_attn.{name}_proj", inner, inner, QK_GAIN, bias=True)
        layer.linear("mlp.fc1", c["intermediate_size"], inner, bias=True)
        layer.linear("mlp.fc2", inner, c["intermediate_size"], bias=True)
    layer_norm(w, "post_layernorm", inner)
    root.linear("model.connector.modality_projection.proj", width, 4 * inner)


SEES_AHEAD = {"use_bidirectional_attention": "vision"}
LARGE = GEMMA_TOWER | {"standardize": True, "use_clipped_linears": False}
SMALL = GEMMA_TOWER | {"standardize": False, "use_clipped_linears": True}
# name: (text model, its overrides, tower, the top of the config)
MODELS = {
    "qwen3_5": ("qwen3_5", {}, qwen_tower, QWEN_IDS | {"vision_config": QWEN_TOWER | {"model_type": "qwen3_5"}}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {},
        qwen_tower,
        QWEN_IDS | {"vision_config": QWEN_TOWER | {"model_type": "qwen3_5_moe"}},
    ),
    "gemma4": ("gemma4", {}, gemma_tower, GEMMA_IDS | {"vision_config": SMALL}),
    "gemma4_dense": ("gemma4_dense", SEES_AHEAD, gemma_tower, GEMMA_IDS | {"vision_config": LARGE}),
    "gemma4_moe": ("gemma4_moe", SEES_AHEAD, gemma_tower, GEMMA_IDS | {"vision_config": LARGE}),
    "gemma4_unified": (
        "gemma4_dense",
        # As in the real model, a window holds a whole image.
        SEES_AHEAD | {"model_type": "gemma4_unified_text", "sliding_window": 96, "num_hidden_layers": 2},
        unified_tower,
        GEMMA_IDS | {"vision_config": UNIFIED_TOWER, "model_type": "gemma4_unified"},
    ),
    "smolvlm": (
        "llama",
        {"num_attention_heads": 1},
        siglip_tower,
        {"vision_config": SIGLIP_TOWER, "image_token_id": 249, "scale_factor": 2},
    ),
}


def write(name, folder, *, seed=0, edit=lambda tensors: tensors, template=None, **options):
    """Write the checkpoint and return its folder. `options` are those of `tiny.write`."""
    text_model, overrides, _, top = MODELS[name]

    def with_tower(tensors):
        if name == "smolvlm":
            tensors = {key.replace("model.", "model.text_model."): value for key, value in tensors.items()}
        return edit(tensors | tower_tensors(name, seed))

    folder = Path(checkpoint.write(text_model, folder, seed=seed, edit=with_tower, **overrides | options))
    config = json.loads((folder / "config.json").read_text())
    if name == "smolvlm":
        config = {"model_type": "idefics3", "tie_word_embeddings": False, "text_config": config | {"pad_token_id": 248}}
    config["text_config"] |= overrides
    checkpoint.write_json(folder / "config.json", config | top)

    if name.startswith("gemma"):
        checkpoint.write_json(folder / "processor_config.json", {"image_processor": GEMMA_PROCESSOR})
        name_tokens(folder, GEMMA_TOKENS, template or TEMPLATE.replace("IMAGE", "<|image|>"))
    elif name == "smolvlm":
        checkpoint.write_json(folder / "preprocessor_config.json", SIGLIP_PROCESSOR)
        name_tokens(folder, SIGLIP_TOKENS, template or TEMPLATE.replace("IMAGE", "<image>"))
    else:
        checkpoint.write_json(folder / "preprocessor_config.json", QWEN_PROCESSOR)
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        name_tokens(folder, QWEN_TOKENS, template or TEMPLATE.replace("IMAGE", image))
    return folder


def tower_tensors(name, seed=0):
    *_, tower, top = MODELS[name]
    w = Weights(seed)
    tower(w, top["vision_config"], WIDTH)
    return w.found


def tower_bytes(name):
    return sum(value.nbytes for value in tower_tensors(name).values())


def name_tokens(folder, tokens, template):
    text = (folder / "tokenizer.json").read_text(encoding="utf-8")
    for number, token in enumerate(tokens):
        text = text.replace(f"<|reserved_{number}|>", token)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    checkpoint.write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})


def picture(seed, height=40, width=56):
    """A Pillow image of blocks in random colours."""
    from PIL import Image

    blocks = np.random.RandomState(seed).randint(0, 256, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    return Image.fromarray(blocks.repeat(4, axis=0).repeat(4, axis=1)[:height, :width])


def conversation():
    """The messages of the stored references. The first image is wide, and the second is tall."""
    first = [{"type": "text", "text": "Look: "}, {"type": "image", "image": picture(1)}]
    second = [{"type": "image", "image": picture(2, 50, 26)}, {"type": "text", "text": " What is it?"}]
    return [
        {"role": "user", "content": first},
        {"role": "assistant", "content": "Squares."},
        {"role": "user", "content": second},
    ]
