"""Going on from a prompt that `mlx_lm.cache_prompt` has stored.

The file has each layer's cache, but neither the prompt's tokens nor the target's hidden states. So only lookups
draft, and they see only the text that follows.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as stock

from .._chat.prompt import EncodedPrompt, PromptInput
from .._decode.sequence import Sequence
from .._errors import MlxspecError, OptionError, brief, log
from .._model.kv import QUANTIZED_PARTS
from .._model.state import Snapshot
from .._options import Options
from .conversation import Conversation
from .core import EngineCore, kv_quantization
from .prompt_cache.last import LastSequence

REMEDY = "Write it again with mlx_lm.cache_prompt."


@dataclass(frozen=True)
class CacheFile:
    path: Path
    model: str
    eos_token: str | None
    layers: list[Any]

    @classmethod
    def read(cls, path: Path) -> "CacheFile":
        if not path.is_file():
            hint = "" if path.suffix == ".safetensors" else " mlx_lm.cache_prompt adds .safetensors to the name."
            raise MlxspecError(f"There is no file {path}.{hint} Check --prompt-cache-file.")
        try:
            caches, metadata = stock.load_prompt_cache(str(path), return_metadata=True)
            mx.eval([cache.state for cache in caches])
            eos_token = json.loads(metadata["tokenizer_config"]).get("eos_token")
            file = cls(path, metadata["model"], eos_token, list(_leaves(caches)))
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise MlxspecError(
                f"{path} is damaged, or is not a prompt cache that this mlx-lm reads ({brief(error, 120)}). {REMEDY}"
            ) from error
        if any(isinstance(layer, stock.RotatingKVCache) and layer.keep for layer in file.layers):
            raise MlxspecError(f"{path} was made with --max-kv-size, which forgets tokens. Make it without that flag.")
        return file

    @property
    def length(self) -> int:
        """Recurrent layers count no positions. If there are no others, any length serves."""
        return max(getattr(layer, "offset", 1) for layer in self.layers)

    def settings(self, options: Options) -> dict[str, Any]:
        """The options that the file decides."""
        settings: dict[str, Any] = {"quantized_kv_start": max(options.quantized_kv_start, self.length)}
        if self.eos_token:
            settings["extra_eos_token"] = (*options.extra_eos_token, self.eos_token)
        if layer := next((layer for layer in self.layers if isinstance(layer, stock.QuantizedKVCache)), None):
            if options.kv_bits not in (None, layer.bits):
                raise OptionError("kv_bits", f"is {options.kv_bits}, and {self.path} has {layer.bits}. Leave it out.")
            settings |= {"kv_bits": layer.bits, "kv_group_size": layer.group_size, "quantized_kv_start": 0}
        return settings

    def snapshot(self, like: Snapshot) -> Snapshot:
        """The layers, in the types of a snapshot of the target's own cache, which they must match."""
        found = Snapshot.join(self.length, {str(index): _snapshot(layer) for index, layer in enumerate(self.layers)})
        if _layout(found) != _layout(like):
            raise MlxspecError(f"{self.path} does not fit the layers of {self.model}. {REMEDY}")
        rows = {name: array.astype(like.rows[name].dtype) for name, array in found.rows.items()}
        state = {name: array.astype(like.state[name].dtype) for name, array in found.state.items()}
        return Snapshot(self.length, rows, state)


class CacheFileConversation(Conversation):
    """Each prompt goes on from the file's: in a chat template, within its user message, as in mlx-lm."""

    def __init__(self, core: EngineCore, file: CacheFile) -> None:
        if core.defaults.system_prompt is not None:
            raise OptionError("system_prompt", "would come before the text of {}. Leave it out.", "prompt_cache_file")
        lookups = [method for method in core.methods if method.is_lookup]
        if (methods := core.active_methods(core.defaults)) and not methods[0].is_lookup:
            problem = f"{file.path} lacks the tokens and hidden states that the {methods[0].name} drafter needs."
            remedy = "To keep prompts on disk for every drafter, use `mlxspec serve --prompt-cache-dir`."
            if core.defaults.method != "auto":
                raise MlxspecError(f"{problem} Leave out --method. {remedy}")
            log.warning(f"Drafting by text lookup only, since {problem} {remedy}")
        super().__init__(replace(core, methods=lookups), **file.settings(core.defaults))
        self._file = file

    def _prepare(self, prompt: PromptInput) -> EncodedPrompt:
        encoded = super()._prepare(prompt)
        tokens = self.core.prompts.from_first_question(encoded)
        tokens = [tokens[0]] * self._file.length + tokens  # Any token can stand for those that the file does not name.
        self.core.prompts.check(tokens, self.core.context_length)

        target = self.core.target
        own = target.make_cache(kv_quantization(self.options))
        target.forward(mx.array([0]), own)
        like = own.snapshot(1)
        cache = self.scheduler.cache
        assert isinstance(cache, LastSequence)

        def restored() -> Sequence:
            snapshot = self._file.snapshot(like)
            sequence = self.core.sequences(self.options)()
            sequence.restore(tokens, Snapshot.join(snapshot.length, {"target": snapshot}))
            return sequence

        cache.sequence = restored()
        cache.new_sequence = restored  # A request that starts again must not prefill the tokens that only stand in.
        return replace(encoded, tokens=tokens)


def _leaves(caches: list[Any]) -> Iterator[Any]:
    for cache in caches:
        if isinstance(cache, stock.CacheList):
            yield from _leaves(cache.caches)
        else:
            yield cache


def _snapshot(layer: Any) -> Snapshot:
    """One of mlx-lm's layer caches, with its arrays named as ours are."""
    if isinstance(layer, stock.ArraysCache):
        slots: list[Any] = layer.cache
        return Snapshot(0, state={str(index): slot for index, slot in enumerate(slots) if slot is not None})
    if type(layer) not in (stock.KVCache, stock.QuantizedKVCache, stock.RotatingKVCache, stock.ChunkedKVCache):
        raise MlxspecError(f"mlxspec cannot read a stored {type(layer).__name__}. Give the whole text as --prompt.")
    length = layer.offset
    named = dict(zip(("keys", "values"), layer.keys_and_values(), strict=True))
    if isinstance(layer, stock.QuantizedKVCache):
        parts = {kind: dict(zip(QUANTIZED_PARTS, arrays, strict=True)) for kind, arrays in named.items()}
        return Snapshot.join(length, {kind: Snapshot(length, rows) for kind, rows in parts.items()})
    if isinstance(layer, stock.RotatingKVCache):
        window = {name: layer._temporal_order(array)[..., -layer.max_size :, :] for name, array in named.items()}
        return Snapshot(length, state=window)
    if isinstance(layer, stock.ChunkedKVCache):
        first = length - length % layer.chunk_size - layer.start_position
        return Snapshot(length, state={name: array[..., first:, :] for name, array in named.items()})
    return Snapshot(length, rows=named)


def _layout(snapshot: Snapshot) -> list[dict[str, tuple[int, ...]]]:
    """Each array's shape, but for the axis that grows with the sequence."""
    groups = (snapshot.rows, snapshot.state)
    return [{name: (*array.shape[:-2], array.shape[-1]) for name, array in group.items()} for group in groups]
