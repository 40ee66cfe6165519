"""Seeds a data module's ``setup``, so that it gives the same result whenever it is called."""

from typing import Any

import pytorch_lightning as pl

from trainer.app.config import targets
from trainer.chain import randomness
from trainer.chain.distributed.group import Ranks


class DataSetup:
    """Replaces a data module's ``setup`` and ``prepare_data`` with versions that are seeded and not repeated.

    A ``random_split`` in ``setup`` would otherwise differ between training and a later evaluation, which
    would then score samples that the model was trained on.
    """

    def __init__(self, data: pl.LightningDataModule, seed: int, ranks: Ranks, local_rank: int) -> None:
        self.data = data
        self.seed = seed
        self.ranks: Ranks | None = ranks
        self.idle = False
        """Whether Lightning's calls are ignored, so that the training files need not exist."""
        self._prepares_data = (local_rank if data.prepare_data_per_node else ranks.rank) == 0
        self._is_prepared = False
        self._is_set_up_for_fit = False
        vars(data).update(setup=self.setup, prepare_data=self.prepare_data)

    def __getstate__(self) -> dict[str, Any]:
        # Loader workers may get a pickled data module, and a process group cannot be pickled.
        return {**vars(self), "ranks": None}

    def prepare_data(self) -> None:
        if not self._is_prepared and not self.idle:
            self._is_prepared = True
            self._call_seeded("prepare_data")

    def setup(self, stage: str) -> None:
        if self.idle:
            return
        # Many data modules make their validation set in the fit stage only.
        if stage in ("fit", "validate") and not self._is_set_up_for_fit:
            self._is_set_up_for_fit = True
            self._call_seeded("setup", "fit")
        if stage != "fit":
            self._call_seeded("setup", stage)

    def now(self) -> None:
        """Sets the data up before Lightning would, for a model that needs its sizes. All ranks call this."""
        if self._is_set_up_for_fit or self.ranks is None:
            return
        with targets.refusing("data"):
            if self._prepares_data:
                self.prepare_data()
            # A barrier: the other ranks wait until the data is prepared.
            self.ranks.all_reduce_numbers([0])
            self.setup("fit")

    def _call_seeded(self, hook: str, *arguments: str) -> None:
        with randomness.preserved():
            randomness.reseed(self.seed)
            getattr(type(self.data), hook)(self.data, *arguments)


def setup_of(data: pl.LightningDataModule) -> DataSetup:
    """Returns the ``DataSetup`` that was installed on ``data``."""
    return vars(data)["setup"].__self__
