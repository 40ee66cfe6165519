"""What a step asks of the device, counted on a CPU: a GPU pays for each call, and waits for each read."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.blocks.harness import Scripted, adamw, assert_same, fit, random_tensors, sgd
from trainer.blocks import Amp, Clip, Dgc, Ema, Lamb, Lars
from trainer.blocks._common import layerwise, stacks
from trainer.blocks.amp.runtime import _any_not_finite
from trainer.blocks.dgc.selection import top_k_indices
from trainer.blocks.lars import optimizer as lars_module
from trainer.engine.callbacks.divergence import DivergenceWatch

# Their results, or the shapes of those, must reach the host.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "is_nonzero", "_unique2", "tolist"}


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masked = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.calls["masked_select" if masked else name] += 1
        return func(*args, **kwargs or {})

    def __enter__(self):
        # On a CPU these two dispatch nothing.
        self.patch = pytest.MonkeyPatch()
        for name in ("tolist", "numpy"):
            real = getattr(torch.Tensor, name)
            self.patch.setattr(
                torch.Tensor, name, lambda t, real=real: self.calls.update(["tolist"]) or real(t)
            )
        return super().__enter__()

    def __exit__(self, *error):
        self.patch.undo()
        return super().__exit__(*error)

    @property
    def reads(self):
        return sum(self.calls[name] for name in WAITING)


class Counted(Scripted):
    """Counts all that lies between the third backward pass and the end of its step."""

    def on_after_backward(self):
        if self.global_step == 2:
            self.counted = Dispatched().__enter__()

    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            self.counted.__exit__(None, None, None)


def one_step(blocks, optimizer, count):
    shapes = {f"w{n}": [(16, 16), (16,)][n % 2] for n in range(count)}
    task = Counted(random_tensors(shapes, 0), optimizer)
    fit(task, [random_tensors(shapes, step + 1) for step in range(3)], blocks)
    return task.counted


def test_the_counter_sees_each_kind_of_read():
    values = torch.ones(3)
    with Dispatched() as counted:
        float(values[0]), bool(values[1]), values[values > 0], values.nonzero(), values.tolist()
    assert counted.reads == 5


@pytest.mark.parametrize(
    ("blocks", "optimizer"),
    [
        ([Lamb(exclude_from_weight_decay="w1")], adamw()),
        ([Lars(exclude_from_weight_decay="w1")], sgd()),
        ([Ema()], adamw(fused=True)),
        ([Lamb(), Ema(), Clip()], adamw()),
    ],
    ids=["lamb", "lars", "ema", "together"],
)
def test_ten_times_the_tensors_take_the_same_calls_and_no_read(blocks, optimizer):
    few, many = (one_step(blocks, optimizer, count) for count in (6, 60))
    assert few.calls.total() > 0
    assert many.calls == few.calls
    assert many.reads == 0


@pytest.mark.parametrize("block", [Lamb, Lars])
def test_tensors_too_large_to_stack_take_no_read(monkeypatch, block):
    monkeypatch.setattr(stacks, "_MOST_STACKED_ON_CPU", 0)
    counted = one_step([block()], adamw() if block is Lamb else sgd(), 6)
    assert counted.calls["linalg_vector_norm"] > 0 == counted.reads


@pytest.mark.parametrize(
    ("blocks", "optimizer"),
    [([], sgd(fused=True)), ([], adamw(fused=True)), ([Lamb()], adamw())],
    ids=["sgd", "adamw", "lamb"],
)
def test_dgc_takes_a_fixed_number_of_calls_for_each_compressed_tensor_and_no_read(blocks, optimizer):
    counts = [one_step([Dgc(sparsity=0.99, min_numel=256), *blocks], optimizer, n) for n in (4, 8, 40)]
    first, second, third = (counted.calls.total() for counted in counts)
    assert third - first == 9 * (second - first) <= 18 * 2
    assert counts[-1].calls["topk"] == counts[0].calls["topk"] > 0
    assert counts[-1].reads == 0


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_amp_reads_one_overflow_flag(dtype):
    blocks = [Amp(dtype=dtype, **{"init_loss_scaling": 4} if dtype == "fp16" else {}), Lamb(), Ema()]
    few, many = (one_step(blocks, adamw(), count) for count in (6, 60))
    # A CPU has no kernel launches to save, and one aminmax for each tensor is its fastest check.
    del few.calls["aminmax"], many.calls["aminmax"]
    assert many.calls == few.calls
    assert many.reads == 1


def test_amp_checks_any_number_of_gradients_in_the_same_calls_on_an_accelerator():
    def calls(count):
        grads = [torch.empty(4, device="meta") for _ in range(count)]
        with Dispatched() as counted:
            _any_not_finite(grads)
        return counted.calls

    assert calls(60) == calls(6) and calls(6)["_foreach_norm"] == 1


def test_the_watch_for_divergence_does_not_read_the_loss_in_its_own_step():
    watch = DivergenceWatch()
    with Dispatched() as counted:
        for _ in range(4):
            watch.note({"loss": torch.ones(())})
        pending = watch.end_update()
    assert (counted.reads, pending.read()) == (0, 4)


@pytest.mark.parametrize("kind", ["normal", "ties", "sorted", "clustered", "rare", "tail"])
def test_a_selection_in_two_rounds_is_exact_and_reads_nothing(kind):
    size, k, generator = 600_077, 600, torch.Generator().manual_seed(0)
    values = torch.randn(size, generator=generator)
    values = {
        "normal": lambda: values,
        "ties": values.round,
        "sorted": lambda: values.sort().values,
        "clustered": lambda: values * (1 + 9 * (torch.arange(size) // 700 == 3)),
        "rare": lambda: values * (torch.rand(size, generator=generator) < 0.0005),
        "tail": lambda: values * (1 + 99 * (torch.arange(size) >= size - 9)),
    }[kind]()
    with Dispatched() as counted:
        indices = top_k_indices(values, k)
    assert (counted.calls["topk"], counted.reads) == (3, 0)
    assert len(indices.unique()) == len(indices) == k
    assert_same(values[indices].abs().sort().values, values.abs().topk(k).values.flip(0))


SHAPES = {f"w{n}": shape for n, shape in enumerate([(33, 17), (1,), (4, 3, 2, 2), (), (0,), (130, 130)] * 3)}


def train(block, optimizer):
    task = Scripted(random_tensors(SHAPES, 0), optimizer)
    for name in ("w2", "w8"):
        weight = task.model.get_parameter(name)
        weight.data = weight.data.to(memory_format=torch.channels_last)
    fit(task, [random_tensors(SHAPES, step + 1) for step in range(4)], [block])
    return task.history[-1]


@pytest.mark.parametrize(("block", "optimizer"), [(Lamb(), adamw()), (Lars(coeff=0.1), sgd())])
def test_a_tensors_bits_do_not_depend_on_its_neighbours_in_a_table(monkeypatch, block, optimizer):
    together = train(block, optimizer)
    monkeypatch.setitem(layerwise._CHUNK_VALUES, "cpu", 1)
    assert_same(train(block, optimizer), together)
    for most in (0, 1 << 30):
        monkeypatch.setattr(stacks, "_MOST_STACKED_ON_CPU", most)
        torch.testing.assert_close(train(block, optimizer), together, rtol=0, atol=1e-6)


@pytest.mark.parametrize("nesterov", [False, True])
def test_lars_on_the_fused_kernel_equals_the_portable_path(monkeypatch, nesterov):
    calls, real = [], torch._fused_sgd_
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *a, **k: calls.append(len(a[0])) or real(*a, **k))
    fused = train(Lars(coeff=0.1), sgd(nesterov=nesterov))
    monkeypatch.setattr(lars_module, "laid_out_alike", lambda *_: False)
    torch.testing.assert_close(train(Lars(coeff=0.1), sgd(nesterov=nesterov)), fused, rtol=0, atol=1e-6)
    assert sum(calls) == 4 * len(SHAPES)


@pytest.mark.parametrize(("block", "optimizer"), [(Lamb(), adamw()), (Lars(coeff=0.1), sgd())])
def test_kept_chunks_follow_a_changed_decay_a_missing_gradient_and_a_resized_weight(block, optimizer):
    class Changing(Scripted):
        def on_train_batch_start(self, batch, index):
            (live,) = self.trainer.optimizers
            if index == 1:
                live.param_groups[0]["weight_decay"] = 0.5
            if index == 4:
                self.model.b.data, self.model.b.grad = torch.ones(7), None
                del live.state[self.model.b]
            if self.forgets:
                vars(live).pop("_kept_chunks", None)

    sizes = [{"a": 4, "b": 4}] * 2 + [{"a": 4}, {"a": 4, "b": 4}, {"a": 4, "b": 7}]
    tasks = [Changing(random_tensors(sizes[0], 9), optimizer) for _ in range(2)]
    for task in tasks:
        task.forgets = task is tasks[1]
        fit(task, [random_tensors(shapes, step) for step, shapes in enumerate(sizes)], [block])
    assert_same(tasks[0].history, tasks[1].history)
