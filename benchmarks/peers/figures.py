"""Taking turns, and the ratios that come of it."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, TypeVar

import torch

T = TypeVar("T")

LEVEL = 1.05
"""Timing does not resolve a smaller difference."""
FLAT = 1.2
"""The most that a cost per unit may grow, and count as flat."""


@dataclass
class Figure:
    """Ours against one peer, round by round. Less is better throughout."""

    work: str
    peer: str
    ours: Sequence[float] = field(default_factory=list)
    theirs: Sequence[float] = field(default_factory=list)
    at_most: float | None = None
    unit: str = "s"
    skipped: str = ""
    failed: str = ""
    """Why the target is missed whatever the ratio."""

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def line(self, judge: bool = True) -> str:
        return f"{self.work:<30} {self.peer:<42} {self.summary(judge)}"

    def summary(self, judge: bool) -> str:
        if self.skipped:
            return f"skipped: {self.skipped}"
        ratios = self.ratios
        spread = f"[{min(ratios):.2f}, {max(ratios):.2f}]" if len(ratios) > 1 else "(once)"
        amounts = " against ".join(
            _amount(statistics.median(values), self.unit) for values in (self.ours, self.theirs)
        )
        verdict = ""
        if judge and self.at_most is not None:
            met = self.ratio <= self.at_most and not self.failed
            verdict = f"{'met' if met else 'MISSED'} (at most {self.at_most:.2f}) {self.failed}"
        return f"{self.ratio:5.2f} {spread:<14} {amounts:<30} {verdict}".rstrip()


def _amount(value: float, unit: str) -> str:
    if unit == "B":
        return f"{value / 2**20:.1f} MiB"
    scale, name = (1, "s") if abs(value) >= 1 else (1e3, "ms") if abs(value) >= 1e-3 else (1e6, "us")
    return f"{value * scale:.3g} {name}"


def now(device: str, wall: bool = False) -> float:
    """The process's CPU time, which other load disturbs least. On a GPU, the wall clock once it is idle."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() if wall or device == "cuda" else time.process_time()


def timed(work: Callable[[], object], device: str, wall: bool = False) -> Callable[[], float]:
    def run() -> float:
        start = now(device, wall)
        work()
        return now(device, wall) - start

    return run


def in_turn(variants: Mapping[str, Callable[[], T]], rounds: int, warm_up: int = 0) -> dict[str, list[T]]:
    """Each variant's results. The order rotates, so that none always runs first."""
    names = list(variants)
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(warm_up + rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(variants[name]())
    return {name: values[warm_up:] for name, values in results.items()}


class Missing(Exception):
    """A peer that cannot run here."""


def peer_module(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise Missing(f"{error.name} is not installed") from None
    except Exception as error:
        # A torchvision that was built for another torch fails in many ways.
        raise Missing(f"{name} does not import ({type(error).__name__})") from None
