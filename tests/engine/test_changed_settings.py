"""What a resumed run is asked to change is applied and reported, or refused by key."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from tests.engine.kit import (
    Net,
    Points,
    Run,
    assert_same,
    each_epoch,
    make_trainer,
    on_plateau,
    run_on,
    shuffled,
)
from tests.engine.test_exact_resume import SaveIn
from tests.engine.test_resume_data import StatefulStream
from tests.lightning.package import pl
from trainer import Refused
from trainer.blocks import Clip, Dgc, Ema, GradientMerge, Lamb


def stop(run, steps, folder):
    outcome = run.fit(max_steps=steps)
    outcome.trainer.save_checkpoint(path := folder / "last.ckpt")
    return path, outcome


def rates(outcome):
    return [row["lr"] for _, row in outcome.rows if "lr" in row]


def told(outcome, text):
    return any(text in line for line in outcome.said)


class Counting(Net):
    """Keeps only the samples that count: a rank with none left trains on one that weighs nothing."""

    def __init__(self):
        super().__init__(schedule=each_epoch)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.seen[-1] = [
            (self.current_epoch, index) for index in self.seen[-1] if self.trainer.fit_loop.share
        ]
        return loss


def leg(folder, batch_size, steps, resume, blocks=()):
    run = Run(blocks, Counting, lambda: DataLoader(Points(23), batch_size, shuffle=True), validation=None)
    outcome = run.fit(folder / "last.ckpt" if resume else None, max_steps=steps)
    outcome.trainer.save_checkpoint(folder / "last.ckpt")
    return [pair for batch in outcome.module.seen for pair in batch], outcome.said, rates(outcome)


@pytest.mark.parametrize(
    ("legs", "blocks"),
    [
        ([(1, 4, 2), (3, 2, 3), (2, 5, -1)], []),
        ([(1, 3, 2), (1, 5, 3), (1, 2, 5), (1, 7, -1)], [GradientMerge()]),
        ([(1, 6, 4), (1, 4, -1)], []),
    ],
)
def test_no_sample_is_repeated_or_skipped(legs, blocks, tmp_path):
    seen = []
    for number, (ranks, batch_size, steps) in enumerate(legs):
        results = run_on(ranks, leg, tmp_path, batch_size, steps, number > 0, blocks)
        seen += [pair for pairs, _, _ in results for pair in pairs]
    assert sorted(seen) == [(epoch, index) for epoch in range(2) for index in range(23)]
    assert results[0][2][-1] == 0.01


def test_a_rest_too_small_for_a_batch_ends_the_epoch_and_steps_its_schedule(tmp_path):
    run = Run(module=Counting, data=lambda: shuffled(drop_last=True))
    path, _ = stop(run, 2, tmp_path)
    resumed = run.but(data=lambda: shuffled(batch_size=7, drop_last=True)).fit(path)
    assert rates(resumed) == [0.01, 0.01]
    assert told(resumed, "0 batches of the new size left")


def test_a_plain_batch_sampler_can_change_its_size(tmp_path):
    def batches(size):
        return Run(
            data=lambda: DataLoader(
                Points(), batch_sampler=BatchSampler(RandomSampler(range(14)), size, False)
            )
        )

    path, first = stop(batches(4), 1, tmp_path)
    rest = batches(3).fit(path, max_epochs=1).module.seen
    assert sorted(index for batch in first.module.seen + rest for index in batch) == list(range(14))


class OwnBatches(BatchSampler):
    pass


@pytest.mark.parametrize(
    "loader",
    [
        lambda size: DataLoader(StatefulStream(), size),
        lambda size: DataLoader(Points(), batch_sampler=OwnBatches(range(14), size, False)),
    ],
)
def test_a_size_that_cannot_change_mid_epoch_is_refused(loader, tmp_path):
    path, _ = stop(Run(data=lambda: loader(4)), 1, tmp_path)
    with pytest.raises(Refused, match=r"DataLoader\(batch_size.* cannot change"):
        Run(data=lambda: loader(2)).fit(path)


def test_a_stream_can_change_its_batch_size_at_an_epochs_end(tmp_path):
    path, _ = stop(Run(data=lambda: DataLoader(StatefulStream(), 4)), 3, tmp_path)
    changed = Run(data=lambda: DataLoader(StatefulStream(), 5)).fit(path).module.seen
    assert changed == Run(data=lambda: DataLoader(StatefulStream(), 5)).fit().module.seen[2:]


def test_an_accumulation_under_way_cannot_change(tmp_path):
    run = Run([GradientMerge(k_steps=3)])
    run.fit(callbacks=[SaveIn("on_train_batch_end", tmp_path)], max_steps=1)
    with pytest.raises(Refused, match=r"GradientMerge\(k_steps=\.\.\.\) cannot change"):
        run.but(blocks=[GradientMerge()]).fit(tmp_path / "on_train_batch_end-1.ckpt")


class Constant(pl.LightningModule):
    """Each rank's gradient is a fixed vector of its own, until step 3, and zero from then on."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(8)), []

    def training_step(self, batch, batch_idx):
        return self.weight @ (torch.arange(8.0) + self.global_rank) * (self.global_step < 3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def dgc_leg(folder, steps, resume):
    run = Run([Dgc(sparsity=0.75, min_numel=1)], Constant, lambda: DataLoader(Points(60)), None)
    outcome = run.fit(folder / "last.ckpt" if resume else None, max_steps=steps)
    outcome.trainer.save_checkpoint(folder / "last.ckpt")
    return outcome.module.weight.detach()


@pytest.mark.parametrize("ranks", [1, 3])
def test_residuals_keep_their_total_effect_on_other_ranks(ranks, tmp_path):
    total = -3 * (torch.arange(8.0) + 0.5)
    assert not torch.allclose(run_on(2, dgc_leg, tmp_path, 3, False)[0], total)
    torch.testing.assert_close(run_on(ranks, dgc_leg, tmp_path, 8, True)[0], total)


def scheduled(lr=0.02, schedule=None, blocks=(), **options):
    def each_step(optimizer):
        return {"scheduler": schedule(optimizer), "interval": "step"}

    return Run(blocks, lambda: Net(lambda p: torch.optim.AdamW(p, lr, **options), schedule and each_step))


def cosine(steps):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, steps)


