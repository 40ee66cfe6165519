"""What amp asks of the device in a bf16 step: how often the host reads, and whether gradients are written."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.blocks.harness import Scripted, Task, fit, mlp, regression_batches
from trainer.blocks import Amp


class Watching(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


class Watched(Task):
    def on_train_batch_start(self, *_):
        self.mode = Watching().__enter__()

    def on_train_batch_end(self, *_):
        self.mode.__exit__(None, None, None)


@pytest.mark.parametrize(("master_weights", "reads"), [(False, ["__bool__"]), (True, ["tolist", "__bool__"])])
def test_a_step_reads_the_overflow_flag_and_under_master_weights_the_checksums(master_weights, reads):
    task = Watched(mlp(norm=nn.BatchNorm1d))
    fit(task, regression_batches(2), [Amp(dtype="bf16", master_weights=master_weights)])
    reading = ("item", "tolist", "nonzero", "equal", "__bool__", "__float__", "__int__")
    assert [name for name in task.mode.names if name in reading] == reads
    assert "_amp_foreach_non_finite_check_and_unscale_" not in task.mode.names


@pytest.mark.parametrize(("value", "skipped"), [(3e38, 0), (-torch.inf, 1), (torch.nan, 1)])
def test_only_a_gradient_that_is_not_finite_skips_the_step(value, skipped):
    gradient = {"w": torch.tensor([3e38, value, 0.0])}
    trainer = fit(Scripted({"w": torch.zeros(3)}), [gradient], [Amp(dtype="bf16")])
    assert trainer.strategy.chain.metrics()["skipped_steps"] == skipped
