"""What a supervised run needs from inside the Trainer."""

import pytorch_lightning as pl


def leave_signals_alone(trainer: pl.Trainer) -> None:
    """Lightning's handlers do collectives, which hang unless every rank is signalled at the same point."""
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None


def validation_metrics(trainer: pl.Trainer) -> dict[str, float]:
    """In ``on_validation_end``: what that validation logged, without training's metrics."""
    return {name: float(value) for name, value in trainer._logger_connector.metrics["callback"].items()}
