"""A stream whose state_dict is incomplete, or stays in force once loaded, still resumes exactly."""

import multiprocessing
import os
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.engine.kit import Run, SaveAtBoundaries, assert_same, rank, run_on, world_size
from tests.engine.test_resume_data import StatefulStream, own_share, permutation
from tests.lightning.package import pl


class Reader(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch, batch_idx):
        rows = batch["row"] if isinstance(batch, dict) else batch[2] if isinstance(batch, list) else batch
        self.seen.append(rows.tolist())
        return (self.weight - rows.float().mean()).square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class SetsEpoch(Reader):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)


def case(stream, module=Reader, batch_size=4, epochs=3, trainer=(), **loader):
    return Run(
        data=lambda: DataLoader(stream(), batch_size, **loader),
        module=module,
        validation=None,
        trainer={"max_epochs": epochs, **dict(trainer)},
    )


def check(run, folder, steps):
    """Resumes after each of ``steps``, stops again two steps later, and resumes to the end."""
    whole = run.fit()
    for step in steps:
        first = run.fit(max_steps=step)
        first.trainer.save_checkpoint(path := f"{folder}/first.ckpt")
        second = run.fit(path, max_steps=step + 2)
        second.trainer.save_checkpoint(path := f"{folder}/second.ckpt")
        third = run.fit(path)
        assert first.module.seen + second.module.seen + third.module.seen == whole.module.seen, step
        assert_same(third.module.weight.detach(), whole.module.weight.detach())
        assert [line for line in second.said + third.said if "exact" in line] == []


class Positioned(IterableDataset):
    """A sound stream. Each subclass spoils its state in one way."""

    def __init__(self, size=16):
        self.size, self.position, self.epoch = size, 0, 0

    def __iter__(self):
        order = own_share(permutation(self.epoch, self.size))
        while self.position < len(order):
            self.position += 1
            yield order[self.position - 1]
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.position, self.epoch = state["position"], state["epoch"]


class LosesItsBuffer(Positioned):
    def __iter__(self):
        buffer = []
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) > 5:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


class LosesItsEpoch(Positioned):
    def load_state_dict(self, state):
        self.position = state["position"]


class LosesALocalGenerator(Positioned):
    """A single batch often agrees by chance."""

    def __iter__(self):
        generator = random.Random(self.epoch)
        return (row + 1000 * (generator.random() < 0.15) for row in super().__iter__())


class LosesARemainder(Positioned):
    """Gives each row three times, so its state is complete at every third sample only."""

    def __iter__(self):
        return (row for row in super().__iter__() for _ in range(3))


class LosesWhatTheNextEpochNeeds(Positioned):
    total = 0

    def __iter__(self):
        offset = self.total if self.epoch else 0
        for row in super().__iter__():
            self.total += not self.epoch
            yield row + offset


class Sticky(Positioned):
    start = 0

    def __iter__(self):
        self.position = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start, self.epoch = state["position"], state["epoch"]


class StickyOutOfSight(Positioned):
    def __init__(self, size=16):
        super().__init__(size)
        self.options = {"start": 0}

    def __iter__(self):
        self.position = self.options["start"]
        return super().__iter__()

    def load_state_dict(self, state):
        self.options["start"], self.epoch = state["position"], state["epoch"]


LASTING = {"num_workers": 2, "persistent_workers": True}
OWN = {
    "buffer": (case(LosesItsBuffer), [1, 3, 4, 6]),
    "buffer, far into the epoch": (case(lambda: LosesItsBuffer(160), batch_size=16), [9, 19]),
    "buffer, persistent workers": (case(LosesItsBuffer, **LASTING), [5]),
    "epoch": (case(LosesItsEpoch), [4, 6, 9]),
    "epoch, far into it": (case(lambda: LosesItsEpoch(160), batch_size=16), [18]),
    "local generator": (case(LosesALocalGenerator, batch_size=2, epochs=2), [1, 2, 9]),
    "remainder": (case(lambda: LosesARemainder(120), batch_size=16, epochs=1), [16, 17]),
    "next epoch": (case(LosesWhatTheNextEpochNeeds), [2]),
    "sticky": (case(Sticky), [1, 2, 4]),
    "sticky, far into the epoch": (case(lambda: Sticky(192), batch_size=16, epochs=2), [8, 10]),
    "sticky, limited": (case(Sticky, trainer={"limit_train_batches": 3}), [1, 3]),
    "sticky, out of sight": (case(StickyOutOfSight), [5]),
    "sticky, out of sight, long": (case(lambda: StickyOutOfSight(192), batch_size=16, epochs=2), [1]),
}


@pytest.mark.parametrize("name", OWN)
def test_a_users_stream(name, tmp_path):
    check(OWN[name][0], tmp_path, OWN[name][1])


def rows(start=0, size=24):
    datasets, pyarrow = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
    table = pyarrow.table({"row": range(start, start + size)})
    return datasets.Dataset(table, fingerprint="rows").to_iterable_dataset(4)


def shuffled_rows(size=24):
    return rows(size=size).shuffle(seed=3, buffer_size=6)


def doubled(batch):
    return {"row": [row + half for row in batch["row"] for half in (0, 100)]}


def interleaved():
    from datasets import interleave_datasets

    return interleave_datasets([rows(size=12), rows(100).shuffle(seed=1, buffer_size=3)], [0.5, 0.5], seed=0)


def split_by_node():
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(shuffled_rows(48), rank(), world_size())


