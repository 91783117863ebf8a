"""What a family of models must say about its language. Each family is one subclass in a file of its own."""

from abc import ABC, abstractmethod
from functools import cached_property

from ..call_writer import CallWriter
from ..grammar.lark import Lark
from ..reasoning import ReasoningMarkers
from ..scanner import NEVER, Reader, Scanner
from ..tools import Json, Tool


class Family(ABC):
    """Patterns are regular expressions. Those of headers must suit llguidance too. Other strings are exact text."""

    reasoning: ReasoningMarkers | None = None

    # These say how a reply is read.
    ignored = NEVER  # This pattern matches markers that mean nothing to the client.
    turn_end = NEVER  # This pattern matches markers that end a reply, in case the checkpoint does not list them.
    unnamed_header = NEVER  # This pattern matches the start of a call that `read_unnamed` must read whole.
    calls_after_text = True

    # These say how the model was taught to write.
    is_native = True  # If not, it was taught no form that we know, and the prompt must explain this one.
    call_marker = ""  # This is the first thing in a reply's calls, if it is used for nothing else.
    before_calls = "\n"  # This parts the calls from the text before them.
    calls_start = ""
    call_separator = "\n"
    calls_end = ""
    answer_start = ""
    other_markers = ""  # The model may write these too, though we never do.
    parallel_calls = True
    has_native_grammar = True

    # These say how a conversation is given to the template.
    template_writes_calls = True  # If it does so wrongly, `write_calls` puts them in the content.
    needs_system_message = False  # If so, the template describes tools only inside one.
    efforts: tuple[str, ...] = ()  # These are the levels of reasoning, if the template would take any word.

    def __init__(self, template: str, reasoning: ReasoningMarkers | None) -> None:
        """`template` is the chat template's source. `reasoning` has the markers that the tokenizer suggests."""
        self.template = template
        self.reasoning = self.reasoning or reasoning

    @staticmethod
    def recognises(template: str) -> bool:
        return False

    @abstractmethod
    def header(self, names: str) -> str:
        """A pattern for a call up to its arguments, with the slips that models make. `names` is a pattern too."""

    def next_header(self, names: str) -> str:
        """A further form of header that only a call directly after another has."""
        return NEVER

    @abstractmethod
    def read_arguments(self, scanner: Scanner, call: CallWriter) -> Reader[None]:
        """Reads from a header to the end of its call, or raises Malformed."""

    def read_unnamed(self, scanner: Scanner, tools: list[Tool]) -> Reader[list[tuple[str, Json]]]:
        """Reads calls from the start of an unnamed header. Returns each one's name and arguments."""
        raise NotImplementedError

    @abstractmethod
    def write_header(self, name: str) -> str: ...

    @abstractmethod
    def write_arguments(self, arguments: Json) -> str:
        """The rest of a call after its header."""

    @abstractmethod
    def arguments_grammar(self, lark: Lark) -> str:
        """The rest of a call after its header, with arguments that fit `lark.outline`."""

    def write_calls(self, calls: list[Json]) -> str:
        """Each call has a name and arguments."""
        written = [self.write_header(call["name"]) + self.write_arguments(call["arguments"]) for call in calls]
        return self.calls_start + self.call_separator.join(written) + self.calls_end

    @cached_property
    def syntax(self) -> str:
        """A text that holds every marker of a reply."""
        calls = self.write_calls([{"name": "name", "arguments": {"key": "value"}}])
        reasoning = self.reasoning.start + self.reasoning.end + self.reasoning.after_end if self.reasoning else ""
        return reasoning + self.answer_start + calls + self.other_markers

    def history(self, messages: list[Json]) -> list[Json]:
        """The messages as this family's templates need them. Each call is already followed by its result."""
        return messages

    def parameters(self, schema: Json) -> Json:
        """A tool's schema as this family's templates need it."""
        return schema

    def thinking_settings(self, thinking: bool) -> Json:
        return {"enable_thinking": thinking}

    def repair(self, prompt: str) -> str:
        """Mends what the publisher's template renders wrongly."""
        return prompt
