"""Line charts, as the coordinates that the page's SVG needs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 56, 344, 10, 176  # the edges of the plot area
MOST_POINTS = 300  # the most points on a line; more are averaged
MOST_DOTS = 30
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#5d3a9b")

Points = Sequence[tuple[float, float]]


class Line(NamedTuple):
    label: str
    colour: str
    points: Points
    dashed: bool
    dotted: bool


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    across: list[tuple[float, str]]  # each tick's position and text
    up: list[tuple[float, str]]


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / MOST_POINTS)
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], statistics.fmean(y for _, y in run)) for run in runs]


def _ticks(low: float, high: float, least: float = 0.0) -> list[float]:
    """Choose a few round values between `low` and `high`, at least `least` apart."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5), least)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def chart(title: str, curves: Mapping[str, Points], levels: Mapping[str, float] | None = None) -> Chart | None:
    """Lay out `curves`, with `levels` as dashed lines. Values that span two powers of ten get a log scale."""
    finite = {label: [(x, y) for x, y in points if math.isfinite(y)] for label, points in curves.items()}
    drawn = {label: _thinned(points) for label, points in finite.items() if points}
    if not drawn:
        return None
    last = max(max(x for points in drawn.values() for x, _ in points), 1)
    flat = {label: [(0.0, y), (last, y)] for label, y in (levels or {}).items() if math.isfinite(y)}
    values = [y for points in (*drawn.values(), *flat.values()) for _, y in points]
    logarithmic = min(values) > 0 and max(values) > 100 * min(values)
    scale = math.log10 if logarithmic else float
    low, high = scale(min(values)), scale(max(values))
    margin = max(0.05 * (high - low), 0.01 * abs(high)) or 1.0
    low, high = low - margin, high + margin

    def x_position(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / last, 1)

    def y_position(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - low) / (high - low), 1)

    colours = {label: COLOURS[n % len(COLOURS)] for n, label in enumerate([*curves, *flat])}
    lines = [
        Line(label, colours[label], [(x_position(x), y_position(scale(y))) for x, y in points], dashed, dotted)
        for dashed, group in ((False, drawn), (True, flat))
        for label, points in group.items()
        for dotted in [not dashed and len(points) <= MOST_DOTS]
    ]
    return Chart(
        title + " (log scale)" * logarithmic,
        lines,
        [(x_position(x), f"{x:.0f}") for x in _ticks(0, last, least=1)],
        [(y_position(y), f"{10**y if logarithmic else y:.4g}") for y in _ticks(low, high, least=float(logarithmic))],
    )
