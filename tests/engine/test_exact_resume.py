"""A resumed run has the bits, metrics and history of one that never stopped."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

from tests.engine.kit import (
    Net,
    Points,
    Run,
    SaveAtBoundaries,
    assert_continues,
    assert_same,
    check_every_resume,
    each_epoch,
    on_plateau,
    rank,
    run_on,
    shuffled,
    world_size,
)
from tests.lightning.package import pl
from trainer.blocks import Amp, Clip, Dgc, Ema, GradientMerge, Lamb, Lars, Recompute


def momentum(params):
    return torch.optim.SGD(params, 0.02, momentum=0.9)


OVERFLOWING = {"dtype": "fp16", "init_loss_scaling": 2.0**17, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.1}
DGC = Dgc(sparsity=[0.5, 0.8], rampup_step=4, min_numel=32)
EVERYTHING = [Recompute(), Lamb(), DGC, Ema(decay=0.9), Clip(max=0.5), GradientMerge(k_steps=2)]
CHAINS = {
    "plain": Run(),
    "fp16": Run([Amp(**OVERFLOWING, incr_every_n_steps=2, incr_ratio=10), Ema(decay=0.9)]),
    "masters": Run(
        [Amp(dtype="bf16", master_weights=True), Lamb(), Ema(decay=0.9), GradientMerge(k_steps=3)]
    ),
    "momentum": Run([DGC, Clip()], module=lambda: Net(momentum, each_epoch)),
    "lars": Run([Lars(), Recompute()], module=lambda: Net(momentum, on_plateau)),
    "everything": Run([*EVERYTHING, Amp(**OVERFLOWING, master_weights=True)], trainer={"max_epochs": 3}),
}


def resume_chain(name, folder):
    return check_every_resume(CHAINS[name], folder)[0]


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 1) for name in CHAINS] + [("everything", 2), ("fp16", 3), ("momentum", 3)],
)
def test_from_every_step(name, ranks, tmp_path):
    first, *others = run_on(ranks, resume_chain, name, tmp_path)
    for other in others:
        assert_same(other["weights"], {key: first["weights"][key] for key in other["weights"]})
    if name in ("fp16", "everything"):
        assert 0 < first["blocks"][0][0]["skipped"] < first["step"]


def model_checkpoints(folder):
    keep = {"save_top_k": -1, "dirpath": folder}
    return [
        pl.callbacks.ModelCheckpoint(filename="batch-{step}", every_n_train_steps=1, **keep),
        pl.callbacks.ModelCheckpoint(filename="validation-{step}", save_on_train_epoch_end=False, **keep),
        pl.callbacks.ModelCheckpoint(
            filename="epoch-{step}", save_on_train_epoch_end=True, monitor="val_loss", **keep
        ),
    ]


def plateau_each_step(optimizer):
    return on_plateau(optimizer) | {"interval": "step", "strict": False}


RHYTHMS = {
    "epochs": Run([Ema(decay=0.9)], module=lambda: Net(schedule=on_plateau)),
    "every 3 steps": Run(
        [Ema(decay=0.9)],
        module=lambda: Net(schedule=plateau_each_step),
        strategy={"validate_every_n_steps": 3},
    ),
    "inside a window": Run(
        [GradientMerge(k_steps=3), Ema(decay=0.9)],
        module=lambda: Net(schedule=each_epoch),
        trainer={"val_check_interval": 2, "log_every_n_steps": 2},
    ),
    "across epochs": Run(trainer={"val_check_interval": 3, "check_val_every_n_epoch": None, "max_steps": 8}),
}


def resume_model_checkpoints(name, folder):
    check_every_resume(RHYTHMS[name], folder, model_checkpoints(folder), every=world_size())


@pytest.mark.parametrize(("name", "ranks"), [(name, 1) for name in RHYTHMS] + [("inside a window", 2)])
def test_from_every_model_checkpoint(name, ranks, tmp_path):
    run_on(ranks, resume_model_checkpoints, name, tmp_path)
    assert {path.name.split("-")[0] for path in tmp_path.iterdir()} == {"batch", "validation", "epoch"}


class Restless(Net):
    """Changes something in each hook that a stop can make run twice, or not at all."""

    def __init__(self):
        super().__init__(schedule=each_epoch)
        self.epochs_begun, self.temperature = 0, None
        self.rng = {"mix": np.random.default_rng(rank())}
        self.register_buffer("epochs_ended", torch.zeros(()))
        self.register_buffer("validations", torch.zeros(()))
        self.register_buffer("drift", torch.zeros(()), persistent=False)

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.temperature = 1 + self.current_epoch + torch.rand(()).item()
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        self.last.bias.data += 0.01
        if self.current_epoch == 0:
            self.layers[0].eval()
            self.first.bias.requires_grad_(False)

    def loss(self, batch):
        state = self.epochs_begun + self.epochs_ended + self.validations + self.drift
        return super().loss(batch) * self.temperature_now() * (1 + 0.1 * state)

    def temperature_now(self):
        return self.temperature + self.rng["mix"].random() if self.training else 1.0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.drift += 0.1
        self.last.weight.data *= 0.99

    def on_validation_end(self):
        self.validations += 1

    def on_train_epoch_end(self):
        self.epochs_ended += 1
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_begun"] = self.epochs_begun

    def on_load_checkpoint(self, checkpoint):
        self.epochs_begun = checkpoint.pop("epochs_begun")


class Jitter(pl.Callback):
    def __init__(self):
        self.rng, self.counts = random.Random(0), {"starts": 0, "ends": 0}

    def on_train_epoch_start(self, trainer, module):
        self.counts["starts"] += 1

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0].add_(self.rng.random())

    def on_train_epoch_end(self, trainer, module):
        self.counts["ends"] += 1

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = dict(state)


RESTLESS = Run(module=Restless, callbacks=lambda: [Jitter(), pl.callbacks.LearningRateMonitor("epoch")])


def resume_restless(folder):
    savers = [SaveAtBoundaries(folder), *model_checkpoints(folder)]
    check_every_resume(RESTLESS, folder, savers, every=1 if world_size() == 1 else 4)


@pytest.mark.parametrize("ranks", [1, 2])
def test_hooks_act_once(ranks, tmp_path):
    run_on(ranks, resume_restless, tmp_path)


class SaveIn(pl.Callback):
    def __init__(self, hook, folder):
        self.count = 0

        def save(trainer, *args):
            if not trainer.sanity_checking:
                self.count += 1
                trainer.save_checkpoint(Path(folder) / f"{hook}-{self.count}.ckpt")

        setattr(self, hook, save)


@pytest.mark.parametrize(
    ("hook", "run"),
    [
        ("on_train_start", Run()),
        ("on_train_batch_start", Run([GradientMerge()])),
        ("on_train_epoch_start", Run()),
        ("on_train_epoch_end", RESTLESS),
        ("on_train_end", Run()),
    ],
)
def test_from_a_callbacks_own_hook(hook, run, tmp_path):
    check_every_resume(run, tmp_path, [SaveIn(hook, tmp_path)])


def test_a_validation_that_was_under_way_is_done_again(tmp_path):
    run = Run([Ema(decay=0.9)], module=lambda: Net(schedule=on_plateau))
    whole = run.fit(callbacks=[SaveIn("on_validation_batch_end", tmp_path)])
    for path in list(whole.saves)[1::3]:
        assert_same(run.fit(path).state(), whole.state())


def test_a_batch_that_failed_is_done_again(tmp_path):
    class Failing(Net):
        def training_step(self, batch, batch_idx):
            if self.global_step == 2:
                raise KeyError("failed")
            return super().training_step(batch, batch_idx)

    with pytest.raises(KeyError):
        Run(module=Failing).fit(
            callbacks=[pl.callbacks.ModelCheckpoint(tmp_path, "failed", save_on_exception=True)]
        )
    resumed = Run().fit(tmp_path / "failed.ckpt")
    assert resumed.module.seen == Run().fit().module.seen[2:]
    assert any("middle of a batch" in line for line in resumed.said)


def extend(name, folder):
    run = {"everything": CHAINS["everything"], "restless": RESTLESS, "plateau": RHYTHMS["epochs"]}[name]
    whole = run.fit(callbacks=[SaveAtBoundaries(folder)])
    for stop in range(1, min(6, whole.trainer.global_step), world_size()):
        stopped = run.fit(
            callbacks=[pl.callbacks.ModelCheckpoint(folder, f"end{stop}", save_on_train_epoch_end=True)],
            max_steps=stop,
        )
        stopped.trainer.save_checkpoint(after := Path(folder) / "after.ckpt")
        rows, seen = whole.saves[f"{folder}/{stop}.ckpt"]
        assert_continues(run, whole, after, rows, seen)
        assert_same(run.fit(Path(folder) / f"end{stop}.ckpt").state(), whole.state(), f"end{stop}")


@pytest.mark.parametrize(("name", "ranks"), [("restless", 1), ("plateau", 1), ("everything", 2)])
@pytest.mark.long
def test_a_run_that_ended_at_max_steps_is_extended(name, ranks, tmp_path):
    run_on(ranks, extend, name, tmp_path)


def test_a_run_stopped_at_every_step_in_turn(tmp_path):
    run, path = CHAINS["everything"], None
    whole = run.fit()
    for stop in range(1, whole.trainer.global_step + 1):
        # The second fit of each pair has nothing to do, and must lose nothing.
        for _ in range(2):
            part = run.fit(path, max_steps=stop)
            part.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    assert_same(part.state(), whole.state())


def test_a_request_to_stop_waits_for_the_update(tmp_path):
    class Stop(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = True

    run = Run([GradientMerge(k_steps=3)], validation=None)
    stopped = run.fit(callbacks=[Stop()])
    assert (stopped.trainer.global_step, len(stopped.module.seen)) == (1, 3)
    stopped.trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_same(run.fit(tmp_path / "last.ckpt").state(), run.fit().state())


def test_a_checkpoint_after_a_validation_call_still_continues_the_fit(tmp_path):
    run = CHAINS["everything"]
    stopped = run.fit(max_steps=3)
    stopped.trainer.validate(stopped.module, run.validation(), verbose=False)
    stopped.trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_same(run.fit(tmp_path / "last.ckpt").state(), run.fit().state())


class Adversarial(Net):
    """Two optimizers, gradients that wait a batch, and a buffer that each rank keeps for itself."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.register_buffer("baseline", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.baseline.lerp_(loss.detach(), 0.5)
        self.manual_backward(loss * (1 + self.baseline.item()))
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        body = [param for name, param in self.named_parameters() if not name.startswith("last")]
        optimizers = [torch.optim.Adam(body, 0.01), torch.optim.Adam(self.last.parameters(), 0.02)]
        return optimizers, [each_epoch(optimizers[0])]


