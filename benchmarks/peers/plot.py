"""Draws the figures that have a target: python -m benchmarks.peers.plot FIGURES.json ... > plot.svg"""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from statistics import median
from typing import Any

_LEFT, _WIDTH, _TOP, _ROW = 400, 400, 56, 22
_TICKS = (1 / 16, 1 / 4, 1, 4, 16)
_MET, _MISSED = "#1b6ca8", "#c8501e"


def _x(ratio: float) -> float:
    within = min(max(ratio, _TICKS[0] / 2), _TICKS[-1] * 2)
    return round(_LEFT + _WIDTH * math.log(within / (_TICKS[0] / 2), 4 * _TICKS[-1] / _TICKS[0]), 1)


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}" stroke-width="{width}"/>'


def draw(figures: Sequence[Mapping[str, Any]]) -> str:
    shown = [f for f in figures if f["at_most"] and f["ours"] and not f["row"].startswith("more_")]
    bottom = _TOP + _ROW * len(shown)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_LEFT + _WIDTH + 100} {bottom + 24}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 22, "Ours over the peer's: less is better. Dot: median. Bar: range. Black mark: target."),
    ]
    for tick in _TICKS:
        parts.append(_line(_x(tick), _TOP - 14, _x(tick), bottom - 8, "#888" if tick == 1 else "#ddd"))
        parts.append(_text(_x(tick), bottom + 8, f"{tick:g}" if tick >= 1 else f"1/{1 / tick:g}", "middle"))
    for number, figure in enumerate(shown):
        ratios = [ours / theirs for ours, theirs in zip(figure["ours"], figure["theirs"], strict=True)]
        y, ratio, target = _TOP + _ROW * number, median(ratios), figure["at_most"]
        met = ratio <= target and not figure["failed"]
        colour = _MET if met else _MISSED
        parts += [
            _text(12, y + 4, f"{figure['work']} / {figure['peer'].split(' foreach')[0]}"),
            _line(_x(min(ratios)), y, _x(max(ratios)), y, colour, 2),
            f'<circle cx="{_x(ratio)}" cy="{y}" r="4" fill="{colour}"/>',
            _line(_x(target), y - 7, _x(target), y + 7, "black"),
            _text(_LEFT + _WIDTH + 10, y + 4, f"{ratio:.2f}{'' if met else ', missed'}"),
        ]
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(draw([figure for name in sys.argv[1:] for figure in json.loads(Path(name).read_text())["figures"]]))
