"""From what the user gave to token ids."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from numbers import Integral
from typing import Any

from .._decode.prompt import Prompt
from .._decode.vocabulary import Spelling, common_prefix_length
from .._errors import ContextLengthError, MlxspecError, OptionError, log
from .._options import Options
from .._vision.image import Image, ImageAllowance
from .._vision.sight import Sight
from . import history, images
from .control_tokens import SEAM
from .infill import Infill, InfillForm
from .template import ChatTemplate
from .tools import Json, Tool

PromptInput = str | Sequence[Mapping[str, Any]] | Sequence[int] | Infill
MAX_CHARACTERS = 16_000_000
MAX_MESSAGES = 24_000
# A text with more characters than this for each token of the context is counted in slices before it is tokenized.
SUSPECT_LENGTH = 6
SUSPECT_BYTES = 400_000  # So is a text past this size, unless it is sure to fit. A tokenizer takes 200 times as much.
SLICE = 32_768
SLICE_ERROR = 8  # A cut adds at most about this many tokens.
# A boundary stays this far short of where two texts part. One token may merge with what follows it, and a draft head
# reads one token ahead of the cache.
BOUNDARY_MARGIN = 2
MIN_BOUNDARY_GAP = 16  # Boundaries that are closer than this are not worth a snapshot each.
MAX_RERENDERED = 4000  # More messages than this take too long to render again for each boundary.

# These stand for whatever comes later in a conversation. They start with characters that few real messages do.
LATER_QUESTION = {"role": "user", "content": "\u2047"}
LATER_ANSWER = {"role": "assistant", "content": "\u2047"}
LATER_CALL = {"role": "assistant", "tool_calls": [{"id": "later", "function": {"name": "later", "arguments": {}}}]}
LATER_RESULT = {"role": "tool", "content": "\u2047", "tool_call_id": "later"}


@dataclass(frozen=True)
class EncodedPrompt(Prompt):
    """A raw prompt has only tokens. A chat also has what they were rendered from."""

    messages: list[Json] = field(default_factory=list)
    tools: Sequence[Tool] = ()
    settings: Json = field(default_factory=dict)  # These are the template's variables.
    text: str = ""
    in_reasoning: bool = False  # If so, the prompt has opened the model's reasoning.
    text_tokens: list[int] = field(default_factory=list)  # These spell `text`, with one placeholder for each image.
    growth: dict[int, int] = field(default_factory=dict)  # The placeholder at each of these places grew by so many.
    end_tokens: frozenset[int] = frozenset()  # These end its reply, beside the model's own.

    @property
    def is_chat(self) -> bool:
        return bool(self.messages)

    @property
    def is_continued(self) -> bool:
        """Whether the reply goes on from the prompt's last words, and does not start a message."""
        return not self.is_chat or bool(self.settings.get("continue_final_message"))


