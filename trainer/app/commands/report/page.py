"""report.html: one page with no script and nothing to fetch. Its controls are CSS. All text is escaped."""

import re
from collections.abc import Iterable
from html import escape

from trainer.app.commands.report.chart import Line, draw
from trainer.app.commands.report.comparison import Comparison
from trainer.app.commands.report.run import Run

_AXES = {"step": "steps", "tokens": "tokens", "seconds": "time", "bytes_sent": "bytes sent"}
_RESULT = re.compile(r"(^|[_/])(train|val|valid|validation|test|eval)([_/]|$)|loss(?!_scale)")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#9a5bc0", "#8c6d31")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; --line: #9998; --width: 1 }
body { max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin: 0 }
summary { margin: 1rem 0 .5rem; font-weight: 600; cursor: pointer }
.wide { overflow: auto; max-height: 24rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #8884; text-align: left }
.wide th, .wide td { white-space: nowrap }
.wide th { position: sticky; top: 0; background: Canvas }
.wide tr:hover td { background: #8882 }
.failed { color: #d33 }
.best { font-weight: 700 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0 }
figcaption { font-weight: 600 }
small { font-weight: 400 }
svg text { fill: currentColor; font-size: 12px }
svg g { fill: none; stroke: var(--line); stroke-width: var(--width); stroke-linejoin: round }
svg g:hover { stroke: currentColor; stroke-width: 3 }
i { display: inline-block; width: 1.4rem; margin: 0 .4rem .25em 0; border-top: 3px solid var(--line) }
.legend { columns: 34rem }
.legend span { display: block; break-inside: avoid }
label { margin-left: .6rem; white-space: nowrap }
pre { white-space: pre-wrap }
"""


def render(title: str, comparison: Comparison) -> str:
    """Returns the page, under the heading ``title``."""
    runs, best = comparison.ranked, comparison.best
    axes = [axis for axis in _AXES if axis == "step" or any(axis in run.totals for run in runs)]
    metrics = sorted({name for run in runs for name in run.curves}, key=lambda name: _order(name, runs[0]))
    results = [name for name in metrics if _is_result(name, runs)]
    others = _charts(comparison, [name for name in metrics if name not in results], ["step"])
    headline = ""
    if best is not None:
        headline = f"Best of {len(runs)}: <b>{escape(comparison.labels[best])}</b>, with "
        headline += f"{escape(best.monitor)} {best.best:.4f}, in job {escape(best.name)}."
    shared = "".join(f"<tr>{_cells(pair, 'td')}</tr>" for pair in comparison.shared.items())
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)}</title><style>{_STYLE}{_rules(len(runs), axes, best is not None)}</style></head><body>
<h1>{escape(title)}</h1><p>{headline}</p>
{_axis_choice(axes)}{_legend(comparison)}
<div class="charts results">{_charts(comparison, results, axes) or "<p>No loss was logged.</p>"}</div>
<h2>Jobs</h2><div class="wide">{_table(comparison)}</div>
{_errors(comparison)}
{_folded("Health: learning rate, gradients, speed", others and f'<div class="charts">{others}</div>')}
{_folded("Other settings", f"<table>{shared}</table>")}
</body></html>
"""


def _is_result(metric: str, runs: list[Run]) -> bool:
    validated = any(metric == run.monitor or metric in (run.summary.get("metrics") or ()) for run in runs)
    return validated or bool(_RESULT.search(metric))


def _order(metric: str, run: Run) -> tuple[bool, bool, str]:
    """The sort key that puts the monitored metric first, then the losses, then the rest."""
    return metric != run.monitor, "loss" not in metric.replace("loss_scale", ""), metric


def _rules(count: int, axes: list[str], has_best: bool) -> str:
    """The CSS that colours the first runs, shows one axis, and picks out the run under the pointer."""
    rules = [f".r{number} {{ --line: {colour}; --width: 1.8 }}" for number, colour in enumerate(_COLOURS)]
    if has_best:
        rules.append(".r0 { --width: 3.2 }")
    rules += [f"body:has(#{axis}:not(:checked)) .results .by-{axis} {{ display: none }}" for axis in axes]
    pointed = ", ".join(f"body:has(.r{number}:hover) g.r{number}" for number in range(count))
    dimmed = "body:has(tbody tr[class]:hover, .legend [class]:hover) g"
    return "\n".join(
        [*rules, f"{dimmed} {{ opacity: .15 }}", f"{pointed} {{ opacity: 1 !important; stroke-width: 3 }}"]
    )


def _axis_choice(axes: list[str]) -> str:
    if len(axes) == 1:
        return ""
    buttons = (
        f'<label><input type="radio" name="axis" id="{axis}"{" checked" if axis == "step" else ""}> '
        f"{_AXES[axis]}</label>"
        for axis in axes
    )
    return f"<p>Plot against {' '.join(buttons)}</p>"


def _legend(comparison: Comparison) -> str:
    entries = [
        f'<span class="r{number}"><i></i>{escape(_label(comparison, run))}</span>'
        for number, run in enumerate(comparison.ranked[: len(_COLOURS)])
    ]
    if (rest := len(comparison.runs) - len(entries)) > 0:
        entries.append(f"<span><i></i>{rest} more: point at a curve, or at its row below</span>")
    return f'<p class="legend">{"".join(entries)}</p>' if len(entries) > 1 else ""


def _label(comparison: Comparison, run: Run) -> str:
    return comparison.labels[run] + (" (best)" if run is comparison.best else "")


def _charts(comparison: Comparison, metrics: list[str], axes: list[str]) -> str:
    figures = []
    for axis in axes:
        for metric in metrics:
            lines = [
                Line(curve, _label(comparison, run), f"r{number}")
                for number, run in enumerate(comparison.ranked)
                if (curve := run.curve(metric, axis))
            ]
            if lines:
                figures.append(
                    draw(metric, axis, lines[::-1], comparison.best is not None and "loss" in metric)
                )
    return "".join(figures)


def _cells(cells: Iterable[str], tag: str) -> str:
    return "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells)


def _table(comparison: Comparison) -> str:
    header, *rows = comparison.table(comparison.ranked)
    body = ""
    for number, (run, row) in enumerate(zip(comparison.ranked, rows, strict=True)):
        kind = "failed" if run.summary.get("status") == "failed" else ""
        marked = "best" if run is comparison.best else ""
        body += f'<tr class="r{number} {kind} {marked}"><td><i></i></td>{_cells(row, "td")}</tr>'
    return f"<table><thead><tr>{_cells(['', *header], 'th')}</tr></thead><tbody>{body}</tbody></table>"


def _errors(comparison: Comparison) -> str:
    """Each different error once, with the jobs that had it."""
    jobs: dict[str, list[str]] = {}
    for run in comparison.runs:
        if run.error:
            jobs.setdefault(run.error, []).append(run.name)
    text = "".join(
        f"<h3>{escape(', '.join(names))}</h3><pre>{escape(error)}</pre>" for error, names in jobs.items()
    )
    return _folded(f"Errors in {sum(map(len, jobs.values()))} job(s)", text, is_open=len(jobs) < 3)


def _folded(heading: str, contents: str, is_open: bool = False) -> str:
    opening = "<details open>" if is_open else "<details>"
    return f"{opening}<summary>{heading}</summary>{contents}</details>" if contents else ""
