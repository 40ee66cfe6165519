"""A Lightning callback with a hook for the moment between two updates."""

import pytorch_lightning as pl


class BoundaryCallback(pl.Callback):
    """A callback that acts between updates. It needs ``ChainStrategy(exact_resume=True)``."""

    def on_boundary(self, trainer: pl.Trainer) -> None:
        """Runs on every rank after an update, and after any validation and end of an epoch that follow it.

        This is the best moment to save a checkpoint or to stop.
        """
