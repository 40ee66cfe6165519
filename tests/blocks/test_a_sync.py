import time
from datetime import timedelta
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.blocks.harness import (
    Scripted,
    Task,
    adamw,
    assert_same,
    fit,
    random_tensors,
    rank,
    sgd,
    snapshot,
    trainer_for,
)
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Amp, ASync, Clip, Ema, GradientMerge, Lamb, Recompute
from trainer.blocks.a_sync.server import spread
from trainer.chain import Site, resolve
from trainer.chain.asynchronous.dispatcher import Ask, Dispatcher

SHAPES = {"a": (40, 30), "b": (30, 30), "c": (25, 30), "bias": (5,)}


def tensors(seed):
    return random_tensors(SHAPES, seed, dtype=torch.float64)


class Stepwise(Scripted):
    """Its gradient follows from the run's step and the weights, so one process can replay a serial run."""

    def __init__(self, optimizer):
        super().__init__(tensors(0), optimizer)
        self.steps, self.lags = [], []

    def training_step(self, batch, index):
        self.steps.append(self.global_step)
        pull = sum(weight.square().sum() for weight in self.parameters())
        return super().training_step(tensors(self.global_step + 1), index) + pull

    def on_train_batch_end(self, *_):
        self.lags.append(self.trainer.strategy.chain.metrics().get("staleness"))


def scheduled(model):
    optimizer = adamw()(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def serial(exchange, steps=12, save=None, **options):
    task = Stepwise(scheduled)
    blocks = [*exchange, Lamb(exclude_from_weight_decay="bias"), Clip(), Ema(decay=0.7), GradientMerge()]
    trainer = trainer_for(blocks, max_steps=steps, max_epochs=-1, **options)
    trainer.strategy.validate_every_n_steps = 4
    saved = save if save and save.exists() else None
    trainer.fit(task, DataLoader(range(12)), DataLoader([0] * 3, 3), ckpt_path=saved)
    if save:
        trainer.save_checkpoint(save)
    return snapshot(task.model), task.evaluated[-1], task.steps, task.lags


class Unequal(Task):
    """Each update subtracts 1. The last rank stays in its first batch until the others have made 30 steps."""

    def __init__(self, flag):
        super().__init__(nn.ParameterList(torch.zeros(4) for _ in range(3)), sgd(lr=1.0, momentum=0))
        self.flag, self.seen, self.lags = flag, [], []
        self.count = torchmetrics.SumMetric()

    def training_step(self, batch, index):
        if self.flag and self.global_step >= 30:
            self.flag.touch()
        while self.flag and rank() == 2 and not self.flag.exists():
            time.sleep(0.01)
        self.seen.append(int(batch))
        loss = sum(weight.sum() for weight in self.model)
        self.count.update(1)
        assert self.count.compute() <= len(self.seen)
        self.log("count", self.count, on_step=False, on_epoch=True, batch_size=1)
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=1)
        return loss

    def on_train_batch_end(self, *_):
        self.lags.append(self.trainer.strategy.chain.metrics()["staleness"])


def unequal(block, flag=None, data=range(9), **options):
    task, trainer = Unequal(flag), trainer_for([block], **{"max_epochs": -1} | options)
    trainer.fit(task, DataLoader(data))
    return {
        "step": trainer.global_step,
        "weights": snapshot(task.model),
        "seen": task.seen,
        "lags": task.lags,
    }


class Endless(IterableDataset):
    def __iter__(self):
        return iter(range(2 + rank()))


class Meddling(pl.Callback):
    """Saves and stops on whichever worker makes the step."""

    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 4:
            trainer.save_checkpoint(self.path)
        trainer.should_stop |= trainer.global_step == 10


class Lookups(Task):
    def __init__(self, optimizer):
        super().__init__(nn.Embedding.from_pretrained(torch.ones(20000, 8), False, sparse=True), optimizer)

    def training_step(self, batch, index):
        return self.model(torch.tensor([self.global_step % 3, 10 + self.global_step])).square().sum()

    def on_train_batch_start(self, *_):
        self.before = getattr(self, "before", self.trainer.strategy.ranks.bytes_sent)

    def on_train_batch_end(self, *_):
        self.sent = self.trainer.strategy.ranks.bytes_sent - self.before


