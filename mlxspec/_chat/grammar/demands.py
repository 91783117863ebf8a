"""The grammar that holds a reply to a JSON schema, to `tool_choice` and to strict tools, in the model's own form."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from ..._errors import OptionError, brief
from ..families.base import Family
from ..scanner import NEVER, literal
from ..tools import Json, Tool
from .lark import ANY, Lark, Unenforceable, quoted

SPACE = r"/[ \n]{1,4}/?"
ANY_OBJECT = {"type": "object"}
NAME = "TOOL_NAME"


class Compiled(Protocol):
    @property
    def problem(self) -> str | None: ...


M = TypeVar("M", bound=Compiled)


@dataclass(frozen=True)
class Demands:
    """What a request asks of the form of its reply."""

    schema: Json | None = None
    tools: Sequence[Tool] = ()  # These may be called.
    required: bool = False  # If so, one of them must be.
    restricted: bool = False  # If so, the prompt describes other tools too.
    one_call: bool = False

    @property
    def holds_whole_answer(self) -> bool:
        """If not, the model writes freely, and the grammar only takes over inside calls."""
        return self.required or self.schema is not None

    @property
    def needs_grammar(self) -> bool:
        return self.holds_whole_answer or self.restricted or any(tool.strict for tool in self.tools)


@dataclass(frozen=True)
class ReplyGrammar:
    """A grammar for a whole answer has the marker that opens the reasoning, but not the reasoning or its end."""

    family: Family | None  # This is None for a raw prompt.
    in_reasoning: bool = False
    may_reason: bool = False

    def compile(self, demands: Demands, compiler: Callable[[str], M]) -> M:
        """A tool that is not strict never fails a request. It is held as far as its schema can be enforced."""
        with suppress(Unenforceable):
            return self._compiled(demands, compiler)
        tools = []
        for tool in demands.tools:
            try:
                self._compiled(Demands(tools=[tool], required=True), compiler)
                tools.append(tool)
            except Unenforceable as error:
                if tool.strict:
                    raise OptionError(
                        "tools",
                        f"has a strict schema, and that of the tool {tool.name} cannot be enforced: {error}. "
                        "Simplify it, or leave out strict.",
                    ) from None
                tools.append(replace(tool, parameters=ANY_OBJECT))
        try:
            return self._compiled(replace(demands, tools=tools), compiler)
        except Unenforceable as error:
            raise OptionError(
                "tools" if demands.schema is None else "json_schema", f"cannot be enforced: {error}. Simplify it."
            ) from None

    def _compiled(self, demands: Demands, compiler: Callable[[str], M]) -> M:
        try:
            matcher = compiler(self._source(demands))
        except (TypeError, AttributeError, ValueError, RecursionError) as error:
            raise Unenforceable(f"it is not a valid JSON schema ({brief(error)})") from error
        if matcher.problem:
            raise Unenforceable(matcher.problem)
        return matcher

    def _source(self, demands: Demands) -> str:
        lark = Lark()
        if demands.holds_whole_answer:
            return lark.source(self._whole_answer(lark, demands))
        assert self.family is not None
        return lark.source(_free_text(lark, self.family, demands))

    def _whole_answer(self, lark: Lark, demands: Demands) -> str:
        family = self.family
        choices = []
        if not demands.required:
            lark.use(demands.schema or {}, lenient=False)
            start = quoted(family.answer_start) if family and family.answer_start else ""
            choices.append(f"{start} {lark.json(lark.root)}")
        if family and demands.tools:
            choices.append(f"{SPACE} {_calls(lark, family, demands)}")
        answer = lark.rule(" | ".join(choices))
        markers = family.reasoning if family else None
        if markers is None:
            return answer
        resumed = f"{quoted(markers.after_end)} {answer}" if markers.after_end.strip() else f"{SPACE} {answer}"
        if self.in_reasoning:
            return resumed
        return f"{answer} | {SPACE} {quoted(markers.start)} {resumed}" if self.may_reason else answer


def _arguments(lark: Lark, family: Family, tool: Tool) -> str:
    lark.use(ANY_OBJECT | tool.parameters, lenient=not tool.strict)
    return lark.rule(family.arguments_grammar(lark))


def _call(lark: Lark, family: Family, tools: Sequence[Tool], spell: Callable[[str], str]) -> str:
    """A call to any of the tools. `spell` gives the text before the arguments, from the call's header.

    That text is one terminal, because llguidance's lexer never goes back from a longer one to a shorter.
    """
    choices = [f"{quoted(spell(family.write_header(tool.name)))} {_arguments(lark, family, tool)}" for tool in tools]
    return lark.rule(" | ".join(choices))


def _calls(lark: Lark, family: Family, demands: Demands) -> str:
    calls = _call(lark, family, demands.tools, lambda header: family.calls_start + header)
    if family.parallel_calls and not demands.one_call:
        calls += f" {_call(lark, family, demands.tools, lambda header: family.call_separator + header)}*"
    return f"{calls} {quoted(family.calls_end)}"


def _free_text(lark: Lark, family: Family, demands: Demands) -> str:
    """Each header of a strict tool that the parser would take is followed by arguments that fit."""
    steps = []
    for tool in demands.tools:
        if tool.strict:
            headers = [family.header(literal(tool.name)), family.next_header(literal(tool.name))]
            header = "(?:" + "|".join(pattern for pattern in headers if pattern != NEVER) + ")"
            steps.append(f"{lark.text_through(header)} {_arguments(lark, family, tool)}")
    is_closed = demands.restricted or all(tool.strict for tool in demands.tools) or not family.has_native_grammar
    if is_closed and (marker := family.call_marker):  # Any call that begins must be to one of these tools.
        rest = _call(lark, family, demands.tools, lambda header: (family.calls_start + header).removeprefix(marker))
        steps.append(f"{lark.text_through(literal(marker))} {rest}")
    if demands.restricted:
        before_name = family.write_header(NAME).partition(NAME)[0]
        rest = _call(lark, family, demands.tools, lambda header: header.removeprefix(before_name))
        steps.append(f"{lark.text_through(literal(before_name))} {rest}")
    return f"({' | '.join(steps)})* {ANY}"
