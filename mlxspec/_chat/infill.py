"""Fill in the middle: the text on both sides of a cursor, between the tokens that a code model was trained with."""

from typing import Any, NamedTuple

from .._errors import OptionError
from .control_tokens import ControlTokens


class Infill(NamedTuple):
    prefix: str
    suffix: str


# Each form is the tokens of a prompt in their order, with the two texts named among them.
FORMS = (
    ("<|fim_prefix|>", "prefix", "<|fim_suffix|>", "suffix", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "prefix", "<fim_suffix>", "suffix", "<fim_middle>"),  # StarCoder, Granite Code
    ("<\uff5cfim▁begin\uff5c>", "prefix", "<\uff5cfim▁hole\uff5c>", "suffix", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "prefix", "▁<SUF>", "suffix", "▁<MID>"),  # Code Llama
    ("<[fim-suffix]>", "suffix", "<[fim-prefix]>", "prefix", "<[fim-middle]>"),  # Seed-Coder
    ("[SUFFIX]", "suffix", "[PREFIX]", "prefix"),  # Codestral
)
# These end a middle too, though their publishers do not mark them as special.
SEPARATORS = ("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|file_separator|>", "<|EOT|>")


class InfillForm:
    def __init__(self, tokenizer: Any) -> None:
        added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        form = next((form for form in FORMS if added.keys() >= set(form) - set(Infill._fields)), None)
        if form is None:
            raise OptionError(
                "suffix",
                "needs a model with fill-in-the-middle tokens, and this one has none. "
                "Leave it out, or use a code model such as Qwen2.5-Coder.",
            )
        self.parts: list[int | str] = [part if part in Infill._fields else added[part] for part in form]
        self.control = ControlTokens(tokenizer, " ".join([*form, *SEPARATORS]))
        # A model ends the middle with the token that ends a file, which for a chat model is not its usual end token.
        self.end_tokens = frozenset(self.control.ids.values())
        self.start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
