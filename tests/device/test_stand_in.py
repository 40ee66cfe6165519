"""The stand-in device refuses what a GPU and NCCL refuse, or else the other tests here prove nothing."""

import pytest
import torch
import torch.distributed as dist

from tests.device import collectives, stand_in
from tests.device.training import start_group
from tests.processes import on_ranks


def break_each_rule(folder):
    device = stand_in.install()
    collectives.install()
    start_group(collectives.BACKEND, folder, rank=0, size=1)
    host_group = dist.new_group(backend="gloo")
    on_host, on_device = torch.ones(2, 2), torch.ones(2, 2, device=device)
    for cause, attempt in [
        ("same device", lambda: on_device + on_host),
        ("same device", lambda: torch._foreach_lerp_([on_host], [on_device], 0.5)),
        ("same device", lambda: on_device.index_select(0, torch.tensor([0]))),
        ("on the host", lambda: dist.all_reduce(on_host)),
        ("contiguous", lambda: dist.all_reduce(on_device.T)),
        ("int16", lambda: dist.all_reduce(on_device.short())),
        ("No backend type", lambda: dist.all_reduce(on_device, group=host_group)),
        ("pickled", lambda: dist.all_gather_object([None], {"state": [on_device]}, group=host_group)),
    ]:
        with pytest.raises((RuntimeError, AssertionError), match=cause):
            attempt()


def test_mixed_devices_and_breaches_of_nccls_rules_are_refused(tmp_path):
    on_ranks(1, break_each_rule, tmp_path)


def count_waits():
    device = stand_in.install()
    x = torch.ones(3, device=device)

    def wait_for_a_new_event():
        event = torch.Event(device)
        event.record()
        event.synchronize()

    def waits_in(action):
        causes = []
        with stand_in.on_each_wait(causes.append):
            action()
        return len(causes)

    blocking = [x.sum().item, x.tolist, x.cpu, x.nonzero, lambda: x.equal(x), lambda: x[x > 0]]
    blocking += [lambda: torch.tensor(1.0, device=device), wait_for_a_new_event]
    queued = [lambda: x * 2, lambda: x[x.long()], lambda: x.to("cpu", non_blocking=True)]
    return [waits_in(action) for action in blocking], [waits_in(action) for action in queued]


def test_what_would_block_on_a_gpu_counts_as_one_wait():
    assert on_ranks(1, count_waits) == [([1] * 8, [0] * 3)]
