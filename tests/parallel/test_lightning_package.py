"""Both splits in a project that writes ``import lightning as L``, against that package's own Trainer."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from tests.engine.kit import QUIET, world_size
from tests.parallel.models import OwnTask, rows
from tests.processes import on_ranks
from trainer import ChainStrategy
from trainer.blocks import Pipeline, TensorParallel

L = pytest.importorskip("lightning")


class Task(L.LightningModule):
    forward, loss, validation_step = OwnTask.forward, OwnTask.loss, OwnTask.validation_step

    def __init__(self):
        super().__init__()
        for name, child in OwnTask().named_children():
            self.add_module(name, child)
        self.mean_target = MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch["tokens"])
        self.mean_target(batch["tokens"][1].float())
        self.log_dict({"train_loss": loss, "target": self.mean_target}, on_epoch=True, batch_size=4)
        return loss

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def run(blocks, folder, ckpt_path=None):
    torch.manual_seed(0)
    task, validation = Task(), DataLoader(rows(4, seed=1), 4)
    saving = L.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=world_size(),
        strategy=ChainStrategy(blocks, exact_resume=True) if blocks else "auto",
        logger=False,
        max_epochs=1,
        callbacks=[saving],
        **QUIET | {"enable_checkpointing": True},
    )
    data = L.pytorch.utilities.CombinedLoader({"tokens": DataLoader(rows(12), 4)})
    trainer.fit(task, data, validation, ckpt_path=ckpt_path)
    return task.state_dict(), dict(trainer.callback_metrics), trainer.predict(task, validation)


def unbroken_and_resumed(folder):
    blocks = [TensorParallel(), Pipeline()]
    return run(blocks, folder / "first"), run(blocks, folder / "second", folder / "first/step=2.ckpt")


@pytest.mark.long
def test_training_logs_prediction_and_resume(tmp_path):
    stock = run([], tmp_path / "stock")
    for unbroken, resumed in on_ranks(4, unbroken_and_resumed, tmp_path):
        torch.testing.assert_close(unbroken, stock, rtol=0, atol=1e-5)
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
