"""GPT-OSS, whose reply is a series of messages in the harmony format, each on a channel.

<|channel|>analysis<|message|>I should look.<|end|><|start|>assistant
<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
"""

from .. import history, schemas
from ..braces import Braces
from ..call_writer import CallWriter, to_json
from ..grammar.lark import Lark
from ..reasoning import ReasoningMarkers
from ..scanner import Reader, Scanner
from ..tools import Json
from .base import Family
from .json_calls import object_grammar

ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
CONTENT_TYPE = r" ?(?:<\|constrain\|>)? ?(?:json|code)?"
MESSAGE = r"<\|message\|>"


class Harmony(Family):
    reasoning = ReasoningMarkers(
        ANALYSIS, "<|end|>", anywhere=True, before_end="", after_end="<|start|>assistant", shared_start="<|channel|>"
    )
    ignored = rf"<\|end\|>|<\|start\|>assistant|<\|channel\|>[^<]{{0,160}}(?:<\|constrain\|>[^<]{{0,16}})?{MESSAGE}"
    turn_end = r"<\|call\|>|<\|return\|>"
    answer_start = FINAL
    parallel_calls = False
    efforts = ("low", "medium", "high")

    @staticmethod
    def recognises(template: str) -> bool:
        return "<|channel|>" in template and "<|message|>" in template

    def header(self, names: str) -> str:
        """The recipient may come before the channel or after it."""
        recipient = rf"to=functions\.{names}"
        return f"(?:{recipient} ?{CHANNEL}|{CHANNEL} {recipient}(?:{CHANNEL})?){CONTENT_TYPE}{MESSAGE}"

    def read_arguments(self, scanner: Scanner, call: CallWriter) -> Reader[None]:
        yield from Braces(scanner).arguments(call)

    def write_header(self, name: str) -> str:
        return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"

    def write_arguments(self, arguments: Json) -> str:
        return to_json(arguments)

    def arguments_grammar(self, lark: Lark) -> str:
        return object_grammar(lark)

    def history(self, messages: list[Json]) -> list[Json]:
        """The template renders one call of a message, and refuses a call that has both text and reasoning."""
        return [_with_thinking(history.text_as_reasoning(message)) for message in history.one_call_each(messages)]

    def parameters(self, schema: Json) -> Json:
        return _printable(schemas.simplified({"type": "object"} | schema))

    def thinking_settings(self, thinking: bool) -> Json:
        return {} if thinking else {"reasoning_effort": "low"}


def _with_thinking(message: Json) -> Json:
    """A reply that was sent back unparsed keeps only its final channel."""
    if message["role"] != "assistant":
        return message
    content = message["content"].rpartition(FINAL)[2].partition(ANALYSIS)[0]
    return message | {"content": content, "thinking": message.get("reasoning_content") or ""}


def _printable(schema: Json) -> Json:
    """The template joins the default of an enum to a string, which fails for a number."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return schema
    printable = {}
    for key, value in properties.items():
        is_awkward = "enum" in value and not isinstance(value.get("default", ""), str)
        printable[key] = value | {"default": to_json(value["default"])} if is_awkward else value
    return schema | {"properties": printable}
