"""Slicing and gathering tensors that tensor parallelism and ``fully_shard`` have both divided."""

import torch
import torch.distributed as dist
from torch import nn

from tests.processes import on_ranks
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks
from trainer.chain.distributed.mesh import Mesh


def divide_and_gather():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = Mesh(Ranks(dist.get_rank(), 4), {"tp": 2})
    for rows in (2, 5, 8, 11):
        for dim in (0, 1):
            whole, module = torch.arange(rows * 3.0).view(rows, 3), nn.Module()
            module.weight = nn.Parameter(
                distribute_tensor(whole, mesh.device_mesh("cpu", "tp"), [Shard(dim)])
            )
            split_once = module.weight
            fully_shard(module, mesh=mesh.device_mesh("cpu", "dp"))
            for weight in (split_once, module.weight):
                assert torch.equal(
                    dtensor.own_shard(whole, weight).flatten(), dtensor.local(weight).flatten()
                )
                assert torch.equal(dtensor.unsharded(weight), whole)
                norm = dtensor.whole_norms(dtensor.local(weight).norm()[None], [weight])
                torch.testing.assert_close(norm[0], whole.norm())


def test_uneven_shards_on_two_axes_are_found_gathered_and_measured():
    on_ranks(4, divide_and_gather)


def test_tensor_groups_are_neighbours_whatever_order_blocks_start_in():
    assert list(Mesh(Ranks(), {"tp": 1, "pp": 1}).shape) == ["dp_replicate", "dp_shard", "pp", "tp"]