def falling(steps):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


def nested(steps):
    return lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, 1, 2), falling(steps)(o)], [2]
    )


def one_cycle(steps):
    return lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, steps)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (scheduled(), scheduled(0.001)),
        (scheduled(0.02, cosine(9), [Lamb()]), scheduled(0.001, cosine(9), [Lamb()])),
        (scheduled(0.02, cosine(9)), scheduled(0.02, cosine(20))),
        (scheduled(0.02, falling(9)), scheduled(0.02, falling(20))),
        (scheduled(0.02, nested(9)), scheduled(0.02, nested(20))),
        (scheduled(0.02, one_cycle(9)), scheduled(0.02, one_cycle(20))),
        (scheduled(0.02, cosine(9)), scheduled()),
        (scheduled(), scheduled(0.02, cosine(9))),
        (Run(module=lambda: Net(schedule=each_epoch)), scheduled(0.02, cosine(9))),
    ],
)
def test_a_new_learning_rate_or_schedule_holds_from_the_first_step(before, after, tmp_path):
    resumed = after.fit(stop(before, 5, tmp_path)[0])
    assert rates(resumed) == pytest.approx(rates(after.fit())[5:], rel=1e-12)
    assert told(resumed, "new settings")


def test_a_plateau_keeps_its_cuts_under_a_new_learning_rate(tmp_path):
    def run(lr):
        return Run(
            module=lambda: Net(lambda p: torch.optim.Adam(p, lr), on_plateau), trainer={"max_epochs": 3}
        )

    assert rates(run(0.1).fit(stop(run(0.02), 9, tmp_path)[0])) == pytest.approx([0.05] * 3)


def test_other_options_of_the_optimizer_are_applied(tmp_path):
    path, _ = stop(scheduled(), 2, tmp_path)
    resumed = scheduled(betas=(0.5, 0.9), weight_decay=0.3).fit(path)
    group = resumed.trainer.optimizers[0].param_groups[0]
    assert (group["betas"], group["weight_decay"]) == ((0.5, 0.9), 0.3)
    assert told(resumed, "weight_decay 0.01 -> 0.3")


def without_last(params):
    return torch.optim.AdamW(list(params)[:-1], 0.02)


