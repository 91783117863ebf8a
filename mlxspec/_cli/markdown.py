"""A model's Markdown as lines for a terminal. The text picks no colour or link, and holds no escape sequence."""

from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from .terminal import inert

THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})  # These suit a light background too.
# Rich would show nothing of HTML, such as the end of List<String>, nor the address of an image or a footnote.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable(["image", "reference"])
FENCES = ("```", "~~~")


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _CodeBlock(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Code has no margin, so that it can be copied."""
        yield Syntax(self.text.plain.rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _FoldingTable(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """A word that is wider than its column goes on below. Rich would cut it short."""
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "heading_open": _Heading,
        "fence": _CodeBlock,
        "code_block": _CodeBlock,
        "table_open": _FoldingTable,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = PARSER.parse(source)
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # A model means its line breaks, as in a poem.
                    child.type = "hardbreak"


def blocks(source: str) -> list[str]:
    """Splits a growing text into its top-level blocks. Only the last can be changed by what follows."""
    *whole, unfinished = source.split("\n")
    whole = [line + "\n" for line in whole]
    starts = [token.map[0] for token in PARSER.parse("".join(whole)) if token.level == 0 and token.map]
    parts = ["".join(whole[start:end]) for start, end in pairwise([0, *starts[1:], len(whole)])]
    parts[-1] += unfinished
    return parts


def ending(block: str, count: int) -> str:
    """Enough of a block to show its last `count` lines. Long code would take long to highlight again and again."""
    first, *rest = block.split("\n")
    return "\n".join([first, *rest[-count:]]) if first.startswith(FENCES) else block


def lines(console: Console, renderable: RenderableType) -> list[Text]:
    """The lines as they are shown, without padding or blank lines around them."""
    shown = list(_unpadded_lines(console, renderable))
    filled = [index for index, line in enumerate(shown) if line]
    return shown[filled[0] : filled[-1] + 1] if filled else []


def _unpadded_lines(console: Console, renderable: RenderableType) -> Iterator[Text]:
    for segments in console.render_lines(renderable, pad=False):
        # The source has no control character, but a link can spell one as %1b.
        line = Text.assemble(*((inert(segment.text), segment.style or "") for segment in segments))
        line.rstrip()
        yield line