class Thaw(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.first)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.first, optimizer)


def trainable(params):
    return torch.optim.Adam([param for param in params if param.requires_grad], 0.02)


class AddsAGroup(Net):
    def __init__(self):
        super().__init__(trainable, None)
        self.first.requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2:
            self.trainer.optimizers[0].add_param_group(
                {"params": self.first.requires_grad_().parameters(), "lr": 0.1}
            )


class Scored(Net):
    def __init__(self):
        super().__init__()
        self.scores = MetricCollection([BinaryPrecision(), BinaryRecall(), BinaryAUROC()], prefix="train/")
        self.values = CatMetric()

    def training_step(self, batch, batch_idx):
        self.scores.update(batch[0][:, 0].sigmoid(), batch[2] % 2)
        self.values.update(batch[0][:, 0])
        self.log_dict(self.scores, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_start(self):
        self.values.reset()

    def on_train_epoch_end(self):
        self.log("median", self.values.compute().median())


class OwnNoise(Points):
    def __init__(self):
        super().__init__(4)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        x, y, index = super().__getitem__(index)
        return x + self.rng.random(), y, index


class Growing(pl.LightningDataModule):
    def train_dataloader(self):
        indices = torch.randperm(40)[: 8 + 2 * self.trainer.current_epoch].tolist()
        return DataLoader(torch.utils.data.Subset(Points(40), indices), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(4), batch_size=4)


class Estimating(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Lazy(Net):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.LazyLinear(8)


class Counting(Net):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return None


class Sparse(Net):
    def __init__(self):
        super().__init__(momentum)
        self.table = torch.nn.Embedding(14, 1, sparse=True)

    def loss(self, batch):
        return super().loss(batch) + self.table(batch[2]).square().mean()


MODULES = {
    "manual": Run([Clip(), Ema(decay=0.9)], module=Adversarial, strategy={"validate_every_n_steps": 4}),
    "finetuning": Run(
        [Lamb()], lambda: Net(trainable, None), callbacks=lambda: [Thaw()], trainer={"max_epochs": 3}
    ),
    "added group": Run(module=AddsAGroup),
    "metrics": Run(module=Scored),
    "early stopping": Run(
        callbacks=lambda: [pl.callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)],
        trainer={"max_epochs": 9},
    ),
    "growing window": Run(callbacks=lambda: [pl.callbacks.GradientAccumulationScheduler({1: 3})]),
    "swa": Run(
        [Lamb()],
        lambda: Net(schedule=each_epoch),
        callbacks=lambda: [
            pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2, device=None)
        ],
        data=lambda: shuffled(batch_size=7),
        trainer={"max_epochs": 4},
    ),
    "weight averaging": Run(callbacks=lambda: [pl.callbacks.EMAWeightAveraging(decay=0.5)]),
    "lazy": Run([Ema(), Lamb()], module=Lazy, trainer={"num_sanity_val_steps": 0}),
    "no optimizer": Run(module=Counting, validation=None),
    "sparse": Run([GradientMerge(k_steps=3)], module=Sparse),
    "lbfgs": Run(
        [Ema()], module=lambda: Net(lambda params: torch.optim.LBFGS(params, 0.1, max_iter=2), None)
    ),
    "own buffers": Run(strategy={"broadcast_buffers": False}),
    "validation noise": Run(validation=lambda: DataLoader(OwnNoise(), batch_size=2)),
    "noisy validation workers": Run(
        data=lambda: shuffled(batch_size=14),
        validation=lambda: DataLoader(Points(2), num_workers=1, persistent_workers=True),
    ),
    "validation workers": Run(
        data=lambda: shuffled(batch_size=14),
        validation=lambda: DataLoader(Points(2, augment=False), num_workers=1, persistent_workers=True),
    ),
    "reloading": Run(
        module=Estimating, data=Growing, trainer={"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5}
    ),
}


def resume_module(name, folder):
    whole = MODULES[name].fit(callbacks=[SaveAtBoundaries(folder)])
    saves = list(whole.saves.items())
    for path, (rows, seen) in saves[:: world_size()]:
        assert_continues(MODULES[name], whole, path, rows, seen)
    return len(saves)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 1) for name in MODULES if name != "own buffers"]
    + [("manual", 2), ("added group", 2), ("own buffers", 2)],
)
@pytest.mark.long
def test_modules_and_callbacks_of_many_kinds(name, ranks, tmp_path):
    assert min(run_on(ranks, resume_module, name, tmp_path)) >= 2


def first_draws():
    class Drawing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append([torch.rand(()).item(), random.random(), np.random.rand()])

    pl.seed_everything(0, verbose=False)
    return Run(module=Drawing).fit(max_steps=2).module.seen[::2]


def test_each_rank_and_batch_has_its_own_random_numbers():
    draws = [value for own in run_on(2, first_draws) for batch in own for value in batch]
    assert len(set(draws)) == 12


def test_validation_does_not_change_training():
    often = Run([Ema()], strategy={"validate_every_n_steps": 1}).fit()
    assert_same(often.module.state_dict(), Run(validation=None).fit().module.state_dict())


def steps_validated(run):
    return [step + 1 for step, row in run.fit().rows if "val_loss" in row]


def test_validate_every_n_steps_counts_updates_across_epochs():
    run = Run([GradientMerge()], strategy={"validate_every_n_steps": 3}, trainer={"max_epochs": 5})
    assert steps_validated(run) == [3, 6, 9]
