"""The device's memory, and what passes between it and the host."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.peers import updates
from tasks.data.text import Text
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT
from tests.blocks.harness import Task, assert_same, sgd
from tests.blocks.memory import Peak, residual_stack
from tests.blocks.test_dispatch import Dispatched
from tests.device.training import flat, trainer_on
from tests.device.waits import assert_the_host_runs_ahead, events_of_a_step
from tests.gpu.device import DEVICE, ON_GPU, needs_a_gpu
from trainer import ChainStrategy
from trainer.blocks import Recompute
from trainer.blocks.recompute.planner import stores


class Measured(Task):
    """The peak of the second forward and backward pass. The first one also plans."""

    def on_train_batch_start(self, batch, index):
        self.zero_grad()
        if index == 1 and ON_GPU:
            torch.cuda.reset_peak_memory_stats()
            self.before = torch.cuda.memory_allocated()
        elif index == 1:
            self.profile = Peak().start()

    def on_after_backward(self):
        if self.global_step == 1:
            self.peak = torch.cuda.max_memory_allocated() - self.before if ON_GPU else self.profile.stop()


def measured(blocks):
    rows, width = (4096, 256) if ON_GPU else (256, 8)
    samples = torch.randn(2, 2 * rows, width, generator=torch.Generator().manual_seed(0))
    task = Measured(residual_stack(8 if ON_GPU else 5, width))
    trainer_on([DEVICE], blocks, max_steps=2).fit(task, DataLoader(TensorDataset(*samples), rows))
    return task


@pytest.mark.parametrize("offload", [None, "host" if ON_GPU else "disk"])
def test_a_budget_bounds_what_the_allocator_reports_and_changes_no_bit(offload, record_property):
    plain = measured([])
    budgeted = measured([Recompute(budget=f"{plain.peak // 2}B", offload=offload)])
    assert 0 < budgeted.peak <= plain.peak // 2
    assert_same(flat(budgeted.parameters()), flat(plain.parameters()))
    record_property("peak", f"{budgeted.peak} bytes against {plain.peak}")


@needs_a_gpu
def test_offloaded_storages_may_span_pinned_pages(monkeypatch):
    monkeypatch.setattr(stores, "_PAGE_BYTES", 1 << 16)
    store, tensors = stores.Host(DEVICE), [torch.randn(size, device=DEVICE) for size in (5, 40_000, 16_384)]
    loads = [store.put(tensor.clone().untyped_storage()) for tensor in tensors]
    store.flush()
    assert_same([torch.empty(0, device=DEVICE).set_(load()) for load in reversed(loads)], tensors[::-1])


@pytest.mark.parametrize("build", [updates.our_lamb, updates.our_lars, updates.our_ema, updates.our_dgc])
def test_an_update_never_waits_for_the_device(build):
    update = build(updates.weights([(600, 600), (8, 8), (8, 8), (8,)], DEVICE.type))
    update()
    watch = torch.cuda.set_sync_debug_mode if ON_GPU else str
    watch("error")
    try:
        with Dispatched() as counted:
            update()
    finally:
        watch("default")
    assert counted.calls.total() > 0 == counted.reads


@contextmanager
def on_each_cuda_wait(callback):
    def show(message, *_):
        if "called a synchronizing CUDA operation" in str(message):
            callback("a wait")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@needs_a_gpu
def test_a_step_waits_at_most_once_and_never_after_its_update(tmp_path, record_property):
    noticed = []
    with on_each_cuda_wait(noticed.append):
        torch.ones(1, device=DEVICE).item()
    assert noticed, "torch reports no waits, so this check could not fail"
    events = events_of_a_step([DEVICE], on_each_cuda_wait, tmp_path)
    assert_the_host_runs_ahead(events)
    record_property("a step", ", then ".join(events))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("to be or not to be\n" * 20)
    return Text(tmp_path / "a.txt", context=8, batch_size=2, cache_dir=tmp_path)


def test_batches_reach_a_gpu_from_pinned_memory(text):
    pinned = []

    class Watching(LanguageModel):
        def on_before_batch_transfer(self, batch, index):
            pinned.extend(part.is_pinned() for part in batch)
            return batch

        def configure_optimizers(self):
            return sgd()(self)

    trainer = trainer_on([DEVICE], [], max_steps=2, limit_val_batches=0)
    trainer.fit(Watching(GPT(256, 8, layers=1, width=8)), datamodule=text)
    assert pinned == [ON_GPU] * 4


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_loaders_pin_only_for_a_gpu(text, device):
    text.setup("fit")
    text.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device(device)))
    loaders = [text.train_dataloader(), *text.val_dataloader()]
    assert [loader.pin_memory for loader in loaders] == [device == "cuda"] * 2


def test_a_batch_is_sent_to_a_gpu_without_blocking(monkeypatch):
    sent = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, **options: sent.append(options))
    ChainStrategy().batch_to_device([torch.ones(1)], torch.device("cuda", 0))
    assert sent == [{"non_blocking": True}]
