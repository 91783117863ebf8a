"""An mlx-lm network made ready for the engine, and probed. It holds no request's state."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import mlx.core as mx
import mlx.nn as nn

from .._backends.base import Backend, PrefillShape, read_weights
from .._errors import OptionError, brief, log
from .._views import UnboundNameError
from . import batch, fingerprint, fusing, latent, parts, positions, stacking, verdicts
from .cache import Cache, CacheSize, KVQuantization
from .config import Config, attention_heads, context_length
from .kv import PlainCache
from .probe import Probe, Verdict
from .taps import FINAL
from .wiring import Block, FastPath, Output, WiredNetwork

__all__ = ["FINAL", "Block", "Model", "Output"]

SLOW_PROBE_BYTES = 10**8  # The probe of a larger model may take long enough to deserve a word.


class Model(WiredNetwork):
    def __init__(
        self,
        network: nn.Module,
        config: Config,
        backend: Backend,
        verdict: Verdict | None = None,
        owns_weights: bool = False,
    ) -> None:
        """`network` must be a view, since the back end may repack its weights. A given `verdict` spares the probe.

        With `owns_weights`, nothing else holds its arrays, so they can be moved without leaving a copy.
        """
        self.config = config
        args = getattr(network, "args", None)  # It has mlx-lm's defaults for what the config leaves out.
        self._settings = vars(args) | config if args else config
        self.context_length = context_length(self._settings)
        self.weight_bytes = parts.weight_bytes(network)
        self.signature = parts.signature(network)
        self.sharded = parts.is_sharded(network)
        network.eval()
        self._structure = fingerprint.structure(network)
        self._has_experts = parts.has_experts(network)
        # Where activations are float32, a 16-bit model's cache stays 16 bits wide, and so half as slow to read.
        float16_kv = backend.computes_in_float32 and parts.is_16_bit(network)
        # It computes with fewer bits than float32 has. After `load`, the weights may no longer show that.
        self.rounded = parts.is_16_bit(network) or (backend.computes_in_float32 and parts.is_quantized(network))
        backend.load(network)
        self._stacks = stacking.stack(network, backend) if owns_weights and backend.stacks_projections else []
        self._weights_digest = fingerprint.all_weights(network)

        verdict = verdict or self._probed(network, backend, float16_kv)
        for path in verdict.turned_off:
            log.warning(
                f"Turned off {path}, which would not match this mlx-lm's code for the model. The text is the same, "
                "but it comes more slowly. Install the mlx-lm version that mlxspec asks for."
            )
        super().__init__(network, backend, float16_kv, verdict.turned_off, self._stacks)
        self.capabilities = verdict.capabilities
        self.turned_off = verdict.turned_off
        self._must_unpack: dict[tuple[int, int], bool] = {}
        self._sizes: dict[KVQuantization | None, CacheSize] = {}
        cache = self.make_cache()
        logits = self._dry_run(cache)
        self.vocab_size = logits.shape[-1]
        self.dtype = logits.dtype
        self._prefill_shape = prefill_shape(self._settings, cache, self.dtype.size, self._has_experts)

    def _probed(self, network: nn.Module, backend: Backend, float16_kv: bool) -> Verdict:
        facts = self._structure, self._weights_digest, self.config, backend.name, len(self._stacks)
        path = verdicts.path_for(network, *facts)
        # The shards of a model must run the same passes, and their machines may not have stored the same verdicts.
        if not self.sharded and (stored := verdicts.read(path)):
            return stored
        if self.weight_bytes > SLOW_PROBE_BYTES and not self.sharded:
            log.info("Checking this model's fast paths against mlx-lm. This happens once.")
        probe = Probe(network, partial(WiredNetwork, network, backend, float16_kv, stacks=self._stacks), self.rounded)
        verdict = probe.run()
        if probe.may_be_stored and not self.sharded:
            verdicts.write(path, verdict)
        return verdict

    def follow_weights(self, loaded: nn.Module) -> None:
        """Take the arrays of the network that this was made from, after they were given another 16-bit type."""
        for stack in self._stacks:
            stack.follow_weights()
        for network in (self.network, self._tree_network, self._shared_network):
            network.update(loaded.parameters())
        self._weights_digest = fingerprint.all_weights(self.network)
        self.dtype = self._dry_run(self.make_cache()).dtype

    @property
    def grows_trees(self) -> bool:
        """Whether a tree can also be run a level at a time, as a draft model needs. Recurrent layers need it whole."""
        return bool(self.capabilities.trees) and not self.is_recurrent

    def verify(self, blocks: list[Block]) -> list[Output]:
        """Run each sequence's block, so that any of its rows can be taken back. They share a pass if they can."""
        if len(blocks) > 1 and self.capabilities.batching:
            return self.shared_pass(blocks)
        return [self.forward(block.tokens, block.cache, block.undone, block.tree) for block in blocks]

    def prefill_rows(self, context: int, most: int) -> int:
        """How many rows, up to `most`, the prefill chunk after `context` positions should have."""
        return self.backend.prefill_rows(self._prefill_shape, context, most)

    @property
    def min_prefill_rows(self) -> int:
        """A prefill chunk with fewer rows takes about as long as one with this many."""
        return self.backend.prefill_tile(self._prefill_shape)

    def _dry_run(self, cache: Cache) -> mx.array:
        """Build a pass without evaluating it, which costs no more than the Python time."""
        logits = self.forward(mx.array([0, 0]), cache).logits
        # Some families keep what they derive from their weights. Left lazy, it would be tied to this thread.
        mx.eval([network.state for network in (self.network, self._tree_network, self._shared_network)])
        return logits

    def make_cache(self, quantization: KVQuantization | None = None) -> Cache:
        if quantization:
            key = quantization.bits, quantization.group_size
            if key not in self._must_unpack:
                self._must_unpack[key] = self._try_quantization(quantization)
            quantization = replace(quantization, unpack=self._must_unpack[key])
        return self._new_cache(quantization)

    def _try_quantization(self, quantization: KVQuantization) -> bool:
        """Whether this family's attention needs a quantized cache handed over as ordinary arrays."""
        plain = [isinstance(layer, PlainCache) for layer in self.make_cache().layers]
        if not any(plain):
            raise OptionError(
                "kv_bits", "applies to plain full-attention caches, and this model has none. Leave it out."
            )
        for unpack in (False, True):
            try:
                self._dry_run(self._new_cache(replace(quantization, start=0, unpack=unpack)))
            except Exception as error:
                reason = brief(error)
                continue
            if not all(plain):
                log.info(
                    f"KV quantization applies to {sum(plain)} of {len(plain)} layer caches: "
                    "sliding-window and recurrent layers stay unquantized."
                )
            return unpack
        raise OptionError(
            "kv_group_size",
            f"{quantization.group_size} does not fit this model's cache ({reason}). Try 32, or leave out {{}}.",
            other="kv_bits",
        )

    def cache_size(self, quantization: KVQuantization | None = None) -> CacheSize:
        """The memory that a sequence's cache will take. With `quantization`, it is the size once that has started."""
        if quantization not in self._sizes:
            cache = self.make_cache(replace(quantization, start=0) if quantization else None)
            self._dry_run(cache)
            self._sizes[quantization] = cache.size()
        return self._sizes[quantization]

    def fingerprint(self, quantization: KVQuantization | None = None) -> str:
        """A key for stored cache contents."""
        setting = (quantization.bits, quantization.group_size, quantization.start) if quantization else None
        network = (self._structure, self._weights_digest, self.config)
        return fingerprint.digest(network, self.backend.name, self._float16_kv, setting, fingerprint.versions())

    @cached_property
    def trunk(self) -> nn.Module:
        return parts.find_trunk(self.network)

    @cached_property
    def embedding(self) -> nn.Module:
        return parts.embedding(self.network)

    @cached_property
    def _output_layer(self) -> nn.Module:
        return parts.output_layer(self.network)

    @cached_property
    def output_matrix(self) -> Callable[[mx.array], mx.array]:
        return self._output_layer.as_linear if self._output_layer is self.embedding else self._output_layer

    @property
    def output_bytes(self) -> int:
        return parts.weight_bytes(self._output_layer)

    def output_rows(self, ids: mx.array) -> mx.array:
        return parts.rows(self._output_layer, ids)

    def adopt(self, head: nn.Module, dtype: mx.Dtype | None = None) -> None:
        """Ready a draft head to run beside this model, by default in its type: mixed 16-bit types give float32."""
        if not self.backend.computes_in_float32:
            read_weights(head)
            head.update(parts.cast(head.parameters(), dtype or self.dtype))
        self.backend.load(head)
        if FastPath.LATENT not in self._off:
            with suppress(UnboundNameError):  # The head is then only slower.
                latent.absorb(head, self.backend)
        self.backend.bind(head)
        positions.step_dynamic_ropes(head)
        positions.place_by_depth(head)
        for module in head.modules():
            if "layers" in module:
                batch.share_passes(module)
        # A fused layer writes to its cache in place, even while an earlier step is queued.
        head.writes_in_place = FastPath.FUSED not in self._off and self.backend.fuse_head(head, fusing.Host())


def prefill_shape(config: Config, cache: Cache, itemsize: int, has_experts: bool) -> PrefillShape:
    """A pass must have been built on `cache`."""
    full = next((layer for layer in cache.leaves if isinstance(layer, PlainCache) and layer.keys is not None), None)
    if full is None:
        return PrefillShape(0, 0, itemsize, has_experts)
    heads = attention_heads(config) or full.keys.shape[1]
    width = full.keys.shape[3] if full.keys.shape[3] == full.values.shape[3] else 0
    return PrefillShape(heads, width, itemsize, has_experts)
