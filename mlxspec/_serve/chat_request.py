"""A request and its answer, in terms that no protocol owns."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from .._chat.tools import Tool, Toolset
from .._errors import GpuTimeoutError, MlxspecError, SchemaMismatchError
from .tool_table import ToolTable

Json = dict[str, Any]


class Refusal(MlxspecError):
    """An error with an HTTP status, and the JSON field that caused it if that is known."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field

    @staticmethod
    def of(error: Exception) -> "Refusal":
        """Any other error of ours, but for a GPU time-out, is the request's fault."""
        if isinstance(error, GpuTimeoutError):
            return Refusal(503, str(error))
        if isinstance(error, SchemaMismatchError):
            return Refusal(422, str(error))
        return error if isinstance(error, Refusal) else Refusal(400, str(error))


class ContextRefusal(Refusal):
    """A prompt that does not fit. `tokens` is None if it was too long to be worth counting."""

    def __init__(self, message: str, field: str, limit: int, tokens: int | None) -> None:
        super().__init__(400, message, field)
        self.limit = limit
        self.tokens = tokens


@dataclass(frozen=True)
class Attachment:
    """A part of a message that is not text, as the client sent it."""

    kind: str
    part: Json
    field: str  # This is the JSON field that holds the conversation,
    message: int  # and this is the index of its message in the prompt.


@dataclass
class ChatRequest:
    prompt: Any  # This is a list of messages as chat templates take them, raw text, token ids or an `Infill`.
    options: Json = field(default_factory=dict)  # These fields of `Options` replace the server's defaults.
    option_fields: dict[str, str] = field(default_factory=dict)  # This names the JSON field that set each option.
    template: Json = field(default_factory=dict)  # These variables go to the chat template, and win over all else.
    reasoning_effort: str | None = None
    tool_table: ToolTable = field(default_factory=ToolTable)
    tool_choice: str = "auto"  # This is auto, none or required.
    allowed_tools: list[str] = field(default_factory=list)  # If this is empty, all are allowed.
    one_call: bool = False
    continues: bool = False  # If so, the last message is the start of the reply.
    attachments: list[Attachment] = field(default_factory=list)  # The marks in the messages' text number these.
    notices: list[str] = field(default_factory=list)  # These tell the log what was left out of the request.
    further_prompts: list[Any] = field(default_factory=list)
    replies_each: int = 1  # Each prompt gets this many.

    @property
    def tools(self) -> list[Tool]:
        return self.tool_table.tools

    @property
    def toolset(self) -> Toolset:
        return Toolset(self.tools, self.tool_choice, self.allowed_tools, self.one_call)

    def choose_tools(self, choice: str, names: list[str]) -> None:
        """With `names`, only those tools may be called."""
        Toolset(self.tools, choice, names)  # This checks them.
        self.tool_choice = choice
        self.allowed_tools = names
        self.tool_table.show(set(names))


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"
