"""SmolVLM's text model, which is mlx-lm's Llama under other names. mlx-lm does not know its `model_type`."""

import re
from typing import Any

from mlx_lm.models import llama

from .._model.config import Config

MODEL_TYPES = ("idefics3", "smolvlm")
# A config leaves out the settings that have transformers' default for Llama.
DEFAULTS = {"num_attention_heads": 32, "rms_norm_eps": 1e-6}
# These are the text model's names in the original, in mlx-vlm's conversions and in ours.
TRUNK = re.compile(r"(model\.text_model|language_model|model)\.(?=(embed_tokens|layers|norm)\.)")
OUTPUT = re.compile(r"(language_model\.)?(?=lm_head\.)")


class Idefics3TextArgs(llama.ModelArgs):
    @classmethod
    def from_dict(cls, params: Config) -> llama.ModelArgs:
        tied = {"tie_word_embeddings": params.get("tie_word_embeddings", False)}
        return llama.ModelArgs.from_dict(DEFAULTS | params["text_config"] | tied | {"model_type": "llama"})


class Idefics3Text(llama.Model):
    def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
        text = {}
        for name, tensor in weights.items():
            if prefix := TRUNK.match(name):
                text["model." + name[prefix.end() :]] = tensor
            elif prefix := OUTPUT.match(name):
                text[name[prefix.end() :]] = tensor
        return super().sanitize(text)
