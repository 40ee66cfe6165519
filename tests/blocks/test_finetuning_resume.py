"""A backbone that a callback thaws is resumed exactly under master weights and sharding."""

import pytest

from tests.blocks.harness import assert_same, snapshot
from tests.engine.kit import SaveAtBoundaries, run_on
from tests.engine.test_resume_callbacks import CASES
from trainer.blocks import Amp, Sharding


def resume_after_the_thaw(blocks, folder):
    run = CASES["backbone"].but(blocks=blocks, validation=None)
    whole = run.fit(callbacks=[SaveAtBoundaries(folder)])
    resumed = run.fit(folder / "3.ckpt")
    assert len(resumed.module.seen) == 3
    assert len(resumed.trainer.optimizers[0].param_groups) == 2
    assert_same(snapshot(resumed.module.head), snapshot(whole.module.head))
    assert_same(snapshot(resumed.module.backbone[0]), snapshot(whole.module.backbone[0]))


@pytest.mark.parametrize("stage", [1, 3])
def test_two_ranks_resume_after_the_thaw(stage, tmp_path):
    run_on(2, resume_after_the_thaw, [Amp(master_weights=True), Sharding(stage=stage)], tmp_path)
