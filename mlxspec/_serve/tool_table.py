"""The tools of a request. A model sees one flat list of functions, whatever kinds the client declared."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic_core import from_json

from .._chat.tools import Tool
from .._errors import OptionError

# Codex declares its ordinary tools in this namespace, and its instructions call them by their bare names.
DEFAULT_NAMESPACE = "functions"
# A custom tool takes free text. The model is offered it as a function with this one argument.
INPUT = "input"
MAX_TOOLS = 512
MAX_LOADED = 4_000_000  # A history can repeat definitions, up to this many characters in all.

Kind = Literal["function", "custom", "tool_search"]


@dataclass(frozen=True)
class Origin:
    """A tool as the client knows it."""

    name: str
    kind: Kind = "function"
    namespace: str | None = None


class ToolTable:
    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._origins: dict[str, Origin] = {}
        self._names: dict[tuple[str | None, str], str] = {}
        self._loaded_characters = 0

    @property
    def tools(self) -> list[Tool]:
        return list(self._tools.values())

    def flat_name(self, name: str, namespace: str | None = None) -> str:
        """The name that the model sees."""
        if namespace == DEFAULT_NAMESPACE:
            namespace = None
        usual = f"{namespace.rstrip('_')}__{name}" if namespace else name
        return self._names.get((namespace or None, name), usual)

    def origin(self, flat_name: str) -> Origin:
        return self._origins.get(flat_name, Origin(flat_name))

    def add(self, origin: Origin, tool: Tool) -> str:
        """Returns the flat name. A second declaration of one tool replaces the first, in its place."""
        namespace = None if origin.namespace in ("", DEFAULT_NAMESPACE) else origin.namespace
        key = (namespace, origin.name)
        name = self.flat_name(origin.name, namespace)
        if key not in self._names and name in self._tools:
            name = f"{name}_{len(self._tools)}"
        if name in self._tools and not self._tools[name].deferred:
            tool = replace(tool, deferred=False)
        self._names[key] = name
        self._origins[name] = origin
        self._tools[name] = replace(tool, name=name)
        if len(self._tools) > MAX_TOOLS:
            raise OptionError("tools", f"has too many: a request may have {MAX_TOOLS} tools. Send fewer.")
        return name

    def show(self, names: Collection[str]) -> None:
        """Puts these tools at the start of the prompt, even if they were deferred."""
        for name in names:
            self._tools[name] = replace(self._tools[name], deferred=False)

    def show_all(self) -> None:
        self.show(list(self._tools))

    def loaded(self, name: str) -> str:
        """The text that introduces a tool in mid-conversation.

        A deferred tool is defined there, so that the start of the prompt stays the same and stays cached.
        """
        tool = self._tools.get(name)
        if tool is None:
            return f"The tool {name} is not available."
        if not tool.deferred:
            return f"You can call the tool {name}."
        definition = {"name": name, "description": tool.description, "parameters": tool.parameters}
        text = json.dumps(definition, ensure_ascii=False)
        self._loaded_characters += len(text)
        if self._loaded_characters > MAX_LOADED:
            raise OptionError("tools", f"are loaded too often: that may add {MAX_LOADED:,} characters. Load fewer.")
        return f"You can now call this tool: {text}"


def custom_tool(name: str, description: str | None, form: dict[str, Any] | None) -> Tool:
    """`form` may hold a grammar for the text. The model is shown it, but is not held to it."""
    grammar = (form or {}).get("grammar", form)
    meaning = "The tool's whole input, as plain text."
    if isinstance(grammar, dict) and grammar.get("definition"):
        meaning += f" It must match this {grammar.get('syntax', 'lark')} grammar:\n{grammar['definition']}"
    properties = {INPUT: {"type": "string", "description": meaning}}
    return Tool(name, description or "", {"type": "object", "properties": properties, "required": [INPUT]})


@dataclass
class CustomInput:
    """Reads a custom tool's text out of the JSON arguments that the model is writing."""

    arguments: str = ""
    sent: int = 0  # This counts the characters of the text that `add` has returned.

    def add(self, delta: str) -> str:
        """Returns the text that `delta` adds."""
        self.arguments += delta
        try:
            text = from_json(self.arguments, allow_partial="trailing-strings").get(INPUT)
        except ValueError:
            return ""
        added = text[self.sent :] if isinstance(text, str) else ""
        self.sent += len(added)
        return added

    def whole(self) -> str:
        """If the model named its one argument otherwise, that is the text."""
        arguments = json.loads(self.arguments)
        values = [arguments[INPUT]] if INPUT in arguments else list(arguments.values())
        if len(values) == 1 and isinstance(values[0], str):
            return values[0]
        return json.dumps(arguments.get(INPUT, arguments), ensure_ascii=False)
