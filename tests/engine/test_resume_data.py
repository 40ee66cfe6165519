"""Exact resume for every kind of loader."""

import os
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from tests.engine.kit import (
    Net,
    Points,
    Run,
    SaveAtBoundaries,
    assert_same,
    check_every_resume,
    each_epoch,
    noise,
    rank,
    run_on,
    sample,
    shuffled,
    world_size,
)
from tests.lightning.package import pl
from tests.processes import CONTEXT
from trainer import Refused
from trainer.blocks import GradientMerge


def permutation(seed, size=10):
    return np.random.default_rng(seed).permutation(size).tolist()


class CountsEpochs:
    """A sampler with hidden state."""

    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 10

    def __iter__(self):
        self.epoch += 1
        return iter(permutation(self.epoch))


class Bookmarked:
    """Resumes once from a loaded state, and does not rewind at the end of a pass."""

    def __init__(self):
        self.epoch = self.given = self.start = 0

    def indices(self):
        return permutation(self.epoch)

    def __iter__(self):
        self.given, self.start = self.start, 0
        for index in self.indices()[self.given :]:
            self.given += 1
            yield index
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given}

    def load_state_dict(self, state):
        self.epoch, self.start = state["epoch"], state["given"]
        self.given = self.start


class Buckets:
    """A batch sampler that fills one list again and again."""

    def __len__(self):
        return 3

    def __iter__(self):
        order, batch = random.sample(range(10), 10), []
        for start, end in ((0, 2), (2, 7), (7, 10)):
            batch[:] = order[start:end]
            yield batch


class Mining:
    """Draws by weights that training changes."""

    def __init__(self):
        self.weights = torch.ones(10)

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(torch.multinomial(self.weights, 10, replacement=True).tolist())

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class Miner(Net):
    def training_step(self, batch, batch_idx):
        self.trainer.train_dataloader.sampler.weights[batch[2]] *= 0.1
        return super().training_step(batch, batch_idx)


class OwnNoise(Points):
    def __init__(self):
        super().__init__(10)
        self.transforms = [{"rng": np.random.default_rng()}]

    def __getitem__(self, index):
        return sample(index, self.transforms[0]["rng"].random())


def own_share(indices):
    worker = get_worker_info()
    indices = indices[rank() :: world_size()]
    return indices[worker.id :: worker.num_workers] if worker else indices


class Stream(IterableDataset):
    def __init__(self, size=11):
        self.size = size

    def __iter__(self):
        indices = own_share(list(range(self.size)))
        return (sample(index, noise()) for index in random.sample(indices, len(indices)))


class SizedStream(Stream):
    def __len__(self):
        return self.size


class Overstated(Stream):
    def __len__(self):
        return 3 * self.size


class Splits(pl.LightningDataModule):
    def setup(self, stage):
        self.dataset = OwnNoise()

    def train_dataloader(self):
        return DataLoader(Subset(self.dataset, range(7)), 4)

    def val_dataloader(self):
        return DataLoader(Subset(self.dataset, torch.randperm(10)[:2].tolist()), 2)


class CountingStream(IterableDataset):
    def __init__(self):
        self.epoch, self.rng = 0, random.Random(0)

    def __iter__(self):
        for index in own_share(permutation(self.epoch)):
            yield sample(index, self.rng.random())
        self.epoch += 1


class StatefulStream(Bookmarked, IterableDataset):
    def indices(self):
        return own_share(super().indices())

    def __iter__(self):
        return (sample(index, noise()) for index in super().__iter__())


class ToldItsEpoch(StatefulStream):
    def __iter__(self):
        epoch = self.epoch
        yield from super().__iter__()
        self.epoch = epoch


class Teller(Net):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.epoch = 10 * self.current_epoch


class Batches:
    """A loader that is not torch's, and that advances when it is asked for an iterator."""

    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 3

    def __iter__(self):
        self.passes += 1
        order = permutation(self.passes)
        return iter([default_collate([sample(index) for index in order[at::3]]) for at in range(3)])


class ShuffleBuffer(IterableDataset):
    """An endless stream whose state has NumPy's types and a deque in it."""

    def __init__(self):
        self.rng, self.buffer, self.next = np.random.default_rng(0), deque(np.arange(3)), np.int64(3)

    def __iter__(self):
        while True:
            self.buffer.append(self.next)
            self.buffer.rotate(self.rng.integers(4))
            self.next += 1
            yield sample(int(self.buffer.pop()))

    def state_dict(self):
        return {"buffer": self.buffer, "next": self.next}

    def load_state_dict(self, state):
        self.buffer, self.next = state["buffer"], state["next"]


