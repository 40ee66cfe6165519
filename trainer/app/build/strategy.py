"""The strategy of ``command=train``, which adds ``init_from`` and the counting of tokens."""

from typing import Any

import pytorch_lightning as pl
import torch

from trainer.app.build.init_from import load_initial_weights, reload_initial_file
from trainer.engine.callbacks.throughput import Throughput
from trainer.engine.flops import ModelFlops
from trainer.engine.strategy import ChainStrategy


class TrainingStrategy(ChainStrategy):
    """Loads the initial weights, and shows ``throughput`` the whole model and each batch on the host."""

    init_from: str | None = None
    """The weights to load at the start of the first Trainer call."""
    throughput: Throughput | None = None
    """Set for a run that counts tokens."""

    def setup(self, trainer: pl.Trainer) -> None:
        # By now the task has built the layers that it makes in hooks, and no block has started.
        if self.init_from:
            load_initial_weights(trainer.lightning_module, self.init_from, self.blocks, self.seed)
            self.init_from = None
        super().setup(trainer)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        reload_initial_file(self._module, self.blocks, checkpoint_path, weights_only)
        return super().load_checkpoint(checkpoint_path, weights_only)

    def convert_module(self) -> None:
        super().convert_module()
        # The model has its adapters now, and is not split yet.
        if self.throughput is not None and self.throughput.flops is None:
            self.throughput.flops = ModelFlops(self._module)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        # Counting on the device would make the host wait for it.
        if self.throughput is not None and self._module.trainer.training:
            self.throughput.counter.note_batch(batch, is_filler=self._batch_share() == 0)
        return super().batch_to_device(batch, device, dataloader_idx)

    def step_metrics(self) -> dict[str, Any]:
        metrics = super().step_metrics()
        if self.throughput is not None:
            counter, trainer = self.throughput.counter, self._module.trainer
            counter.add_up(trainer)
            metrics["tokens"] = counter.tokens(trainer)
        return metrics

    def traffic_metrics(self) -> dict[str, float]:
        speeds = {} if self.throughput is None else self.throughput.log_interval(self._module.trainer)
        return super().traffic_metrics() | speeds
