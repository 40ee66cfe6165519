"""One forward and backward pass of a split task against its whole copy, without a Trainer."""

import copy
from contextlib import closing, contextmanager
from functools import cache

import torch
import torch.distributed as dist

from tests.engine.kit import notices
from tests.parallel.models import rows
from trainer.chain import Site
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks
from trainer.chain.distributed.mesh import Mesh


@cache
def tensor_mesh():
    size = dist.get_world_size()
    return Mesh(Ranks(dist.get_rank(), size), {"tp": size})


@contextmanager
def started(block, task, device="cpu"):
    mesh = tensor_mesh()
    site = Site(task, torch.device(device), mesh["dp"], dict(task.named_parameters()), mesh=mesh)
    with closing(block.start(site)) as runtime:
        for param in task.parameters():
            if not dtensor.is_distributed(param):
                param.data = param.data.to(device)
        runtime.attach([])
        yield runtime


def loss_of(task, batch):
    task.log = lambda *args, **kwargs: None
    output = task.training_step(batch, 0)
    return output["loss"] if isinstance(output, dict) else output


def compare_pass(block, task, batch=None, atol=1e-5, device="cpu"):
    """Returns what rank 0 was told, the bytes that the pass sent, and this rank's share of the weights."""
    batch = rows(3).tensors if batch is None else batch
    whole = copy.deepcopy(task).to(device)
    expected = loss_of(whole, batch)
    expected.backward()
    with notices() as said, started(block, task, device) as runtime:
        before = tensor_mesh().world.bytes_sent
        loss = runtime.around_step(lambda: loss_of(task, batch))
        loss.backward()
        sent = tensor_mesh().world.bytes_sent - before
        found = dtensor.gathered({name: param.grad for name, param in task.named_parameters()})
        held = sum(dtensor.local(param).numel() for param in task.parameters())
    grads = {name: param.grad for name, param in whole.named_parameters()}
    torch.testing.assert_close((loss, found), (expected, grads), rtol=1e-5, atol=atol, check_device=False)
    torch.testing.assert_close(task.state_dict(), whole.state_dict(), check_device=False)
    return {"said": said, "sent": sent, "held": held / sum(param.numel() for param in whole.parameters())}
