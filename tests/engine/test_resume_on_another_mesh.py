"""Which saved state each rank takes when a run is resumed with the model split in another way."""

import itertools
import random

import pytest
from torch.utils.data import DataLoader, IterableDataset, Sampler

from tests.engine.kit import Net, Points, SaveAtBoundaries, make_trainer, run_on, sample
from tests.lightning.package import pl
from trainer import ChainStrategy, Refused
from trainer.chain import Block, Phase, Runtime
from trainer.engine.resume.saved_ranks import find_saved_rank


def coordinates(shape):
    """Each global rank's replica and part of the model, by enumerating the grid."""
    replicas = shape["dp_replicate"] * shape["dp_shard"]
    return list(itertools.product(range(replicas), range(shape["tp"] * shape["pp"])))


def test_every_rank_continues_its_own_replica():
    grid = itertools.product((1, 2, 3), (1, 2), (1, 2), (1, 2))
    shapes = [dict(zip(("dp_replicate", "dp_shard", "tp", "pp"), sizes, strict=True)) for sizes in grid]
    for saved, shape in itertools.product(shapes, shapes):
        before, now = coordinates(saved), coordinates(shape)
        saved_replicas = before[-1][0] + 1
        same_split = (saved["tp"], saved["pp"]) == (shape["tp"], shape["pp"])
        for rank, (replica, part) in enumerate(now):
            source = find_saved_rank(saved, shape, rank)
            assert before[source.rank] == (replica % saved_replicas, part if same_split else 0)
            assert source.same_mesh == (same_split and before == now)


class ModelAxis(Block):
    """Makes pairs of ranks see the same batches, as tensor parallelism does."""

    claims = (Phase.MODULE,)

    def mesh_axes(self):
        return {"tp": 2}

    def start(self, site):
        return Runtime()


class ReplicaStream(IterableDataset):
    """Each replica has other samples, and a state that only fits its own."""

    def __init__(self, replica):
        self.next_index = 100 * replica

    def __iter__(self):
        while True:
            self.next_index += 1
            yield sample(self.next_index)

    def state_dict(self):
        return {"next_index": self.next_index}

    def load_state_dict(self, state):
        self.next_index = state["next_index"]


class OnStream(Net):
    def train_dataloader(self):
        return DataLoader(ReplicaStream(self.trainer.strategy.ranks.rank), batch_size=2)


class UnseededSampler(Sampler):
    def __init__(self):
        self.random = random.Random()

    def __len__(self):
        return 14

    def __iter__(self):
        return iter(self.random.sample(range(14), 14))


class OnUnseededSampler(Net):
    def train_dataloader(self):
        return DataLoader(Points(), batch_size=2, sampler=UnseededSampler())


def fit(blocks, ckpt_path=None, callbacks=(), module_class=OnStream):
    pl.seed_everything(0, verbose=False)
    strategy = ChainStrategy(blocks, exact_resume=True)
    trainer = make_trainer(strategy, max_steps=4, limit_val_batches=0, callbacks=list(callbacks))
    module = module_class()
    trainer.fit(module, ckpt_path=ckpt_path)
    return module.seen


def fit_and_save(folder):
    return fit([], callbacks=[SaveAtBoundaries(folder)])


def with_model_axis(path):
    return fit([ModelAxis()], path), fit([ModelAxis()], module_class=OnUnseededSampler)


def test_neighbours_on_a_model_axis_read_the_same_batches(tmp_path):
    first, second = run_on(2, fit_and_save, tmp_path)
    assert first != second
    resumed, unseeded = zip(*run_on(4, with_model_axis, tmp_path / "2.ckpt"), strict=True)
    assert resumed == (first[2:], first[2:], second[2:], second[2:])
    assert unseeded[0] == unseeded[1] != unseeded[2] == unseeded[3]


class Accumulate(Block):
    claims = (Phase.ACCUMULATE,)
    batches: int

    def start(self, site):
        runtime = Accumulating()
        runtime.batches = self.batches
        return runtime


class Accumulating(Runtime):
    def accumulation(self):
        return self.batches, True


def test_a_changed_accumulation_is_refused_under_its_own_key(tmp_path):
    class SaveAfterFirstBatch(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 0:
                trainer.save_checkpoint(tmp_path / "first.ckpt")

    fit([Accumulate(batches=2)], callbacks=[SaveAfterFirstBatch()])
    with pytest.raises(Refused, match=r"Accumulate\(batches=\.\.\.\) cannot change"):
        fit([Accumulate(batches=3)], tmp_path / "first.ckpt")
