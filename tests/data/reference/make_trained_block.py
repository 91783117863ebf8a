"""Train a tiny DSpark head for the model in trained.npz, and store it as trained_dspark.npz.

    python tests/reference/make_trained_block.py

It uses mlxspec's own network, so it is no reference for the arithmetic. It is a head that works, in which
`mlxspec check` can be shown a planted fault. It takes a minute or two.
"""

import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import mlx_lm
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.base import create_attention_mask

from mlxspec._drafters.block import config as block_config
from mlxspec._drafters.block.network import BlockHead

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from support import tiny  # noqa: E402
from support.tiny import block_heads, language  # noqa: E402

STEPS = 900
BATCH = 8
LENGTH = 24


def target_model():
    trained = {name: x.astype(np.float32) for name, x in np.load(HERE / "trained.npz").items()}
    with tempfile.TemporaryDirectory() as folder:
        tiny.write("qwen3_5", folder, edit=lambda _: trained, **language.SIZES)
        return mlx_lm.load(folder)[0].language_model


def first_layers_output(target, tokens):
    first = target.model.layers[0]
    x = target.model.embed_tokens(tokens)
    return first(x, mask=None if first.is_linear else create_attention_mask(x), cache=None)


class Context:
    """A cache that can be differentiated through."""

    def __init__(self, keys, values):
        self.rows = keys, values
        self.offset = keys.shape[2]

    def update_and_fetch(self, *block):
        return [mx.concatenate(pair, axis=2) for pair in zip(self.rows, block, strict=True)]

    def trim(self, rows):
        pass


def loss(head, target, tokens, hidden, anchor):
    rows = head.config.block_size
    context = head.hidden_norm(head.fc(hidden[:, :anchor]))
    masks = mx.full((BATCH, rows - 1), head.config.mask_token_id)
    x = target.model.embed_tokens(mx.concatenate([tokens[:, anchor : anchor + 1], masks], axis=1))
    for layer in head.layers:
        x = layer(x, None, Context(*layer.self_attn.keys_and_values(context, 0)))
    states = head.norm(x)
    previous = head.markov_head.markov_w1(tokens[:, anchor : anchor + rows])
    logits = target.lm_head(states) + head.markov_head.markov_w2(previous)
    labels = tokens[:, anchor + 1 : anchor + 1 + rows]
    confidence = head.confidence_head.proj(mx.concatenate([states, previous], axis=-1))[..., 0]
    right = mx.stop_gradient(logits.argmax(axis=-1) == labels)
    return nn.losses.cross_entropy(logits, labels).mean() + 0.1 * nn.losses.binary_cross_entropy(confidence, right)


def main():
    mx.random.seed(0)
    random = np.random.default_rng(0)
    target = target_model()
    texts = mx.array([language.text(a, b, LENGTH) for a in language.LETTERS for b in language.LETTERS])
    hidden = first_layers_output(target, texts)
    head = BlockHead(block_config.read("dspark", block_heads.TRAINED_DSPARK, [], "here"))
    optimizer = optimizers.AdamW(optimizers.cosine_decay(6e-3, STEPS))
    for step in range(STEPS):
        chosen = mx.array(random.integers(len(texts), size=BATCH))
        anchor = int(random.integers(2, LENGTH - head.config.block_size))
        value, gradients = nn.value_and_grad(head, loss)(head, target, texts[chosen], hidden[chosen], anchor)
        optimizer.update(head, optimizers.clip_grad_norm(gradients, 1.0)[0])
        mx.eval(head.parameters(), optimizer.state)
        if step % 100 == 99:
            print(step + 1, round(value.item(), 3))
    tensors = {name: np.array(x).astype(np.float16) for name, x in tree_flatten(head.parameters())}
    np.savez_compressed(HERE / "trained_dspark.npz", **tensors)


if __name__ == "__main__":
    main()
