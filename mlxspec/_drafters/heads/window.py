"""How far back a head attends, where its config gives it full attention.

A head that was trained on short text drafts worse once it sees keys from further back than it ever did. With a
window it stays at the distances that it knows, and the target's hidden states still tell it of the rest.
"""

from ..._errors import MlxspecError
from ..._model.config import Config

KEY = "attention_window"  # In a head's config, this overrides what follows. Zero asks for no window.
OWN_WINDOW = 512  # This is for the heads that `mlxspec train` made. benchmarks/windows.py compares sizes.
# mlx-dspark measured 2.60 tokens a round at 2k, 1.98 at 32k, and 2.60 again at 32k with this window.
DSPARK_WINDOW = 4096
DFLASH_WINDOW = 3072  # Long replies of Qwen3-4B with its DFlash head are reported to come 25% faster with it.
SHORT_TEXT = 4096  # A config that allows no more positions than this is taken to state its training's length.


def choose(config: Config, published: int | None = None) -> int | None:
    """A query sees the keys that are less than this many positions back. `published` is for others' heads."""
    if KEY not in config:
        record = config.get("training")
        return OWN_WINDOW if isinstance(record, dict) and "answer_tokens" in record else published
    stated = config[KEY]
    if type(stated) is not int or not 0 <= stated < 2**31:
        raise MlxspecError(f"{KEY} in the draft head's config.json is {stated!r}. Give a number of tokens, or 0.")
    return stated or None


def stated_length(config: Config) -> int | None:
    """The window for a published EAGLE head."""
    length = config.get("max_position_embeddings")
    return length if isinstance(length, int) and 0 < length <= SHORT_TEXT else None
