"""``self.log`` skips Lightning's move of a result that is on its device already."""

import pickle

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultMetric

from tests.blocks.harness import Batches, Task, assert_same, mlp, regression_batches, trainer_for


class Logging(Task):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=1 + index)
        return loss


def test_the_logged_values_are_stock_lightnings_with_one_move_in_place_of_one_a_step(monkeypatch):
    moves, real = [], _ResultMetric.to
    monkeypatch.setattr(_ResultMetric, "to", lambda *a, **k: moves.append(not k) or real(*a, **k))
    stock = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
    counts = []
    for trainer in (stock, ours := trainer_for([])):
        moves.clear()
        trainer.fit(Logging(mlp()), Batches(regression_batches(6)))
        counts.append(sum(moves))
    assert_same(ours.callback_metrics, stock.callback_metrics)
    assert counts[0] - counts[1] >= 5 and counts[1] <= 2

    results = ours.fit_loop.epoch_loop._results
    assert pickle.loads(pickle.dumps(type(results)(training=True))).training
    results.log("training_step", "other", torch.ones(()))
    result = results["training_step.other"].to(torch.device("meta"))
    assert result.value.is_meta and result.cumulated_batch_size.is_meta
