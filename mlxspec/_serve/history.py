"""From any protocol's conversation to the messages that a chat template takes.

Clients send their whole history with every request, so whatever is refused here ends the conversation for good.
What the model cannot use is therefore left out, with a notice.
"""

import json
import re
from typing import Any

from .._chat import images
from .attachments import EARLIER_NOTE
from .chat_request import Attachment, Json, Refusal
from .json_reader import JsonReader
from .tool_table import ToolTable

# Claude Code opens its system prompt with this line. It differs between conversations, which would defeat the cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
REMINDER_START = "<system-reminder>"
REMINDER_END = "</system-reminder>"
SYSTEM_ROLES = ("system", "developer")
TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def is_reminder(text: str) -> bool:
    """Whether all of `text` is reminders that the agent wrote, and none of it is the user's."""
    *reminders, rest = text.split(REMINDER_END)
    return bool(reminders) and not rest.strip() and all(part.lstrip().startswith(REMINDER_START) for part in reminders)


class History:
    def __init__(self, field: str, reader: JsonReader) -> None:
        """`field` is the JSON field that holds the conversation, and `reader` has read the body."""
        self.field = field
        self.messages: list[Json] = []
        self.tools = ToolTable()
        self.notices: list[str] = []
        self.attachments: list[Attachment] = []  # Each is a mark in its message's text.
        self._reader = reader
        # By a message's index and key, these are the pieces of a text that has grown. Joining each would be quadratic.
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def leave_out(self, what: str, kind: object) -> None:
        self.notices.append(f"{what} of type {str(kind)[:40]!r} are left out of prompts.")

    def call(self, identity: str | None, name: str | None, arguments: Any) -> Json:
        """A call in the history. If it was cut off or malformed, it has no arguments."""
        if isinstance(arguments, str):
            try:
                arguments = self._reader.read(arguments.encode())
            except Refusal:
                raise
            except ValueError:
                arguments = None
        function = {"name": name or "unknown", "arguments": arguments if isinstance(arguments, dict) else {}}
        return {"id": identity or "", "type": "function", "function": function}

    def add_system(self, content: Any) -> None:
        """Templates want one system message, at the start. A later one joins a tool's result, or speaks as the user."""
        text = images.joined(BILLING_LINE.sub("", text) for text in self._texts(content))
        last_role = self.messages[-1]["role"] if self.messages else None
        if last_role is None:
            self.messages.append({"role": "system", "content": text})
        elif text and last_role in ("system", "tool"):
            self._extend_last(text)
        elif text:
            self.messages.append({"role": "user", "content": text})

    def add_user(self, content: Any, name: str | None = None) -> None:
        """A reminder joins a tool's result, since templates drop a loop's reasoning when a new question comes."""
        text = self.text(content)
        if self.messages and self.messages[-1]["role"] == "tool" and (is_reminder(text) or not text):
            self._extend_last(text)
        else:
            self._append("user", text, name=name)

    def add_assistant(self, content: Any, reasoning: str | None, calls: list[Json], name: str | None = None) -> None:
        text = EARLIER_NOTE.sub("", self.text(content))
        self._append("assistant", text, reasoning_content=reasoning, tool_calls=calls, name=name)

    def add_to_reply(self, content: Any = None, reasoning: str = "", call: Json | None = None) -> None:
        """For protocols in which one turn of the assistant's comes as several items."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._append("assistant", "")
        self._extend_last(EARLIER_NOTE.sub("", self.text(content)), separator="")
        self._extend_last(images.NUMBERED_MARK.sub("", reasoning), "reasoning_content", separator="")
        if call:
            self.messages[-1].setdefault("tool_calls", []).append(call)

    def add_result(self, identity: str | None, content: Any, name: str | None = None) -> None:
        self._append("tool", self.text(content), tool_call_id=identity, name=name)

    def finished(self) -> list[Json]:
        if not self.messages:
            raise Refusal(400, f"{self.field} is empty. Give at least one message.", self.field)
        for (index, key), pieces in self._pieces.items():
            self.messages[index][key] = "".join(pieces)
        return self.messages

    def text(self, content: Any) -> str:
        """A message's content, which may be a list of parts."""
        return images.joined(self._texts(content))

    def _append(self, role: str, text: str, **fields: Any) -> None:
        self.messages.append({"role": role, "content": text} | {key: value for key, value in fields.items() if value})

    def _extend_last(self, text: str, key: str = "content", separator: str = "\n\n") -> None:
        if text:
            pieces = self._pieces.setdefault((len(self.messages) - 1, key), [self.messages[-1].get(key, "")])
            pieces += [separator, text] if pieces[-1] else [text]

    def _texts(self, content: Any) -> list[str]:
        if content is None:
            return []
        return [self._part(part) for part in (content if isinstance(content, list) else [content])]

    def _part(self, part: Any) -> str:
        match part:
            case str():
                return part
            case {"type": kind, "text": str(text)} if kind in TEXT_PARTS:
                return text
            case {"type": "refusal", "refusal": str(text)}:
                return text
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return text
            case {"type": "document", "source": {"content": inner}} | {"type": "search_result", "content": inner}:
                return self.text(inner)
            case {"type": "tool_reference", "tool_name": str(name)}:
                return self.tools.loaded(name)
            case {"type": str(kind)} if kind not in TEXT_PARTS:
                return self._attached(kind[:40], part)
            case dict() if part.get("type") not in TEXT_PARTS:
                return json.dumps(part, ensure_ascii=False)
        raise Refusal(400, f"{self.field} has a part without text. Give each part a type and a text.", self.field)

    def _attached(self, kind: str, part: Json) -> str:
        self.attachments.append(Attachment(kind, part, self.field, len(self.messages)))
        return images.mark(len(self.attachments) - 1)
