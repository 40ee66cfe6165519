"""The checksums by which ranks find the tensors that differ."""

import torch
from torch.overrides import TorchFunctionMode

from trainer.blocks._averaging import checksums


def tensors():
    generator = torch.Generator().manual_seed(0)
    kinds = [(1, torch.float32), (1021, torch.float64), (5000, torch.bfloat16), (7, torch.complex64)]
    return [torch.randn(size, generator=generator).to(dtype) for size, dtype in kinds] + [torch.empty(0, 3)]


def test_a_change_shows_in_its_own_tensors_checksum_alone():
    before = checksums(tensors())
    for index in range(4):
        for place in (0, -1):
            changed = tensors()
            changed[index][place] += 1
            moved = [old != new for old, new in zip(before, checksums(changed), strict=True)]
            assert moved == [other == index for other in range(5)]


def test_all_checksums_come_to_the_host_in_one_transfer():
    calls, given = [], tensors()

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **kwargs or {})

    with Spy():
        checksums(given)
    assert [name for name in calls if name in ("cpu", "to", "item", "tolist")] == ["cpu"]