class Holding(pl.LightningDataModule):
    """Holds the data's generators, and saves an epoch counter itself."""

    def __init__(self, loader, counting=None):
        super().__init__()
        self.loader, self.counting = loader, counting and getattr(loader, counting)

    def train_dataloader(self):
        return self.loader

    def state_dict(self):
        return {"epoch": self.counting.epoch} if self.counting else {}

    def load_state_dict(self, state):
        self.counting.epoch = state["epoch"]


def points(**options):
    return DataLoader(Points(10), **{"batch_size": 4} | options)


def stream(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 4} | options)


def case(data, module=Net, **trainer):
    return Run(data=data, module=module, validation=None, trainer={"max_epochs": 3} | trainer)


WORKERS = {"num_workers": 2}
LASTING = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "workers": case(lambda: points(shuffle=True, **WORKERS), max_epochs=2),
    "persistent workers": case(lambda: points(shuffle=True, **LASTING), max_epochs=2),
    "own generator": case(lambda: points(shuffle=True, generator=torch.Generator().manual_seed(5))),
    "weighted": case(lambda: points(sampler=WeightedRandomSampler(range(1, 11), 9), drop_last=True)),
    "dataset's generator": case(lambda: DataLoader(OwnNoise(), 4)),
    "hidden state": case(lambda: points(sampler=CountsEpochs())),
    "state_dict": case(lambda: points(sampler=Bookmarked())),
    "changed by training": case(lambda: points(sampler=Mining()), Miner),
    "batch sampler": case(lambda: DataLoader(Points(10), batch_sampler=Buckets())),
    "stateful batches": case(
        lambda: DataLoader(Points(10), batch_sampler=BatchSampler(Bookmarked(), 4, False))
    ),
    "limited": case(lambda: points(shuffle=True), limit_train_batches=2),
    "stream": case(lambda: stream(Stream())),
    "sized stream": case(lambda: stream(SizedStream())),
    "stream, hidden state": case(lambda: stream(CountingStream())),
    "stream, state_dict": case(lambda: stream(StatefulStream())),
    "stream, whole batches": case(lambda: stream(StatefulStream(), batch_size=5)),
    "stream, limited": case(lambda: stream(StatefulStream(), batch_size=2), limit_train_batches=2),
    "stream, set by a hook": case(lambda: stream(ToldItsEpoch()), Teller),
    "stream, workers": case(lambda: stream(Stream(9), **WORKERS), max_epochs=2),
    "stream, state_dict, workers": case(lambda: stream(StatefulStream(), **WORKERS), max_epochs=2),
    "stream, persistent": case(lambda: stream(CountingStream(), batch_size=5, **LASTING)),
    "stream, state_dict, persistent": case(lambda: stream(StatefulStream(), **LASTING), max_epochs=2),
    "shorter than its length": case(lambda: stream(Overstated())),
    "endless": case(lambda: stream(ShuffleBuffer()), limit_train_batches=2),
    "stream in a data module": case(lambda: Holding(stream(CountingStream())), limit_val_batches=0),
    "counter in a data module": case(
        lambda: Holding(points(sampler=CountsEpochs()), "sampler"), limit_val_batches=0
    ),
    "one generator for two splits": Run(data=Splits),
    "not torch's": case(Batches),
    "several": case(lambda: {"a": points(shuffle=True), "b": DataLoader(Points(3), 2, shuffle=True)}),
    "several streams": case(
        lambda: {"a": stream(Stream(10), batch_size=2), "b": stream(Stream(12))}, max_epochs=2
    ),
    "no cycling": case(
        lambda: pl.utilities.CombinedLoader({"a": stream(Stream(14)), "b": stream(Stream(5))}, "max_size")
    ),
}
ON_RANKS = {
    "distributed sampler": case(
        lambda: points(batch_size=2, sampler=DistributedSampler(range(10))), max_epochs=2
    ),
    "unequal streams": case(
        lambda: stream(CountingStream() if rank() else StatefulStream(), batch_size=1 + rank()), max_epochs=2
    ),
    "batch sampler": LOADERS["batch sampler"],
}


@pytest.mark.parametrize("name", LOADERS)
def test_from_every_step(name, tmp_path):
    check_every_resume(LOADERS[name], tmp_path)


def resume_on_ranks(name, folder):
    return check_every_resume(ON_RANKS[name], folder)[1]


@pytest.mark.parametrize("name", ON_RANKS)
def test_from_every_step_on_two_ranks(name, tmp_path):
    said, _ = run_on(2, resume_on_ranks, name, tmp_path)
    assert any("left over: 2 on rank 0" in line for line in said) == (name == "unequal streams")


