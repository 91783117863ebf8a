"""The tools that a model may call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._errors import OptionError

Json = dict[str, Any]


def _no_arguments() -> Json:
    return {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=_no_arguments)  # This is a JSON schema.
    strict: bool = False  # If so, a grammar holds the arguments to the schema.
    deferred: bool = False  # If so, the conversation describes the tool, and the template is not given it.

    @classmethod
    def function(cls, name: str, description: str | None, parameters: Json | None, strict: bool | None) -> "Tool":
        return cls(name, description or "", parameters or _no_arguments(), bool(strict))


@dataclass(frozen=True)
class Toolset:
    """The tools that a prompt describes, and which of them its reply may or must call."""

    tools: Sequence[Tool] = ()
    choice: str = "auto"  # This is auto, none or required.
    allowed: Sequence[str] = ()  # If this is empty, all are allowed.
    one_call: bool = False

    def __post_init__(self) -> None:
        known = {tool.name for tool in self.tools}
        if not known.issuperset(self.allowed) or (self.choice == "required" and not known):
            raise OptionError("tool_choice", "asks for a tool that is not in tools. Add it, or use auto.")

    @classmethod
    def of(cls, tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> "Toolset":
        """Read the keywords of a Python call, which have OpenAI's form."""
        if not isinstance(tools, list | tuple | None):
            raise OptionError("tools", "should be a list. Put the tool in one.")
        if not isinstance(parallel_tool_calls, bool | None):
            raise OptionError("parallel_tool_calls", "should be True or False.")
        by_name = {tool.name: tool for tool in map(_function, tools or ())}
        return cls(list(by_name.values()), *_choice(tool_choice), one_call=parallel_tool_calls is False)


NO_TOOLS = Toolset()


def _function(declared: Any) -> Tool:
    """Chat completions put a definition under `function`, and the Responses API beside the type."""
    if isinstance(declared, Mapping) and declared.get("type", "function") == "function":
        definition = declared.get("function", declared)
        if isinstance(definition, Mapping) and "input_schema" not in definition:
            match [definition.get(key) for key in ("name", "description", "parameters", "strict")]:
                case [str(name), str() | None as text, dict() | None as schema, bool() | None as strict] if name:
                    return Tool.function(name, text, schema, strict)
    raise OptionError(
        "tools",
        'should each have the form {"type": "function", "function": {"name": ..., "description": ..., '
        '"parameters": a JSON schema}}.',
    )


def _choice(given: Any) -> tuple[str, list[str]]:
    match given:
        case None | "auto" | "none" | "required":
            return given or "auto", []
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return "required", [name]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode if tools else "none", [_function(tool).name for tool in tools]
    raise OptionError(
        "tool_choice", 'should be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}.'
    )
