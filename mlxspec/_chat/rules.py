"""Turns what a request asks for into the rules of its reply. `generate`, `chat` and the server share them."""

from collections.abc import Collection
from functools import cached_property

from .._errors import MlxspecError
from .._options import Options
from .grammar.constraint import ReplyConstraint, Thinking
from .grammar.demands import Demands, ReplyGrammar
from .grammar.matcher import GrammarVocabulary, Matcher
from .prompt import EncodedPrompt, PromptEncoder
from .stops import AnswerStops, StopStrings


class ReplyRules:
    def __init__(self, prompts: PromptEncoder, size: int, known_ids: int, end_tokens: Collection[int]) -> None:
        """`size` is the model's vocabulary, and `known_ids` the part of it that has text."""
        self._prompts = prompts
        self._size = size
        self._known_ids = known_ids
        self._end_tokens = end_tokens

    def stops(self, prompt: EncodedPrompt, options: Options) -> StopStrings:
        """A stop string that holds the end of the reasoning can only be meant for the whole reply."""
        markers = self._prompts.template.family.reasoning if prompt.is_chat else None
        if markers is None or not options.stop or any(markers.end in stop for stop in options.stop):
            return StopStrings(options.stop)
        return AnswerStops(options.stop, markers, prompt.in_reasoning)

    def forbidden_tokens(self, prompt: EncodedPrompt, options: Options, demands: Demands) -> list[int]:
        """The markers that this reply must never have. A bias on them costs less than a constraint."""
        if not prompt.is_chat:
            return []
        tokens = [self._opening_token if options.thinking_is_off else None]
        if prompt.tools and not demands.tools:
            tokens.append(self.call_token)
        return [token for token in tokens if token is not None]

    def constraint(self, prompt: EncodedPrompt, options: Options, demands: Demands) -> ReplyConstraint | None:
        thinking = self._thinking(prompt, options, demands)
        matcher = self._matcher(prompt, thinking, demands) if demands.needs_grammar else None
        if matcher is None and (thinking is None or thinking.budget is None):
            return None
        spelling = self._prompts.spelling
        whole = demands.holds_whole_answer
        return ReplyConstraint(spelling, self._size, self._known_ids, self._end_tokens, matcher, whole, thinking)

    @cached_property
    def call_token(self) -> int | None:
        """The token that begins every call, if there is one."""
        template = self._prompts.template
        return template.control.ids.get(template.family.call_marker)

    @cached_property
    def _opening_token(self) -> int | None:
        """The token that begins reasoning and nothing else, if there is one."""
        template = self._prompts.template
        markers = template.family.reasoning
        if markers is None or markers.shared_start:
            return None
        return next((index for text, index in template.control.ids.items() if markers.start.startswith(text)), None)

    def _thinking(self, prompt: EncodedPrompt, options: Options, demands: Demands) -> Thinking | None:
        """This is None if the reply cannot have reasoning."""
        if not prompt.is_chat:
            return None
        template = self._prompts.template
        markers = template.family.reasoning
        if markers is None or (options.thinking_is_off and self._opening_token is not None):
            return None
        budget = 0 if options.thinking_is_off else options.thinking_budget
        call_marker = template.family.call_marker if demands.required else ""
        return Thinking(markers, prompt.in_reasoning, budget, template.control.ids.get(markers.end), call_marker)

    def _matcher(self, prompt: EncodedPrompt, thinking: Thinking | None, demands: Demands) -> Matcher:
        family = self._prompts.template.family if prompt.is_chat else None
        may_reason = thinking is not None and thinking.budget != 0 and not prompt.is_continued
        return ReplyGrammar(family, prompt.in_reasoning, may_reason).compile(demands, self._vocabulary.matcher)

    @cached_property
    def _vocabulary(self) -> GrammarVocabulary:
        if not self._end_tokens:
            raise MlxspecError("A schema needs an end token, and this model has none. Name one with --extra-eos-token.")
        template = self._prompts.template
        special = [index for text, index in template.control.ids.items() if text not in template.marker_tokens]
        return GrammarVocabulary(self._prompts.spelling, self._size, self._known_ids, self._end_tokens, special)
