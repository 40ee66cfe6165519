"""What compile and recompute do only on CUDA, against CPU stand-ins that follow CUDA's rules."""

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, assert_same, fit, regression_batches, sgd
from tests.blocks.test_dispatch import Dispatched
from tests.blocks.test_recompute import assert_exact
from tests.blocks.tricky_layers import WIDTH, Layer, Stack
from trainer import Refused
from trainer.blocks import Compile, GradientMerge, Recompute
from trainer.blocks.compile import cuda_graphs
from trainer.blocks.compile import runtime as compile_runtime
from trainer.blocks.recompute import cudnn
from trainer.blocks.recompute.estimating import estimate
from trainer.blocks.recompute.planner import kernels, stores
from trainer.chain import Site
from trainer.chain.distributed.group import Ranks

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def site_of(model, device=CPU):
    return Site(model, device, Ranks(), dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mode": "reduce-overhead"}, True),
        ({"mode": "max-autotune"}, True),
        ({"backend": "cudagraphs"}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, False),
        ({}, False),
    ],
)
def test_which_settings_record_cuda_graphs(settings, expected):
    assert cuda_graphs.uses_cuda_graphs(Compile(**settings), CUDA) == expected
    assert not cuda_graphs.uses_cuda_graphs(Compile(**settings), CPU)


POOL = []


class _Pooled(torch.autograd.Function):
    """Both results lie in memory that the next step overwrites."""

    @staticmethod
    def forward(ctx, tensor):
        POOL.append((output := tensor.clone()).data)
        return output

    @staticmethod
    def backward(ctx, grad):
        POOL.append((output := grad.contiguous().clone()).data)
        return output


@torch._dynamo.register_backend(name="pooled_for_tests")
def _pooled(graph, inputs):
    return lambda *args: [_Pooled.apply(output) for output in graph(*map(_Pooled.apply, args))]


class Keeping(Task):
    def validation_step(self, batch, index):
        self.evaluated.append(self.model(batch[0]))


def test_accumulated_gradients_and_kept_outputs_outlive_a_graphs_memory(monkeypatch):
    marks = []

    def begin_step():
        marks.append(len(POOL))
        while POOL:
            POOL.pop().fill_(torch.nan)

    def run(*blocks):
        torch.manual_seed(0)
        task = Keeping(nn.Linear(8, 8))
        fit(task, regression_batches(6), [GradientMerge(k_steps=3), *blocks], regression_batches(2))
        return task.history, task.evaluated

    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", begin_step)
    monkeypatch.setattr(compile_runtime, "uses_cuda_graphs", lambda *_: True)
    assert_same(run(Compile(backend="pooled_for_tests")), run())
    assert len(marks) == 8 and all(marks[1:])
    monkeypatch.setattr(cuda_graphs.CudaGraphs, "_copy_gradients", lambda _: None)
    task = Task(nn.Linear(8, 8))
    fit(task, regression_batches(2), [GradientMerge(k_steps=2), Compile(backend="pooled_for_tests")])
    assert task.model.weight.isnan().all()


@pytest.mark.parametrize("other", ["recompute", "sharding"])
def test_cuda_graphs_are_refused_around_layers_that_rerun_or_are_sharded(other):
    site = site_of(Stack(Layer))
    graphs = cuda_graphs.CudaGraphs(Compile(mode="max-autotune"), site)
    graphs.check_layers()
    if other == "recompute":
        Recompute().start(site)
    else:
        site.layout.eager.update(site.module.layers)
    with pytest.raises(Refused, match=rf"{other}.*layers\.0.*max-autotune-no-cudagraphs"):
        graphs.check_layers()


class CudnnLike(nn.GRU):
    """Draws from a generator of its own, which is seeded on the first use after torch's state was set."""

    generator, stale = torch.Generator(), True

    def forward(self, x):
        if CudnnLike.stale:
            CudnnLike.generator.manual_seed(int(torch.randint(1 << 30, ())))
            CudnnLike.stale = False
        return (x * torch.rand(x.shape, generator=CudnnLike.generator)) @ self.weight_ih_l0[:8]


