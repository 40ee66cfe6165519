"""Tokens per second and model FLOPs utilization (MFU), and their history in throughput.csv."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from trainer.engine.callbacks.metrics_csv import MetricsCsv
from trainer.engine.callbacks.supervisor import strategy_of
from trainer.engine.callbacks.token_counter import TokenCounter
from trainer.engine.flops import ModelFlops, peak_flops


class Throughput(pl.Callback):
    """Measures a run's speed in tokens.

    Its history has a file of its own, because metrics.csv is the same however often a run is resumed, and
    timings never are.

    Args:
        counter: Counts the tokens.
        seconds: Returns the time that this process has spent training, without validation and saving.
        path: The history's file.
        peak: One device's peak FLOPs per second, or None to look it up.
    """

    def __init__(
        self, counter: TokenCounter, seconds: Callable[[], float], path: Path, peak: float | None
    ) -> None:
        self.counter, self.seconds, self.peak = counter, seconds, peak
        self.history = MetricsCsv(path)
        self.flops: ModelFlops | None = None
        """The model's FLOPs, which must be counted before it is split."""
        self.latest: dict[str, float] = {}
        """The figures between the last two logged steps."""
        self._flops_per_token = 0.0
        self._first_tokens = self._logged_tokens = 0
        self._logged_seconds = 0.0

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._first_tokens = self._logged_tokens = self.counter.tokens(trainer)
        self.peak = self.peak or peak_flops(trainer.strategy.root_device)
        if self.flops is not None:
            self._flops_per_token = self.flops.per_token(strategy_of(trainer).chain.site.weights)
        if trainer.is_global_zero:
            self.history.rewind(trainer.global_step or -1)

    def log_interval(self, trainer: pl.Trainer) -> dict[str, float]:
        """Adds the figures since the last call to the history, and returns them."""
        tokens, seconds = self.counter.tokens(trainer), self.seconds()
        self.latest = self._rates(trainer, tokens - self._logged_tokens, seconds - self._logged_seconds)
        self._logged_tokens, self._logged_seconds = tokens, seconds
        if self.latest and trainer.is_global_zero:
            self.history.add(trainer.global_step, self.latest)
        return self.latest

    def figures(self, trainer: pl.Trainer) -> dict[str, Any]:
        """Returns the run's tokens and this process's mean speed, by their names in summary.json."""
        tokens = self.counter.tokens(trainer)
        rates = self._rates(trainer, tokens - self._first_tokens, self.seconds())
        return {"tokens": tokens, **({"mfu": None} | rates if rates else {})}

    def describe(self, trainer: pl.Trainer) -> str:
        """Returns the latest speed for the progress line, or nothing if none has been measured."""
        figures = self.latest or self.figures(trainer)
        if "tokens_per_second" not in figures:
            return ""
        mfu = f"  MFU {figures['mfu']:.1%}" if figures.get("mfu") else ""
        return f"{figures['tokens_per_second']:,.0f} tokens/s{mfu}"

    def _rates(self, trainer: pl.Trainer, tokens: int, seconds: float) -> dict[str, float]:
        if tokens <= 0 or seconds <= 0:
            return {}
        rates = {"tokens_per_second": round(tokens / seconds, 2)}
        if self.peak and self.flops is not None:
            per_token = self._flops_per_token + self.flops.per_pair * self.counter.mean_length()
            # Every rank's device counts, whether it holds a replica or a part of the model.
            rates["mfu"] = float(f"{tokens * per_token / (seconds * self.peak * trainer.world_size):.4g}")
        return rates
