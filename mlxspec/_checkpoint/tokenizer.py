"""Opens a model's tokenizer through mlx-lm, with its chat template and end tokens from wherever they are kept."""

from pathlib import Path
from typing import Any

from mlx_lm import utils
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .._errors import MlxspecError, OptionError, brief, log
from .._model.config import Config, text_config
from . import files

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.jsonl", "tekken.json", "*.model", "*tiktoken*", "vocab.*")
# A vision model's processor keeps the template in one of these. transformers' tokenizers read neither.
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


def _optional_json(path: Path) -> dict[str, Any]:
    """Reads a file that a model can do without. mlx-lm ignores a damaged one, so it must not stop us."""
    try:
        return files.read_json(path) if path.exists() else {}
    except MlxspecError as error:
        log.warning(f"{error} Its settings are not used.")
        return {}


def _processor_template(folder: Path) -> Any:
    """Returns the processor's chat template, if the tokenizer has none of its own."""
    if (folder / "chat_template.jinja").exists():
        return None
    for name in PROCESSOR_FILES:
        if template := _optional_json(folder / name).get("chat_template"):
            return None if _optional_json(folder / "tokenizer_config.json").get("chat_template") else template
    return None


def chat_markers(folder: Path) -> list[int]:
    """Returns the added tokens that the chat template names. This is far quicker than opening the tokenizer."""
    settings = _optional_json(folder / "tokenizer_config.json")
    own_file = folder / "chat_template.jinja"
    if own_file.exists():
        template = own_file.read_text(encoding="utf-8", errors="replace")
    else:
        template = str(settings.get("chat_template") or _processor_template(folder) or "")
    added = settings.get("added_tokens_decoder")  # transformers 5 lists them only in the large file.
    if added is None:
        added = {token["id"]: token for token in _optional_json(folder / "tokenizer.json").get("added_tokens", [])}
    return [int(number) for number, token in added.items() if token["content"] in template]


def _eos_tokens(folder: Path, name: str, config: Config) -> list[int] | None:
    """As in transformers, the first of these that names any decides. mlx-lm adds the tokenizer's own."""
    for settings in (_optional_json(folder / "generation_config.json"), config, text_config(config)):
        eos = settings.get("eos_token_id")
        tokens = [token for token in (eos if isinstance(eos, list) else [eos]) if token is not None]
        if not all(isinstance(token, int) for token in tokens):
            raise MlxspecError(f"The eos_token_id of {name} is {eos!r}. Make it a token id in its config files.")
        if tokens:
            return tokens
    return None


def open_tokenizer(folder: Path, name: str, config: Config, trust_remote_code: bool) -> TokenizerWrapper:
    remedy = "Download the model's tokenizer files again"
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        raise MlxspecError(f"{name} has no tokenizer. {remedy}.")
    eos_tokens = _eos_tokens(folder, name, config)
    # SmolLM3 and Llama 3 ask for spaces before punctuation to be dropped, which transformers does or warns about.
    settings: dict[str, Any] = {"trust_remote_code": trust_remote_code, "clean_up_tokenization_spaces": False}
    if template := _processor_template(folder):
        settings["chat_template"] = template
    try:
        return utils.load_tokenizer(folder, settings, eos_tokens)
    except Exception as error:
        if "trust_remote_code" in str(error):
            reason = f"is needed, since the tokenizer of {name} runs its own code. Give it if you trust that."
            raise OptionError("trust_remote_code", reason) from error
        raise MlxspecError(f"Cannot load the tokenizer of {name}: {brief(error, 160)}. {remedy}.") from error
