"""A report's tables, as text that the terminal, Markdown and HTML all show."""

import re
import statistics
from dataclasses import dataclass
from typing import Any

from ..._machine import in_words
from ..._quantization import UNQUANTIZED
from .arms import PLAIN
from .summary import Row
from .verdict import Verdict

COLUMNS = ["Method", "Tokens/s", "Speedup", "First token, s", "Tokens/round", "Acceptance by depth", "GB", "Same"]
METHOD = (
    "Figures are medians, with the range in brackets. A speedup compares runs of one prompt made back to back. "
    "Over all categories it is the geometric mean, with the worst and the best category."
)
TERMS = (
    "plain decodes without drafts. auto chooses each round's drafter and depth. ngram and suffix need no second model: "
    "they copy from the text so far, suffix in longer runs. A number after a colon is a fixed depth. "
    "Same says whether the output equals plain decoding's."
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


def _speed(report: Report, verdict: Verdict, arm: str) -> str:
    """The geometric mean over the categories, so that two arms' speeds compare as their speedup does."""
    wanted = verdict["temp"], verdict["context"], arm
    rows = [row for row in report["rows"] if (row["temp"], row["context"], row["arm"]) == wanted]
    speeds = [row["tokens_per_second"]["median"] for row in rows if row["tokens_per_second"]]
    return f"{statistics.geometric_mean(speeds):.1f}" if speeds else "?"


def opening(report: Report) -> list[tuple[str, str | None]]:
    """Returns the few lines that are worth posting by themselves, each with the command that it advises, if any."""
    model = report["model"]
    bits = {None: "quantized", UNQUANTIZED: "not quantized"}.get(model["bits"], f"{model['bits']} bits")
    lines: list[tuple[str, str | None]] = [
        ("Chip: {chip}, {memory_gb} GiB, {system}".format(**report["machine"]), None),
        (f"Model: {model['name']}, {bits}", None),
    ]
    for verdict in report["verdicts"]:
        section = _section_name(verdict["temp"], verdict["context"])
        speed = f"{section}: {_speed(report, verdict, PLAIN)} tokens/s plain"
        drafter = " or ".join(dict.fromkeys(report["drafters"].values())) or "none"
        if best := verdict["best"]:
            drafter = report["drafters"][best]
            speed += f", {_speed(report, verdict, best)} with {best}"
        lines += [(f"Drafter: {drafter}", None), (speed, None), (verdict["text"], verdict["command"])]
    return lines + [(note, None) for note in report["notes"]]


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
        found.append(Table(f"{name}, all categories", COLUMNS, list(map(_cells, totals))))
        if len(rows) > len(totals):
            cells = [[row["category"], *_cells(row)] for row in rows]
            found.append(Table(f"{name}, by category", ["Category", *COLUMNS], cells))
    if report["published"]:
        keys = ("engine", "chip", "plain", "speculative", "note", "source")
        header = ["Engine", "Chip", "Plain, tokens/s", "Speculative", "Note", "Source"]
        cells = [[str(figure.get(key, "")) for key in keys] for figure in report["published"]]
        found.append(Table("Published by others, on their own machines and prompts; not measured here", header, cells))
    return found


def footnotes(report: Report) -> list[str]:
    settings = report["settings"]
    return [
        f"Back end {settings['backend']}, up to {settings['max_tokens']} tokens a reply, "
        f"{settings['repeats']} repeats.",
        in_words(report["machine"]),
        METHOD,
        TERMS,
    ]


def markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        if re.fullmatch(r"https://[\w./-]+", text):
            return text
        return re.sub(r"([\\`*_\[\]<>|&#@!~$])", r"\\\1", " ".join(text.split()))

    blocks = []
    for text, command in opening(report):
        blocks.append(escaped(text))
        if command:
            blocks.append("\n".join(f"    {line}" for line in command.splitlines()))
    for table in tables(report):
        lines = [table.header, ["---"] * len(table.header), *table.rows]
        blocks += [f"### {table.title}", "\n".join("| " + " | ".join(map(escaped, line)) + " |" for line in lines)]
    return "\n\n".join([*blocks, *map(escaped, footnotes(report))])
