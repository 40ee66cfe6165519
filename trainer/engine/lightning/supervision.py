"""What the callbacks that supervise a run need from inside the Trainer."""

from collections.abc import Sequence
from typing import cast

import pytorch_lightning as pl

from trainer.engine.lightning.loops import EpochLoop


def leave_signals_alone(trainer: pl.Trainer) -> None:
    """Keeps Lightning from installing its signal handlers.

    They call collectives, which hang unless every rank gets the signal at the same point.
    """
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None


def agree(trainer: pl.Trainer, values: Sequence[float]) -> list[float] | None:
    """Returns the maximum of each value over all ranks. All ranks call it, between updates.

    Asynchronous workers get None unless they are at a barrier. A value that is not zero requests one.
    """
    return cast(EpochLoop, trainer.fit_loop.epoch_loop).max_over_ranks(values)


def validation_metrics(trainer: pl.Trainer) -> dict[str, float]:
    """Returns what a validation logged, without the metrics of training. Call it in ``on_validation_end``."""
    results = trainer._results.values() if trainer._results else ()
    names = [result.meta.forked_name(on_step=False) for result in results if result.meta.on_epoch]
    names += [result.meta.name for result in results]
    logged = trainer.callback_metrics.items()
    return {name: float(value) for name, value in logged if name.partition("/dataloader_idx_")[0] in names}
