"""An embedding model's folder: its encoder, and what sentence-transformers' files put before and after that."""

import json
from pathlib import Path

import numpy as np

from .._checkpoint import files, layout
from .._checkpoint.tokenizer import open_tokenizer
from .._errors import MlxspecError, brief
from .._model.config import Config, context_length
from .._vision import extra

# Each model type has its module in mlx-vlm.
ENCODERS = {"bert": "bert", "xlm-roberta": "xlm_roberta", "modernbert": "modernbert", "qwen3": "qwen3_embedding"}
# Those modules take these settings for granted. With another value they would give wrong embeddings, and no error.
ASSUMED = {
    "auto_map": None,
    "attention_bias": False,
    "hidden_activation": "gelu",
    "is_causal": True,
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "use_sliding_window": False,
}
PIPELINES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
SUPPORTED = "Use a BERT, XLM-RoBERTa, ModernBERT or Qwen3 embedding model, such as all-minilm-l6-v2."
# A text with more characters than these, for each token of the limit or in all, is refused without being tokenized.
CHARACTERS_A_TOKEN = 64
MAX_CHARACTERS = 400_000


def require_supported(config: Config, name: str) -> None:
    """The config tells this much before any weights are downloaded."""
    extra.require("Embeddings")
    if str(config.get("model_type")) not in ENCODERS:
        raise MlxspecError(f"{name} has model_type {config.get('model_type')!r}, which cannot embed here. {SUPPORTED}")
    for key, assumed in ASSUMED.items():
        if config.get(key, assumed) != assumed:
            raise MlxspecError(f"{name} sets {key} in its config, and that cannot be followed here. {SUPPORTED}")


class StoredEmbedder:
    """It does no MLX work."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.config = files.read_config(folder, name)
        require_supported(self.config, name)
        self.shards = files.shards(folder, name)
        self._tokenizer = open_tokenizer(folder, name, self.config, trust_remote_code=False)
        try:
            self._read_modules()
            self._read_text_settings()
            self.width = int(self.config["hidden_size"])
        except MlxspecError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise MlxspecError(f"The settings of {name} are damaged: {brief(error)}. Download it again.") from error

    def _read_modules(self) -> None:
        modules = json.loads(self._required(layout.MODULES).read_bytes())
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds not in PIPELINES:
            raise MlxspecError(
                f"{self.name} has the modules {', '.join(kinds)}, and only Transformer, Pooling and Normalize run "
                "here. Use another embedding model."
            )
        self.pooling = files.read_json(self._required(f"{modules[1]['path']}/config.json"))
        self.normalizes = "Normalize" in kinds

    def _required(self, file: str) -> Path:
        if not (self.folder / file).is_file():
            raise MlxspecError(
                f"{self.name} has no {file}, so it does not say how to pool its states. Use an embedding model as "
                "sentence-transformers saves it. For a conversion, copy that file from its original."
            )
        return self.folder / file

    def _optional(self, file: str) -> Config:
        return files.read_json(self.folder / file) if (self.folder / file).exists() else {}

    def _read_text_settings(self) -> None:
        settings = self._optional("sentence_bert_config.json")
        self._lowers = bool(settings.get("do_lower_case"))
        positions = context_length(self.config)
        if self.config["model_type"] == "xlm-roberta":  # Its positions start after the padding token's id.
            positions -= self.config.get("pad_token_id", 1) + 1
        self.max_tokens = int(min(positions, settings.get("max_seq_length") or self._tokenizer.model_max_length))

        settings = self._optional("config_sentence_transformers.json")
        default = settings.get("default_prompt_name")
        self._prompt = settings["prompts"][default] if default else ""
        if not self._prompt:
            self.pooling.pop("include_prompt", None)

    def tokens(self, text: str, label: str) -> np.ndarray:
        """`label` names the text in an error. A text is never cut."""
        tokens = None
        if len(text) <= min(CHARACTERS_A_TOKEN * self.max_tokens, MAX_CHARACTERS):
            whole = self._prompt + text
            tokens = self._tokenizer.encode(whole.lower() if self._lowers else whole, verbose=False)
        if tokens is None or len(tokens) > self.max_tokens:
            size = f"{len(text):,} characters" if tokens is None else f"{len(tokens):,} tokens"
            raise MlxspecError(
                f"{label} has {size}, and {self.name} reads at most {self.max_tokens:,} tokens. "
                "Split it into shorter texts, or serve an embedding model that reads more."
            )
        if not tokens:
            raise MlxspecError(f"{label} is empty. Leave it out.")
        return np.array(tokens, np.int32)
