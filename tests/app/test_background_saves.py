"""Training goes on while a checkpoint is written, and the checkpoint is that of its step."""

import pytest
import torch

from trainer.engine.checkpoint.io import SafeCheckpointIO

RUN = ["trainer.max_steps=6", "trainer.val_check_interval=6", "checkpoint.every_n_steps=2", "data.size=96"]


@pytest.mark.parametrize(
    "options",
    [
        ["+strategy=[dgc,ema]", "strategy.dgc.min_numel=100"],
        ["+strategy=[localsgd,lamb]", "trainer.devices=2"],
        ["+strategy=[sharding,ema]", "trainer.devices=2"],
    ],
    ids=lambda options: options[0],
)
@pytest.mark.long
def test_a_stalled_disk_holds_up_no_step_and_changes_no_bit(project, options):
    project.toy("blocking", *RUN, *options, "checkpoint.background=false")
    project.toy("run", *RUN, *options, "+callbacks.disk._target_=tasks.toy.StalledDisk")
    for name in ("step-2", "step-4", "last"):
        saved = [
            SafeCheckpointIO().load_checkpoint(project.path / folder / f"checkpoints/{name}.ckpt")
            for folder in ("blocking", "run")
        ]
        tensors = [
            (one["state_dict"], one["optimizer_states"][0]["state"], one["global_step"]) for one in saved
        ]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
    project.run("resume=run/checkpoints/step-2.ckpt", "~callbacks.disk", "hydra.run.dir=again")
    assert project.history("again") == project.history("blocking")


def test_a_failed_write_on_the_first_rank_ends_all_and_is_named(project):
    text = project.toy("run", *RUN, "trainer.devices=2", event="3 0 fill-disk", code=1).text
    assert "free some space" in text and "Traceback" not in text
    assert project.checkpoint("run")["global_step"] == 2 and not project.survivors()