@pytest.mark.parametrize(
    "name",
    [
        "state_dict",
        "batch sampler",
        "stream, hidden state",
        "stream, state_dict",
        "stream, persistent",
        "not torch's",
    ],
)
def test_each_epoch_has_every_sample_once_in_a_new_order(name):
    seen = [index for batch in LOADERS[name].fit().module.seen for index in batch]
    epochs = [tuple(seen[start : start + 10]) for start in range(0, len(seen), 10)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(10))] * 3
    assert len(set(epochs)) == 3


@pytest.mark.parametrize(
    "name", ["hidden state", "stream, state_dict, persistent", "stream, limited", "stream, set by a hook"]
)
def test_data_that_orders_itself_comes_as_in_plain_lightning(name):
    plain = LOADERS[name].but(strategy={"exact_resume": False})
    assert LOADERS[name].fit().module.seen == plain.fit().module.seen


def test_the_number_of_workers_does_not_change_the_run():
    alone = case(lambda: points(shuffle=True), max_epochs=2).fit()
    assert_same(LOADERS["workers"].fit().state(), alone.state())


def open_in_worker(worker_id):
    get_worker_info().dataset.file = iter(lambda: 0.5, None)


class OpenedByWorkers(Points):
    def __getitem__(self, index):
        return sample(index, next(self.file))


class OpensOnFirstRead(Points):
    """As with HDF5 or LMDB: a handle that is opened before the workers fork must not be shared by them."""

    opened_by = None

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return super().__getitem__(index)


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(OpenedByWorkers(4), 2, num_workers=1, worker_init_fn=open_in_worker),
        lambda: DataLoader(OpensOnFirstRead(4), 2, num_workers=1, persistent_workers=True),
        lambda: DataLoader(Points(4), 2, num_workers=1, multiprocessing_context=CONTEXT),
    ],
)
def test_a_dataset_with_workers_is_read_only_by_workers(loader, tmp_path):
    run = Run(data=loader, validation=loader, trainer={"max_epochs": 1, "num_sanity_val_steps": 0})
    run.fit(max_steps=1).trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_same(run.fit(tmp_path / "last.ckpt").state(), run.fit().state())


def test_two_loaders_over_one_dataset_shuffle_apart():
    class Estimating(Net):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 3
            return super().configure_optimizers()

    twins = case(lambda: {name: points(shuffle=True, batch_size=10) for name in "ab"}, Estimating)
    first = twins.fit().module.seen[0]
    assert first[:10] != first[10:]


def test_a_sized_stream_with_workers_has_a_length_and_loses_no_batch():
    class Estimating(Net):
        def configure_optimizers(self):
            self.estimate = self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    module = case(lambda: stream(SizedStream(11), **WORKERS), Estimating, max_epochs=1).fit().module
    assert module.estimate == 3
    assert sorted(index for batch in module.seen for index in batch) == list(range(11))


def test_a_stream_shorter_than_its_length_still_ends_its_epochs_in_full():
    def outcome(dataset):
        run = Run([GradientMerge()], lambda: Net(schedule=each_epoch), lambda: stream(dataset))
        return run.fit().state()

    honest = outcome(SizedStream())
    assert honest["step"] == 4 and "val_loss" in honest["metrics"]
    assert_same(outcome(Overstated()), honest)


def test_a_combined_loader_serves_a_second_trainer():
    loader = pl.utilities.CombinedLoader({"a": points(shuffle=True)})
    run = case(lambda: loader)
    assert run.fit().module.seen == run.fit().module.seen != []


READS = []


class Counted(Points):
    def __getitem__(self, index):
        READS.append(index)
        return super().__getitem__(index)


class CountedStream(StatefulStream):
    def indices(self):
        return list(range(200))

    def __iter__(self):
        return (READS.append(item[2]) or item for item in super().__iter__())


class CountedPlainStream(Stream):
    def __iter__(self):
        return (READS.append(item[2]) or item for item in super().__iter__())


@pytest.mark.parametrize(
    ("data", "extra"),
    [
        # Three samples, read twice, make the fingerprint.
        (lambda: DataLoader(Counted(200), 20, shuffle=True), 6),
        (lambda: stream(CountedStream(), batch_size=20), 0),
        # Without a state_dict this epoch is read again, but no earlier one.
        (lambda: stream(CountedPlainStream(200), batch_size=20), 160),
    ],
)
def test_earlier_batches_are_not_read_again(data, extra, tmp_path):
    run = case(data, max_epochs=2)
    run.fit(max_steps=18).trainer.save_checkpoint(tmp_path / "last.ckpt")
    READS.clear()
    run.fit(tmp_path / "last.ckpt")
    assert len(READS) == 40 + extra


