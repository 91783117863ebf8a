"""Turns what a request asks for into the rules of its reply. Every interface shares them."""

from collections.abc import Collection, Sequence
from functools import cached_property

from .._errors import MlxspecError
from .._options import Options
from .grammar.constraint import ReplyConstraint, Thinking
from .grammar.demands import Demands, ReplyGrammar
from .grammar.matcher import GrammarVocabulary, Matcher
from .parser import OutputParser
from .prompt import EncodedPrompt, PromptEncoder
from .tools import Tool, Toolset


class ReplyRules:
    def __init__(self, prompts: PromptEncoder, size: int, known_ids: int, end_tokens: Collection[int]) -> None:
        """`size` is the model's vocabulary, and `known_ids` the part of it that has text."""
        self._prompts = prompts
        self._size = size
        self._known_ids = known_ids
        self._end_tokens = end_tokens

    def described(self, toolset: Toolset) -> Sequence[Tool]:
        """With `tool_choice: none` the tools stay in the prompt, and so in the cache, if calls can be forbidden."""
        return () if toolset.choice == "none" and self.call_token is None else toolset.tools

    def demands(self, toolset: Toolset, options: Options) -> Demands:
        if toolset.choice == "none":
            return Demands(options.answer_schema)
        allowed = [tool for tool in toolset.tools if not toolset.allowed or tool.name in toolset.allowed]
        required = toolset.choice == "required"
        return Demands(
            schema=None if required else options.answer_schema,
            tools=allowed,
            required=required,
            restricted=len(allowed) < len(toolset.tools),
            one_call=toolset.one_call,
        )

    def parser(self, prompt: EncodedPrompt, options: Options, demands: Demands) -> OutputParser:
        if not prompt.is_chat:
            return OutputParser(None, stop=options.stop)
        template = self._prompts.template
        return OutputParser(
            template.family,
            demands.tools,
            in_reasoning=prompt.in_reasoning,
            stop=options.stop,
            one_call=demands.one_call,
            json_answer=demands.schema is not None,
            marker_tokens=template.marker_tokens,
        )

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
