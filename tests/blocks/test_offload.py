"""Offloading to a scratch file and to pinned memory."""

import errno
import os
import resource
import signal

import psutil
import pytest
import torch

from tests.blocks import memory
from tests.blocks.harness import Task, assert_same, fit, regression_batches
from tests.blocks.memory import CPU, planner_for, residual_stack, run_pass
from tests.gpu.device import needs_a_gpu
from tests.processes import CONTEXT
from trainer.blocks import Recompute
from trainer.blocks.recompute.planner.stores import Disk, Host, is_in_memory
from trainer.blocks.recompute.planner.tape import Tape
from trainer.chain import Refused

needs_linux = pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")


def scratch_files(folder, pid="self"):
    links = [os.path.realpath(entry.path) for entry in os.scandir(f"/proc/{pid}/fd")]
    return [link for link in links if link.startswith(str(folder))]


def test_disk_goes_below_whole_layers_and_saves_products_under_a_budget(tmp_path):
    model, forward = memory.gpt(layers=4)
    plain_peak, expected = run_pass(model, forward)
    without, planner = planner_for(model, forward), planner_for(model, forward, offload="disk")
    assert planner.plan(None).peak < without.plan(None).peak
    budgeted = planner.plan(0.35 * plain_peak)
    assert (
        budgeted.peak <= 0.35 * plain_peak
        and budgeted.extra_flops < without.plan(0.35 * plain_peak).extra_flops / 2
    )
    for plan in (planner.plan(None), budgeted):
        peak, results = run_pass(model, forward, Tape(model, plan, CPU, Disk(str(tmp_path))))
        assert plan.offloaded and peak <= plan.peak <= 1.02 * peak
        assert_same(results, expected)


@needs_linux
@pytest.mark.parametrize("budget", [None, 0.2])
def test_a_run_has_the_plain_bits_and_one_file_that_lasts_a_pass(tmp_path, budget):
    class Watching(Task):
        counts = ()

        def on_before_backward(self, loss):
            self.counts += (len(scratch_files(tmp_path)),)

        on_before_optimizer_step = on_before_backward

    batches, plain = regression_batches(2, 256), Task(residual_stack(8))
    fit(plain, batches)
    task = Watching(residual_stack(8))
    fit(task, batches, [Recompute(offload="disk", budget=budget, scratch=str(tmp_path))])
    assert_same(task.history, plain.history)
    assert task.counts == (1, 0, 1, 0)


def put_and_wait(folder, pipe):
    load = Disk(folder).put(torch.ones(1000).untyped_storage())
    pipe.send(load().nbytes())
    signal.pause()


@needs_linux
def test_a_killed_process_leaves_nothing(tmp_path):
    reader, writer = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=put_and_wait, args=(str(tmp_path), writer))
    process.start()
    writer.close()
    try:
        assert reader.recv() == 4000 and len(scratch_files(tmp_path, process.pid)) == 1
    finally:
        process.kill()
        process.join()
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_names_the_setting(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"Recompute\(scratch=") as failure:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            Disk(str(tmp_path)).put(torch.ones(1000).untyped_storage())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"offload": "host"}, "needs CUDA"),
        ({"offload": "tape"}, "'host' or 'disk'"),
        ({"offload": "disk", "scratch": "no/such/folder"}, "cannot write to no/such/folder"),
        ({"scratch": "."}, "no effect"),
    ],
)
def test_refusals(settings, reason):
    with pytest.raises(Refused, match=reason):
        fit(Task(residual_stack()), regression_batches(1), [Recompute(**settings)])


def test_a_model_without_layers_is_offloaded_too():
    model, x = torch.nn.Linear(64, 64), torch.randn(64, 64)
    assert (
        planner_for(model, lambda: model(x).sin().sin().sum(), offload="disk").plan(None).offloaded
        == 2 * x.nbytes
    )


@needs_linux
def test_a_folder_in_ram_is_recognised():
    kinds = {part.mountpoint: part.fstype for part in psutil.disk_partitions(all=True)}
    assert is_in_memory("/dev/shm/scratch") == (kinds.get("/dev/shm", kinds.get("/dev")) == "tmpfs")
    assert not is_in_memory("/proc")


@needs_a_gpu
def test_pinned_memory_returns_each_storage_in_any_order():
    device = torch.device("cuda", 0)
    store, tensors = Host(device), [torch.randn(1 << 20, device=device) for _ in range(6)]
    loads = [store.put(tensor.clone().untyped_storage()) for tensor in tensors]
    store.flush()
    for index in (5, 4, 1, 3, 0, 2):
        assert torch.equal(torch.empty(0, device=device).set_(loads[index]()), tensors[index])


@needs_a_gpu
@pytest.mark.parametrize("offload", [None, "host", "disk"])
def test_a_budget_on_a_gpu(offload):
    device = torch.device("cuda", 0)
    model, x = residual_stack(layers=12, width=64).to(device), torch.randn(1024, 64, device=device)

    def forward():
        return model(x).square().mean()

    def measure(tape=None):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = run_pass(model, forward, tape)[1]
        return torch.cuda.max_memory_allocated() - before, results

    measure()
    plain_peak, expected = measure()
    plan = planner_for(model, forward, device=device, offload=offload).plan(0.3 * plain_peak)
    peak, results = measure(Tape(model, plan, device, Host(device) if offload == "host" else Disk(None)))
    assert peak <= 1.05 * plan.peak and plan.peak <= 0.3 * plain_peak
    assert_same(results, expected)
