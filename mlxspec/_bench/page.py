"""The HTML report: one file, with no script and nothing to fetch. The template escapes all text."""

import math
from itertools import cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .arms import PLAIN
from .summary import Row
from .tables import Report, preface, sections, tables

COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#882255", "#777777"]
WIDTH, LEFT, BAR, GAP = 760, 110, 11, 10
Bar = tuple[str, float, float, float]  # its series, its value, and the ends of its range


def _plot(title: str, groups: dict[str, list[Bar]], colours: dict[str, str], unit: str, mark: float | None) -> Any:
    """Horizontal bars, in groups."""
    top = max([mark or 0, *(bar[3] for bars in groups.values() for bar in bars)]) or 1
    step = next(size for power in range(-2, 9) for m in (1, 2, 5) if top / (size := m * 10.0**power) <= 7)
    ticks = [index * step for index in range(math.ceil(top / step) + 1)]
    scale = (WIDTH - LEFT - 60) / ticks[-1]
    legend, x, y = [], LEFT, 40
    for name in dict.fromkeys(bar[0] for bars in groups.values() for bar in bars):
        if x + 7 * len(name) > WIDTH - 20:
            x, y = LEFT, y + 18
        legend.append((x, y, colours[name], name))
        x += 34 + 7 * len(name)
    start = y = y + 14
    labels, shapes = [], []
    for label, bars in groups.items():
        labels.append((y + len(bars) * BAR / 2 + 4, label))
        for name, value, least, most in bars:
            shapes.append((y, colours[name], value * scale, least * scale, most * scale, f"{value:.2f}"))
            y += BAR
        y += GAP
    axis = [(tick * scale, f"{tick:g}{unit}") for tick in ticks]
    return {
        "title": title,
        "legend": legend,
        "labels": labels,
        "bars": shapes,
        "axis": axis,
        "top": start,
        "bottom": y,
    } | {"mark": mark and mark * scale}


def _plots(name: str, totals: list[Row], rows: list[Row], colours: dict[str, str]) -> list[Any]:
    speed: dict[str, list[Bar]] = {}
    for row in rows + (totals if len(rows) > len(totals) else []):
        if row["arm"] != PLAIN and (figure := row["speedup"]):
            bar = row["arm"], figure["median"], *(figure[k if row["category"] else "median"] for k in ("least", "most"))
            speed.setdefault(row["category"] or "geometric mean", []).append(bar)
    depths: dict[str, list[Bar]] = {}
    for row in (row for row in totals if row["arm"] != PLAIN):
        for level, share in enumerate(row["acceptance_by_depth"][:6], 1):
            depths.setdefault(f"depth {level}", []).append((row["arm"], share, share, share))
    plots = [_plot(f"{name}: speed against plain decoding", speed, colours, "x", 1)] if speed else []
    return plots + ([_plot(f"{name}: share of guesses accepted", depths, colours, "", None)] if depths else [])


def render(report: Report) -> str:
    loader = FileSystemLoader(Path(__file__).parent)
    template = Environment(loader=loader, autoescape=True, undefined=StrictUndefined).get_template("page.html")
    series = dict.fromkeys(row["arm"] for row in report["totals"] if row["arm"] != PLAIN)
    colours = dict(zip(series, cycle(COLOURS)))
    plots = [plot for section in sections(report) for plot in _plots(*section, colours)]
    sizes = {"width": WIDTH, "left": LEFT, "bar": BAR}
    return template.render(
        preface=preface(report), plots=plots, tables=tables(report), replies=report["replies"], **sizes
    )