@pytest.mark.parametrize(
    ("before", "after", "key"),
    [
        (Run(), Run([Lamb()]), "Lamb cannot be added"),
        (Run([Lamb()]), Run(), "Lamb cannot be removed"),
        (Run([Lamb()]), Run(strategy={"exact_resume": False}), "Lamb cannot be removed"),
        (Run([Ema()]), Run([Ema(zero_debias=False)]), r"Ema\(zero_debias=...\) cannot change"),
        (Run(), Run(module=lambda: Net(lambda p: torch.optim.SGD(p, 0.1))), "optimizer cannot change"),
        (Run(), Run(module=lambda: Net(without_last)), "parameter groups cannot change.*last.bias"),
    ],
)
def test_what_the_saved_state_cannot_follow_is_refused(before, after, key, tmp_path):
    path, _ = stop(before, 2, tmp_path)
    with pytest.raises(Refused, match=key):
        after.fit(path)


def test_blocks_come_go_and_change(tmp_path):
    path, _ = stop(Run([Ema(decay=0.5)]), 3, tmp_path)
    live = Run().fit().module.state_dict()
    removed = Run().fit(path)
    assert_same(removed.module.state_dict(), live)
    assert told(removed, "ema is no longer in the chain")
    changed = Run([Ema(decay=0.9), Clip(max=1e-9)]).fit(path)
    assert told(changed, "clip is new") and told(changed, "Ema(decay=...) changes from 0.5 to 0.9")
    assert not changed.module.last.weight.equal(live["last.weight"])


def test_a_parameter_frozen_on_resume_stays_frozen(tmp_path):
    def frozen():
        module = Net()
        module.first.requires_grad_(False)
        return module

    path, first = stop(Run(), 2, tmp_path)
    resumed = Run(module=frozen).fit(path)
    assert resumed.module.first.weight.equal(first.module.first.weight)
    assert told(resumed, "first.weight")


def test_a_checkpoint_of_plain_lightning(tmp_path):
    trainer = make_trainer("auto", max_epochs=1)
    trainer.fit(Net(), shuffled())
    trainer.save_checkpoint(path := tmp_path / "plain.ckpt")
    resumed = Run([Ema()]).fit(path)
    assert resumed.trainer.global_step == 8
    assert (
        told(resumed, "no data position")
        and told(resumed, "ema is new")
        and told(resumed, "from the checkpoint")
    )
    with pytest.raises(Refused, match="Lamb cannot be added"):
        Run([Lamb()]).fit(path)


def test_an_epoch_that_plain_lightning_ended_counts_as_done(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "plain")
    make_trainer("auto", max_epochs=1, callbacks=[saver]).fit(Net(), shuffled())
    resumed = Run().fit(tmp_path / "plain.ckpt", max_steps=6)
    assert {row["epoch"] for _, row in resumed.rows if "epoch" in row} == {1}


def test_another_seed_is_reported_and_changes_nothing(tmp_path):
    pl.seed_everything(1)
    path, _ = stop(Run(), 2, tmp_path)
    whole = Run().fit()
    pl.seed_everything(7)
    resumed = Run().fit(path)
    assert_same(resumed.state(), whole.state())
    assert told(resumed, "checkpoint's seed, 1")


def table(size=100, spoil=None):
    x = torch.linspace(0, 1, size * 4).view(size, 4)
    if spoil is not None:
        x[spoil, 1] += 1
    return lambda: DataLoader(TensorDataset(x, x[:, :1], torch.arange(size)), 25, shuffle=True)


@pytest.mark.parametrize("changed", [table(101), table(spoil=17)])
def test_changed_data_is_refused_unless_allowed(changed, tmp_path):
    path, _ = stop(Run(data=table()), 2, tmp_path)
    with pytest.raises(Refused, match="allow_changed_data"):
        Run(data=changed).fit(path)
    allowed = Run(data=changed, strategy={"allow_changed_data": True}).fit(path)
    assert sorted(index for batch in allowed.module.seen for index in batch) == list(
        range(len(changed().dataset))
    )
    assert told(allowed, "data has changed")


def test_a_changed_stream_is_refused(tmp_path):
    class Shifted(torch.utils.data.IterableDataset):
        shift = 0

        def __iter__(self):
            return (Points(augment=False)[index + Shifted.shift] for index in range(12))

    run = Run(data=lambda: DataLoader(Shifted(), 4))
    path, _ = stop(run, 2, tmp_path)
    Shifted.shift = 1
    with pytest.raises(Refused, match="stream has changed"):
        run.fit(path)


def test_what_reading_changes_is_not_taken_for_changed_data(tmp_path):
    class Tallied(Points):
        reads = None

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    dataset = Tallied()
    dataset.reads = torch.zeros(1)
    run = Run(data=lambda: DataLoader(dataset, 4))
    assert run.fit(stop(run, 2, tmp_path)[0]).trainer.global_step == 8
