"""The HTML report: one file, with no script and nothing to fetch.

The template escapes all text, and matplotlib escapes the text in the plots.
"""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .tables import Report, footnotes, opening, tables


def render(report: Report) -> str:
    from .plots import plots  # Importing matplotlib is slow, and only --report needs it.

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("page.html").render(
        opening=opening(report),
        footnotes=footnotes(report),
        plots=plots(report),
        tables=tables(report),
        replies=report["replies"],
    )
