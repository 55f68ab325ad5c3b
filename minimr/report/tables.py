"""The page's tables: hot keys, counters, bad records and data locality."""

from collections.abc import Iterable, Iterator, Sequence

from minimr.report.markup import Markup, element
from minimr.report.model import HotKey, Run, Step
from minimr.report.words import clipped, counted, number, percent

_MOST_ROWS = 500


def card(title: str, *children: str) -> Markup:
    return element("section", element("h2", title), *children, class_="card")


def note(words: str) -> Markup:
    return element("p", words, class_="note")


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()) -> Markup:
    def line(tag: str, cells: Sequence[str]) -> Markup:
        kinds = ("number" if place in numeric else "words" for place in range(len(cells)))
        return element("tr", *(element(tag, cell, class_=kind) for cell, kind in zip(cells, kinds)))

    body = element("tbody", *(line("td", row) for row in rows))
    return element("div", element("table", element("thead", line("th", columns)), body), class_="scrolls")


def tables(run: Run) -> Iterator[Markup]:
    for step in run.steps:
        if step.hot_keys:
            title = "Hot keys" if len(run.steps) == 1 else f"Hot keys of {clipped(step.name)}"
            rows = [
                (
                    element("code", clipped(hot.key, 200)),
                    f"{hot.records:,}",
                    _reducers(hot),
                    _handling(hot, step),
                )
                for hot in step.hot_keys[:_MOST_ROWS]
            ]
            yield card(title, table(("key", "records", "reducer", "how it was handled"), rows, [1]))
    if run.counters:
        counters = [
            (clipped(name, 200), number(value)) for name, value in list(run.counters.items())[:_MOST_ROWS]
        ]
        more = len(run.counters) - len(counters)
        rest = note(f"The run record has {more:,} more.") if more else ""
        yield card("Counters", table(("name", "value"), counters, [1]), rest)
    if run.bad_records:
        yield _bad_records(run)
    if stored := [task.local for task in run.tasks if task.succeeded and task.local is not None]:
        local = f"{sum(stored):,} of {counted(len(stored), 'map task')} ({percent(sum(stored), len(stored))})"
        yield card("Data locality", element("p", f"{local} ran on a node that holds their block."))


def _reducers(hot: HotKey) -> str:
    if len(hot.reducers) > 6:
        return f"{len(hot.reducers)} of them, from {hot.reducers[0]} to {hot.reducers[-1]}"
    return ", ".join(map(str, hot.reducers))


def _handling(hot: HotKey, step: Step) -> str:
    return {
        "cut": f"cut into {hot.pieces} pieces",
        "whole": "kept whole, as a plain reducer needs" if step.reducer == "plain" else "kept whole",
        "combined": "combined in the maps, so little was shuffled",
        "copied": "copied to every worker",
    }.get(hot.handling, clipped(hot.handling))


def _bad_records(run: Run) -> Markup:
    rows = [
        (
            clipped(bad.file, 120),
            str(bad.line or ""),
            clipped(bad.cause, 200),
            element("code", clipped(bad.text, 200)),
        )
        for bad in run.bad_record_samples[:_MOST_ROWS]
    ]
    shown = f" These are the first {len(rows)}." if 0 < len(rows) < run.bad_records else ""
    return card(
        "Bad records",
        note(f"The run skipped {counted(run.bad_records, 'record')}.{shown}"),
        table(("file", "line", "cause", "text"), rows, [1]),
    )
