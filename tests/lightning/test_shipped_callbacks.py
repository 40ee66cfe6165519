"""Every callback that Lightning ships, and its tuner, act under ChainStrategy as under Lightning's own."""

import inspect
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.engine.kit import History, Points, assert_same, make_trainer
from tests.lightning.package import pl, tuner
from trainer import ChainStrategy
from trainer.blocks import Clip

stock = pl.callbacks

STRATEGIES = {
    "no blocks": ChainStrategy,
    "a neutral block": lambda: ChainStrategy([Clip(max=1e30)]),
    "exact resume": partial(ChainStrategy, exact_resume=True),
}


class Module(pl.LightningModule):
    """Draws no random numbers, because exact resume draws others than Lightning does."""

    flops_per_batch = 100

    def __init__(self, fails=False):
        super().__init__()
        torch.manual_seed(1)
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh())
        self.head = nn.Linear(6, 1)
        self.lr, self.batch_size, self.fails = 0.05, 4, fails

    def loss(self, batch):
        return (self.head(self.backbone(batch[0])) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        if self.fails and self.global_step == 3:
            raise KeyError("broken")
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.loss(batch)

    def train_dataloader(self):
        return DataLoader(Points(16, augment=False), batch_size=self.batch_size, drop_last=True)

    def val_dataloader(self):
        return DataLoader(Points(4, augment=False), batch_size=4)

    predict_dataloader = val_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Thaws(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, lr=0.01)


class Writes(stock.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, *_):
        trainer.logger.log_metrics({"prediction": prediction.item(), "indices": batch_indices})


def in_second_epoch(finder, search, **options):
    """Lightning's documented way to search again during a fit."""

    class Later(finder):
        def on_fit_start(self, trainer, module):
            self.has_searched = False

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1 and not self.has_searched:
                self.has_searched = True
                getattr(self, search)(trainer, module)

    return lambda: Later(**options)


def doubles_gradients(trainer, module, optimizer):
    module.head.weight.grad.mul_(2)


CALLBACKS = {
    "BackboneFinetuning": lambda: stock.BackboneFinetuning(1),
    "BaseFinetuning": Thaws,
    "BasePredictionWriter": Writes,
    "BatchSizeFinder": lambda: stock.BatchSizeFinder(steps_per_trial=1, max_trials=2),
    "Callback": stock.Callback,
    "Checkpoint": stock.Checkpoint,
    "DeviceStatsMonitor": stock.DeviceStatsMonitor,
    "EarlyStopping": lambda: stock.EarlyStopping("val_loss", min_delta=10, patience=1),
    "EMAWeightAveraging": lambda: stock.EMAWeightAveraging(decay=0.5),
    "GradientAccumulationScheduler": lambda: stock.GradientAccumulationScheduler({1: 2}),
    "LambdaCallback": lambda: stock.LambdaCallback(on_before_optimizer_step=doubles_gradients),
    "LearningRateFinder": lambda: stock.LearningRateFinder(1e-4, 0.1, num_training_steps=14),
    "LearningRateMonitor": lambda: stock.LearningRateMonitor(log_momentum=True),
    "ModelCheckpoint": lambda: stock.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True),
    "ModelPruning": lambda: stock.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2),
    "ModelSummary": stock.ModelSummary,
    "OnExceptionCheckpoint": lambda: stock.OnExceptionCheckpoint("."),
    "ProgressBar": stock.ProgressBar,
    "RichModelSummary": stock.RichModelSummary,
    "RichProgressBar": stock.RichProgressBar,
    "SpikeDetection": lambda: stock.SpikeDetection(window=3, rtol=1e3),
    "StochasticWeightAveraging": lambda: stock.StochasticWeightAveraging(0.01, 2, annealing_epochs=2),
    "ThroughputMonitor": lambda: stock.ThroughputMonitor(lambda batch: len(batch[0])),
    "Timer": lambda: stock.Timer("00:01:00:00"),
    "TQDMProgressBar": stock.TQDMProgressBar,
    "WeightAveraging": stock.WeightAveraging,
}
SUBCLASSES = {
    "later batch size": in_second_epoch(stock.BatchSizeFinder, "scale_batch_size", max_trials=2),
    "later learning rate": in_second_epoch(
        stock.LearningRateFinder, "lr_find", max_lr=0.1, num_training_steps=14
    ),
}
SEARCHES = {
    "lr_find": lambda search, module: search.lr_find(module, min_lr=1e-4, max_lr=0.1, num_training=14),
    "power": lambda search, module: search.scale_batch_size(module, steps_per_trial=1, max_trials=2),
    "binsearch": lambda search, module: search.scale_batch_size(module, mode="binsearch", init_val=4),
}
MEASURED = ("DeviceStatsMonitor", "time", "per_sec", "mfu")


def hook_recorder(calls):
    def note(name, trainer, *args, **kwargs):
        calls.append((name, trainer.current_epoch, trainer.global_step))

    names = list(inspect.signature(stock.LambdaCallback).parameters)
    return type("Recorder", (stock.Callback,), {name: staticmethod(partial(note, name)) for name in names})()


def outcome(strategy, case, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    hooks, module = [], Module(fails=case == "OnExceptionCheckpoint")
    callbacks = [] if case in SEARCHES else [(CALLBACKS | SUBCLASSES)[case]()]
    trainer = make_trainer(
        strategy,
        max_epochs=3,
        logger=History(),
        callbacks=[*callbacks, hook_recorder(hooks)],
        enable_progress_bar="ProgressBar" in case,
        enable_checkpointing="Checkpoint" in case,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if case in SEARCHES:
            SEARCHES[case](tuner.Tuner(trainer), module)
        if module.fails:
            with pytest.raises(KeyError):
                trainer.fit(module)
        else:
            trainer.fit(module)
        if case == "BasePredictionWriter":
            trainer.predict(module)
    logged = {}
    for step, row in trainer.logger.rows:
        for name, value in row.items():
            is_measured = any(part in name for part in MEASURED)
            logged.setdefault(name, []).append((step, None if is_measured else value))
    files = {path.name: torch.load(path)["state_dict"] for path in folder.rglob("*.ckpt")}
    found = {"lr": module.lr, "batch_size": module.batch_size}
    return {"hooks": hooks, "weights": module.state_dict(), "files": files, "found": found}, logged


def test_no_callback_is_left_out():
    assert set(CALLBACKS) == set(stock.__all__)


@pytest.mark.parametrize("case", [*CALLBACKS, *SUBCLASSES, *SEARCHES])
def test_weights_hooks_and_logged_values_are_those_of_stock_lightning(case, tmp_path, monkeypatch):
    expected, expected_logged = outcome("auto", case, tmp_path / "stock", monkeypatch)
    for name, strategy in STRATEGIES.items():
        actual, logged = outcome(strategy(), case, tmp_path / name, monkeypatch)
        if name != "no blocks":
            # The chain logs figures of its own, in rows that repeat the epoch.
            logged = {key: logged[key] for key in expected_logged}
            logged["epoch"] = list(dict.fromkeys(logged["epoch"]))
            expected_logged["epoch"] = list(dict.fromkeys(expected_logged["epoch"]))
        assert_same(actual, expected, name)
        assert_same(logged, expected_logged, name)
