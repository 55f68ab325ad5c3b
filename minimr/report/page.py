"""The report page. Its words are plain HTML; its own script draws the charts from embedded data."""

import os
from collections.abc import Iterator, Sequence
from functools import cache

from minimr.report.comparison import COLUMNS, conclusion, row_of
from minimr.report.markup import Markup, element
from minimr.report.page_data import page_data
from minimr.report.palette import variables
from minimr.report.tables import card, note, table, tables
from minimr.report.verdict import Verdict
from minimr.report.words import clipped

_SCRIPTS = ("data.js", "drawing.js", "timeline.js", "charts.js", "controls.js")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
"""


def page(verdicts: Sequence[Verdict]) -> str:
    title = f"{', '.join(verdict.label for verdict in verdicts)}: minimr report"
    body = _one_run(verdicts[0]) if len(verdicts) == 1 else _comparison(verdicts)
    themes = f":root{{{variables(False)}}}@media (prefers-color-scheme:dark){{:root{{{variables(True)}}}}}\n"
    parts = [
        element("title", title),
        element("style", Markup(themes), _template("page.css")),
        element("main", *body),
        element("div", id="tip", role="tooltip", hidden=""),
        element("script", page_data(verdicts), type="application/json", id="data"),
        element("script", *map(_template, _SCRIPTS), type="module"),
    ]
    return _HEAD + "\n".join(parts) + "\n</html>\n"


@cache
def _template(name: str) -> Markup:
    with open(os.path.join(os.path.dirname(__file__), "templates", name), encoding="utf-8") as file:
        return Markup(file.read())


def _one_run(verdict: Verdict) -> Iterator[Markup]:
    run, finding = verdict.run, verdict.finding
    about = ["minimr", verdict.label, run.state, run.started.replace("T", " ").replace("Z", " UTC")]
    advice = finding.advice or "Nothing. No setting is likely to make this run much faster."
    # The advice is the report's own words, with settings between backticks.
    words = (element("code", part) if n % 2 else part for n, part in enumerate(advice.split("`")))
    figures = (
        element("div", element("dt", f.name), element("dd", f.value), element("dd", f.note, class_="note"))
        for f in verdict.figures
    )
    yield element(
        "header",
        note(" · ".join(clipped(part) for part in about if part)),
        element("h1", finding.headline),
        element("p", finding.detail, class_="detail"),
        element("pre", run.error[:20_000]) if run.error else "",
        element("p", element("b", "What to change"), *words, class_="advice"),
        element("dl", *figures),
        class_="troubled" if finding.culprit or run.state != "succeeded" else "calm",
    )
    yield _timeline(element("div", class_="timeline"))
    if verdict.measures.main:
        explanation = note("A reducer's load is its records in plus out. The dashed line is the mean.")
        yield card("Records and keys by reducer", explanation, element("div", id="reducers"))
    yield from tables(run)
    if verdict.measures.tasks:
        yield card("CPU and memory by worker", element("div", id="workers"))


def _comparison(verdicts: Sequence[Verdict]) -> Iterator[Markup]:
    headline, detail = conclusion(verdicts)
    yield element(
        "header",
        note(f"minimr · {len(verdicts)} runs compared"),
        element("h1", headline),
        element("p", detail, class_="detail"),
        table(COLUMNS, map(row_of, verdicts), range(1, len(COLUMNS))),
    )
    panels = []
    for verdict in verdicts:
        heading = element("h3", verdict.label, element("span", verdict.finding.headline))
        panels += [heading, element("div", class_="timeline")]
    yield _timeline(*panels)


def _timeline(*panels: Markup) -> Markup:
    views = (element("button", f"By {view}", data_view=view) for view in ("reducer", "worker"))
    zooms = (
        element("button", "+", id="zoom-in", aria_label="Zoom in"),
        element("button", "−", id="zoom-out", aria_label="Zoom out"),
        element("button", "Reset", id="zoom-reset"),
    )
    return card(
        "Timeline",
        element("nav", element("span", *views), element("span", *zooms)),
        element("noscript", note("The charts need JavaScript. The svg format draws without it.")),
        element("div", id="legend"),
        *panels,
        note("Point at a bar for details. Drag across to zoom, shift-drag to pan, double-click to reset."),
    )