class PromptEncoder:
    def __init__(
        self, tokenizer: Any, vocab_size: int, template_source: str | None = None, sight: Sight | None = None
    ) -> None:
        """`template_source` is a chat template to use in place of the tokenizer's."""
        self.tokenizer = tokenizer
        self.spelling = Spelling(tokenizer)
        self.has_template = template_source is not None or tokenizer.has_chat_template
        self._vocab_size = vocab_size
        self._template_source = template_source
        self._sight = sight
        self._warned_of_thinking = False

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self._template_source)

    @cached_property
    def _infill_form(self) -> InfillForm:
        return InfillForm(self.tokenizer)

    def encode(
        self, prompt: PromptInput, options: Options, context_length: int, tools: Sequence[Tool] = ()
    ) -> EncodedPrompt:
        items: Any = prompt
        if hasattr(items, "tolist"):
            items = items.tolist()
        if isinstance(items, str) and self.has_template and not options.ignore_chat_template:
            items = [{"role": "user", "content": items}]
        if isinstance(items, str):
            encoded = self._encode_text(items, options, context_length)
        elif isinstance(items, Infill):
            encoded = self._encode_infill(items, context_length)
        elif isinstance(items, Sequence) and all(isinstance(item, Integral) for item in items):
            encoded = EncodedPrompt([int(item) for item in items])
        elif isinstance(items, Sequence) and all(isinstance(item, Mapping) and "role" in item for item in items):
            encoded = self._encode_messages([dict(item) for item in items], tools, options, context_length)
        else:
            raise MlxspecError(
                "A prompt must be text, a list of messages with a role and content, or a list of token ids."
            )
        if tools and not encoded.is_chat:
            raise OptionError("tools", "are described by the chat template, which this prompt skips. Give messages.")
        self.check(encoded.text_tokens or encoded.tokens, context_length)
        self._check_thinking(encoded, options)
        return encoded

    def from_first_question(self, prompt: EncodedPrompt) -> list[int]:
        """The tokens from where the text of the first user message begins. A raw prompt is given whole."""
        if not prompt.is_chat:
            return prompt.tokens
        first = next(index for index, message in enumerate(prompt.messages) if message["role"] == "user")
        messages = [*prompt.messages[:first], LATER_QUESTION, *prompt.messages[first + 1 :]]
        start = self.template.render(messages, prompt.tools, prompt.settings).index(LATER_QUESTION["content"])
        return self._tokenize(prompt.text[start:])

    def boundaries(self, prompt: EncodedPrompt) -> list[int]:
        """The token offsets at which later prompts will part from this one, in order.

        They are after the system prompt and tools, for another conversation; at the last question, since templates
        rewrite everything after it once a new one comes; and after the last message, for the next step of a tool
        loop. Each is found by rendering such a later prompt, so no template needs a rule of its own. If the last
        message has an image, one more is before that, for the same text with another image.
        """
        if prompt.checkpoints:
            return list(prompt.checkpoints)
        tokens = prompt.tokens
        if not prompt.is_chat or len(prompt.messages) > MAX_RERENDERED:
            ends = [at for at, token in enumerate(tokens[:-1], 1) if token in self.tokenizer.eos_token_ids]
            return sorted({*ends[:1], *ends[-2:]}) or [len(tokens) - 1]
        messages = prompt.messages[:-1] if prompt.is_continued else prompt.messages
        asked = messages[: history.last_question(messages) + 1]
        later = [
            [message for message in messages[:1] if message["role"] == "system"] + [LATER_QUESTION],
            [*asked, LATER_ANSWER, LATER_QUESTION],
            [*messages, LATER_CALL, LATER_RESULT],
        ]
        offsets: list[int] = []
        for offset in sorted(_boundary(prompt, self._shared_tokens(prompt, other)) for other in later):
            if offset >= (offsets[-1] + MIN_BOUNDARY_GAP if offsets else 1):
                offsets.append(offset)
        if prompt.images.spans and images.numbers(prompt.messages[-1:]):
            before_image = prompt.images.spans[-1].start - BOUNDARY_MARGIN
            if all(abs(before_image - offset) >= MIN_BOUNDARY_GAP for offset in (0, *offsets)):
                insort(offsets, before_image)
        return offsets

    def _shared_tokens(self, prompt: EncodedPrompt, messages: list[Json]) -> int:
        """Only the text since the last control token that the two prompts share is tokenized again."""
        settings = prompt.settings | {"add_generation_prompt": True, "continue_final_message": False}
        try:
            other = self.template.render(messages, prompt.tools, settings)
        except MlxspecError:  # No client will send a prompt that the template refuses.
            return 0
        cut = _common_characters(prompt.text, other)
        control = self.template.control
        starts = [found.start() for found in control.pattern.finditer(prompt.text, 0, cut)]
        first_character = first_token = 0
        if starts:
            ids = set(control.ids.values())
            offsets = (offset for offset, token in enumerate(prompt.text_tokens) if token in ids)
            first_character = starts[-1]
            first_token = next(islice(offsets, len(starts) - 1, None), 0)
        rest = self._tokenize(prompt.text[first_character:cut], at_start=first_character == 0)
        return first_token + common_prefix_length(rest, prompt.text_tokens[first_token:])

    def _encode_text(self, text: str, options: Options, context_length: int) -> EncodedPrompt:
        if options.system_prompt is not None:
            log.warning("The system prompt is not used without a chat template. Put its text in the prompt.")
        self._check_text(text, context_length)
        has_start = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        return EncodedPrompt(list(self.tokenizer.encode(text, add_special_tokens=not has_start, verbose=False)))

    def _encode_infill(self, infill: Infill, context_length: int) -> EncodedPrompt:
        """Its checkpoint is at the cursor, where the next keystroke's prompt will part from it."""
        form = self._infill_form
        self._check_text(infill.prefix + infill.suffix, context_length)
        tokens = list(form.start)
        for part in form.parts:
            if isinstance(part, int):
                tokens.append(part)
            elif part == "prefix":
                tokens += self._tokenize(form.control.as_text(infill.prefix))
                cursor = len(tokens)
            else:
                tokens += self._tokenize(form.control.as_text(infill.suffix), at_start=False)
        return EncodedPrompt(tokens, checkpoints=[max(1, cursor - BOUNDARY_MARGIN)], end_tokens=form.end_tokens)

    def _encode_messages(
        self, messages: list[Json], tools: Sequence[Tool], options: Options, context_length: int
    ) -> EncodedPrompt:
        if not self.has_template:
            raise MlxspecError(
                "This model has no chat template. Give it plain text, or use its instruction-tuned version."
            )
        if options.ignore_chat_template:
            raise OptionError("ignore_chat_template", "takes neither messages nor images. Leave it out, or give text.")
        if len(messages) > MAX_MESSAGES:
            raise ContextLengthError(f"A prompt may have {MAX_MESSAGES:,} messages. Shorten it.", context_length)
        if messages[0]["role"] == "developer":  # This is OpenAI's newer name, which few templates know.
            messages = [messages[0] | {"role": "system"}, *messages[1:]]
        messages, given = images.marked(messages)
        if given:
            self._seeing().require()
        if options.system_prompt is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": options.system_prompt}, *messages]
        family = self.template.family
        settings = {}
        if options.thinking is not None or options.thinking_is_off:
            settings = family.thinking_settings(not options.thinking_is_off)
        settings |= options.chat_template_config or {}
        text, shown = self.template.render_with_images(messages, tools, settings)
        in_reasoning = False
        if markers := family.reasoning:
            if settings.get("continue_final_message"):
                in_reasoning = markers.is_open_after(str(messages[-1].get("content")))
            in_reasoning = in_reasoning or text.rstrip().endswith(markers.start)
            if in_reasoning and options.thinking_is_off:  # This template has no switch.
                text += markers.before_end + markers.end + markers.after_end
                in_reasoning = False
        self._check_text(text, context_length)
        tokens = self._tokenize(text)
        encoded = EncodedPrompt(tokens, messages, tools, settings, text, in_reasoning, tokens)
        return self._with_images(encoded, [given[number] for number in shown], context_length) if given else encoded

    def _seeing(self) -> Sight:
        if self._sight is None:
            raise MlxspecError("Images cannot be used here. Give only text.")
        return self._sight

    def _with_images(self, prompt: EncodedPrompt, shown: list[Image], context_length: int) -> EncodedPrompt:
        allowance = ImageAllowance()
        for image in shown:
            allowance.spend(image)
        tokens, spans, growth = self._seeing().placed(prompt.tokens, shown)
        if len(tokens) >= context_length:
            raise _too_long(len(tokens), context_length)
        return replace(prompt, tokens=tokens, images=spans, growth=growth)

    def _tokenize(self, text: str, at_start: bool = True) -> list[int]:
        """No token spans a seam."""
        parts = text.split(SEAM)
        tokens: list[int] = []
        if at_start:
            tokens += self.tokenizer.encode(parts.pop(0), add_special_tokens=False, verbose=False)
        for part in parts:
            tokens += self.spelling.encode(part)
        return tokens

    def _check_text(self, text: str, context_length: int) -> None:
        """A text that plainly cannot fit is refused as soon as that is known, with an estimate of its length."""
        length = len(text) - len(SEAM) * text.count(SEAM)
        if length > MAX_CHARACTERS:
            raise MlxspecError(f"The prompt has more than {MAX_CHARACTERS:,} characters. Shorten it.")
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise MlxspecError("The prompt is not valid Unicode. Save or pass it as UTF-8.") from error
        if size <= max(SLICE, context_length, min(SUSPECT_LENGTH * context_length, SUSPECT_BYTES)):
            return
        count = 0
        for end in range(SLICE, len(text), SLICE):
            count += len(self._tokenize(text[end - SLICE : end])) - SLICE_ERROR - len(SEAM)
            if count >= context_length:
                raise _too_long(count * len(text) // end, context_length, "about ")

    def check(self, tokens: list[int], context_length: int) -> None:
        if not tokens:
            raise MlxspecError("The prompt is empty. Give at least one token.")
        if len(tokens) >= context_length:
            raise _too_long(len(tokens), context_length)
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocab_size:
                raise MlxspecError(
                    f"The prompt has token id {token}. This model's ids run from 0 to {self._vocab_size - 1}."
                )

    def _check_thinking(self, prompt: EncodedPrompt, options: Options) -> None:
        is_asked = options.thinking or options.thinking_budget
        if is_asked and not (prompt.is_chat and self.template.family.reasoning) and not self._warned_of_thinking:
            self._warned_of_thinking = True
            reason = "this model does not reason" if prompt.is_chat else "the prompt is not given to a chat template"
            log.warning(f"Thinking and its budget have no effect, because {reason}.")


def _boundary(prompt: EncodedPrompt, shared: int) -> int:
    """The boundary for a later prompt that shares so many text tokens. Inside an image, it would need that again."""
    offset = shared + sum(grown for place, grown in prompt.growth.items() if place < shared) - BOUNDARY_MARGIN
    return next((span.end for span in prompt.images.spans if span.start < offset < span.end), offset)


def _too_long(tokens: int, limit: int, about: str = "") -> ContextLengthError:
    return ContextLengthError(
        f"The prompt has {about}{tokens} tokens, and this model's context holds {limit}, reply included. "
        "Shorten the prompt or use a model with a longer context.",
        limit,
        tokens,
    )


def _common_characters(ours: str, theirs: str) -> int:
    """How many characters the two texts share from their start."""
    most = min(len(ours), len(theirs))
    return bisect_left(range(1, most + 1), True, key=lambda length: not ours.startswith(theirs[:length]))
