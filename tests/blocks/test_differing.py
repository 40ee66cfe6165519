"""How ranks find the tensors that differ between them."""

import torch
from torch.overrides import TorchFunctionMode

from tests.blocks.harness import rank
from tests.processes import on_ranks
from trainer.blocks._common.averaging import differing
from trainer.chain.distributed.group import Ranks


def tensors():
    generator = torch.Generator().manual_seed(0)
    kinds = [(1, torch.float32), (1021, torch.float64), (5000, torch.bfloat16), (7, torch.complex64)]
    return [torch.randn(size, generator=generator).to(dtype) for size, dtype in kinds] + [torch.empty(0, 3)]


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        # The ranks exchange float64 numbers, which are on the host already.
        if function.__name__ in ("cpu", "item", "tolist", "__int__") and args[0].dtype != torch.float64:
            self.count += 1
        return function(*args, **kwargs or {})


def compare():
    for index in range(4):
        for place in (0, -1):
            own = [*tensors(), torch.ones(1 + rank())]
            own[index][place] += rank()
            with Reads() as reads:
                found = differing(own, Ranks(rank(), 2))
            assert [id(tensor) for tensor in found] == [id(own[index])]
            assert reads.count == 1


def test_one_read_of_the_device_finds_exactly_the_tensors_that_differ():
    on_ranks(2, compare)
