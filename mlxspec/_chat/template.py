"""A model's chat template, with what its family needs done before and after it."""

import inspect
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from .._errors import MlxspecError, brief
from . import families, history, images
from .call_writer import to_json
from .control_tokens import ControlTokens
from .scanner import compiled
from .tools import Json, Tool

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
TOOL_LIST = "You can use these tools:\n{tools}"
HOW_TO_CALL = "To use a tool, write a call in this form, and wait for the result:\n{example}"
EXAMPLE = {"name": "tool_name", "arguments": {"argument_name": "value"}}

# What a template can do is found by rendering these.
PROBE_TOOL = Tool("probe_tool", "It probes.", {"type": "object", "properties": {"city": {"type": "string"}}})
PROBE_FUNCTION = {"name": PROBE_TOOL.name, "arguments": {"city": "probe_argument"}}
QUESTION = {"role": "user", "content": "probe_question"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": PROBE_FUNCTION}]}
RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": "1"}


class ChatTemplate:
    def __init__(self, tokenizer: Any, replacement: str | None = None) -> None:
        """`replacement` is the source of a template to use in place of the tokenizer's."""
        self._tokenizer = tokenizer
        self._replacement = replacement
        self._last_described: tuple[Sequence[Tool], list[Json]] = ((), [])
        self.source = replacement or _source(tokenizer)
        self.family = families.choose(self.source, tokenizer, is_replaced=replacement is not None)
        self.control = ControlTokens(tokenizer, self.source + self.family.syntax)
        own_markers = compiled(f"{self.family.ignored}|{self.family.turn_end}")
        # These are the control tokens that the model writes in its replies.
        self.marker_tokens = [
            token for token in self.control.ids if token in self.family.syntax or own_markers.fullmatch(token)
        ]

    def render(self, messages: list[Json], tools: Sequence[Tool], settings: Json) -> str:
        """The prompt, with a seam in each control token that is only text. `settings` are the template's variables."""
        return self.render_with_images(messages, tools, settings)[0]

    def render_with_images(self, messages: list[Json], tools: Sequence[Tool], settings: Json) -> tuple[str, list[int]]:
        """The same, with the numbers of the images' marks in the order that the prompt has them."""
        try:
            return self._render(messages, tools, settings)
        except Exception as error:  # A template can raise anything.
            raise MlxspecError(
                f"The model's chat template refused the prompt: {brief(error)}. Check the messages, "
                "and any system prompt or template variables."
            ) from error

    def effort_settings(self, effort: str) -> Json:
        """The variables for the level of reasoning nearest to `effort` that the template knows, or the lower of two."""
        if effort not in EFFORTS or not self._efforts:
            return {}
        distances = {level: abs(EFFORTS.index(level) - EFFORTS.index(effort)) for level in self._efforts}
        return {"reasoning_effort": min(distances, key=distances.__getitem__)}

    def _render(self, messages: list[Json], tools: Sequence[Tool], settings: Json) -> tuple[str, list[int]]:
        shown: list[int] = []
        continues = bool(settings.get("continue_final_message"))
        if all(isinstance(message.get("content") or "", str) for message in messages):
            messages = [history.usual_form(message) for message in messages]
            typed = messages[:-1] if continues else messages  # The start of a reply is taken as it is given.
            messages = [self._as_text(message) for message in typed] + messages[len(typed) :]
            described = self._all_described(tools)
            messages = self._history(self._instructed(messages, described) if tools else messages)
            if described and self._describes_tools:
                settings = settings | {"tools": described}
            shown = images.numbers(messages)
            messages = images.as_parts(messages)
        else:
            messages = self.control.as_text(messages)
        return self.family.repair(self._apply(messages, settings)), shown

    def _apply(self, messages: list[Json], settings: Json) -> str:
        return self._apply_as_given(list(map(_in_parts, messages)) if self._wants_parts else messages, settings)

    def _apply_as_given(self, messages: list[Json], settings: Json) -> str:
        settings = {"add_generation_prompt": True, **settings, "tokenize": False}
        tokenizer = self._tokenizer
        if self._replacement is not None:
            return tokenizer._tokenizer.apply_chat_template(messages, chat_template=self._replacement, **settings)
        if "enable_thinking" in settings:
            return tokenizer.apply_chat_template(messages, **settings)
        # mlx-lm's wrapper would turn thinking on, where the template's own default must decide.
        if tokenizer._chat_template is not None:
            return tokenizer._chat_template(messages, **{key: settings[key] for key in settings.keys() - {"tokenize"}})
        return tokenizer._tokenizer.apply_chat_template(messages, **settings)

    def _as_text(self, message: Json) -> Json:
        """An earlier reply keeps the markers that the model writes, since it may have been sent back unparsed."""
        escaped = self.control.as_text(message)
        if message["role"] != "assistant":
            return escaped
        kept = self.marker_tokens
        markers = self.family.reasoning
        if markers and (message.get("reasoning_content") or not markers.opens(message["content"])):
            kept = [token for token in kept if token not in markers.start + markers.end]
            if markers.end in message["content"]:  # Without this, templates take what comes before it for reasoning.
                escaped.setdefault("reasoning_content", "")
        return escaped | {"content": self.control.as_text(message["content"], kept)}

    def _all_described(self, tools: Sequence[Tool]) -> list[Json]:
        """A prompt is rendered several times with the same tools, to find its boundaries."""
        known, described = self._last_described
        if known is not tools:
            described = self.control.as_text([self._described(tool) for tool in tools if not tool.deferred])
            self._last_described = tools, described
        return described

    def _described(self, tool: Tool) -> Json:
        parameters = self.family.parameters(tool.parameters)
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def _instructed(self, messages: list[Json], described: list[Json]) -> list[Json]:
        """The system prompt says whatever the template does not say about tools."""
        parts = []
        if described and not self._describes_tools:
            parts.append(TOOL_LIST.format(tools="\n".join(to_json(tool["function"]) for tool in described)))
        if parts or not described or not self.family.is_native:
            parts.append(HOW_TO_CALL.format(example=self.family.write_calls([EXAMPLE])))
        if not parts and not self.family.needs_system_message:
            return messages
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        messages = [messages[0] | {"content": history.paragraphs(messages[0]["content"], *parts)}, *messages[1:]]
        return messages if self._takes_system_message else history.system_in_user_message(messages, 1)

    def _history(self, messages: list[Json]) -> list[Json]:
        messages = history.paired(messages)
        if images.numbers(messages):
            messages = images.moved_to_user(messages, self._roles_without_images)
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and not self._writes_calls:
            messages = [self._with_calls_in_content(message) for message in messages]
        messages = self.family.history(messages)
        if has_calls and not self._writes_results:
            messages = history.results_from_user(messages)
        return history.alternating(messages) if self._wants_turns else messages

    def _with_calls_in_content(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        calls = self.family.write_calls([call["function"] for call in message["tool_calls"]])
        content = self.family.before_calls.join(filter(None, [message["content"], calls]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    def _probe(self, messages: list[Json], **settings: Any) -> str:
        """The prompt, or nothing if the template refuses it."""
        try:
            return self._apply(messages, settings)
        except Exception:
            return ""

    @cached_property
    def thinks_by_default(self) -> bool:
        return self._probe([QUESTION]) == self._probe([QUESTION], **self.family.thinking_settings(True))

    @cached_property
    def _describes_tools(self) -> bool:
        messages = [{"role": "system", "content": "probe_system"}, QUESTION]
        tools = [self._described(PROBE_TOOL)]
        return PROBE_TOOL.name in self._probe(messages if self._takes_system_message else [QUESTION], tools=tools)

    @cached_property
    def _writes_calls(self) -> bool:
        messages = self.family.history(history.paired([QUESTION, CALL, RESULT]))
        return self.family.template_writes_calls and "probe_argument" in self._probe(messages)

    @cached_property
    def _writes_results(self) -> bool:
        call = CALL if self._writes_calls else self._with_calls_in_content(CALL)
        messages = self.family.history([QUESTION, call, RESULT | {"name": PROBE_TOOL.name}])
        return self.family.is_native and "probe_result" in self._probe(messages)

    @cached_property
    def _roles_without_images(self) -> list[str]:
        """Templates refuse or drop the images of a system prompt or a reply, and some those of a tool's result."""
        text = {"type": "text", "text": "probe_result"}
        contents = [text], [text, {"type": "image", "image": "probe_image"}]
        without, shown = (self._probe([QUESTION, CALL, RESULT | {"content": parts}]) for parts in contents)
        in_results = not self._writes_results or (shown not in ("", without) and "probe_image" not in shown)
        return ["system", "assistant"] if in_results else ["system", "assistant", "tool"]

    @cached_property
    def _wants_parts(self) -> bool:
        """Some templates for images take only a list of parts, and leave out a content that is text."""
        try:
            as_text, in_parts = (self._apply_as_given([each], {}) for each in (QUESTION, _in_parts(QUESTION)))
        except Exception:
            return False
        return QUESTION["content"] in in_parts and QUESTION["content"] not in as_text

    @cached_property
    def _takes_system_message(self) -> bool:
        return "probe_system" in self._probe([{"role": "system", "content": "probe_system"}, QUESTION])

    @cached_property
    def _wants_turns(self) -> bool:
        return not self._probe([QUESTION, QUESTION])

    @cached_property
    def _efforts(self) -> Sequence[str]:
        """Some templates raise an error for a level that their model was not taught."""
        if self.family.efforts or "reasoning_effort" not in self.source:
            return self.family.efforts
        return [level for level in EFFORTS if self._probe([QUESTION], reasoning_effort=level, enable_thinking=True)]


def _in_parts(message: Json) -> Json:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _source(tokenizer: Any) -> str:
    """The text that a family is recognised by. mlx-lm has a few templates as Python modules."""
    if tokenizer._chat_template is not None:
        return inspect.getsource(sys.modules[tokenizer._chat_template.__module__])
    template = tokenizer.chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else template
