"""A process that trains again and again does not pile up process groups."""

import torch.distributed as dist

from tests.blocks.harness import assert_same
from tests.parallel.harness import train
from tests.processes import on_ranks
from trainer.blocks import DiLoCo, Pipeline, Sharding, TensorParallel

CHAINS = ([Pipeline()], [TensorParallel()], [Sharding(stage=3)], [DiLoCo(k_steps=2, fragments=2)])


def groups_and_weights_after_each_round():
    rounds = []
    for _ in range(2):
        weights = [train("gpt", blocks, steps=2)["weights"] for blocks in CHAINS]
        rounds.append((len(dist.distributed_c10d._world.pg_map), weights))
    return rounds


def test_later_runs_add_no_groups_and_give_the_same_bits():
    for (count, first), (later_count, second) in on_ranks(2, groups_and_weights_after_each_round):
        assert later_count == count
        assert_same(second, first)
