"""The plots in the HTML report of `mlxspec bench`."""

import re
from xml.etree import ElementTree

import pytest

from mlxspec._tools.bench import plots
from mlxspec._tools.bench.summary import summarise

SVG = "{http://www.w3.org/2000/svg}"


def draw(speeds):
    """Returns the plots of a benchmark in which plain decoding made 10 tokens/s, and drafting made `speeds`."""
    runs = []
    for prompt, (category, speed) in enumerate(speeds.items()):
        shared = {"prompt": prompt, "category": category, "repeat": 0, "context": 0, "temp": 0, "ttft": 1}
        runs.append(shared | {"arm": "plain", "tps": 10})
        runs.append(shared | {"arm": "mtp", "tps": speed, "levels": [[3, 4], [1, 3]]})
    rows, totals = summarise(runs, ["plain", "mtp"], seeded=False)
    return [ElementTree.fromstring(svg) for svg in plots.plots({"rows": rows, "totals": totals})]


def texts(plot):
    return {element.text for element in plot.iter(f"{SVG}text")}


def bar_lengths(plot):
    """The last shape in the bars' colour is the legend's."""
    shapes = [path for path in plot.iter(f"{SVG}path") if plots.COLOURS[0] in path.get("style", "")]
    edges = [[float(x) for x in re.findall(r"[ML] ([\d.]+)", path.get("d"))] for path in shapes[:-1]]
    return [max(xs) - min(xs) for xs in edges]


def test_bars_show_the_speedups_and_the_acceptance_rates():
    speed, acceptance = draw({"code": 40, "prose": 10})
    assert {"code", "prose", "geometric mean", "mtp", "4.00", "1.00", "2.00"} <= texts(speed)
    code, prose, mean = bar_lengths(speed)
    assert (code / prose, mean / prose) == pytest.approx((4, 2))
    assert {"depth 1", "75%", "depth 2", "33%"} <= texts(acceptance)


@pytest.mark.filterwarnings("error")
def test_the_names_of_categories_stay_text():
    names = ["</text><script>alert(1)</script>", r"$\frac$ and $5", "--> &amp;", "日本語"]
    speed, _ = draw(dict.fromkeys([*names, "a\x1b\ud800", "w" * 500], 20))
    assert {*names, "a\ufffd\ufffd", "w" * 39 + "…"} <= texts(speed)
    assert not list(speed.iter(f"{SVG}script"))


def test_a_plot_says_when_it_leaves_categories_out(monkeypatch):
    monkeypatch.setattr(plots, "MAX_CATEGORIES", 2)
    speed, _ = draw({"a": 20, "b": 20, "c": 20})
    assert len(bar_lengths(speed)) == 3 and "geometric mean" in texts(speed)
    assert any("first 2 of 3 categories" in text for text in texts(speed))
