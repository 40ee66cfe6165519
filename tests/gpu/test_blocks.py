"""The cases of tests/device on a GPU. Each has processes of its own, so a crash fails only that case."""

import pytest
import torch
import torch.distributed as dist

from tests.blocks.harness import rank
from tests.device.cases import CARRIED, EXEMPT
from tests.device.training import assert_one_model, check_case, start_group
from tests.gpu.device import DEVICE, ON_GPU, devices_and_backend, needs_a_gpu
from tests.processes import on_ranks
from trainer.chain.distributed.group import Ranks


def tolerance(case):
    # In 16 bits the devices round differently, and any rounding makes a few values change places in a top k.
    return (0.01, 0.05, 0.2)[len({"amp", "dgc"} & set(case.names))] if ON_GPU else 1e-4


def on_the_gpu(case, folder):
    devices, backend = devices_and_backend(case.ranks)
    if ON_GPU:
        torch.cuda.set_device(devices[rank()])
    return check_case(case, devices, backend, folder, tolerance(case))


def check(case, folder, record_property):
    results = on_ranks(case.ranks, on_the_gpu, case, folder)
    assert_one_model(results)
    record_property("difference from the CPU", f"{max(result.difference for result in results):.1e}")
    if case.ranks > 1:
        record_property("backend", devices_and_backend(case.ranks)[1])


@pytest.mark.parametrize("case", EXEMPT, ids=str)
def test_exempt_from_the_stand_in(case, tmp_path, record_property):
    check(case, tmp_path, record_property)


@needs_a_gpu
@pytest.mark.parametrize("case", CARRIED, ids=str)
def test_as_on_the_stand_in(case, tmp_path, record_property):
    check(case, tmp_path, record_property)


class GroupOfOne(Ranks):
    """Makes the collectives that one rank would leave out."""

    def needs_collective(self):
        return True


def collectives_in_a_group_of_one(folder):
    start_group(devices_and_backend(1)[1], folder, rank=0, size=1)
    ranks, results = GroupOfOne(host_group=dist.new_group(backend="gloo")), []
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int32):
        values = torch.arange(8, device=DEVICE).to(dtype)
        ranks.broadcast_([values])
        results += [
            ranks.all_reduce_(values.clone()),
            ranks.all_gather(values)[0],
            ranks.start_all_gather(values)()[0],
        ]
        results.append(ranks.start_all_to_all(values[None])()[0])
    return dist.get_backend(), [result.tolist() for result in results], ranks.all_reduce_numbers([2.0])


def test_the_backend_takes_every_collective_and_type_that_blocks_send(tmp_path, record_property):
    (result,) = on_ranks(1, collectives_in_a_group_of_one, tmp_path)
    assert result == ("nccl" if ON_GPU else "gloo", [list(range(8))] * 16, [2.0])
    record_property("backend", result[0])
