"""A line chart as inline SVG."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

from trainer.app.commands.report.run import Curve

# The size of a chart and its margins, in pixels. _EDGE is the top and the right one.
_WIDTH, _HEIGHT = 520, 300
_LEFT, _BOTTOM, _EDGE = 56, 36, 18
_POINTS_IN_A_CHART, _POINTS_IN_A_LINE = 8000, 400
# The length of each unit of a horizontal axis, and its name.
_UNITS: dict[str, list[tuple[float, str]]] = {
    "step": [(1, "step")],
    "tokens": [(1, "tokens"), (1e3, "thousand tokens"), (1e6, "million tokens"), (1e9, "billion tokens")],
    "seconds": [(1, "seconds of training"), (60, "minutes of training"), (3600, "hours of training")],
    "bytes_sent": [
        (1024**power, f"{unit} sent") for power, unit in enumerate(("B", "KiB", "MiB", "GiB", "TiB"))
    ],
}


class Line(NamedTuple):
    """A curve with one point or more, its name, and its CSS classes."""

    curve: Curve
    label: str
    classes: str


def draw(metric: str, axis: str, lines: Sequence[Line], ranked: bool = False) -> str:
    """Returns a figure of ``metric`` against ``axis``. Later lines lie on top.

    With ``ranked`` the lines go from the worst run to the best. The scale then leaves out those that rise far
    above the better half, because one diverged job would flatten all the others.
    """
    most = min(_POINTS_IN_A_LINE, max(20, _POINTS_IN_A_CHART // len(lines)))
    curves = [_thinned(line.curve, most) for line in lines]
    peaks = [max(value for _, value in curve) for curve in curves]
    usual = max(peaks[len(peaks) // 2 :])
    ceiling = 3 * usual if ranked and usual > 0 else math.inf
    values = [
        value for curve, peak in zip(curves, peaks, strict=True) if peak <= ceiling for _, value in curve
    ]
    lowest = min(value for curve in curves for _, value in curve)
    values.append(lowest)
    logarithmic = min(values) > 0 and max(values) > 20 * min(values)
    scale: Callable[[float], float] = math.log10 if logarithmic else float
    low, high = scale(min(values)), scale(max(values))
    margin = (high - low) * 0.04 or abs(high) * 0.05 or 1
    low, high = low - margin, high + margin
    last = max(curve[-1][0] for curve in curves) or 1
    unit, unit_name = max((each for each in _UNITS[axis] if 3 * each[0] <= last), default=_UNITS[axis][0])

    def x(position: float) -> str:
        return f"{_LEFT + position / last * (_WIDTH - _LEFT - _EDGE):.1f}"

    def y(value: float) -> str:
        # What lies above the scale is drawn outside the picture.
        share = max(-1, (high - scale(value)) / (high - low))
        return f"{_EDGE + share * (_HEIGHT - _EDGE - _BOTTOM):.1f}"

    parts = []
    for tick in _logarithmic_ticks(low, high) if logarithmic else _ticks(low, high):
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_WIDTH - _EDGE}" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>')
    for tick in _ticks(0, last / unit, whole=axis == "step"):
        place = f'x="{x(tick * unit)}" y="{_HEIGHT - 20}"'
        parts.append(f'<text {place} text-anchor="middle">{tick:,.10g}</text>')
    parts.append(f'<text x="{x(last / 2)}" y="{_HEIGHT - 4}" text-anchor="middle">{unit_name}</text>')
    for line, curve in zip(lines, curves, strict=True):
        points = " ".join(f"{x(position)},{y(value)}" for position, value in curve)
        shapes = f'<polyline points="{points}"/><circle cx="{x(curve[-1][0])}" cy="{y(curve[-1][1])}" r="1"/>'
        parts.append(f'<g class="{line.classes}"><title>{escape(line.label)}</title>{shapes}</g>')
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(metric)}">'
    notes = ["log scale"] if logarithmic else []
    if above := sum(peak > ceiling for peak in peaks):
        notes.append(f"{above} of {len(lines)} go above the chart")
    caption = escape(metric) + (f" <small>({'; '.join(notes)})</small>" if notes else "")
    drawing = f"{opening}{''.join(parts)}</svg>"
    return f'<figure class="by-{axis}"><figcaption>{caption}</figcaption>{drawing}</figure>'


def _thinned(curve: Curve, most: int) -> Curve:
    """Shortens a curve to each segment's lowest and highest point, so that a spike stays visible."""
    size = math.ceil(2 * len(curve) / most)
    segments = (curve[start : start + size] for start in range(0, len(curve), size))
    kept = {choose(segment, key=lambda point: point[1]) for segment in segments for choose in (min, max)}
    return sorted({*kept, curve[-1]})


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Returns round numbers between ``low`` and ``high`` for an axis. With ``whole`` they are integers."""
    rough = max((high - low) / 6, 1 if whole else 1e-300)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [gap * number for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    """Returns round numbers between 10 to the power of ``low`` and of ``high``."""
    if high - low > 3:
        return [10.0**power for power in _ticks(max(low, -300), min(high, 300), whole=True)]
    ticks = (
        factor * 10.0**power for power in range(math.floor(low), math.ceil(high)) for factor in (1, 2, 5)
    )
    return [tick for tick in ticks if low <= math.log10(tick) <= high]
