"""The total steps of a run of four epochs that is resumed after two of 12 steps each."""

import pytest

from trainer.app.build.run_length import Trainer

RELEASED = {"steps_per_epoch": 12, "offset": 0, "ranks": 1}
PRESENT = {**RELEASED, "batches_per_update": 1}


@pytest.mark.parametrize(
    ("saved", "changed", "batches", "batches_per_update", "total"),
    [
        (PRESENT, "strategy.a_block_of_my_own", 12, 2, 24 + 2 * 6),
        (RELEASED, "strategy.gradient_merge", 12, 2, 24 + 2 * 6),
        (RELEASED, "trainer.accumulate_grad_batches", 12, 3, 24 + 2 * 4),
        (PRESENT, "data.batch_size", 6, 1, 24 + 2 * 6),
        # An epoch that is longer by itself does not move the schedule.
        (PRESENT, "strategy.ema", 15, 1, 48),
        (RELEASED, "strategy.ema", 15, 1, 48),
    ],
)
def test_finished_epochs_keep_their_length(saved, changed, batches, batches_per_update, total):
    trainer = Trainer(accelerator="cpu", accumulate_grad_batches=batches_per_update, barebones=True)
    trainer.fit_loop.max_batches = batches
    trainer.before, trainer.changed = {"step": 24, "pace": saved}, (changed,)
    length = trainer.epoch_length()
    assert length["offset"] + 4 * length["steps_per_epoch"] == total
