"""The grammar that holds a reply to a JSON schema, to `tool_choice` and to strict tools, in the model's own form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from ..._errors import OptionError, log
from ..families.base import Family
from ..scanner import NEVER, literal
from ..tools import Json, Tool
from .lark import ANY, Lark, TooLong, quoted
from .outline import Outline, outline
from .scalars import Scalars
from .standard import Allowance, BadSchema, standard_form

SPACE = r"/[ \n]{1,4}/?"
NAME = "TOOL_NAME"
ANSWER = ""  # The answer's outline is kept under this name, which no tool has.
ANY_VALUE = Outline({}, {})
ANY_OBJECT = Outline({"type": "object"}, {})

M = TypeVar("M")
Outlines = dict[str, Outline]  # A tool that has none here may have any arguments.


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

    def compile(self, demands: Demands, compiler: Callable[[Iterator[str]], M]) -> M:
        """`compiler` takes the sources of ever looser grammars, and turns to the next if llguidance gives up on one.

        A tool that is not strict never fails a request. It is held as far as its schema can be enforced.
        """
        return compiler(self._sources(demands))

    def _sources(self, demands: Demands) -> Iterator[str]:
        def source(outlines: Outlines) -> Iterator[str]:
            with suppress(TooLong, RecursionError):
                yield self._source(demands, outlines)

        yield from source(_outlines(demands, Scalars(types_only=False)))
        log.warning("A schema is too intricate to enforce whole. The reply is held to its types, then checked.")
        yield from source(_outlines(demands, Scalars(types_only=True)))
        log.warning("A schema is too intricate to enforce at all. The reply is held to JSON, then checked.")
        yield self._source(demands, {})

    def _source(self, demands: Demands, outlines: Outlines) -> str:
        lark = Lark()
        if demands.holds_whole_answer:
            return lark.source(self._whole_answer(lark, demands, outlines))
        assert self.family is not None
        return lark.source(_free_text(_Calls(lark, self.family, demands.tools, outlines), demands))

    def _whole_answer(self, lark: Lark, demands: Demands, outlines: Outlines) -> str:
        family = self.family
        choices = []
        if not demands.required:
            lark.use(outlines.get(ANSWER, ANY_VALUE))
            start = quoted(family.answer_start) if family and family.answer_start else ""
            choices.append(f"{start} {lark.json(lark.outline.root)}")
        if family and demands.tools:
            choices.append(f"{SPACE} {_Calls(lark, family, demands.tools, outlines).series(demands.one_call)}")
        answer = lark.rule(" | ".join(choices))
        markers = family.reasoning if family else None
        if markers is None:
            return answer
        resumed = f"{quoted(markers.after_end)} {answer}" if markers.after_end.strip() else f"{SPACE} {answer}"
        if self.in_reasoning:
            return resumed
        return f"{answer} | {SPACE} {quoted(markers.start)} {resumed}" if self.may_reason else answer


def _outlines(demands: Demands, scalars: Scalars) -> Outlines:
    """The schemas that must hold come first, so that the others cannot use up their allowance."""
    allowance = Allowance()
    outlines = {}
    if demands.schema is not None:
        try:
            outlines[ANSWER] = outline([standard_form(demands.schema, allowance)], allowance, scalars)
        except BadSchema as fault:
            raise OptionError("json_schema", f"{fault}. Change it.") from None
    for tool in sorted(demands.tools, key=lambda tool: not tool.strict):
        try:
            schema = standard_form(tool.parameters, allowance, forgiving=not tool.strict)
            outlines[tool.name] = outline([schema, {"type": ["object"]}], allowance, scalars)
        except BadSchema as fault:
            if tool.strict:
                reason = f"has the strict tool {tool.name}, whose schema {fault}. Change it, or leave out strict."
                raise OptionError("tools", reason) from None
    return outlines


class _Calls:
    """The rules for calls to some tools."""

    def __init__(self, lark: Lark, family: Family, tools: Sequence[Tool], outlines: Outlines) -> None:
        self.lark = lark
        self.family = family
        self._tools = tools
        self._outlines = outlines
        self._arguments: dict[str, str] = {}

    def arguments(self, tool: Tool) -> str:
        if tool.name not in self._arguments:
            self.lark.use(self._outlines.get(tool.name, ANY_OBJECT))
            self._arguments[tool.name] = self.lark.rule(self.family.arguments_grammar(self.lark))
        return self._arguments[tool.name]

    def one(self, spell: Callable[[str], str]) -> str:
        """A call to any of the tools. `spell` gives the text before the arguments, from the call's header.

        That text is one terminal, because llguidance's lexer never goes back from a longer one to a shorter.
        """
        header = self.family.write_header
        return self.lark.rule(" | ".join(f"{quoted(spell(header(x.name)))} {self.arguments(x)}" for x in self._tools))

    def series(self, one_call: bool) -> str:
        family = self.family
        calls = self.one(lambda header: family.calls_start + header)
        if family.parallel_calls and not one_call:
            calls += f" {self.one(lambda header: family.call_separator + header)}*"
        return f"{calls} {quoted(family.calls_end)}"


def _free_text(calls: _Calls, demands: Demands) -> str:
    """Each header of a strict tool that the parser would take is followed by arguments that fit."""
    lark = calls.lark
    family = calls.family
    steps = []
    for tool in demands.tools:
        if tool.strict:
            headers = [family.header(literal(tool.name)), family.next_header(literal(tool.name))]
            header = "(?:" + "|".join(pattern for pattern in headers if pattern != NEVER) + ")"
            steps.append(f"{lark.text_through(header)} {calls.arguments(tool)}")
    is_closed = demands.restricted or all(tool.strict for tool in demands.tools) or not family.has_native_grammar
    if is_closed and (marker := family.call_marker):  # Any call that begins must be to one of these tools.
        rest = calls.one(lambda header: (family.calls_start + header).removeprefix(marker))
        steps.append(f"{lark.text_through(literal(marker))} {rest}")
    if demands.restricted:
        before_name = family.write_header(NAME).partition(NAME)[0]
        rest = calls.one(lambda header: header.removeprefix(before_name))
        steps.append(f"{lark.text_through(literal(before_name))} {rest}")
    return f"({' | '.join(steps)})* {ANY}"
