"""Gemma 4's assistant: a few narrow layers that attend to the target's keys and values."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gemma4_text

from ..._errors import MlxspecError, WrongTargetError
from ..._model.config import Config, text_config
from ..heads.head import HeadCheckpoint, fill


class _AssistantTrunk(nn.Module):
    def __init__(self, args: gemma4_text.ModelArgs) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)  # This serves only as the LM head.
        self.layers = [gemma4_text.DecoderLayer(args, index) for index in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, args.rms_norm_eps)


class _Clusters(nn.Module):
    """Scores only the tokens of the best few clusters; the others get probability zero."""

    def __init__(self, args: gemma4_text.ModelArgs, count: int, top_k: int) -> None:
        super().__init__()
        self.count = count
        self.top_k = top_k
        self.centroids = nn.Linear(args.hidden_size, count, bias=False)
        self.token_ordering = mx.zeros((args.vocab_size,), mx.int32)

    def __call__(self, x: mx.array, table: nn.Module) -> mx.array:
        best = mx.argpartition(-self.centroids(x), self.top_k - 1, axis=-1)[:, : self.top_k]
        return mx.stack([self._row(row, clusters, table) for row, clusters in zip(x, best, strict=True)])

    def _row(self, x: mx.array, clusters: mx.array, table: nn.Module) -> mx.array:
        ids = self.token_ordering.reshape(self.count, -1)[clusters].reshape(-1)
        logits = mx.full(self.token_ordering.shape, -math.inf, x.dtype)
        logits[ids] = table(ids) @ x
        return logits


class AssistantHead(nn.Module):
    def __init__(self, config: Config, target_width: int) -> None:
        super().__init__()
        text = config["text_config"]
        args = gemma4_text.ModelArgs.from_dict(text | {"num_kv_shared_layers": text["num_hidden_layers"]})
        self.pre_projection = nn.Linear(2 * target_width, args.hidden_size, bias=False)
        self.model = _AssistantTrunk(args)
        self.post_projection = nn.Linear(args.hidden_size, target_width, bias=False)
        if not config.get("tie_word_embeddings", True):
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)
        if config.get("use_ordered_embeddings"):
            self.masked_embedding = _Clusters(args, config["num_centroids"], config["centroid_intermediate_top_k"])

    def __call__(
        self, embedded: mx.array, hidden: mx.array, shared: dict[str, Any], position: int
    ) -> tuple[mx.array, mx.array]:
        """Returns logits [rows, vocabulary] and the next `hidden`. `shared` is the target's KV by layer type."""
        x = self.states(embedded, hidden, shared, position, masks={})
        return self.logits(x[0]), self.post_projection(x)

    def states(
        self, embedded: mx.array, hidden: mx.array, shared: dict[str, Any], position: Any, masks: dict[str, mx.array]
    ) -> mx.array:
        """Only training has `masks`, since there each row sees keys of its own."""
        x = self.pre_projection(mx.concatenate([embedded, hidden], axis=-1))
        for layer in self.model.layers:
            x = layer(x, masks.get(layer.layer_type), shared_kv=shared[layer.layer_type], offset=position)[0]
        return self.model.norm(x)

    def logits(self, states: mx.array) -> mx.array:
        if "masked_embedding" in self:
            return self.masked_embedding(states, self.model.embed_tokens)
        return self.get("lm_head", self.model.embed_tokens.as_linear)(states)


def build(stored: HeadCheckpoint, target: Config | None) -> AssistantHead:
    """Builds the assistant, checked against a target's config if one is given."""
    width = stored.config["backbone_hidden_size"]
    if target is not None:
        text = text_config(target)
        own = stored.config["text_config"]
        if not str(target.get("model_type")).startswith("gemma4"):
            raise MlxspecError(
                f"{stored.where} is an assistant for Gemma 4, and the target is a {target.get('model_type')} model. "
                "Use a drafter made for this target."
            )
        width = text["hidden_size"]
        for key in ("head_dim", "global_head_dim", "vocab_size"):
            if key in own and key in text and own[key] != text[key]:
                tensor = "model.embed_tokens" if key == "vocab_size" else "self_attn.q_proj"
                raise WrongTargetError(
                    f"{stored.where} was made for another model: its tensor {tensor}.weight has {key} {own[key]}, "
                    f"and the target's has {text[key]}. Use the assistant published for this target."
                )
    head = AssistantHead(stored.config, width)
    tensors = stored.tensors
    if "lm_head" not in head:  # The LM head is tied to the embedding, so a stored copy is left out.
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("lm_head.")}
    fill(head, tensors, stored.where)
    return head
