"""A model's Markdown as a tree of elements, with highlighted code and typeset mathematics.

An element is `[tag, attributes, *children]`, and text is a string. The page builds these node by node, so no HTML is
ever parsed.
"""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from ..chat_request import Json

Node = str | list[Any]

LONGEST_HIGHLIGHTED = 40_000  # In characters. Longer code is shown plain, since replies would wait for its colours.
LINK_SCHEMES = ("http://", "https://", "mailto:")
# The first of these that includes a token's type gives its class.
CODE_CLASSES = {
    Comment: "comment",
    Keyword: "keyword",
    Operator.Word: "keyword",
    String: "string",
    Number: "number",
    Name.Function: "name",
    Name.Class: "name",
    Name.Tag: "name",
    Name.Decorator: "name",
    Name.Builtin: "builtin",
    Generic.Inserted: "string",
    Generic.Deleted: "removed",
}
# A single dollar opens a formula only as Pandoc has it, so that prices stay text.
INLINE_MATH = re.compile(
    r"\\\((.{1,2000}?)\\\)|\$\$(.{1,2000}?)\$\$|\$(?![\s$])([^$\n`]{1,500})(?<!\s)\$(?!\w)", re.DOTALL
)
BLOCK_MATH = {"$$": "$$", r"\[": r"\]"}
MATH_ATTRIBUTES = {
    "display",
    "mathvariant",
    "stretchy",
    "fence",
    "form",
    "accent",
    "linethickness",
    "width",
    "columnalign",
}


def _inline_math(state: StateInline, silent: bool) -> bool:
    found = INLINE_MATH.match(state.src, state.pos, state.posMax)
    if found is None:
        return False
    if not silent:
        state.push("math_inline", "math", 0).content = next(filter(None, found.groups()))
    state.pos = found.end()
    return True


def _block_math(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """A formula on lines of its own, with no blank one among them."""
    start = state.bMarks[first] + state.tShift[first]
    closing = BLOCK_MATH.get(state.src[start : start + 2])
    if closing is None:
        return False
    last = first
    while (end := state.src.find(closing, max(start + 2, state.bMarks[last]), state.eMarks[last])) < 0:
        last += 1
        if last >= limit or state.isEmpty(last):
            return False
    if state.src[end + 2 : state.eMarks[last]].strip():
        return False
    if not silent:
        token = state.push("math_block", "math", 0)
        token.content = state.src[start + 2 : end]
        token.map = [first, last + 1]
        state.line = last + 1
    return True


# Without references, no block depends on another, and so a growing text needs only its end parsed again.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("reference")
PARSER.inline.ruler.before("escape", "math", _inline_math)
PARSER.block.ruler.before("fence", "math", _block_math, {"alt": ["paragraph"]})


def render(source: str) -> Json:
    """Returns the top-level blocks. The first `settled` of them, from the first `lines` lines, can change no more."""
    blocks = SyntaxTreeNode(PARSER.parse(source)).children
    # A line that is not whole may yet join the block before it, as "1" does when it becomes "1. Next".
    starts = [block.map[0] for block in blocks if block.map and block.map[0] < source.count("\n")]
    lines = source.split("\n")
    # So may a line with no blank one above it: it can turn out to be the head of a table, or to end a formula.
    settled = max((index for index, line in enumerate(starts) if index and not lines[line - 1].strip()), default=0)
    return {
        "blocks": [node for block in blocks for node in _nodes(block)],
        "settled": settled,
        "lines": starts[settled] if settled else 0,
    }


def as_it_is(source: str) -> Json:
    return {"blocks": [["pre", {"data-language": ""}, source]], "settled": 0, "lines": 0}


def _nodes(node: SyntaxTreeNode) -> Iterator[Node]:
    children = [child for inner in node.children for child in _nodes(inner)]
    match node.type:
        case "text" | "text_special":
            yield node.content
        case "inline":
            yield from children
        case "paragraph" if node.hidden:
            yield from children
        case "softbreak" | "hardbreak":  # A model means its line breaks, as in a poem.
            yield ["br", {}]
        case "code_inline":
            yield ["code", {}, node.content]
        case "fence" | "code_block":
            language = next(iter(node.info.split()), "")[:40]
            yield ["pre", {"data-language": language}, *_highlighted(node.content.removesuffix("\n"), language)]
        case "math_inline" | "math_block":
            yield _formula(node.content, "block" if node.block else "inline")
        case "link":
            yield from _link(str(node.attrs["href"]), children)
        case "image":  # Loading it would tell another host what the model wrote.
            yield from _link(str(node.attrs["src"]), [f"Image: {node.content}" if node.content else "Image"])
        case "th" | "td":
            yield [node.tag, {"class": str(node.attrs.get("style", "")).removeprefix("text-align:")}, *children]
        case "ordered_list":
            yield ["ol", {"start": str(node.attrs.get("start", 1))}, *children]
        case _:
            yield [node.tag, {}, *children]


def _link(address: str, children: list[Node]) -> list[Node]:
    return [["a", {"href": address}, *children]] if address.lower().startswith(LINK_SCHEMES) else children


def _highlighted(code: str, language: str) -> list[Node]:
    if language and len(code) <= LONGEST_HIGHLIGHTED:
        with suppress(ClassNotFound):
            tokens = get_lexer_by_name(language, stripnl=False, ensurenl=False).get_tokens(code)
            runs = [
                (name, "".join(text for _, text in run)) for name, run in groupby(tokens, lambda pair: _class(pair[0]))
            ]
            if "".join(text for _, text in runs) == code:  # Some lexers drop a last line that has no line break.
                return [["span", {"class": name}, text] if name else text for name, text in runs]
    return [code]


def _class(kind: Any) -> str:
    return next((name for parent, name in CODE_CLASSES.items() if kind in parent), "")


def _formula(latex: str, display: str) -> Node:
    try:
        # The converter sets columns only in the second of these.
        return _mathml(convert_to_element(latex.replace("{aligned}", "{align*}"), display=display))
    except Exception:  # Its errors have no common class.
        return ["code", {}, latex]


def _mathml(element: ElementTree.Element) -> Node:
    attributes = {name: value for name, value in element.attrib.items() if name in MATH_ATTRIBUTES}
    text = [html.unescape(element.text)] if element.text else []
    return [element.tag, attributes, *text, *map(_mathml, element)]