def lookups(blocks, optimizer):
    task = Lookups(optimizer)
    fit(task, range(12), blocks, max_steps=12)
    return task.model.weight.detach(), task.sent


class Overflowing(Unequal):
    def training_step(self, batch, index):
        return super().training_step(batch, index) * (torch.inf if self.global_step == 4 else 1)


def overflowing():
    task = Overflowing(None)
    fit(task, range(3), [ASync(), Amp(dtype="fp16", master_weights=True, init_loss_scaling=8)])
    return snapshot(task.model)


class Gathering(Unequal):
    def training_step(self, batch, index):
        return self.all_gather(super().training_step(batch, index))


class Clamping(Unequal):
    def on_train_epoch_end(self):
        self.model[1].data.clamp_(min=-1)


def clamping():
    with mock.patch.object(Site, "say") as say:
        fit(Clamping(None), range(3), [ASync(max_staleness=0)], max_epochs=2)
        fit(Unequal(None), range(3), [ASync(), Ema()], [0], max_epochs=2)
    return [call.args[0] for call in say.call_args_list if "besides the optimizer" in call.args[0]]


def by_clock():
    task = Unequal(None)
    fit(task, range(4), [ASync()], [0], val_check_interval=timedelta(microseconds=1))
    return [-int(weights["0"][0]) for weights in task.evaluated]


def geo():
    task = Stepwise(sgd(lr=0.01))
    fit(task, range(20), [ASync(k_steps=2, max_staleness=0)], max_steps=13)
    return snapshot(task.model), task.steps


SPARSE_ADAM = lambda model: torch.optim.SparseAdam(model.parameters(), lr=0.1)  # noqa: E731