def test_a_step_that_takes_the_iterator(tmp_path):
    class TwoAtOnce(Net):
        def training_step(self, dataloader_iter):
            batches = [next(dataloader_iter)[0] for _ in range(2)]
            self.seen.append([index for batch in batches for index in batch[2].tolist()])
            return sum(map(self.loss, batches))

    check_every_resume(
        case(lambda: DataLoader(Points(12), 2, shuffle=True), TwoAtOnce, max_epochs=2), tmp_path
    )


def test_a_data_modules_own_state_is_kept(tmp_path):
    class Curriculum(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.level, self.rng = 0, np.random.default_rng(0)

        def train_dataloader(self):
            return points(shuffle=True)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + self.level + self.rng.random(), *batch[1:]

        def state_dict(self):
            return {"level": self.level}

        def load_state_dict(self, state):
            self.level = state["level"]

    class Teacher(Net):
        def on_train_epoch_start(self):
            self.trainer.datamodule.level += 1

    check_every_resume(case(Curriculum, Teacher, limit_val_batches=0), tmp_path)


class Unrepeatable(Points):
    def __getitem__(self, index):
        return sample(index, int.from_bytes(os.urandom(4)) / 2**32)


class OwnIterator(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    ("data", "notice"),
    [
        (lambda: DataLoader(Unrepeatable(), 4), "Resume will not be exact: Unrepeatable"),
        (lambda: stream(Stream()), "Stream has no state_dict"),
        (lambda: OwnIterator(Points(), 4, num_workers=1), "OwnIterator runs its own workers"),
    ],
)
def test_the_start_says_where_exactness_ends(data, notice):
    assert any(notice in line for line in case(data).fit(max_steps=1).said)


@pytest.mark.parametrize("name", ["own generator", "state_dict", "stream, state_dict"])
def test_the_start_is_silent_otherwise(name):
    assert LOADERS[name].fit(max_steps=1).said == []


def test_a_sampler_that_does_not_repeat_is_named_on_resume(tmp_path):
    class Fresh(RandomSampler):
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(40), 40))

    run = case(lambda: DataLoader(Points(40), 4, sampler=Fresh(range(40))))
    run.fit(max_steps=1).trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert any("not exact" in line for line in run.fit(tmp_path / "last.ckpt", max_steps=2).said)


def refusal_of_a_split_sampler():
    with pytest.raises(Refused) as refusal:
        case(lambda: points(sampler=list(range(rank(), 10, 2)))).fit()
    return str(refusal.value)


def test_a_sampler_that_splits_the_data_is_not_split_again():
    assert all("use_distributed_sampler=False" in text for text in run_on(2, refusal_of_a_split_sampler))


class Linear(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(4)), []

    def training_step(self, batch, batch_idx):
        return (batch[0] @ self.weight - batch[1][:, 0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def uneven_epoch(size):
    data = DataLoader(Points(size, augment=False), 6 // world_size())
    return case(lambda: data, Linear, max_epochs=2).fit().module.weight.detach()


@pytest.mark.parametrize("size", [7, 10])
def test_an_epochs_uneven_end_counts_each_sample_once(size):
    torch.testing.assert_close(run_on(3, uneven_epoch, size)[0], uneven_epoch(size))


def test_the_run_is_a_plain_loop_over_the_batches_that_it_drew():
    class Noting(Linear):
        def on_train_batch_start(self, batch, batch_idx):
            self.seen.append(batch)

    trained, module = case(shuffled, Noting).fit().module, Linear()
    optimizer = module.configure_optimizers()
    for batch in trained.seen:
        optimizer.zero_grad()
        module.training_step(batch, 0).backward()
        optimizer.step()
    assert len(trained.seen) == 12 and trained.weight.equal(module.weight)


def test_a_window_over_a_stream_ends_with_the_epoch(tmp_path):
    run = case(lambda: stream(StatefulStream())).but(blocks=[GradientMerge()])
    whole = run.fit(callbacks=[SaveAtBoundaries(tmp_path)])
    assert whole.trainer.global_step == 6
    assert_same(run.fit(tmp_path / "3.ckpt").state(), whole.state())


def test_an_ordinary_loader_is_shuffled_anew_each_epoch():
    seen = Run(data=lambda: shuffled(batch_size=14)).fit().module.seen
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(14)) != seen[0] != seen[1]