@pytest.mark.parametrize(("device", "same_masks"), [(CUDA, True), (CPU, False)])
def test_cudnns_dropout_gives_both_runs_of_a_layer_one_mask(monkeypatch, device, same_masks):
    set_state, decide = torch.set_rng_state, cudnn.has_rnn_dropout

    def set_rng_state(state, *_):
        CudnnLike.stale = True
        set_state(state)

    for owner in (torch, torch.cuda):
        monkeypatch.setattr(owner, "set_rng_state", set_rng_state)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: torch.get_rng_state())
    monkeypatch.setattr(cudnn, "has_rnn_dropout", lambda model, _: decide(model, device))
    model = nn.Sequential(*(CudnnLike(8, 8, num_layers=2, dropout=0.5) for _ in range(3)))
    Recompute().start(site_of(model))
    x, CudnnLike.stale = torch.randn(4, 8, requires_grad=True), True
    loss = model(x).sum()
    loss.backward()
    # The loss is linear in x, if backward sees the forward pass's masks.
    assert torch.isclose((x.grad * x).sum(), loss, rtol=1e-3) == same_masks
    assert not decide(nn.LSTM(8, 8, num_layers=2), CUDA)


@pytest.mark.parametrize("settings", [{}, {"budget": 0.5}])
@pytest.mark.parametrize(("device", "benchmark"), [(CUDA, True), (CUDA, False), (CPU, True)])
def test_cudnns_benchmark_mode_is_warned_of(monkeypatch, caplog, settings, device, benchmark):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    model = Stack(Layer)
    Recompute(**settings).start(site_of(model, device)).attach([sgd()(model)])
    assert ("Trainer(benchmark=False)" in caplog.text) == (benchmark and device == CUDA)


@pytest.mark.parametrize("counts_in", ["a new tensor", "a buffer"])
@pytest.mark.parametrize("fatal", [True, False])
def test_no_kernel_that_checks_its_counts_gets_invented_ones_on_a_gpu(monkeypatch, fatal, counts_in):
    model, x, ran = nn.Linear(8, 4), torch.randn(6, 8), {}
    model.register_buffer("counts", torch.zeros(4, dtype=torch.long))
    init, run = kernels.Kernels.__init__, kernels.Kernels._run

    def forward():
        scores = model(x)
        counts = (scores == scores.amax(1, keepdim=True)).sum(0)
        counts = model.counts.copy_(counts) if counts_in == "a buffer" else counts
        return (model.weight.repeat_interleave(counts, dim=0, output_size=6) * x).sum() + scores.sum()

    def start(self, *args, **kwargs):
        init(self, *args, **kwargs)
        assert not self.rejection_is_fatal
        self.rejection_is_fatal = fatal

    def record(self, func, *args):
        ran[func.overloadpacket.__name__] = measure = run(self, func, *args)
        return measure

    monkeypatch.setattr(kernels, "_known", {})
    monkeypatch.setattr(kernels.Kernels, "__init__", start)
    monkeypatch.setattr(kernels.Kernels, "_run", record)
    estimate(model, forward)
    assert [name for name, measure in ran.items() if not measure.views] == (
        [] if fatal else ["repeat_interleave"]
    )
    assert {"addmm", "index_select"} <= ran.keys()


def test_pinned_pages_waste_less_than_one_page(monkeypatch):
    pinned, empty = [], torch.empty

    def allocate(size, pin_memory=False, **options):
        if pin_memory:
            pinned.append(size)
        return empty(size, **options)

    monkeypatch.setattr(stores, "_PAGE_BYTES", 1024)
    monkeypatch.setattr(torch, "empty", allocate)
    pages, sizes = stores.PinnedPages(), [513, 0, 2049, 1, 1025, 508]
    taken = [pages.take(size) for size in sizes]
    for number, pieces in enumerate(taken):
        for piece in pieces:
            piece.fill_(number)
    assert pinned == [1024] * 4
    held = [[value for piece in pieces for value in piece.tolist()] for pieces in taken]
    assert held == [[number] * size for number, size in enumerate(sizes)]


class WithTable(nn.Linear):
    def __init__(self, write=None):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("table", torch.randn(4096, WIDTH))
        self.write, self.calls = write, 0

    def forward(self, x):
        output, self.calls = super().forward(x + self.table[:4]).tanh(), self.calls + 1
        if self.write:
            self.write(self)
        return output


WRITES = {
    "never": None,
    "always, through data": lambda layer: layer.table.data.add_(1),
    "later": lambda layer: layer.calls > 2 and layer.table.add_(1),
    "later, through data": lambda layer: layer.calls > 2 and layer.table.data.add_(1),
}


@pytest.mark.parametrize("when", WRITES)
def test_large_buffers_are_rewound_without_reading_from_the_device(when):
    def build():
        return nn.Sequential(nn.Sequential(WithTable(WRITES[when])), nn.Sequential(WithTable()))

    assert_exact(build)
    model, x = build(), torch.randn(4, WIDTH)
    Recompute().start(site_of(model))
    model(x).sum().backward()
    with Dispatched() as counted:
        for _ in range(3):
            model(x).sum().backward()
    assert counted.calls["addmm"] == 12 and counted.reads == 0