def everything(folder):
    one_at_a_time = [ASync(max_staleness=0)]
    every_fifth = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1)
    timed = ModelCheckpoint(folder, "clock", train_time_interval=timedelta(microseconds=1))
    serial(one_at_a_time, 5, folder / "serial.ckpt")
    results = {
        "serial": serial(one_at_a_time),
        "resumed": serial(one_at_a_time, save=folder / "serial.ckpt"),
        "unequal": unequal(ASync(), folder / "flag", max_steps=40, max_time={"hours": 1}),
        "unequal geo": unequal(ASync(k_steps=2), folder / "geo flag", max_steps=40),
        "bounded": unequal(ASync(max_staleness=1), max_steps=40),
        "epochs": unequal(ASync(), max_epochs=3),
        "stream": unequal(ASync(), data=Endless(), max_steps=20),
        "saving": unequal(ASync(), max_steps=11, enable_checkpointing=True, callbacks=[every_fifth, timed]),
        "meddling": unequal(ASync(), max_steps=1000, callbacks=[Meddling(folder / "own.ckpt")]),
        "rows": [lookups(one_at_a_time, optimizer) for optimizer in (sgd(), SPARSE_ADAM)],
        "geo rows": lookups([ASync(k_steps=2)], sgd(momentum=0)),
        "overflowing": overflowing(),
        "geo": geo(),
        "by clock": by_clock(),
        "clamping": clamping(),
    }
    with pytest.raises((Refused, RuntimeError)) as failure:
        fit(Gathering(None), range(3), [ASync()])
    return results | {"failure": str(failure.value)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("a_sync")


@pytest.fixture(scope="module")
def results(folder):
    by_rank = on_ranks(3, everything, folder)
    return {name: [result[name] for result in by_rank] for name in by_rank[0]}


def assert_updates(weights, count):
    assert_same(list(weights.values()), [torch.full((4,), -float(count))] * 3)


@pytest.mark.parametrize("name", ["serial", "resumed"])
def test_without_staleness_the_servers_make_the_steps_of_one_process(results, name):
    expected = serial([])
    for *models, steps, lags in results[name]:
        torch.testing.assert_close(models, list(expected[:2]), rtol=0, atol=1e-12)
        assert steps and set(lags) == {0}
    made = sorted(step for result in results[name] for step in result[2])
    assert made == expected[2][10 * (name == "resumed") :]


def test_fast_workers_pass_epochs_while_one_is_stuck(results):
    runs = results["unequal"]
    assert sum(len(run["seen"]) for run in runs) == 40
    assert runs[2]["lags"][0] >= 28
    for run in runs:
        assert run["step"] == 40
        assert_updates(run["weights"], 40)
    assert len(results["unequal geo"][2]["seen"]) <= 10


def test_staleness_keeps_its_bound(results):
    assert max(lag for run in results["bounded"] for lag in run["lags"]) <= 1
    assert_updates(results["bounded"][0]["weights"], 40)


def test_a_run_in_epochs_reads_each_sample_once_an_epoch(results):
    assert sorted(sample for run in results["epochs"] for sample in run["seen"]) == sorted([*range(9)] * 3)
    assert_updates(results["epochs"][0]["weights"], 27)


def test_each_worker_reads_its_stream_round_after_round(results):
    for of_rank, run in enumerate(results["stream"]):
        assert run["seen"] == [count % (2 + of_rank) for count in range(len(run["seen"]))]
        assert_updates(run["weights"], 20)


def test_a_checkpoint_holds_exactly_the_updates_that_it_counts(results, folder):
    steps = []
    for name in ("step=5", "step=10", "own", "clock"):
        saved = torch.load(folder / f"{name}.ckpt", weights_only=True)
        assert_updates(saved["state_dict"], saved["global_step"])
        steps.append(saved["global_step"])
    assert steps[:2] == [5, 10] and steps[2] >= 4


def test_validation_by_the_clock_synchronizes_the_workers(results):
    first, *others = results["by clock"]
    assert others == [first] * 2 and first[-1] == 12


def test_one_worker_can_stop_all(results):
    [step] = {run["step"] for run in results["meddling"]}
    assert 10 <= step < 1000
    assert_updates(results["meddling"][0]["weights"], step)


def test_only_touched_rows_travel(results):
    for number, optimizer in enumerate((sgd(), SPARSE_ADAM)):
        for runs in results["rows"]:
            torch.testing.assert_close(runs[number][0], lookups([], optimizer)[0])
            assert runs[number][1] < 4 * 20000 * 8 / 10
    for table, sent in results["geo rows"]:
        assert (table != 1).any(dim=1).nonzero().view(-1).tolist() == [0, 1, 2, *range(10, 22)]
        assert sent < 4 * 20000 * 8 / 10


def test_a_step_that_overflows_is_not_pushed(results):
    for weights in results["overflowing"]:
        assert_updates(weights, 8)


def test_geo_follows_the_formulas(results):
    makers = {step: worker for worker, (_, steps) in enumerate(results["geo"]) for step in steps}
    assert sorted(makers) == list(range(13)) and set(makers.values()) == {0, 1, 2}
    for name, served in tensors(0).items():
        w, o, u, made = [served] * 3, [served] * 3, [0] * 3, [0] * 3
        for step, i in sorted(makers.items()):
            if made[i] % 2 == 0:
                w[i], o[i] = w[i] + served - o[i], served
            u[i] = 0.9 * u[i] + tensors(step + 1)[name] + 2 * w[i]
            w[i], made[i] = w[i] - 0.01 * u[i], made[i] + 1
            if made[i] % 2 == 0 or step == 12:
                change = (w[i] - o[i]) / 3
                o[i], served = o[i] + change, served + change
        for weights, _ in results["geo"]:
            torch.testing.assert_close(weights[name], served, rtol=0, atol=1e-12)


def test_a_collective_in_a_batch_is_refused_and_nobody_hangs(results):
    assert any("their own pace" in failure for failure in results["failure"])


def test_a_change_that_the_servers_overwrite_is_reported(results):
    [message] = results["clamping"][0]
    assert "changed model.1" in message


def test_a_worker_does_not_wait_for_ever_for_its_turn():
    with pytest.raises(RuntimeError, match="worker 0 made no step"):
        Dispatcher(2, 0, most_overlaps=0).answer(1, Ask(1, 1, False), False, patience=0)


def test_the_servers_get_even_shares():
    weights = {name: nn.Parameter(weight) for name, weight in tensors(0).items()}
    assert spread(weights, 3) == {"a": 0, "b": 1, "c": 2, "bias": 2}


def test_a_planned_recompute_and_a_single_process_are_refused():
    for planned in (Recompute(budget=0.5), Recompute(offload="disk")):
        assert "recompute needs the ranks to agree on a plan" in resolve([ASync(), planned]).problems[0]
    with pytest.raises(Refused, match="a_sync needs at least 2 processes"):
        fit(Unequal(None), range(3), [ASync()])
