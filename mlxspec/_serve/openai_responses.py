"""OpenAI's /v1/responses. Nothing is stored, so each request carries its whole conversation."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from .._chat.tools import Tool
from .chat_request import ChatRequest, Json, Refusal
from .fields import set_option
from .history import SYSTEM_ROLES, History
from .protocol import Body, Format, Items, Name, Part
from .tool_table import INPUT, MAX_TOOLS, Origin, custom_tool

TOOL_SEARCH = "tool_search"
CALLS = ("function_call", "custom_tool_call", "tool_search_call")
RESULTS = ("function_call_output", "custom_tool_call_output")


class ResponsesTool(Part):
    """A tool or a namespace of them. It keeps every key, because the response repeats it."""

    model_config = ConfigDict(extra="allow")
    type: str
    name: Name = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    defer_loading: bool | None = False
    execution: str | None = None
    tools: Items["ResponsesTool"] | None = None

    def declare(self, history: History, deferred: bool = False, namespace: str | None = None) -> list[str]:
        """Returns the flat names of the tools that it adds."""
        if self.type == "namespace":
            members = self.tools or []
            if members and self.description and members[0].type != "namespace":
                # The model sees no namespaces, so the first tool says what they are all for.
                description = f"{self.description}\n\n{members[0].description or ''}"
                members = [members[0].model_copy(update={"description": description}), *members[1:]]
            return [name for member in members for name in member.declare(history, deferred, self.name)]
        if self.type in ("function", "custom") and not self.name:
            raise Refusal(400, f"A tool of type {self.type} has no name. Add one.", "tools")
        if self.type == "function":
            origin = Origin(self.name, "function", namespace)
            tool = Tool.function(self.name, self.description, self.parameters, self.strict)
        elif self.type == "custom":
            origin = Origin(self.name, "custom", namespace)
            tool = custom_tool(self.name, self.description, self.format)
        elif self.type == TOOL_SEARCH and self.execution == "client":
            origin = Origin(TOOL_SEARCH, "tool_search")
            tool = Tool.function(TOOL_SEARCH, self.description, self.parameters, False)
        else:
            history.leave_out("Built-in tools", self.type)
            return []
        return [history.tools.add(origin, replace(tool, deferred=deferred or bool(self.defer_loading)))]


class ResponsesToolChoice(Part):
    """One tool, or with the type `allowed_tools` a list of them."""

    type: str
    name: Name = ""
    namespace: Name | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items["ResponsesToolChoice"], Field(max_length=MAX_TOOLS)] | None = None

    def apply(self, request: ChatRequest) -> None:
        if self.type != "allowed_tools":
            request.choose_tools("required", self._names(request) or [""])
            return
        names = [name for tool in self.tools or [] for name in tool._names(request)]
        request.choose_tools(self.mode if names else "none", names)

    def _names(self, request: ChatRequest) -> list[str]:
        table = request.tool_table
        if self.type == "namespace":
            return [tool.name for tool in table.tools if table.origin(tool.name).namespace == self.name]
        if self.type in ("function", "custom", TOOL_SEARCH):
            return [table.flat_name(self.name or self.type, self.namespace)]
        return []


class Item(Part):
    type: str | None = "message"
    role: Literal["system", "developer", "user", "assistant", "tool"] = "user"
    content: Any = None
    call_id: str | None = None
    name: Name | None = None
    namespace: Name | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None
    tools: Items[ResponsesTool] | Json | None = None

    def add_to(self, history: History) -> None:
        tools = self.tools if isinstance(self.tools, list) else []
        if self.type in CALLS:
            history.add_to_reply(call=self._call(history))
        elif self.type in RESULTS:
            history.add_result(self.call_id, self.output)
        elif self.type == "tool_search_output":
            names = [name for tool in tools for name in tool.declare(history, deferred=True)]
            history.add_result(self.call_id, [history.tools.loaded(name) for name in names] or "No tool was found.")
        elif self.type == "additional_tools":
            for tool in tools:
                tool.declare(history)
        elif self.type == "reasoning":
            if text := history.text(self.content):
                history.add_to_reply(reasoning=text)
        elif self.type == "item_reference":
            message = "Nothing is stored here, so an item_reference cannot be read. Send the item, with store: false."
            raise Refusal(400, message, "input")
        elif self.type not in ("message", None) and not self.content:
            history.leave_out("Input items", self.type)
        elif self.role == "assistant":
            history.add_to_reply(self.content)
        elif self.role in SYSTEM_ROLES:
            history.add_system(self.content)
        else:
            history.add_user(self.content)

    def _call(self, history: History) -> Json:
        name = TOOL_SEARCH if self.type == "tool_search_call" else self.name or ""
        arguments = {INPUT: self.input} if self.type == "custom_tool_call" else self.arguments
        return history.call(self.call_id, history.tools.flat_name(name, self.namespace), arguments)


class TextSettings(Part):
    format: Format | None = None
    verbosity: str | None = None


class ResponsesBody(Body):
    PROMPT_FIELD: ClassVar[str] = "input"
    input: str | Items[Item]
    instructions: str | None = None
    tools: Items[ResponsesTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = True
    text: TextSettings | None = None
    include: Items[str] | None = None
    top_logprobs: Any = None
    truncation: str | None = None

    def _fill(self, history: History) -> None:
        for tool in self.tools or []:
            tool.declare(history)
        if self.instructions:
            history.add_system(self.instructions)
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            item.add_to(history)
        # Without a search tool of the client's own, the model could never load a deferred tool.
        if history.tools.origin(TOOL_SEARCH).kind != "tool_search":
            history.tools.show_all()

    def ask(self, history: History) -> ChatRequest:
        self._fill(history)
        request = self.start_chat(history)
        if isinstance(self.tool_choice, ResponsesToolChoice):
            self.tool_choice.apply(request)
        else:
            request.choose_tools(self.tool_choice or "auto", [])
        request.one_call = self.parallel_tool_calls is False
        if self.text and self.text.format:
            self.text.format.apply(request, "text.format")
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or []):
            set_option(request, "top_logprobs", "logprobs", self.top_logprobs or 0)
        if self.text and self.text.verbosity not in (None, "medium"):  # Codex sends it unasked.
            request.notices.append("text.verbosity is ignored. Ask for the length that you want in the prompt.")
        if self.truncation == "auto":
            request.notices.append("truncation: auto is ignored. A prompt that does not fit the context is refused.")
        return request
