import pytorch_lightning as pl


class BoundaryCallback(pl.Callback):
    """A callback that acts between updates. It needs ``ChainStrategy(exact_resume=True)``."""

    def on_boundary(self, trainer: pl.Trainer) -> None:
        """Runs on every rank once an update is wholly done, with any validation and epoch end after it."""
