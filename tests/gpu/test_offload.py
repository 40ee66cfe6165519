"""``sharding.offload`` on a GPU: the same bits as without it, in less memory."""

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, adamw
from tests.device.test_offload import check_rules
from tests.device.training import trainer_on
from tests.gpu.device import DEVICE, needs_a_gpu
from tests.processes import on_ranks
from trainer.blocks import Sharding

WIDTH, LAYERS = 4096, 24


@needs_a_gpu
def test_offload_changes_no_bit_and_resumes(tmp_path):
    on_ranks(1, check_rules, DEVICE, tmp_path)


class Unrecorded(Task):
    def on_train_batch_end(self, *_):
        self.peak = torch.cuda.max_memory_allocated()


def peak_in_weights(offload):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device=DEVICE) for _ in range(LAYERS)))
    task = Unrecorded(model, adamw(fused=True))
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*torch.randn(2, 24, WIDTH)), 8)
    trainer_on([DEVICE], [Sharding(offload=offload)], max_steps=3).fit(task, batches)
    return task.peak / sum(param.nbytes for param in model.parameters())


@needs_a_gpu
def test_offload_frees_the_memory_of_adams_moments(record_property):
    plain, offloaded = (on_ranks(1, peak_in_weights, offload)[0] for offload in (False, True))
    record_property("peak memory, in units of the weights", f"{plain:.2f} without, {offloaded:.2f} with")
    assert plain == pytest.approx(4, abs=0.2) and offloaded < 2.6
