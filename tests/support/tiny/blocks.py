"""Random tensors, and the blocks that several families share."""

import zlib

import numpy as np

LOGIT_SPREAD = 2.5
# Queries and keys at this gain give attention scores a spread of about 2: peaked, but not one-hot.
QK_GAIN = 1.4


class Weights:
    """Collects tensors under a name prefix. `w["mlp"]` is a view that adds to the same collection."""

    def __init__(self, seed, norm_offset=0.0, prefix="", found=None):
        self.seed = seed
        self.norm_offset = norm_offset  # what the model adds to a stored norm weight
        self.prefix = prefix
        self.found = {} if found is None else found

    def __getitem__(self, name):
        return Weights(self.seed, self.norm_offset, f"{self.prefix}{name}.", self.found)

    def random(self, name):
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        return np.random.RandomState([self.seed, zlib.crc32((self.prefix + name).encode())])

    def put(self, name, value, dtype=np.float32):
        self.found[self.prefix + name] = np.array(value, dtype, order="C")

    def normal(self, name, shape, std, mean=0.0):
        self.put(name, self.random(name).normal(mean, std, shape))

    def uniform(self, name, shape, low, high):
        self.put(name, self.random(name).uniform(low, high, shape))

    def linear(self, name, rows, columns, gain=1.0, bias=False):
        self.normal(f"{name}.weight", (rows, columns), gain / columns**0.5)
        if bias:
            self.normal(f"{name}.bias", rows, 0.2)

    def norm(self, name, width, scale=1.0):
        self.put(f"{name}.weight", scale * self.random(name).normal(1.0, 0.2, width) - self.norm_offset)

    def final_norm(self, name, width, tied):
        """With a tied head the signs alternate. Otherwise the input token would score highest, for ever."""
        self.norm(name, width, (-1.0) ** np.arange(width) if tied else 1.0)


def ends(root, model, c):
    """The embedding, the final norm and the output head."""
    width, tied = c["hidden_size"], c["tie_word_embeddings"]
    model.linear("embed_tokens", c["vocab_size"], width, LOGIT_SPREAD if tied else width**0.5)
    model.final_norm("norm", width, tied)
    if not tied:
        root.linear("lm_head", c["vocab_size"], width, LOGIT_SPREAD)


def attention(w, c, qk_norm=False, gated=False, output_bias=False):
    width, size, bias = c["hidden_size"], c["head_dim"], c["attention_bias"]
    queries, keys = c["num_attention_heads"] * size, c["num_key_value_heads"] * size
    w.linear("q_proj", 2 * queries if gated else queries, width, QK_GAIN, bias)
    w.linear("k_proj", keys, width, QK_GAIN, bias)
    w.linear("v_proj", keys, width, bias=bias)
    w.linear("o_proj", width, queries, 2.0 if gated else 1.0, output_bias)
    if qk_norm:
        w.norm("q_norm", size, 1.25)
        w.norm("k_norm", size, 1.25)


def mlp(w, width, inner, gain=2.0):
    w.linear("gate_proj", inner, width)
    w.linear("up_proj", inner, width)
    w.linear("down_proj", width, inner, gain)


def experts(w, c, count, fused=False, gain=1.5):
    width, inner = c["hidden_size"], c["moe_intermediate_size"]
    if fused:
        w.normal("gate_up_proj", (count, 2 * inner, width), width**-0.5)
        w.normal("down_proj", (count, width, inner), gain * inner**-0.5)
    else:
        for e in range(count):
            mlp(w[e], width, inner, gain)


def layer_norms(w, c, sandwich=False):
    w.norm("input_layernorm", c["hidden_size"])
    w.norm("post_attention_layernorm", c["hidden_size"])
    if sandwich:
        w.norm("pre_feedforward_layernorm", c["hidden_size"])
        # At 1, the tied embedding dominates the output and greedy decoding falls into short cycles.
        w.norm("post_feedforward_layernorm", c["hidden_size"], 2.5)


def layers(model, c):
    return [model["layers"][j] for j in range(c["num_hidden_layers"])]
