"""A block head drafts a whole block of tokens in one pass: DFlash, and its successors DFlash 2 and DSpark.

Row 0 of the block holds the anchor, which is the sequence's last token, and the other rows hold a mask token.
The rows attend to one another, and to keys and values made from the target's hidden states.
"""

from collections.abc import Collection
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..._model.batch import Each
from ..._model.config import Config
from ..._model.kv import PlainCache, RecentCache, WindowCache
from ..heads.head import HeadCheckpoint, Tensors, fill
from ..heads.layers import TargetShape, draft_vocabulary
from . import config as block_config
from . import kinds as block_kinds
from .config import BlockConfig
from .corrections import CandidateSelector, ConfidenceHead, MarkovHead
from .layers import ContextCache, GemmaLayer, QwenLayer

CODEBOOKS = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")


class BlockHead(nn.Module):
    def __init__(self, config: BlockConfig, names: Collection[str] = ()) -> None:
        """The head has an embedding or an output matrix of its own if `names` has one."""
        super().__init__()
        self.config = config
        self.attention_window = config.attention_window  # As a setting of the module, it is in a stored prompt's key.
        width = config.hidden_size
        layer = GemmaLayer if config.gemma_layers else QwenLayer
        self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
        self.hidden_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.layers = [layer(config, index) for index in range(config.num_hidden_layers)]
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        if "embed_tokens.weight" in names:
            self.embed_tokens = nn.Embedding(config.vocab_size, width)
        if "lm_head.weight" in names or config.output_rows < config.vocab_size:
            self.lm_head = nn.Linear(width, config.output_rows, bias=False)
        if config.kind == "dflash2":
            self.candidate_selector = CandidateSelector(config)
        if config.kind == "dspark" and config.markov_rank:
            self.markov_head = MarkovHead(config)
        if config.kind == "dspark" and config.enable_confidence_head:
            self.confidence_head = ConfidenceHead(config)
        self._draft_ids: mx.array | None = None

    @property
    def draft_ids(self) -> mx.array | None:
        """The target's id for each row of a reduced output matrix."""
        return self.get("_draft_ids")

    @property
    def dtype(self) -> mx.Dtype:
        """The type that it computes in, which may not be its target's."""
        return self.norm.weight.dtype

    def make_caches(self) -> list[ContextCache]:
        return [self._make_cache(index) for index in range(len(self.layers))]

    def _make_cache(self, index: int) -> ContextCache:
        window = self.config.window(index)
        if window is None:
            return PlainCache()
        # A cache that drops rows saves memory, but a prompt can then be resumed only at a checkpoint.
        return WindowCache(window) if self.config.slides(index) or self.config.kind == "dspark" else RecentCache(window)

    def extend_context(self, hidden: list[mx.array], caches: list[ContextCache]) -> None:
        """Append keys and values made from the target's hidden states, one [1, rows, width] array for each tap."""
        context = self.hidden_norm(self.fc(mx.concatenate(hidden, axis=-1).astype(self.dtype)))
        for layer, cache in zip(self.layers, caches, strict=True):
            cache.update_and_fetch(*layer.self_attn.keys_and_values(context, cache.offset))

    def block_rows(self, wanted: int) -> int:
        """How many rows must run to get the first `wanted`. Where rows see later ones, that is all of them."""
        causal = all(self.config.block_is_causal(index) for index in range(len(self.layers)))
        return wanted if causal else self.config.block_size

    def __call__(self, x: mx.array, caches: list[Any]) -> mx.array:
        """From the embedded block [1, rows, width] to its states [rows, width]. Blocks of one size may share a pass."""
        masks: dict[tuple[int | None, bool], Any] = {}
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            kind = self.config.window(index), self.config.block_is_causal(index)
            if kind not in masks:
                masks[kind] = _masks(x.shape[1], cache, *kind)
            x = layer(x, masks[kind], cache)
            mx.async_eval(x)  # The device runs this layer while Python builds the next.
        return self.norm(x[0])

    def adjusted(self, logits: mx.array) -> mx.array:
        """The output matrix's logits, scaled and soft-capped as the config says."""
        if self.config.output_multiplier != 1:
            logits = logits.astype(mx.float32) * self.config.output_multiplier
        if cap := self.config.final_logit_softcapping:
            logits = logits.astype(mx.float32)
            logits = mx.where(mx.isinf(logits), logits, mx.tanh(logits / cap) * cap)
        return logits


def _masks(rows: int, cache: Any, window: int | None, causal: bool) -> Any:
    if isinstance(cache, Each):
        return Each(tuple(_mask(rows // len(cache.values), own.offset, window, causal) for own in cache.values))
    return _mask(rows, cache.offset, window, causal)


def _mask(rows: int, position: int, window: int | None, causal: bool) -> Any:
    """For a block that starts at `position`. A sliding layer's cache shows only what the block's first row sees."""
    if window is None or position + rows <= window:
        return "causal" if causal else None
    context = min(position, window - 1)
    age = mx.arange(context, context + rows)[:, None] - mx.arange(context + rows)
    return (age < window) & (age >= 0) if causal else age < window


def build(kind: str, stored: HeadCheckpoint, target: TargetShape | None, target_config: Config | None) -> BlockHead:
    """The head, filled and checked. `convert` has no target to check it against."""
    where = stored.where
    block_kinds.require_supported(stored.config, stored.tensors, where)
    config = block_config.read(kind, stored.config, stored.tensors, where)
    block_kinds.require_known_keys(kind, stored.config, target_config, where)
    if target is not None:
        block_config.require_fit(config, target, where)

    spellings = {_our_name(name): name for name in stored.tensors}
    tensors = _without_copies({ours: stored.tensors[theirs] for ours, theirs in spellings.items()}, config)
    head = BlockHead(config, tensors)
    vocab_size = config.vocab_size if target is None else target.vocab_size
    head._draft_ids = draft_vocabulary(tensors, "d2t", config.output_rows, vocab_size, stored)
    fill(head, tensors, where, lambda name: spellings.get(name) or _published_name(name))
    if kind == "dspark" and config.model_type == "qwen3_5":  # Its norm weights are stored less 1.
        for module in head.modules():
            if isinstance(module, nn.RMSNorm):
                module.weight = module.weight.astype(mx.float32) + 1
    return head


def _our_name(name: str) -> str:
    name = name.removeprefix("model.")
    return f"{name}.weight" if name in CODEBOOKS else name


def _published_name(name: str) -> str:
    return name.removesuffix(".weight") if name.startswith(CODEBOOKS) else name


def _without_copies(tensors: Tensors, config: BlockConfig) -> Tensors:
    """DFlash and DFlash 2 are trained with the target's embedding and output matrix, so copies of them are dropped."""
    if config.kind == "dspark":
        return tensors
    copies = ("embed_tokens.",) if config.output_rows < config.vocab_size else ("embed_tokens.", "lm_head.")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(copies)}
