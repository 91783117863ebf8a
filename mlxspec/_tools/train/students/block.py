"""DFlash, DFlash 2 and DSpark heads. A new one is a DFlash head, and is saved in its authors' layout."""

from collections.abc import Iterable
from typing import Any, Self

import mlx.core as mx
import numpy as np

from ...._drafters.block import config as block_config
from ...._drafters.block.drafter import embed
from ...._drafters.block.network import BlockHead
from ...._drafters.heads.head import Tensors, parameters
from ...._drafters.heads.layers import TargetShape
from ...._model.config import Config
from ...._model.model import FINAL, Model
from ..attention import Blocks, attend_in_blocks
from ..data import Batch
from ..least_squares import LeastSquares
from ..ops import product
from .base import DEPTH, HEAD_DIM, NewHead, assign, layer_config, start_as_identity

LAYERS = 2
POSITION_PAIRS = 8  # This many of RoPE's fastest pairs of dimensions tell a row's neighbours apart.
POSITION_GAIN = 2.0  # This scales the queries and the keys, so that a head attends almost wholly to one distance.


class BlockStudent(NewHead):
    network: Any
    autoregressive = False
    attend = staticmethod(attend_in_blocks)

    @classmethod
    def new(cls, target: Model, shape: TargetShape) -> Self:
        config = layer_config(shape, grouped=False) | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": LAYERS,
            "num_target_layers": shape.depth,
            "attention_bias": True,
            "block_size": DEPTH + 1,
            "dflash_config": {
                "mask_token_id": shape.vocab_size - 1,
                "target_layer_ids": sorted({(shape.depth - 1) // 2, shape.depth - 1}),
            },
        }
        student = cls(BlockHead(block_config.read("dflash", config, [], "the new head")), target)
        student.config = config
        return student

    @property
    def taps(self) -> list[int]:
        return [*self.network.config.taps, FINAL]

    @property
    def depth_weights(self) -> list[float]:
        config = self.network.config
        return np.exp(-np.arange(config.block_size - config.first_row) / (config.block_size / 2)).tolist()

    @property
    def passes(self) -> float:
        return self.network.config.block_size / self._stride

    @property
    def _stride(self) -> int:
        """A block starts at every half block, so the blocks have twice as many rows as the answers."""
        return self.network.config.block_size // 2

    def initialize(self, batches: Iterable[Batch], rms: mx.array) -> None:
        """A mask row learns of the text only through attention, so the first layer's heads attend to fixed distances.

        From the row of the first draft token, half of them read the anchor, and half the last row of the context.
        """
        head = self.network
        width = rms.size
        first = head.layers[0]
        for layer in head.layers:
            start_as_identity(layer)
            layer.self_attn.o_proj.bias = mx.zeros(width)
        problem = LeastSquares(2 * width, width)
        for batch in batches:
            hidden, tokens, following = batch.pairs(1)
            if not problem.rows:
                # The context starts as the last layer's output. Its scale is the hidden norm's to remove.
                inputs = head.fc.weight.shape[1]
                assign(head.fc, "weight", ..., np.eye(width, inputs, inputs - width))
                spread = mx.fast.rms_norm(hidden[:, -2], None, 1e-6).square().mean(0).sqrt()
                head.hidden_norm.weight = 1 / (spread + 1e-3)
            pair = [first.input_layernorm(self.embed(tokens)), head.hidden_norm(hidden[:, -2])]
            problem.add(mx.concatenate(pair, -1), following / rms)
        weight = problem.solve()
        scale = problem.rms(weight)
        head.norm.weight = rms * scale

        attention = first.self_attn
        for part, heads in enumerate(np.array_split(np.arange(head.config.num_attention_heads), 2)):
            rows = np.s_[heads[0] * HEAD_DIM : (heads[-1] + 1) * HEAD_DIM]
            columns = np.s_[part * width : (part + 1) * width]
            one_input = np.zeros_like(weight)
            one_input[:, columns] = weight[:, columns] / scale
            outer, inner = problem.factors(one_input, len(heads) * HEAD_DIM)
            assign(attention.v_proj, "weight", rows, inner[:, columns])
            assign(attention.o_proj, "weight", np.s_[:, rows], outer)
            assign(attention.q_proj, "bias", rows, np.tile(self._rotated(-1 - part), len(heads)))
            assign(attention.k_proj, "bias", rows, np.tile(self._rotated(0), len(heads)))
        for projection in (attention.q_proj, attention.k_proj):
            projection.weight = mx.zeros_like(projection.weight)
        for norm in (attention.q_norm, attention.k_norm):
            norm.weight = mx.full(HEAD_DIM, POSITION_GAIN)
        attention.v_proj.bias = mx.zeros_like(attention.v_proj.bias)
        # The mask token's embedding is in the residual of every row that drafts, and means nothing.
        attention.o_proj.bias = -self.embed(np.array([head.config.mask_token_id]))[0]

    def _rotated(self, position: int) -> np.ndarray:
        """Returns a fixed vector as RoPE turns it at `position`. Its score with itself peaks at that distance."""
        pairs = np.arange(HEAD_DIM // 2)
        angles = position * self.network.config.rope_theta ** (-2 * pairs / HEAD_DIM)
        length = (pairs < POSITION_PAIRS) * (HEAD_DIM / POSITION_PAIRS) ** 0.5
        return np.concatenate([length * np.cos(angles), length * np.sin(angles)])

    def embed(self, tokens: np.ndarray) -> mx.array:
        return mx.stop_gradient(embed(self.network, self.target, mx.array(tokens)).astype(mx.float32))

    def states(self, batch: Batch, depth: int, step: int) -> tuple[list[mx.array], np.ndarray]:
        head = self.network
        config = head.config
        stride = self._stride
        positions = np.arange(min(batch.first_scored + step % stride, batch.rows - 1), batch.rows, stride)
        blocks = np.full((len(batch.tokens), len(positions), config.block_size), config.mask_token_id)
        blocks[:, :, 0] = batch.tokens[:, positions + 1]
        x = self.embed(blocks).flatten(0, 1)
        context = head.hidden_norm(head.fc(batch.hidden[:, :, :-1].flatten(-2)))
        for index, layer in enumerate(head.layers):
            keys, values = layer.self_attn.keys_and_values(context, 0)
            cache = Blocks(keys, values, starts=positions + 1)
            x = layer(x, cache.mask(config.block_size, config.window(index), config.block_is_causal(index)), cache)
        x = head.norm(x).reshape(*blocks.shape, -1)
        return [x[:, :, config.first_row + row] for row in range(depth)], positions

    def logits(self, batch: Batch, rows: mx.array | None, step: int) -> tuple[list[mx.array], np.ndarray]:
        """Each row is corrected as in a walk that has drawn the answer's own tokens so far."""
        head = self.network
        states, positions = self.states(batch, len(self.depth_weights), step)
        tokens = np.pad(batch.tokens, [(0, 0), (0, len(states))])
        memory = None
        corrected = []
        for depth, state in enumerate(states):
            state = state.flatten(0, 1)
            previous = mx.array(tokens[:, positions + 1 + depth].ravel())
            logits = head.adjusted(self._output(depth, state, rows))
            if "candidate_selector" in head:
                logits = self._selected(logits, state, previous, rows)
            elif "markov_head" in head:
                message, memory = head.markov_head.message(head.markov_head.markov_w1(previous), state, memory)
                logits = logits + product(self.ops, head.markov_head.markov_w2, message, rows)
            corrected.append(mx.unflatten(logits, 0, (len(tokens), -1)))
        return corrected, positions

    def _selected(self, logits: mx.array, states: mx.array, previous: mx.array, rows: mx.array | None) -> mx.array:
        """DFlash 2's selector shares out the probability of a row's best few tokens, and the others keep theirs."""
        selector = self.network.candidate_selector
        best = mx.stop_gradient(self.target.backend.top_k(mx.stop_gradient(logits), self.network.config.selector_top_k))
        ids = best if rows is None else rows[best]
        codes = selector.candidate_codes(states, ids if self.draft_ids is None else self.draft_ids[ids])
        plain = mx.take_along_axis(logits, best, axis=-1)
        rescored = plain + (codes * selector.predecessor_codebook(previous)[:, None]).sum(-1)
        rescored += mx.logsumexp(plain, axis=-1, keepdims=True) - mx.logsumexp(rescored, axis=-1, keepdims=True)
        return mx.put_along_axis(logits, best, rescored.astype(logits.dtype), axis=-1)

    @property
    def draft_ids(self) -> mx.array | None:
        return self.network.draft_ids

    def export(self, ids: mx.array) -> tuple[Config, Tensors]:
        return self.config, parameters(self.network)
