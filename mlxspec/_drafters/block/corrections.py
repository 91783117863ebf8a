"""The small networks that make a block head's draft token depend on the one before it."""

import mlx.core as mx
import mlx.nn as nn

from .config import BlockConfig


class CandidateSelector(nn.Module):
    """DFlash 2 adds S[v] . (P[u] * W o) to the logit of candidate v, at a row with state o, after token u."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)  # P
        self.successor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)  # S
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)  # W

    def candidate_codes(self, states: mx.array, candidates: mx.array) -> mx.array:
        """S[v] * W o, which does not depend on u: [rows, candidates, rank]."""
        return self.successor_codebook(candidates) * self.hidden_projection(states)[:, None]


class MarkovHead(nn.Module):
    """DSpark adds W2 m to a row's logits, where the message m starts from the previous token's row of W1."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        rank = config.markov_rank
        width = config.hidden_size
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, config.output_rows, bias=False)
        if config.markov_head_type == "gated":
            self.gate_proj = nn.Linear(width + rank, rank)
        if config.markov_head_type == "rnn":
            self.joint_proj = nn.Linear(2 * rank + width, 3 * rank)

    def message(self, embedded: mx.array, state: mx.array, memory: mx.array | None) -> tuple[mx.array, mx.array | None]:
        """The message for each of some previous tokens, and the recurrent variant's memory after it.

        `embedded` is their rows of W1, and `state` [1, width] is the block's row.
        """
        states = mx.broadcast_to(state, (embedded.shape[0], state.shape[1]))
        if "gate_proj" in self:
            return embedded * mx.sigmoid(self.gate_proj(mx.concatenate([states, embedded], axis=-1))), None
        if "joint_proj" not in self:
            return embedded, None
        if memory is None:
            memory = mx.zeros_like(embedded)
        gate, update, output = mx.split(self.joint_proj(mx.concatenate([memory, embedded, states], axis=-1)), 3, -1)
        gate = mx.sigmoid(gate)
        return mx.tanh(output), gate * memory + (1 - gate) * mx.tanh(update)


class ConfidenceHead(nn.Module):
    """DSpark's estimate of the chance that a row's draft token is accepted, if those before it are."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.reads_token = config.confidence_head_with_markov and config.markov_rank > 0
        self.proj = nn.Linear(config.hidden_size + (config.markov_rank if self.reads_token else 0), 1)

    def __call__(self, inputs: mx.array) -> mx.array:
        """Each row of `inputs` is a state, followed by the previous token's row of W1 if `reads_token`."""
        return mx.sigmoid(self.proj(inputs)[:, 0].astype(mx.float32))
