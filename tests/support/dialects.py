"""Chat templates with tokenizers to match, and what the tests know of each family without asking mlxspec."""

# DeepSeek's markers have full-width bars.
# ruff: noqa: RUF001

import json
import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from jinja2 import Template
from mlx_lm.chat_templates import deepseek_v32
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlxspec._chat.events import CallDelta, CallDropped, CallEnd, CallStart, Reasoning, Text
from mlxspec._chat.parser import OutputParser
from mlxspec._chat.prompt import PromptEncoder
from mlxspec._options import Options
from support import DATA
from support.tiny.checkpoint import byte_symbols

OWN = DATA / "templates"
MARKER = re.compile(
    r'<\|"\|>|<\|\w+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|</s>|<\w+_of_turn>'
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
# Publishers do not mark these as special.
UNMARKED = re.compile(r"</?(?:think|tool_\w+|arg_\w+)>|<｜(?!end|begin)")


@dataclass(frozen=True)
class Dialect:
    sign: str  # Templates of this dialect have this text.
    reply_start: str  # A reply follows the first of these.
    ends: tuple[str, ...]  # These tokens end a reply.
    shape: str  # A well-formed prompt's control tokens, joined, match this pattern.
    reasons: bool = True
    parallel: bool = True
    text_with_calls: bool = True
    markers: tuple[str, ...] = ()  # The tokenizer has these, though the template may not name them.
    awkward: tuple[str, ...] = field(default=())  # An argument may hold these parts of the dialect's syntax.


CHATML = r"(<\|im_start\|>(</?think>|</?tool_\w+>)*<\|im_end\|>)+<\|im_start\|>(<think>(</think>)?)?"
QWEN = {"reply_start": "<|im_start|>assistant\n", "ends": ("<|im_end|>",), "shape": CHATML}
QWEN_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
QUOTED_CALL = "<tool_call>\n<function=run>\n<parameter=text>\nls\n</parameter>\n</function>\n</tool_call>"
QUOTED_GLM_CALL = "<tool_call>run<arg_key>a</arg_key><arg_value>b</arg_value></tool_call>"
GEMMA_STEP = (
    r'(<\|channel><channel\|>)?((<\|tool_call>(<\|"\|>)*<tool_call\|>)+(<\|tool_response>(<\|"\|>)*<tool_response\|>)+)'
)
GEMMA_TURN = rf'<\|turn>(<\|think\|>|<\|tool>|<tool\|>|<\|"\|>)*{GEMMA_STEP}*(<\|channel><channel\|>)?<turn\|>'
DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>(<｜tool▁call▁begin｜><｜tool▁sep｜><｜tool▁call▁end｜>)+<｜tool▁calls▁end｜>"
DEEPSEEK_RESULTS = "<｜tool▁outputs▁begin｜>(<｜tool▁output▁begin｜><｜tool▁output▁end｜>)+(<｜tool▁outputs▁end｜>)?"
DEEPSEEK_END = "<｜end▁of▁sentence｜>"
DEEPSEEK_STEP = f"({DEEPSEEK_CALLS}{DEEPSEEK_END}{DEEPSEEK_RESULTS})"
DIALECTS = {
    "harmony": Dialect(
        "<|channel|>",
        "<|start|>assistant",
        ("<|return|>", "<|call|>"),
        r"(<\|start\|>(<\|channel\|>)?<\|message\|>(<\|end\|>|<\|call\|>))+<\|start\|>",
        parallel=False,
        text_with_calls=False,
        markers=("<|constrain|>",),
        awkward=("<|end|>", "<|channel|>final<|message|>"),
    ),
    "gemma4": Dialect(
        "<|turn>",
        "<|turn>model\n",
        ("<turn|>", "<|tool_response>"),
        rf"({GEMMA_TURN})+<\|turn>{GEMMA_STEP}*(<\|channel>(<channel\|>)?)?",
        text_with_calls=False,
        awkward=('<|"|>x', "}<tool_call|>", "<channel|>"),
    ),
    "gemma3": Dialect(
        "<start_of_turn>",
        "<start_of_turn>model\n",
        ("<end_of_turn>",),
        "(<start_of_turn><end_of_turn>)+<start_of_turn>",
        reasons=False,
        awkward=("</tool_call>",),
    ),
    "glm": Dialect(
        "<arg_key>",
        "<|assistant|>",
        ("<|user|>", "<|observation|>"),
        r"(<\|(system|user|assistant|observation)\|>(</?think>|</?tool_\w+>|</?arg_\w+>)*)+"
        r"(?<!<\|user\|>)(?<!</tool_response>)",
        awkward=(
            "</arg_value>x",
            "</tool_call>",
            QUOTED_GLM_CALL,
        ),
    ),
    "qwen_tags": Dialect(
        "<function=",
        **QWEN,
        markers=QWEN_MARKERS,
        awkward=("</parameter>x", "\n</parameter>\nx", "</tool_call>", "\n</function>\n", QUOTED_CALL),
    ),
    "smollm3": Dialect("xml_tools", **QWEN, markers=QWEN_MARKERS, awkward=("</tool_call>",)),
    "qwen_json": Dialect("<tool_call>", **QWEN, markers=QWEN_MARKERS, awkward=("</tool_call>", '"}}')),
    "llama3": Dialect(
        "<|start_header_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ("<|eot_id|>",),
        r"(<\|start_header_id\|><\|end_header_id\|><\|eot_id\|>)+<\|start_header_id\|><\|end_header_id\|>",
        reasons=False,
        parallel=False,
        text_with_calls=False,
        markers=("<|python_tag|>",),
        awkward=('"}}',),
    ),
    "mistral": Dialect(
        "[TOOL_CALLS]",
        "[/INST]",
        ("</s>",),
        r"(\[(AVAILABLE_TOOLS|SYSTEM_PROMPT|INST)\]\[/\2\]|(\[TOOL_CALLS\](\[CALL_ID\]\[ARGS\])?)*</s>"
        r"|\[TOOL_RESULTS\](\[TOOL_CONTENT\])?\[/TOOL_RESULTS\])+(?<!</s>)",
        reasons=False,
        text_with_calls=False,
        awkward=("[TOOL_CALLS]", '"}]'),
    ),
    "dsml": Dialect(
        "DSML",
        "<｜Assistant｜>",
        (DEEPSEEK_END,),
        f"<｜begin▁of▁sentence｜>(｜DSML｜|</?think>)*(<｜User｜><｜Assistant｜>(｜DSML｜|</?think>|{DEEPSEEK_END})+)+(?<=think>)",
        markers=("｜DSML｜",),
        awkward=("</｜DSML｜parameter>x",),
    ),
    "deepseek": Dialect(
        "<｜tool▁sep｜>",
        "<｜Assistant｜>",
        (DEEPSEEK_END,),
        f"({DEEPSEEK_CALLS})(<｜User｜>(<｜Assistant｜>(</think>)?{DEEPSEEK_STEP}*({DEEPSEEK_END})?)?)+(<think>)?",
        awkward=("<｜tool▁call▁end｜>", "\n```"),
    ),
}


class Model:
    """A template, and a tokenizer with one token for each byte and each marker."""

    def __init__(self, path):
        self.is_python = path == "deepseek_v32"
        self.source = Path(deepseek_v32.__file__ if self.is_python else path).read_text()
        self.kind = next(kind for kind, dialect in DIALECTS.items() if dialect.sign in self.source)
        self.dialect = DIALECTS[self.kind]
        found = [marker for marker in MARKER.findall(self.source) if self.kind != "gemma3" or "turn" in marker]
        self.markers = list(dict.fromkeys([*self.dialect.ends, *self.dialect.markers, *found]))
        self.ids = {marker: 256 + index for index, marker in enumerate(self.markers)}
        self.size = 256 + len(self.markers)
        self.ends = [self.ids[end] for end in self.dialect.ends]

    def backend(self, words=()):
        backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(byte_symbols())}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        for marker in self.markers:
            backend.add_tokens([AddedToken(marker, special=not UNMARKED.match(marker), normalized=False)])
        backend.add_tokens([AddedToken(word, normalized=False) for word in words])
        return backend

    @cached_property
    def tokenizer(self):
        inner = PreTrainedTokenizerFast(tokenizer_object=self.backend(), eos_token=self.dialect.ends[0])
        if self.is_python:
            return TokenizerWrapper(inner, eos_token_ids=self.ends, chat_template=deepseek_v32.apply_chat_template)
        inner.chat_template = self.source
        return TokenizerWrapper(inner, eos_token_ids=self.ends)

    @cached_property
    def prompts(self):
        return PromptEncoder(self.tokenizer, self.size)

    def encode(self, messages, tools=(), **options):
        return self.prompts.encode(messages, Options().updated(options), 10**6, tools)

    def prompt_text(self, messages, tools=(), **options):
        return self.tokenizer.decode(self.encode(messages, tools, **options).tokens)

    def control_tokens(self, tokens):
        return "".join(self.markers[token - 256] for token in tokens if token >= 256)

    def parse(self, text, tools=(), sizes=(1,), cut_off=False, **settings):
        """The reply as the parser gives it, when the text arrives in parts of these sizes in turn."""
        parser = OutputParser(self.prompts.template.family, tools, **settings)
        events = []
        start = 0
        while start < len(text) and not parser.finished:
            size = sizes[len(events) % len(sizes)]
            events.append(parser.add(text[start : start + size]))
            start += size
        return Parsed([event for part in [*events, parser.end(cut_off=cut_off)] for event in part])

    def turn(self, reasoning, content, calls):
        """What the model writes for this message, from the start of its turn. The template says, wherever it can."""
        if self.kind == "dsml" and not (reasoning or calls):  # Its template refuses such a message.
            return content
        if self.kind in ("smollm3", "gemma3"):
            written = [f"<tool_call>\n{json.dumps({'name': n, 'arguments': a})}\n</tool_call>" for n, a in calls]
            return (f"<think>\n{reasoning}\n</think>\n" if reasoning else "") + "\n".join([content, *written])
        as_text = self.kind in ("deepseek", "dsml")
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        if calls:
            functions = [
                {"name": n, "arguments": json.dumps(a, ensure_ascii=False) if as_text else a} for n, a in calls
            ]
            message["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": f} for f in functions]
        if calls and "message['content'] is not none" in self.source:  # R1's template writes calls only without text.
            text = Template(self.source).render(messages=[message | {"content": None}])
            return content + text.partition(self.dialect.reply_start)[2].removesuffix(DEEPSEEK_END)
        return self._rendered_reply(message)

    def _rendered_reply(self, message):
        messages = [{"role": "user", "content": "Go."}, message]
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=True)
        reply = text.partition("Go.")[2].partition(self.dialect.reply_start)[2].rstrip("\n")
        return next((reply.removesuffix(end) for end in self.dialect.ends if reply.endswith(end)), reply)


