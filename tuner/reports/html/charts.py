"""The report's pictures, as plain HTML and SVG."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from tuner.reports.html.markup import tag

Point = tuple[float, float]

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 440, 270, 56, 42, 14


def heat_map(
    corner: str, columns: Sequence[str], cells: Mapping[str, Mapping[str, tuple[float, bool]]]
) -> Markup:
    """Draw a grid of (speed-up, is starred) cells. The colour is full at 0.5 and at 2."""

    def cell(figure: tuple[float, bool] | None) -> Markup:
        if figure is None:
            return tag("td")
        ratio, is_starred = figure
        strength = min(abs(math.log2(ratio)), 1) ** 0.6 * 70
        tone = f"--tone:var(--{'gain' if ratio >= 1 else 'loss'});--strength:{strength:.0f}%"
        return tag("td", f"{'*' * is_starred}{ratio:.2f}", class_="heat", style=tone)

    head = tag("tr", tag("th", corner), *(tag("th", name, class_="number") for name in columns))
    rows = (
        tag("tr", tag("th", name), *map(cell, map(row.get, columns))) for name, row in cells.items()
    )
    return tag("div", tag("table", tag("thead", head), tag("tbody", *rows)), class_="scroll")


@dataclass(frozen=True)
class _Axis:
    title: str
    ticks: Sequence[float]  # the first and the last are its ends
    logarithmic: bool = False

    @classmethod
    def of_decades(cls, title: str, values: Sequence[float]) -> _Axis:
        low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        return cls(title, [10.0**power for power in range(low, high + 1)], True)

    def share(self, value: float) -> float:
        ends = self.ticks[0], self.ticks[-1], value
        low, high, at = map(math.log, ends) if self.logarithmic else ends
        return (at - low) / (high - low)


@dataclass(frozen=True)
class _Plot:
    x: _Axis
    y: _Axis

    def at(self, point: Point) -> Point:
        x = _LEFT + self.x.share(point[0]) * (_WIDTH - _LEFT - _MARGIN)
        y = _HEIGHT - _BOTTOM - self.y.share(point[1]) * (_HEIGHT - _BOTTOM - _MARGIN)
        return round(x, 1), round(y, 1)

    def line(self, points: Sequence[Point], kind: str) -> Markup:
        path = " ".join("{},{}".format(*self.at(point)) for point in points)
        return tag("polyline", points=path, class_=kind)

    def drawn(self, *marks: Markup) -> Markup:
        xs, ys, parts = self.x.ticks, self.y.ticks, []
        for x in xs:
            parts.append(self.line([(x, ys[0]), (x, ys[-1])], "grid"))
            parts.append(tag("text", f"{x:g}", x=self.at((x, ys[0]))[0], y=_HEIGHT - _BOTTOM + 15))
        for y in ys:
            parts.append(self.line([(xs[0], y), (xs[-1], y)], "grid"))
            place = {"x": _LEFT - 5, "y": self.at((xs[0], y))[1] + 4}
            parts.append(tag("text", f"{y:g}", class_="end", **place))
        parts.append(tag("text", self.x.title, x=(_WIDTH + _LEFT) / 2, y=_HEIGHT - 6))
        middle = (_HEIGHT - _BOTTOM) / 2
        parts.append(tag("text", self.y.title, transform=f"translate(11 {middle}) rotate(-90)"))
        label = f"{self.y.title} against {self.x.title}"
        box = f"0 0 {_WIDTH} {_HEIGHT}"
        return tag("svg", *parts, *marks, viewBox=box, role="img", aria_label=label)


def roofline(
    dots: Sequence[tuple[Point, str, Mapping[str, object]]], bandwidth: float, peak: float
) -> Markup:
    """Dots are (operations a byte, TFLOP/s), a title and attributes. Bandwidth is in TB/s."""
    ridge = peak / bandwidth
    x = _Axis.of_decades("operations for each byte", [ridge, *(dot[0][0] for dot in dots)])
    start = x.ticks[0], x.ticks[0] * bandwidth
    plot = _Plot(x, _Axis.of_decades("TFLOP/s", [peak, start[1], *(dot[0][1] for dot in dots)]))
    marks = (
        tag("circle", tag("title", title), cx=plot.at(p)[0], cy=plot.at(p)[1], r=3.5, **attributes)
        for p, title, attributes in dots
    )
    return plot.drawn(plot.line([start, (ridge, peak), (x.ticks[-1], peak)], "roof"), *marks)


def convergence(searches: Sequence[Sequence[float]]) -> Markup:
    """Each search is its trials' speeds in order, as shares of its fastest."""
    most = max(2, *map(len, searches))
    step = -(-most // 8)
    x = _Axis("generated trials", range(0, most + step, step))
    plot = _Plot(x, _Axis("best so far, % of final speed", range(0, 101, 25)))
    spread = [sorted(100 * max(s[:count]) for s in searches) for count in range(1, most + 1)]
    median = [(count, statistics.median(shares)) for count, shares in enumerate(spread, 1)]
    tail = [(count, shares[len(shares) // 10]) for count, shares in enumerate(spread, 1)]
    return plot.drawn(plot.line(tail, "tail"), plot.line(median, "median"))
