"""A report's tables, as text that the terminal, Markdown and HTML all show."""

import re
from dataclasses import dataclass
from typing import Any

from ..._machine import in_words
from .summary import Row

COLUMNS = ["Method", "Tokens/s", "Speedup", "First token, s", "Tokens/round", "Acceptance by depth", "GB", "Same"]
METHOD = (
    "Figures are medians, with the range in brackets. A speedup compares runs of one prompt made back to back. "
    "Over all categories it is the geometric mean, with the worst and the best category."
)
NO_DRAFTS = "drafted nothing"
DEPTHS_SHOWN = 4
Report = dict[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def _cells(row: Row) -> list[str]:
    def with_range(figure: dict[str, float] | None, digits: int) -> str:
        if figure is None:
            return ""
        median, least, most = (f"{figure[key]:.{digits}f}" for key in ("median", "least", "most"))
        return median if least == most else f"{median} ({least}-{most})"

    acceptance = " ".join(f"{share:.0%}" for share in row["acceptance_by_depth"][:DEPTHS_SHOWN])
    return [
        row["arm"],
        with_range(row["tokens_per_second"], 1),
        with_range(row["speedup"], 2),
        f"{row['first_token_seconds']:.2f}",
        f"{row['tokens_per_round']:.2f}" if row["tokens_per_round"] else "",
        NO_DRAFTS if row["drafted"] is False else acceptance,
        f"{row['memory_gb']:.2f}" if row["memory_gb"] else "",
        {True: "yes", False: "NO", None: ""}[row["identical"]],
    ]


def _section_name(temp: float, context: int) -> str:
    name = f"Temperature {temp:g}" if temp else "Greedy"
    return f"{name}, {context:,} tokens of context" if context else name


def headlines(report: Report) -> list[tuple[str, str]]:
    """Returns each verdict's text and command. Where there are several, the text names its section."""
    found = []
    for verdict in report["verdicts"]:
        prefix = f"{_section_name(verdict['temp'], verdict['context'])}. " if len(report["verdicts"]) > 1 else ""
        found.append((prefix + verdict["text"], verdict["command"]))
    return found


def sections(report: Report) -> list[tuple[str, list[Row], list[Row]]]:
    """Returns a name, the totals and the rows for each temperature and context length."""
    found = []
    for temp, context in dict.fromkeys((row["temp"], row["context"]) for row in report["totals"]):
        name = _section_name(temp, context)
        totals = [row for row in report["totals"] if (row["temp"], row["context"]) == (temp, context)]
        rows = [row for row in report["rows"] if (row["temp"], row["context"]) == (temp, context)]
        found.append((name, totals, rows))
    return found


def tables(report: Report) -> list[Table]:
    found = []
    for name, totals, rows in sections(report):
        if len(rows) > len(totals):
            cells = [[row["category"], *_cells(row)] for row in rows]
            found.append(Table(f"{name}, by category", ["Category", *COLUMNS], cells))
        found.append(Table(f"{name}, all categories", COLUMNS, list(map(_cells, totals))))
    if report["published"]:
        keys = ("engine", "chip", "plain", "speculative", "note", "source")
        header = ["Engine", "Chip", "Plain, tokens/s", "Speculative", "Note", "Source"]
        cells = [[str(figure.get(key, "")) for key in keys] for figure in report["published"]]
        found.append(Table("Published by others, on their own machines and prompts; not measured here", header, cells))
    return found


def preface(report: Report) -> list[str]:
    settings = report["settings"]
    drafters = f", drafting with {', '.join(settings['draft_models'])}" if settings["draft_models"] else ""
    return [
        f"{settings['model']}{drafters}. Back end {settings['backend']}, "
        f"up to {settings['max_tokens']} tokens a reply, {settings['repeats']} repeats.",
        in_words(report["machine"]),
        METHOD,
        *report["notes"],
    ]


def markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        if re.fullmatch(r"https://[\w./-]+", text):
            return text
        return re.sub(r"([\\`*_\[\]<>|&#@!~$])", r"\\\1", " ".join(text.split()))

    blocks = []
    for text, command in headlines(report):
        blocks += [escaped(text), "\n".join(f"    {line}" for line in command.splitlines())]
    blocks += map(escaped, preface(report))
    for table in tables(report):
        lines = [table.header, ["---"] * len(table.header), *table.rows]
        blocks += [f"### {table.title}", "\n".join("| " + " | ".join(map(escaped, line)) + " |" for line in lines)]
    return "\n\n".join(blocks)
