"""What a supervised run needs from inside the Trainer."""

from collections.abc import Sequence

import pytorch_lightning as pl


def leave_signals_alone(trainer: pl.Trainer) -> None:
    """Lightning's handlers do collectives, which hang unless every rank is signalled at the same point."""
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None


def agree(trainer: pl.Trainer, values: Sequence[float]) -> list[float] | None:
    """The largest of each value over ranks. Workers at their own pace get None, and meet if any is set."""
    return trainer.fit_loop.epoch_loop.agree(values)  # type: ignore[attr-defined]


def validation_metrics(trainer: pl.Trainer) -> dict[str, float]:
    """In ``on_validation_end``: what that validation logged, without training's metrics."""
    results = trainer._results.values() if trainer._results else ()
    names = [result.meta.forked_name(on_step=False) for result in results if result.meta.on_epoch]
    names += [result.meta.name for result in results]
    logged = trainer.callback_metrics.items()
    return {name: float(value) for name, value in logged if name.partition("/dataloader_idx_")[0] in names}
