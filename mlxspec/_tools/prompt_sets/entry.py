"""Turns one record of a prompt set, in any of the usual schemas, into a prompt."""

import json
import string
from dataclasses import dataclass
from typing import Any

from ..._errors import MlxspecError

UNCATEGORISED = "other"
# The first of these fields that a record has is its prompt.
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
TEXT_FIELDS = ("prompt", "prompts", "turns", "instruction", "question", "problem", "query", "input", "inputs", "text")
PROMPT_FIELDS = CONVERSATION_FIELDS + TEXT_FIELDS
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
# These hold the material that an instruction or a question is about.
MATERIAL_FIELDS = ("input", "context", "passage")
CHOICE_FIELDS = ("choices", "options")
ROLES = ("system", "developer", "user", "assistant", "tool")
# ShareGPT and Gemini have names of their own for the roles.
OTHER_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "model": "assistant"}

Message = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    prompt: str | list[Message]
    category: str = UNCATEGORISED
    tools: list[dict[str, Any]] | None = None
    where: str = "A prompt"  # Messages name the entry by this, as in "Line 3 of prompts.jsonl".

    @property
    def text(self) -> str:
        """The prompt as a report shows it."""
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n".join(f"{message['role']}: {message.get('content')}" for message in self.prompt)


def field_name(key: Any) -> str:
    """Spreadsheets and people write "System Prompt" for system_prompt."""
    return "_".join(str(key).lower().replace("-", " ").split())


def is_messages(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and ("role" in item or {"from", "value"} <= item.keys()) for item in value)


class Record:
    """A record's fields. It notes which are read, so that the user can be told about the rest."""

    def __init__(self, value: Any, where: str) -> None:
        if isinstance(value, dict) and isinstance(value.get("body"), dict):  # This is a line of an OpenAI batch.
            value = value["body"]
        fields = value if isinstance(value, dict) else {"prompt": value}
        self.where = where
        self.unread = {field_name(key): item for key, item in fields.items() if not _is_blank(item)}
        self.names = [field_name(key) for key in fields]
        self.prompt_field: str | None = None
        self.has_later_turns = False

    def _take(self, names: tuple[str, ...]) -> Any:
        return next((self.unread.pop(name) for name in names if name in self.unread), None)

    def _error(self, problem: str) -> MlxspecError:
        return MlxspecError(f"{self.where} {problem}")

    def entry(self) -> Entry:
        prompt = self._prompt()
        if system := self._take(SYSTEM_FIELDS):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            own = {"role": "system", "content": self._content(system)}
            if messages[0]["role"] == "system" and messages[0] != own:
                raise self._error('has both a "system" field and another system message. Keep one of the two.')
            prompt = messages if messages[0] == own else [own, *messages]
        return Entry(prompt, self._category(), self._tools(), self.where)

    def _prompt(self) -> str | list[Message]:
        present = [name for name in PROMPT_FIELDS if name in self.unread]
        # An "input" beside an empty "instruction" is only that instruction's material.
        blank = [name for name in ("prompt", "instruction", "question") if name in self.names]
        if not present or (blank and present[0] in ("input", "inputs", "text")):
            fields = "" if blank else f" Its fields are: {', '.join(self.names)[:200]}."
            raise self._error(f'has no prompt.{fields} Give it a "prompt" text or a list of "messages".')
        self.prompt_field = present[0]
        value = self.unread.pop(self.prompt_field)
        if self.prompt_field in CONVERSATION_FIELDS and isinstance(value, str) and value.lstrip().startswith("["):
            value = self._json(value, self.prompt_field)
        if is_messages(value):
            return self._messages(value)
        if isinstance(value, list) and all(isinstance(turn, str) for turn in value):
            self.has_later_turns = len(value) > 1  # Those would need the answers to the turns before them.
            value = value[0]
        if not isinstance(value, str) or not value.strip():
            raise self._error(f'has a "{self.prompt_field}" that is not text. Give it text or a list of messages.')
        if self.prompt_field == "prompt":  # A prompt is whole as it is.
            return value
        return "\n\n".join(filter(None, [value, self._material(), self._choices()]))

    def _material(self) -> str | None:
        return self._take(tuple(name for name in MATERIAL_FIELDS if isinstance(self.unread.get(name), str)))

    def _choices(self) -> str:
        choices = self._take(tuple(name for name in CHOICE_FIELDS if _is_choices(self.unread.get(name))))
        return "\n".join(
            f"{letter}. {text}" for letter, text in zip(string.ascii_uppercase, choices or [], strict=False)
        )

    def _messages(self, items: list[Message]) -> list[Message]:
        messages = [self._message(item) for item in items]
        while messages and messages[-1]["role"] == "assistant":  # The target gives an answer of its own.
            messages.pop()
        if not messages:
            raise self._error("has only an answer. Give it a message from the user.")
        return messages

    def _message(self, item: Message) -> Message:
        if "role" not in item:
            item = {"role": item["from"], "content": item["value"]}
        role = str(item["role"]).strip().lower()
        role = OTHER_ROLES.get(role, role)
        if role not in ROLES:
            raise self._error(f"has a message with role {item['role']!r}. Use one of: {', '.join(ROLES)}.")
        # A set that was exported from a table has null for each field that a message lacks.
        message = {key: value for key, value in item.items() if value is not None} | {"role": role}
        message["content"] = self._content(message.get("content", ""))
        if role == "user" and not message["content"].strip():
            raise self._error('has a user message with no "content". Give it some text.')
        if isinstance(message.get("tool_calls"), list):
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return message

    def _call(self, call: Any) -> Any:
        """OpenAI's format has a call's arguments as a JSON string, and chat templates take an object."""
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            return call | {"function": function | {"arguments": self._json(function["arguments"] or "{}", "arguments")}}
        return call

    def _content(self, content: Any) -> str:
        if isinstance(content, str):
            return content
        parts = content if isinstance(content, list) else [content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise self._error("has content that is not text, such as an image. Remove that part.")
        return "\n".join(map(str, texts))

    def _tools(self) -> list[dict[str, Any]] | None:
        tools = self._take(("tools", "functions"))
        if isinstance(tools, str):
            tools = self._json(tools, "tools")
        if not tools:
            return None
        if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
            functions = [tool.get("function", tool) for tool in tools]
            if all(isinstance(function, dict) and "name" in function for function in functions):
                return [{"type": "function", "function": _openai_function(function)} for function in functions]
        raise self._error('has "tools" that are not a list of functions with names. Fix or remove them.')

    def _category(self) -> str:
        category = self._take(("category",))
        if isinstance(category, dict | list):
            raise self._error('has a "category" that is not text. Give it a short name.')
        return UNCATEGORISED if category is None else " ".join(str(category).split())

    def _json(self, text: str, name: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._error(f'has text in "{name}" that is not valid JSON. Fix or remove it.') from error


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _is_choices(value: Any) -> bool:
    fits = isinstance(value, list) and len(value) <= len(string.ascii_uppercase)
    return fits and all(isinstance(choice, str) for choice in value)


def _openai_function(function: dict[str, Any]) -> dict[str, Any]:
    """Anthropic's format calls the parameters `input_schema`."""
    return {"parameters" if key == "input_schema" else key: value for key, value in function.items() if key != "type"}
