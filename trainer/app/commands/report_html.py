"""report.html: one page with inline SVG, no script and nothing to fetch. All text is escaped."""

import math
from collections.abc import Callable, Iterable
from html import escape

Curve = list[tuple[int, float]]

# The size of a chart and its margins, in pixels. _EDGE is the top and the right one.
_WIDTH, _HEIGHT = 520, 280
_LEFT, _BOTTOM, _EDGE = 62, 34, 14
_MOST_POINTS = 400
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#777777")
_DASHES = ("none", "7 3", "2 3")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #8884; text-align: left }
.wide th, .wide td { white-space: nowrap }
.failed { color: #d33 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0; max-width: 42rem }
figcaption { font-weight: 600 }
svg text { fill: currentColor; font-size: 12px }
.legend span { display: inline-block; margin-right: 1.2rem }
pre { white-space: pre-wrap }
"""


def render(
    title: str,
    table: list[list[str]],
    errors: dict[str, str],
    charts: dict[str, dict[str, Curve]],
    shared: dict[str, str],
) -> str:
    """Returns the page.

    Args:
        title: The name of the run or the sweep.
        table: A header, and a row for each run that starts with its name and its status.
        errors: The error of each run that failed.
        charts: For each metric, each run's curve.
        shared: The settings that all runs have in common.
    """
    names = [row[0] for row in table[1:]]
    strokes = {name: _stroke(number) for number, name in enumerate(names)}
    legend = "".join(
        f'<span><svg width="28" height="10"><path d="M0 5H24" {stroke}/></svg>{escape(name)}</span>'
        for name, stroke in strokes.items()
    )
    failures = "".join(f"<h3>{escape(job)}</h3><pre>{escape(error)}</pre>" for job, error in errors.items())
    figures = "".join(_chart(metric, curves, strokes) for metric, curves in charts.items())
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{escape(title)}</h1>
<div class="wide">{_table(table)}</div>
{f"<h2>Errors</h2>{failures}" if failures else ""}
<h2>Curves</h2><p class="legend">{legend}</p>
<div class="charts">{figures or "<p>Nothing was logged.</p>"}</div>
<details><summary>Other settings</summary>{_table([["key", "value"], *map(list, shared.items())])}</details>
</body></html>
"""


def _stroke(number: int) -> str:
    dash = _DASHES[number // len(_COLOURS) % len(_DASHES)]
    return (
        f'stroke="{_COLOURS[number % len(_COLOURS)]}" stroke-dasharray="{dash}" stroke-width="2" fill="none"'
    )


def _table(rows: list[list[str]]) -> str:
    def line(cells: Iterable[str], tag: str) -> str:
        return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)

    body = ""
    for row in rows[1:]:
        opening = '<tr class="failed">' if row[1] == "failed" else "<tr>"
        body += f"{opening}{line(row, 'td')}</tr>"
    return f"<table><thead><tr>{line(rows[0], 'th')}</tr></thead><tbody>{body}</tbody></table>"


def _chart(metric: str, curves: dict[str, Curve], strokes: dict[str, str]) -> str:
    curves = {name: _thinned(curve) for name, curve in curves.items() if curve}
    values = [value for curve in curves.values() for _, value in curve]
    # One diverged job would flatten all the others.
    logarithmic = min(values) > 0 and max(values) > 100 * min(values)
    scale: Callable[[float], float] = math.log10 if logarithmic else float
    low, high = scale(min(values)), scale(max(values))
    margin = (high - low) * 0.04 or abs(high) * 0.05 or 1
    low, high = low - margin, high + margin
    last = max(1, *(curve[-1][0] for curve in curves.values()))

    def x(step: float) -> str:
        return f"{_LEFT + step / last * (_WIDTH - _LEFT - _EDGE):.1f}"

    def y(scaled: float) -> str:
        return f"{_EDGE + (high - scaled) / (high - low) * (_HEIGHT - _EDGE - _BOTTOM):.1f}"

    parts = []
    for tick in _ticks(low, high, whole=logarithmic):
        label = f"1e{tick:.0f}" if logarithmic else f"{tick:.4g}"
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_WIDTH - _EDGE}" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{label}</text>')
    for tick in _ticks(0, last, whole=True):
        parts.append(f'<text x="{x(tick)}" y="{_HEIGHT - 18}" text-anchor="middle">{tick:.0f}</text>')
    parts.append(f'<text x="{x(last / 2)}" y="{_HEIGHT - 3}" text-anchor="middle">step</text>')
    for name, curve in curves.items():
        points = " ".join(f"{x(step)},{y(scale(value))}" for step, value in curve)
        tip = f"<title>{escape(name)}</title>"
        parts.append(f'<polyline points="{points}" {strokes[name]}>{tip}</polyline>')
        step, value = curve[-1]
        parts.append(f'<circle cx="{x(step)}" cy="{y(scale(value))}" r="2" {strokes[name]}>{tip}</circle>')
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(metric)}">'
    return f"<figure><figcaption>{escape(metric)}</figcaption>{opening}{''.join(parts)}</svg></figure>"


def _thinned(curve: Curve) -> Curve:
    """Shortens a curve to each segment's lowest and highest point, so that a spike stays visible."""
    size = math.ceil(2 * len(curve) / _MOST_POINTS)
    segments = (curve[start : start + size] for start in range(0, len(curve), size))
    kept = {choose(segment, key=lambda point: point[1]) for segment in segments for choose in (min, max)}
    return sorted({*kept, curve[-1]})


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Returns round numbers between ``low`` and ``high`` for an axis. With ``whole`` they are integers."""
    rough = max((high - low) / 6, 1 if whole else 1e-300)
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [gap * number for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
