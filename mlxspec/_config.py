"""The settings of a load, declared once. This module does not import MLX, so the command line may use it."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from ._errors import OptionError
from ._options import Options
from ._quantization import BITS, UNQUANTIZED

HEAD_BITS = (*BITS, UNQUANTIZED)
FLOAT_TYPES = ("float16", "bfloat16")


@dataclass(frozen=True)
class LoadConfig:
    """What the user asked for. Its fields are the keywords of `mlxspec.load`."""

    model: Any = None  # This and the next are each a name, a path, or what `mlx_lm.load` returned.
    draft_model: Any = None
    draft_vocab: int | None = None
    any_tokenizer: bool = False
    head_bits: int | None = None
    untuned: bool = False
    backend: str = "auto"
    adapter_path: str | os.PathLike[str] | None = None
    trust_remote_code: bool = False
    max_context: int | None = None
    dtype: str | None = None
    options: Options = field(default_factory=Options)  # These are the defaults of each reply.

    def __post_init__(self) -> None:
        _require_count("draft_vocab", self.draft_vocab, least=1)
        _require_count("max_context", self.max_context, least=2)
        if self.head_bits not in (None, *HEAD_BITS):
            allowed = ", ".join(map(str, HEAD_BITS))
            raise OptionError("head_bits", f"should be one of {allowed}, not {self.head_bits!r}.")
        if self.dtype not in (None, *FLOAT_TYPES):
            raise OptionError("dtype", f"should be {' or '.join(FLOAT_TYPES)}, not {self.dtype!r}.")

    @property
    def method(self) -> str:
        return self.options.method

    @property
    def leaves_drafter_open(self) -> bool:
        """Whether the drafter is ours to choose. The model then runs even if our choice cannot be had."""
        return self.method == "auto" and self.draft_model is None

    def updated(self, **keywords: Any) -> "LoadConfig":
        """Return a copy with checked changes. A keyword that is not a field is an option of the replies."""
        own = {name: keywords.pop(name) for name in self._fields() if name in keywords}
        return replace(self, **own, options=self.options.updated(keywords))

    def without_drafter(self) -> "LoadConfig":
        return self.updated(method="none", draft_model=None, draft_vocab=None, head_bits=None)

    def keywords(self) -> dict[str, Any]:
        """Return the fields and the options that were set, as a report stores them."""
        return self._fields() | self.options.model_dump(exclude_unset=True)

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "options"}


def _require_count(option: str, value: Any, least: int) -> None:
    if value is not None and (not isinstance(value, int) or value < least):
        raise OptionError(option, f"should be a whole number of at least {least}, not {value!r}.")