class Parsed:
    """A reply's events, put together as a client would. It checks that they come in a legal order."""

    def __init__(self, events):
        self.events = events
        self.reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        self.content = "".join(event.text for event in events if isinstance(event, Text))
        self.calls = []
        started = None
        for event in events:
            assert isinstance(event, CallDelta | CallEnd | CallDropped) == (started is not None), events
            if isinstance(event, CallStart):
                started = event
                arguments = ""
            elif isinstance(event, CallDelta):
                arguments += event.text
            elif isinstance(event, CallEnd):
                assert (event.id, event.name, event.arguments) == (started.id, started.name, arguments)
                self.calls.append((event.name, json.loads(arguments)))
            if isinstance(event, CallEnd | CallDropped):
                started = None
        assert started is None

    @property
    def parts(self):
        return self.reasoning, self.content, self.calls


@cache
def model(name):
    """`name` is that of one of our templates, or a path."""
    return Model(OWN / f"{name}.jinja" if (OWN / f"{name}.jinja").exists() else name)


def parametrize_templates(metafunc):
    """A test that takes `template` runs on our templates, and on those in the folder of `--templates`."""
    if "template" in metafunc.fixturenames:
        names = {path.stem: path.stem for path in sorted(OWN.glob("*.jinja"))} | {"deepseek_v32": "deepseek_v32"}
        if folder := metafunc.config.getoption("--templates"):
            published = sorted(Path(folder).glob("*.jinja"))
            assert published, f"{folder} has no templates"
            names |= {f"published-{path.stem}": path for path in published}
        metafunc.parametrize("template", names.values(), ids=names)
