import torch

from tests.blocks.harness import CountedCollectives, assert_same, rank
from tests.processes import on_ranks
from trainer.chain.distributed import group as ranks_module
from trainer.chain.distributed.group import Ranks


def mixed(value):
    full = torch.arange(6.0).view(2, 3) + value
    return [full.clone(), full.t().clone(), full.double(), full.bfloat16(), torch.tensor(float(value))]


def averaged():
    ranks_module._BUCKET_VALUES = 12
    ranks, tensors = Ranks(rank(), 2), mixed(2 * rank())
    with CountedCollectives() as counter:
        ranks.average_(tensors)
    return tensors, [size for _, size in counter.calls], ranks.bytes_sent


def test_tensors_of_any_type_and_layout_are_averaged_in_bounded_buckets():
    for tensors, sizes, sent in on_ranks(2, averaged):
        assert_same(tensors, mixed(1))
        assert (sizes, sent) == ([48, 48, 12, 4], 112)


def copied():
    tensors = [*mixed(rank()), torch.tensor([rank() == 0]), torch.tensor([2**60 + 1 + rank()])]
    Ranks(rank(), 2).broadcast_(tensors)
    return tensors


def test_a_broadcast_from_rank_0_is_exact():
    for tensors in on_ranks(2, copied):
        assert_same(tensors, [*mixed(0), torch.tensor([True]), torch.tensor([2**60 + 1])])


def averaged_gradients():
    everywhere, one_rank, nowhere, probed, idle = (torch.zeros(2) for _ in range(5))
    everywhere.grad = torch.tensor([2.0 * rank(), 0]).to_sparse()
    if rank() == 1:
        one_rank.grad, probed.grad = torch.ones(2), torch.ones(2)
    used = Ranks(rank(), 2).average_gradients_([everywhere, one_rank, nowhere], [probed, idle])
    return everywhere.grad.tolist(), one_rank.grad.tolist(), nowhere.grad, used


def test_a_gradient_that_some_ranks_lack_counts_as_zero_there():
    assert on_ranks(2, averaged_gradients) == [([1, 0], [0.5, 0.5], None, [True, False])] * 2
