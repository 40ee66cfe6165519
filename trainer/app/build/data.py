"""A data module's ``setup``, made to give the same result whenever it is called."""

from typing import Any

from trainer.app.config import targets
from trainer.chain import randomness
from trainer.chain.distributed.group import Ranks


class DataSetup:
    """Stands in for ``setup`` and ``prepare_data``.

    A ``random_split`` in ``setup`` would otherwise differ between training and a later evaluation, which
    would then score samples that the model was trained on.
    """

    def __init__(self, data: Any, seed: int, ranks: Ranks, local_rank: int) -> None:
        self.data, self.seed = data, seed
        self.first_here = (local_rank if data.prepare_data_per_node else ranks.rank) == 0
        self.ranks: Ranks | None = ranks
        self.prepared = self.fitted = False
        self.idle = False
        """Whether Lightning's calls are ignored, so that the training files need not exist."""
        data.setup, data.prepare_data = self.setup, self.prepare_data

    def __getstate__(self) -> dict[str, Any]:
        # Loader workers may get a pickled data module.
        return {**vars(self), "ranks": None}

    def prepare_data(self) -> None:
        if not self.prepared and not self.idle:
            self.prepared = True
            self._seeded("prepare_data")

    def setup(self, stage: str) -> None:
        if self.idle:
            return
        # Many data modules make their validation set in the fit stage only.
        if stage in ("fit", "validate") and not self.fitted:
            self.fitted = True
            self._seeded("setup", stage="fit")
        if stage != "fit":
            self._seeded("setup", stage=stage)

    def now(self) -> None:
        """Before Lightning would, for a model that needs the data's sizes."""
        if self.fitted or self.ranks is None:
            return
        with targets.refusing("data"):
            if self.first_here:
                self.prepare_data()
            self.ranks.all_reduce_numbers([0])
            self.setup("fit")

    def _seeded(self, hook: str, stage: str | None = None) -> None:
        with randomness.preserved():
            randomness.reseed(self.seed)
            getattr(type(self.data), hook)(self.data, *([stage] if stage else []))


def setup_of(data: Any) -> DataSetup:
    return data.setup.__self__
