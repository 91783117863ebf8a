"""The plots of the HTML report, drawn by matplotlib as SVG."""

import io
import warnings
from dataclasses import dataclass
from itertools import cycle

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from .arms import PLAIN
from .summary import Row
from .tables import NO_DRAFTS, Report, sections

# These colours can be told apart with the common kinds of colour blindness.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#882255", "#777777"]
MAX_CATEGORIES = 40
MAX_DEPTHS = 6
MAX_LABEL_LENGTH = 40
WIDTH_INCHES = 9.0
BAR_INCHES = 0.17
STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, so any script shows and can be searched.
    "text.parse_math": False,  # A dollar sign in a category's name does not start a formula.
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.bottom": False,
    "ytick.left": False,
}


@dataclass(frozen=True)
class Bar:
    arm: str
    value: float
    least: float
    most: float
    label: str


Group = tuple[str, list[Bar]]  # A group is a label on the vertical axis, and the bars beside it.


def plots(report: Report) -> list[str]:
    """Returns an <svg> element for the speedups and one for the acceptance rates of each section of the report."""
    arms = dict.fromkeys(row["arm"] for row in report["totals"] if row["arm"] != PLAIN)
    colours = dict(zip(arms, cycle(COLOURS)))
    drawn = []
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # matplotlib warns of each letter that its own font lacks.
        for name, totals, rows in sections(report):
            if groups := _speedups(rows):
                title = f"{name}: speed against plain decoding"
                if len(groups) > MAX_CATEGORIES:
                    title += f", in the first {MAX_CATEGORIES} of {len(groups)} categories"
                mean = _speedups(totals) if len(rows) > len(totals) else []
                drawn.append(_draw(title, groups[:MAX_CATEGORIES] + mean, colours, as_speedup=True))
            if groups := _acceptance(totals):
                drawn.append(_draw(f"{name}: share of draft tokens accepted", groups, colours, as_speedup=False))
    return drawn


def _speedups(rows: list[Row]) -> list[Group]:
    groups: dict[str, list[Bar]] = {}
    for row in rows:
        if row["arm"] == PLAIN or not row["speedup"]:
            continue
        median = row["speedup"]["median"]
        if row["drafted"] is False:  # Its speed differs from plain decoding's only by noise, so it gets no bar.
            bar = Bar(row["arm"], 0, 0, 0, NO_DRAFTS)
        elif row["category"]:
            bar = Bar(row["arm"], median, row["speedup"]["least"], row["speedup"]["most"], f"{median:.2f}")
        else:
            bar = Bar(row["arm"], median, median, median, f"{median:.2f}")
        groups.setdefault(row["category"] or "geometric mean", []).append(bar)
    return list(groups.items())


def _acceptance(totals: list[Row]) -> list[Group]:
    groups: dict[str, list[Bar]] = {}
    for row in totals:
        for depth, rate in enumerate(row["acceptance_by_depth"][:MAX_DEPTHS], 1):
            groups.setdefault(f"depth {depth}", []).append(Bar(row["arm"], rate, rate, rate, f"{rate:.0%}"))
    return list(groups.items())


def _label(text: str) -> str:
    printable = "".join(character if character.isprintable() else "\ufffd" for character in text)
    return printable if len(printable) <= MAX_LABEL_LENGTH else printable[: MAX_LABEL_LENGTH - 1] + "…"


def _draw(title: str, groups: list[Group], colours: dict[str, str], as_speedup: bool) -> str:
    """Draws horizontal bars, with a gap of one bar between groups."""
    bars: list[Bar] = []
    positions: list[int] = []
    centres = []
    for number, (_, members) in enumerate(groups):
        first = len(bars) + number
        bars += members
        positions += range(first, first + len(members))
        centres.append(first + (len(members) - 1) / 2)

    figure = Figure(figsize=(WIDTH_INCHES, 1 + BAR_INCHES * (len(bars) + len(groups))), layout="constrained")
    axes = figure.add_subplot()
    shapes = axes.barh(
        positions,
        [bar.value for bar in bars],
        xerr=[[bar.value - bar.least for bar in bars], [bar.most - bar.value for bar in bars]],
        color=[colours[bar.arm] for bar in bars],
        error_kw={"linewidth": 0.8},
    )
    axes.bar_label(shapes, [bar.label for bar in bars], padding=3, fontsize=8)
    axes.set_yticks(centres, [_label(label) for label, _ in groups])
    axes.set_ylim(positions[-1] + 1, -1)
    axes.set_xlim(0, 1.1 * max(1, *(bar.most for bar in bars)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x") if as_speedup else PercentFormatter(1))
    axes.grid(axis="x", color="#e4e4e4")
    if as_speedup:
        axes.axvline(1, color="#222222", linestyle="--", linewidth=0.8)
    axes.set_title(title, loc="left", fontweight="bold")
    legend = {bar.arm: shape for bar, shape in zip(bars, shapes, strict=True)}
    figure.legend(list(legend.values()), [_label(arm) for arm in legend], loc="outside right upper", frameon=False)

    output = io.StringIO()
    metadata = {"Title": title, "Creator": None, "Date": None, "Format": None, "Type": None}
    figure.savefig(output, format="svg", metadata=metadata)
    document = output.getvalue()
    return document[document.index("<svg") :]  # HTML takes the element without its XML prologue.
