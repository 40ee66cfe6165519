"""Evaluation counts each sample once at any number of ranks."""

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torchmetrics import CatMetric, MeanMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from tests.engine.kit import make_trainer, rank, run_on, world_size
from tests.lightning.package import pl
from trainer import ChainStrategy, Refused
from trainer.blocks import Clip


def value(index):
    return (index.float() + 1).square()


class Scorer(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.mean, self.all, self.auroc = MeanMetric(), CatMetric(), BinaryAUROC()

    def training_step(self, batch, batch_idx):
        return self.weight * 0

    def validation_step(self, batch, batch_idx):
        self.mean.update(value(batch))
        self.all.update(value(batch))
        self.auroc.update(value(batch).sin().abs(), batch % 2)
        self.log("plain", value(batch).mean(), sync_dist=True)
        self.log("count", float(len(batch)), sync_dist=True, reduce_fx="sum")
        self.log("least", value(batch).min(), sync_dist=True, reduce_fx="min")
        self.log_dict({"metric": self.mean, "auroc": self.auroc})

    def on_validation_epoch_end(self):
        self.log("total", self.all.compute().sum())
        self.all.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def expected(size):
    index = torch.arange(size)
    mean, auroc = value(index).mean().item(), binary_auroc(value(index).sin().abs(), index % 2).item()
    total = value(index).sum().item()
    return {"plain": mean, "metric": mean, "count": size, "least": 1, "auroc": auroc, "total": total}


class Split(IterableDataset):
    def __iter__(self):
        return iter(range(rank(), 7, world_size()))


def evaluate_everything():
    loaders = [
        (size, DataLoader(range(size), batch)) for size, batch in ((2, 1), (2, 4), (5, 1), (7, 2), (13, 4))
    ]
    loaders += [
        (7, DataLoader(range(7), 2, shuffle=True)),
        (6, DataLoader(range(7), 2, drop_last=True)),
        (7, DataLoader(range(7), batch_sampler=BatchSampler(range(7), 2, False))),
        (7, DataLoader(range(7), 2, sampler=DistributedSampler(range(7), world_size(), rank()))),
        (7, DataLoader(Split(), 1)),
    ]
    results = [
        (size, make_trainer(ChainStrategy()).validate(Scorer(), data, verbose=False)[0])
        for size, data in loaders
    ]
    combined = pl.utilities.CombinedLoader([DataLoader(range(5), 2)], "sequential")
    trainer = make_trainer(ChainStrategy([Clip()]), max_epochs=2)
    trainer.fit(Scorer(), DataLoader(range(3)), combined)
    results.append((5, {name: value.item() for name, value in trainer.callback_metrics.items()}))
    return [*results, (5, trainer.test(Scorer(), combined, verbose=False)[0])]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_sample_counts_once(ranks):
    for results in run_on(ranks, evaluate_everything):
        for number, (size, metrics) in enumerate(results):
            assert metrics == pytest.approx(expected(size)), number


class Partial(Scorer):
    def on_validation_epoch_end(self):
        pass

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("unsynced", value(batch).mean())
        if 0 in batch:
            self.log("rare", 5.0, sync_dist=True)


def evaluate_two_loaders():
    loaders = [DataLoader(range(1)), DataLoader(range(3))]
    return make_trainer(ChainStrategy([Clip()])).validate(Partial(), loaders, verbose=False)


def test_several_loaders_and_names_that_one_rank_logs():
    for first, second in run_on(2, evaluate_two_loaders):
        assert first == {"unsynced/dataloader_idx_0": 1, "rare/dataloader_idx_0": 5}
        assert second == pytest.approx({"unsynced/dataloader_idx_1": 14 / 3, "rare/dataloader_idx_1": 5})


class FirstRankOnly(IterableDataset):
    def __iter__(self):
        return iter(range(0 if rank() else 2))


def evaluate_empty_streams():
    streams = [DataLoader(FirstRankOnly()), DataLoader(range(3)), DataLoader(FirstRankOnly())]
    return make_trainer(ChainStrategy([Clip()])).validate(Partial(), streams, verbose=False)


def test_a_stream_that_is_empty_on_one_rank():
    for results in run_on(2, evaluate_empty_streams):
        merged = {name: value for result in results for name, value in result.items() if "unsynced" in name}
        assert merged == pytest.approx(
            {f"unsynced/dataloader_idx_{n}": mean for n, mean in enumerate([2.5, 14 / 3, 2.5])}
        )


class Gathering(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def validation_step(self, batch, batch_idx):
        self.log("gathered", float(self.all_gather(batch).numel()))


def gather_uneven_batches():
    with pytest.raises(Refused, match="pad_evaluation=True"):
        make_trainer(ChainStrategy()).validate(Gathering(), DataLoader(range(3), 2))
    return make_trainer(ChainStrategy(pad_evaluation=True)).validate(
        Gathering(), DataLoader(range(3), 2), verbose=False
    )


def test_gathering_uneven_batches_is_refused_and_padding_serves_it():
    assert run_on(2, gather_uneven_batches) == [[{"gathered": 4}]] * 2
