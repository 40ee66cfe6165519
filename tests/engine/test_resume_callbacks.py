"""What Lightning's own callbacks change or decide survives a resume from any step, the last included."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from tests.engine.kit import Points, Run, SaveAtBoundaries, assert_same, make_trainer, run_on, world_size
from tests.lightning.package import pl
from trainer import ChainStrategy, Refused
from trainer.blocks import Clip

stock = pl.callbacks


class Small(pl.LightningModule):
    def __init__(self, norm=True):
        super().__init__()
        torch.manual_seed(1)
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6) if norm else nn.Tanh())
        self.head, self.seen = nn.Linear(6, 1), []

    def loss(self, batch):
        return (self.head(self.backbone(batch[0])) - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[2].tolist())
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, momentum=0.9)


class ThawsBatchNorm(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.backbone)
            optimizer.add_param_group({"params": module.backbone.parameters(), "lr": 0.01})


def case(callback, epochs=3, norm=True, validates=True, **trainer):
    return Run(
        module=lambda: Small(norm),
        data=lambda: DataLoader(Points(8), 4 // world_size(), shuffle=True),
        validation=(lambda: DataLoader(Points(4, augment=False), 4)) if validates else None,
        callbacks=lambda: [callback()],
        trainer={"max_epochs": epochs, "num_sanity_val_steps": 0, **trainer},
    )


def swa():
    return stock.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=3)


def stopper(**options):
    return lambda: stock.EarlyStopping("val_loss", **{"min_delta": 10, "patience": 1} | options)


def pruning(**options):
    options = {"amount": 0.2, "use_lottery_ticket_hypothesis": False} | options
    return lambda: stock.ModelPruning("l1_unstructured", parameter_names=["weight"], **options)


CASES = {
    "fine-tuning": case(ThawsBatchNorm),
    "backbone": case(lambda: stock.BackboneFinetuning(1)),
    "swa": case(swa, norm=False),
    "swa with batch norm": case(swa, validates=False),
    "weight averaging": case(stock.WeightAveraging, epochs=2),
    "ema at epoch ends": case(lambda: stock.EMAWeightAveraging(decay=0.5, update_starting_at_epoch=0), 2),
    "early stopping": case(stopper(), epochs=9),
    "early stopping in an epoch": case(stopper(patience=2), epochs=9, val_check_interval=1),
    "early stopping before min_epochs": case(stopper(), epochs=9, min_epochs=3),
    "pruning": case(pruning(), epochs=2, validates=False),
    "pruning that keeps masks": case(pruning(make_pruning_permanent=False), epochs=2),
    "spikes": case(lambda: stock.SpikeDetection(window=3, rtol=1e3), epochs=2),
}


def result(outcome):
    callback = outcome.trainer.callbacks[0]
    own = callback.running_mean.compute() if isinstance(callback, stock.SpikeDetection) else None
    optimizer = outcome.trainer.optimizers[0].state_dict()
    # The other ranks' buffers count only through the metrics.
    module = outcome.module
    weights = dict(module.named_parameters() if module.global_rank else module.state_dict())
    return outcome.trainer.global_step, weights, optimizer, own


def assert_ends_alike(run, path, whole):
    resumed = run.fit(path)
    assert_same(result(resumed), result(whole), str(path))
    if resumed.module.seen:
        assert_same(dict(resumed.trainer.callback_metrics), dict(whole.trainer.callback_metrics), str(path))
    assert [line for line in resumed.said if line not in whole.said and "lottery" not in line] == []
    return resumed


def check_every_step(name, folder):
    run = CASES[name]
    whole = run.fit(callbacks=[SaveAtBoundaries(folder)])
    whole.trainer.save_checkpoint(f"{folder}/finished.ckpt")
    for path in whole.saves:
        resumed = assert_ends_alike(run, path, whole)
    assert resumed.module.seen == []


@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in CASES), ("weight averaging", 2)])
def test_from_every_step_and_from_the_end(name, ranks, tmp_path):
    run_on(ranks, check_every_step, name, tmp_path)


@pytest.mark.parametrize("name", ["swa", "swa with batch norm", "ema at epoch ends", "pruning"])
def test_a_run_that_max_steps_ended_goes_on_from_its_live_weights(name, tmp_path):
    run, path = CASES[name], None
    whole = run.fit()
    for stop in range(1, 2 * run.trainer["max_epochs"] + 1):
        # The second fit has nothing to train, and must lose nothing.
        for _ in range(2):
            run.fit(path, max_steps=stop).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert_ends_alike(run, path, whole)


@pytest.mark.parametrize("name", ["swa with batch norm", "ema at epoch ends"])
def test_from_a_model_checkpoint_after_each_validation(name, tmp_path):
    run = CASES[name].but(validation=CASES["swa"].validation)
    run = run.but(trainer=run.trainer | {"val_check_interval": 1})
    whole = run.fit(callbacks=[stock.ModelCheckpoint(tmp_path, save_top_k=-1, save_on_train_epoch_end=False)])
    for path in list(whole.saves)[-4:]:
        assert_ends_alike(run, path, whole)


def test_the_last_step_before_max_steps_still_leads_to_the_average(tmp_path):
    run = CASES["ema at epoch ends"].but(trainer={"max_steps": 3})
    whole = run.fit(callbacks=[SaveAtBoundaries(tmp_path)])
    assert_ends_alike(run, tmp_path / "3.ckpt", whole)


def test_swa_with_batch_norm_ends_as_in_plain_lightning():
    def fit(strategy):
        module = Small()
        trainer = make_trainer(strategy, max_epochs=3, callbacks=[swa()], limit_val_batches=0)
        trainer.fit(module, DataLoader(Points(12, augment=False), 4))
        return module.state_dict()

    torch.testing.assert_close(fit(ChainStrategy([Clip(max=1e30)], exact_resume=True)), fit("auto"))


def test_early_stopping_follows_the_users_present_settings(tmp_path):
    CASES["early stopping"].fit().trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    again = CASES["early stopping"].fit(path)
    assert "did not improve in the last 1 records" in again.trainer.strategy.resume_state.stopped_early
    patient = case(stopper(patience=3), epochs=9)
    assert assert_ends_alike(patient, path, patient.fit()).trainer.global_step == 8
    assert case(pl.Callback, epochs=3).fit(path).trainer.global_step == 6

    case(stopper(stopping_threshold=1e9)).fit().trainer.save_checkpoint(path)
    assert case(stopper(stopping_threshold=1e9)).fit(path).trainer.global_step == 2
    assert case(stopper(stopping_threshold=-1.0)).fit(path).trainer.global_step > 2


def test_a_timer_that_has_run_out_trains_no_further(tmp_path):
    stopped = case(lambda: stock.Timer({"seconds": 1e-6})).fit()
    stopped.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert case(lambda: stock.Timer({"seconds": 1e-6})).fit(path).module.seen == []
    assert case(lambda: stock.Timer({"days": 1})).fit(path).trainer.global_step == 6


@pytest.mark.parametrize(
    ("run", "longer", "notice"),
    [
        (case(swa, epochs=2), {"max_epochs": 4}, "first or last epoch has moved"),
        (case(pruning(use_lottery_ticket_hypothesis=True), epochs=1), {"max_epochs": 2}, "lottery"),
    ],
)
def test_what_cannot_be_exact_is_announced(run, longer, notice, tmp_path):
    run.fit().trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert any(notice in line for line in run.fit(path, **longer).said)


class WithLoader(Small):
    batch_size = 4

    def train_dataloader(self):
        return DataLoader(Points(8), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(4, augment=False), 4)


@pytest.mark.parametrize("finder", ["LearningRateFinder", "BatchSizeFinder"])
def test_a_finder_is_refused_on_resume(finder, tmp_path):
    case(pl.Callback).fit(max_steps=1).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    with pytest.raises(Refused, match=f"{finder} cannot run in a resumed fit"):
        trainer = make_trainer(
            ChainStrategy(exact_resume=True), callbacks=[getattr(stock, finder)()], max_steps=3
        )
        trainer.fit(WithLoader(True), ckpt_path=path)


def scheduled(factor):
    class Scheduled(Small):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": LambdaLR(optimizer, factor), "interval": "step"}]

    return case(pl.Callback).but(module=Scheduled)


@pytest.mark.parametrize("older_checkpoint", [False, True])
def test_a_schedule_is_judged_by_the_values_of_its_function(older_checkpoint, tmp_path):
    scheduled(lambda step: 1 / (step + 2)).fit(max_steps=3).trainer.save_checkpoint(path := tmp_path / "a")
    if older_checkpoint:
        checkpoint = torch.load(path)
        del checkpoint["chain"]["built"]["has_functions"]
        checkpoint["chain"]["built"]["schedulers"] = ["a digest of another kind"]
        torch.save(checkpoint, path)
    reworded = scheduled(lambda step: 2 / (2 * step + 4))
    assert_ends_alike(reworded, path, reworded.fit())
    # The same constants, and another operator.
    changed = scheduled(lambda step: 1 * (step + 2)).fit(path, max_steps=4)
    assert any("computed anew" in line for line in changed.said)
    assert [row["lr"] for _, row in changed.rows if "lr" in row] == [0.05 * 5]
