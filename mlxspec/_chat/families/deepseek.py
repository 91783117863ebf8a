"""DeepSeek V3, R1 and its distillations. V3.1 has the name before the separator, and no code fence.

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather
```json
{"city": "Oslo"}
```<｜tool▁call▁end｜><｜tool▁calls▁end｜>
"""

# The markers have full-width bars.
# ruff: noqa: RUF001, RUF002

from .. import history
from ..braces import Braces
from ..call_writer import CallWriter, to_json
from ..grammar.lark import Lark, quoted
from ..reasoning import ReasoningMarkers
from ..scanner import GAP, Reader, Scanner, compiled
from ..tools import Json
from .base import Family
from .json_calls import object_grammar, read_closer

CALLS_START = "<｜tool▁calls▁begin｜>"
CALLS_END = "<｜tool▁calls▁end｜>"
CALL_START = "<｜tool▁call▁begin｜>"
CALL_END = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"
RESULTS_START = "<｜tool▁outputs▁begin｜>"
RESULT_START = "<｜tool▁output▁begin｜>"
TURN_END = "<｜end▁of▁sentence｜>"


class DeepSeek(Family):
    call_marker = CALLS_START
    before_calls = ""
    calls_start = CALLS_START
    calls_end = CALLS_END
    ignored = CALLS_END
    # After a conversation's first call, the templates leave out the markers that open a message's calls.
    template_writes_calls = False

    def __init__(self, template: str, reasoning: ReasoningMarkers | None) -> None:
        super().__init__(template, reasoning)
        self._is_fenced = "```json" in template
        self._closer = f"\n```{CALL_END}" if self._is_fenced else CALL_END
        self.call_separator = "\n" if self._is_fenced else ""

    @staticmethod
    def recognises(template: str) -> bool:
        return CALL_START in template

    def header(self, names: str) -> str:
        forms = f"function{SEPARATOR}{names}{GAP}```json\\n|{names}{SEPARATOR}"
        return f"(?:{CALLS_START}{GAP})?{CALL_START}(?:{forms})"

    def read_arguments(self, scanner: Scanner, call: CallWriter) -> Reader[None]:
        yield from Braces(scanner).arguments(call)
        yield from scanner.accept(f"{GAP}```")
        yield from read_closer(scanner, CALL_END)

    def write_header(self, name: str) -> str:
        if self._is_fenced:
            return f"{CALL_START}function{SEPARATOR}{name}\n```json\n"
        return CALL_START + name + SEPARATOR

    def write_arguments(self, arguments: Json) -> str:
        return to_json(arguments) + self._closer

    def arguments_grammar(self, lark: Lark) -> str:
        return f"{object_grammar(lark)} {quoted(self._closer)}"

    def history(self, messages: list[Json]) -> list[Json]:
        return history.joined(messages, "assistant")

    def thinking_settings(self, thinking: bool) -> Json:
        return {"enable_thinking": thinking, "thinking": thinking}

    def repair(self, prompt: str) -> str:
        """The templates open only a conversation's first group of results."""
        if RESULTS_START not in self.template:
            return prompt
        return compiled(f"{TURN_END}\n?{RESULT_START}").sub(TURN_END + RESULTS_START + RESULT_START, prompt)
