"""What the tests of sharded layouts share: saving in mid-run, and comparing two runs bit for bit."""

import torch

from tests.parallel.harness import train
from trainer.engine.boundary import BoundaryCallback

SAVED_STEP = 2


class SaveOnce(BoundaryCallback):
    def __init__(self, path, step=SAVED_STEP):
        self.path, self.step = path, step

    def on_boundary(self, trainer):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)


def assert_identical(first, second):
    for key in ("weights", "val_loss"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)


def train_and_resume(model, blocks, rule, path, **settings):
    """Returns a run that saved ``path`` on its way, after checking that a resume from there ends alike."""
    whole = train(model, blocks, rule, callbacks=[SaveOnce(path)], **settings)
    assert_identical(train(model, blocks, rule, ckpt_path=path, **settings), whole)
    return whole
