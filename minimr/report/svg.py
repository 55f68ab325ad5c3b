"""The timeline as a picture that needs no script: for papers, READMEs and notebooks."""

import math
import textwrap
from collections.abc import Sequence

from minimr.report.timeline import OTHER_PHASE, PHASES, THEME, Lane, Section, by_reducer, folded
from minimr.report.verdict import Verdict, conclusion
from minimr.report.words import clipped, duration, times
from minimr.util.terminal import inert

_WIDTH, _MARGIN = 880, 20
_LEFT, _RIGHT = 130, 700  # Of the time axis.
_LOADS, _LOADS_WIDTH = 724, 96
_MOST_REDUCERS = 64
_LETTER = 6.4  # A generous width for one letter of small text.

# Light colours are attributes, so they hold where styles are stripped or not understood.
_DARK = "".join(f".minimr .{name}{{fill:{dark}}}" for name, (_, dark) in THEME.items())

# The last two are not characters in XML.
_ESCAPES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "\ufffe": "\\ufffe", "\uffff": "\\uffff"}
)


class Markup(str):
    """Text that is safe to put in a document as it is."""


def _escaped(content: object) -> str:
    return content if isinstance(content, Markup) else inert(str(content)).translate(_ESCAPES)


def element(name: str, /, *children: str, **attributes: object) -> Markup:
    """Escapes every string that it did not make itself. `class_` stands for class, `font_size` for font-size."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(round(value, 2) if isinstance(value, float) else value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{''.join(map(_escaped, children))}</{name}>")


def svg(verdicts: Sequence[Verdict], workers: int | None = None) -> str:
    picture = _Picture(verdicts)
    if len(verdicts) > 1:
        headline, detail = conclusion(verdicts)
    else:
        finding = verdicts[0].finding
        headline, detail = finding.headline, finding.detail
    picture.paragraph(headline, 16, "ink", font_weight=600)
    picture.paragraph(detail, 12, "soft")
    if len(verdicts) == 1:
        picture.paragraph(verdicts[0].finding.advice.replace("`", ""), 12, "soft")
        for cause in verdicts[0].also:
            picture.paragraph(f"Also: {cause.headline}", 12, "soft")
    for verdict in verdicts:
        picture.run(verdict)
        if workers:
            picture.paragraph(" ".join(verdict.outlook(workers)), 11, "soft")
    if any(verdict.measures.tasks for verdict in verdicts):
        picture.axis()
        picture.legend()
    return picture.finish(headline)


class _Picture:
    """Drawn from the top down."""

    def __init__(self, verdicts: Sequence[Verdict]) -> None:
        self._compared = len(verdicts) > 1
        self._row = 11 if self._compared else 16
        self._seconds = max(verdict.measures.seconds for verdict in verdicts)
        steps = [step for verdict in verdicts for step in verdict.measures.steps if step.mean_load]
        self._fullest = max((r.load / step.mean_load for step in steps for r in step.reducers), default=1)
        self._parts: list[str] = []
        self._phases: dict[str, list[str]] = {}
        self._on_top: list[str] = []
        self._y: float = _MARGIN - 6

    def paragraph(self, words: str, size: int, tone: str, **style: object) -> None:
        for line in textwrap.wrap(words, int((_WIDTH - 2 * _MARGIN) / (0.54 * size))):
            self._y += size * 1.45
            self._text(line, _MARGIN, self._y, tone, font_size=size, **style)

    def run(self, verdict: Verdict) -> None:
        sections = by_reducer(verdict.measures, each_worker=len(verdict.measures.workers) <= 4)
        self._y += 26
        self._text(verdict.label, _MARGIN, self._y, "ink", font_size=13, font_weight=600)
        figures = [f"{figure.name} {figure.value}" for figure in verdict.figures[:3]]
        figures += ["resumed"] if verdict.is_resumed else []
        if cut := verdict.measures.cut_key:
            figures.append(f"key {clipped(cut['key'], 16)} cut into {cut['pieces']} pieces")
        self._text(" · ".join(figures), max(_LEFT, _MARGIN + 8 * len(verdict.label) + 12), self._y, "soft")
        if verdict.measures.main:
            self._text("load over the mean", _LOADS, self._y, "soft")
        self._y += 7
        for section in sections:
            if len(sections) > 1 or not self._compared:
                self.paragraph(section.title, 11, "soft")
                self._y += 6
            for lane in folded(section, _MOST_REDUCERS, verdict.marked.culprit):
                self._lane(lane, section, verdict)

    def _lane(self, lane: Lane, section: Section, verdict: Verdict) -> None:
        culprit, top, row = verdict.marked.culprit, self._y, self._row
        blamed = culprit is not None and culprit in lane.tasks
        self._y += row
        if culprit and blamed:
            self._y += 15
            self._box(_MARGIN - 6, top, _WIDTH - 2 * _MARGIN + 12, row + 14, "wash", rx=3)
            label = f"↑ {verdict.marked.label}"
            left = max(min(self._x(culprit.start), _WIDTH - _MARGIN - _LETTER * len(label)), _MARGIN)
            self._text(label, left, top + row + 10, "alarm", font_weight=600)
        baseline, small = top + row / 2 + 3.5, min(row - 1, 11)
        self._text(
            lane.label,
            _LEFT - 10,
            baseline,
            "alarm" if blamed else "soft",
            text_anchor="end",
            font_size=small,
        )
        self._box(_LEFT, top + row / 2 - 0.5, self._x(verdict.measures.seconds) - _LEFT, 1, "rule")
        tracks = lane.tracks()
        for number, track in enumerate(tracks):
            height = (row - 2) / len(tracks)
            y = top + 1 + number * height
            for task in track:
                spans = task.phases
                if self._x(task.end) - self._x(task.start) < 2:
                    spans = [max(spans, key=lambda phase: phase["end"] - phase["start"])]
                for phase in spans:
                    self._span(clipped(phase["name"], 16), phase["start"], phase["end"], y, height)
                if not task.succeeded:
                    self._span("unfinished", task.start, task.end, y + height / 3, height / 3)
        if lane.reducer and lane.reducer.done and section.mean_load:
            ratio, unit = lane.reducer.load / section.mean_load, _LOADS_WIDTH / max(self._fullest, 1.5)
            self._box(_LOADS, top + 1, ratio * unit, row - 2, "alarm" if blamed else "bar")
            self._box(_LOADS + unit, top, 1, row, "ink")
            if blamed:
                self._text(
                    f"{times(ratio)}×", _LOADS + max(ratio, 1) * unit + 5, baseline, "alarm", font_weight=600
                )

    def _span(self, phase: str, start: float, end: float, y: float, height: float) -> None:
        width = max(self._x(end) - self._x(start), 0.5)
        path = f"M{self._x(start):.1f} {y:.1f}h{width:.1f}v{height:.1f}h-{width:.1f}z"
        self._phases.setdefault(phase, []).append(path)

    def axis(self) -> None:
        self._y += 8
        self._box(_LEFT, self._y, _RIGHT - _LEFT, 1, "bar")
        power = 10 ** math.floor(math.log10(self._seconds / 8))
        gap = next(power * factor for factor in (1, 2, 5, 10, 20) if self._seconds / (power * factor) <= 8)
        for tick in range(int(self._seconds / gap) + 1):
            moment = tick * gap
            self._box(self._x(moment), self._y, 1, 4, "bar")
            label = f"{moment:g} s" if moment < 1000 else duration(moment)
            self._text(label, self._x(moment), self._y + 16, "soft", text_anchor="middle")
        self._y += 30

    def legend(self) -> None:
        x: float = _LEFT
        known = [name for name in PHASES if name in self._phases]
        for name in known + sorted(self._phases.keys() - PHASES.keys()):
            colour = THEME["alarm"][0] if name == "unfinished" else PHASES.get(name, OTHER_PHASE)
            self._on_top.append(element("path", d="".join(self._phases[name]), fill=colour))
            if x + _LETTER * len(name) > _WIDTH - 2 * _MARGIN:
                x, self._y = _LEFT, self._y + 16
            self._parts.append(element("rect", x=x, y=self._y, width=10, height=10, rx=2, fill=colour))
            self._text(name, x + 14, self._y + 9, "soft")
            x += 28 + _LETTER * len(name)
        self._y += 10

    def finish(self, title: str) -> str:
        height = round(self._y + _MARGIN)
        return element(
            "svg",
            element("title", title),
            element("style", f"@media (prefers-color-scheme:dark){{{_DARK}}}"),
            element("rect", width=_WIDTH, height=height, rx=8, **_tone("paper")),
            *self._parts,
            *self._on_top,
            xmlns="http://www.w3.org/2000/svg",
            class_="minimr",
            role="img",
            viewBox=f"0 0 {_WIDTH} {height}",
            width=_WIDTH,
            height=height,
            style="max-width:100%;height:auto",
            font_family="system-ui, -apple-system, Helvetica, Arial, sans-serif",
            font_size=11,
        )

    def _x(self, moment: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * moment / self._seconds

    def _text(self, words: str, x: float, y: float, tone: str, **style: object) -> None:
        self._parts.append(element("text", words, x=x, y=y, **_tone(tone), **style))

    def _box(self, x: float, y: float, width: float, height: float, tone: str, **style: object) -> None:
        self._parts.append(element("rect", x=x, y=y, width=width, height=height, **_tone(tone), **style))


def _tone(name: str) -> dict[str, str]:
    return {"class_": name, "fill": THEME[name][0]}