class Forwarding(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner
        self.inner.set_epoch(self.inner.epoch + 1)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class ForwardingModule(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.stream = shuffled_rows()

    def train_dataloader(self):
        return DataLoader(self.stream, 4)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


HUGGING_FACE = {
    "plain": (case(rows), [2, 6]),
    "shuffled": (case(shuffled_rows), [1, 4, 7]),
    "set_epoch": (case(shuffled_rows, SetsEpoch), [6, 10]),
    "mapped": (case(lambda: rows(size=12).map(doubled, batched=True, batch_size=5)), [1, 4]),
    "batched": (case(lambda: shuffled_rows().batch(5).with_format("torch"), batch_size=None), [3]),
    "interleaved": (case(interleaved, epochs=2), [2]),
    "wrapped": (case(lambda: Forwarding(shuffled_rows())), [4, 8]),
    "in a data module": (case(None).but(data=ForwardingModule), [4]),
    "workers": (case(rows, epochs=2, num_workers=2), [3]),
    "persistent workers": (case(rows, **LASTING), [4]),
    "shuffled, persistent workers": (case(shuffled_rows, SetsEpoch, **LASTING), [7]),
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_a_hugging_face_stream(name, tmp_path):
    check(HUGGING_FACE[name][0], tmp_path, HUGGING_FACE[name][1])


def check_split_by_node(folder):
    check(case(split_by_node, SetsEpoch, epochs=2), folder, [3])


def test_a_hugging_face_stream_split_by_node(tmp_path):
    pytest.importorskip("datasets")
    run_on(2, check_split_by_node, tmp_path)


def test_the_unbroken_run_reads_what_a_plain_loader_reads():
    plain = [batch["row"].tolist() for batch in DataLoader(shuffled_rows(), 4)]
    assert case(shuffled_rows, epochs=2).fit().module.seen == 2 * plain


@pytest.mark.parametrize("kind", ["sound", "sticky", "hugging face"])
def test_a_complete_state_is_checked_on_a_few_batches_and_then_used(kind, tmp_path):
    reads = multiprocessing.Value("i", 0)

    def counting(samples):
        reads.value += len(samples)
        return torch.utils.data.default_collate(samples)

    streams = {"sound": Positioned, "sticky": Sticky, "hugging face": lambda size: rows(size=size)}
    run = case(lambda: streams[kind](3200), batch_size=32, epochs=1, collate_fn=counting)
    run.fit(max_steps=90).trainer.save_checkpoint(tmp_path / "last.ckpt")
    reads.value = 0
    assert len(run.fit(tmp_path / "last.ckpt").module.seen) == 10
    # Trials included: two batches, six from the older state, and eight after the position, twice.
    assert reads.value == 32 * (10 + 2 + 6 + 2 * 8)


def test_a_shuffled_stream_reads_no_earlier_epoch_again(tmp_path):
    reads = []

    def counting(samples):
        reads.append(len(samples))
        return torch.utils.data.default_collate(samples)

    run = case(lambda: shuffled_rows(320), SetsEpoch, batch_size=32, collate_fn=counting)
    for step in (20, 29):
        run.fit(max_steps=step).trainer.save_checkpoint(tmp_path / "last.ckpt")
        reads.clear()
        run.fit(tmp_path / "last.ckpt")
        assert len(reads) == 10


def test_a_smaller_batch_size_from_an_epochs_end(tmp_path):
    case(LosesItsEpoch, epochs=2).fit().trainer.save_checkpoint(tmp_path / "last.ckpt")
    seen = case(LosesItsEpoch, batch_size=2).fit(tmp_path / "last.ckpt").module.seen
    assert [row for batch in seen for row in batch] == permutation(2, 16)


class FromAFile(Positioned):
    def __init__(self, path):
        super().__init__()
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __iter__(self):
        while row := self.file.read(1):
            yield row[0]
        self.file.close()


def test_a_trial_does_not_move_an_open_file(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(24)))
    run = case(lambda: FromAFile(tmp_path / "rows"), epochs=1)
    whole = run.fit(callbacks=[SaveAtBoundaries(tmp_path)])
    assert run.fit(tmp_path / "2.ckpt").module.seen == whole.module.seen[2:]


class Unrepeatable(Positioned):
    def __iter__(self):
        return (row + int.from_bytes(os.urandom(2)) / 2**16 for row in super().__iter__())


def test_a_stream_that_never_repeats_goes_on_from_its_state_and_says_so(tmp_path):
    run = case(Unrepeatable, epochs=1)
    run.fit(max_steps=1).trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = run.fit(tmp_path / "last.ckpt")
    assert [int(row) for batch in resumed.module.seen for row in batch] == permutation(0, 16)[4:]
    assert any("may not be exact" in line for line in resumed.said)


def without_checks(value):
    """A position as the first release wrote it."""
    if isinstance(value, dict):
        added = ("older", "digests", "before", "outline")
        kept = {key: without_checks(item) for key, item in value.items() if key not in added}
        return kept | ({"passes": kept["passes"][-1:]} if "passes" in kept else {})
    return type(value)(map(without_checks, value)) if type(value) in (list, tuple) else value


@pytest.mark.parametrize("stream", [StatefulStream, shuffled_rows])
def test_a_position_without_digests(stream, tmp_path):
    run = case(stream, batch_size=4, epochs=4)
    whole = run.fit(callbacks=[SaveAtBoundaries(tmp_path)])
    for step in (2, 6, 8):
        checkpoint = torch.load(tmp_path / f"{step}.ckpt")
        checkpoint["chain"]["ranks"] = without_checks(checkpoint["chain"]["ranks"])
        torch.save(checkpoint, tmp_path / "old.ckpt")
        resumed = run.fit(tmp_path / "old.ckpt")
        assert (resumed.module.seen, resumed.said) == (whole.module.seen[step:], [])
